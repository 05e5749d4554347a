"""Stop a fit and a sweep at random moments, run them again, and compare with an unbroken run."""

import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import header, row

from sonorant.data.synthetic import FIVE_STATES

SPEC = """inputs = "data"
seeds = [0, 1]
folds = 3

[[models]]
model = "hmm"
states = [4, 5]
"""
COMMANDS = {
    "fit": ["fit", "stick-breaking-hmm", "data", "--method", "gibbs", "--draws", "100"],
    "sweep": ["sweep", "spec.toml"],
}


def start(folder, arguments):
    command = [sys.executable, "-m", "sonorant", *arguments, "--out", "out"]
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, "--checkpoint-seconds", "0.05"], cwd=folder, **options)


def finish(folder, arguments):
    """Every number of the result, and whether any earlier work was used."""
    had_work = any(folder.glob("out/scores/*.json"))
    process = start(folder, arguments)
    said = process.communicate()[1]
    assert process.returncode == 0, said
    results = {}
    for path in (folder / "out").glob("**/[!.]*"):
        if any(part.startswith(".") for part in path.relative_to(folder).parts):
            continue
        if path.suffix == ".npz":
            results |= {(path, name): array.tobytes() for name, array in np.load(path).items()}
        elif path.is_file():
            results[path] = path.read_bytes()
    shutil.rmtree(folder / "out")
    return results, had_work or "Resuming" in said or "already holds" in said


if __name__ == "__main__":
    trials, rng = int(sys.argv[1]) if sys.argv[1:] else 20, np.random.default_rng(0)
    header("command", "seconds", "stopped", "had saved work", "identical results")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "data").mkdir()
        (folder / "spec.toml").write_text(SPEC)
        for index, frames in enumerate(FIVE_STATES.sample(seed=0)[0]):
            np.save(folder / f"data/{index}.npy", frames)
        for name, arguments in COMMANDS.items():
            finish(folder, arguments)
            began = time.perf_counter()
            expected, _ = finish(folder, arguments)
            seconds, outcomes = time.perf_counter() - began, []
            for trial in range(trials):
                process = start(folder, arguments)
                time.sleep(rng.uniform(0.2, 1) * seconds)
                running = process.poll() is None
                process.send_signal(signal.SIGINT if trial % 4 == 3 else signal.SIGKILL)
                process.communicate()
                found, resumed = finish(folder, arguments)
                outcomes.append((running, resumed, found == expected))
            row(name, seconds, *(f"{count} of {trials}" for count in np.sum(outcomes, 0)))
