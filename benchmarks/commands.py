"""Whole commands, with an empty compilation cache and then again. Arguments pick rows by a word."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import corpus, header, row, whole_process

# Each may use what those before it wrote.
COMMANDS = """
--help
demo --out demo
fit hmm 2k.csv --states 3 --out hmm
fit hmm 200k.csv --states 3 --out big
fit hmm 2k.csv --states 3 --method gibbs --out gibbs
fit hmm 2k.csv --states 3 --method nuts --out nuts
fit stick-breaking-hmm 2k.csv --out sticks
fit lds 2k.csv --state-dim 2 --out lds
fit slds 2k.csv --states 3 --state-dim 2 --out slds
fit hmm 100-clips --states 8 --emission diagonal --out few
fit hmm 1000-clips --states 8 --emission diagonal --out many
score hmm 2k.csv
segment hmm 200k.csv --out states.csv
segment many 1000-clips --out states.csv
compare hmm sticks
report hmm --out report.html
analyze 100-clips --out tracks
analyze 1000-clips --out tracks
analyze 1000-clips --pitch-only --out tracks
train 1000-clips.csv --out words
recognize words 100-clips.csv --single-word --out words.csv
recognize words 1000-clips.csv --single-word --out words.csv
"""


def write_inputs(recordings):
    rng = np.random.default_rng(1)
    path = np.cumsum(rng.random(200_000) < 0.05) % 3
    frames = 2 * rng.normal(size=(3, 4))[path] + rng.normal(size=(len(path), 4))
    for name, count in ("2k.csv", 2000), ("200k.csv", 200_000):
        np.savetxt(name, frames[:count], "%.5f", ",", header="a,b,c,d", comments="")
    clips = rng.permutation(sorted(recordings.glob("*.wav")))
    for count in (100, 1000):
        folder, lines = Path(f"{count}-clips"), ["path,speaker,text"]
        folder.mkdir()
        for clip in clips[:count]:
            (folder / clip.name).symlink_to(clip)
            digit, speaker, _ = clip.stem.split("_")
            lines.append(f"{folder / clip.name},{speaker},{digit}")
        folder.with_suffix(".csv").write_text("\n".join(lines))


if __name__ == "__main__":
    recordings = corpus("fsdd").resolve() / "recordings"
    header("sonorant ...", "cold, s", "warm, s", "GB", "programs")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_inputs(recordings)
        for line in COMMANDS.strip().splitlines():
            if sys.argv[1:] and not any(word in line for word in sys.argv[1:]):
                continue
            again = ["--overwrite"] * ("--out" in line and "demo" not in line)
            command = "-m", "sonorant", *shlex.split(line), *again
            with tempfile.TemporaryDirectory() as cache:
                cold, warm = (whole_process(*command, cache=cache) for _ in range(2))
                programs = len(list(Path(cache).iterdir()))
            row(
                f"`{line.split(' --out')[0]}`", cold.seconds, warm.seconds, cold.gigabytes, programs
            )
