"""`sonorant fit` on one and ten hours of 39 features, whole process and cold."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import header, row, whole_process

STATES, FRAMES_PER_HOUR = 16, 360_000


def write_corpus(folder, hours):
    """Clips of 2 to 12 seconds from a chain whose states overlap."""
    rng = np.random.default_rng(0)
    means = 0.4 * rng.normal(size=(STATES, 39))
    folder.mkdir()
    left = hours * FRAMES_PER_HOUR
    while left > 0:
        length = min(left, rng.integers(200, 1200))
        path = np.cumsum((rng.random(length) < 0.1) * rng.integers(STATES, size=length)) % STATES
        frames = means[path] + rng.standard_normal((length, 39), np.float32)
        np.save(folder / f"{left}.npy", frames.astype(np.float32))
        left -= length


if __name__ == "__main__":
    header("method", "1 h: seconds", "GB", "10 h: seconds", "GB", "passes", "ratio")
    with tempfile.TemporaryDirectory() as scratch:
        scratch = Path(scratch)
        for hours in (1, 10):
            write_corpus(scratch / str(hours), hours)
        for method in sys.argv[1:] or ("em", "vi", "svi", "gibbs"):
            command = ["-m", "sonorant", "fit", "hmm", "--states", STATES, "--emission", "diagonal"]
            command += ["--method", method, "--out", scratch / "run", "--overwrite"]
            command += ["--chains", 1, "--warmup", 5, "--draws", 20] * (method == "gibbs")
            short, long = (whole_process(*command, scratch / hours) for hours in ("1", "10"))
            passes = json.loads((scratch / "run/summary.json").read_text()).get("iterations", 25)
            row(method, *short, *long, passes, f"{long.seconds / short.seconds:.1f}x")
