"""Whole commands, with an empty compilation cache and then again. Arguments pick rows by a word."""

import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from common import corpus, header, row, whole_process

from sonorant.data.formats.audio import read_audio
from sonorant.data.formats.writers import write_csv

# Each may use what those before it wrote.
COMMANDS = """
--help
demo --out demo
fit hmm 2k.csv --states 3 --out hmm
fit hmm 200k.csv --states 3 --out big
fit hmm 2000k.csv --states 3 --out huge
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
sweep sweep.toml --out swept
report hmm --out report.html
analyze 100-clips --out tracks
analyze 1000-clips --out tracks
analyze 1000-clips --pitch-only --out tracks
train 1000-clips.csv --out words
recognize words 100-clips.csv --single-word --out words.csv
recognize words 1000-clips.csv --single-word --out words.csv
align words 100-clips.csv --out grids
align words 1000-clips.csv --out grids
ivectors words 1000-clips.csv --out vectors.csv
enhance 6s.wav clean.wav
enhance 600s.wav clean.wav
resynthesize 6s.wav again.wav
resynthesize 600s.wav again.wav
train-inversion movements.csv --out mouth
invert mouth 6s.wav --out moved
invert mouth 600s.wav --out moved
articulate mouth movements --out spoken
repair-sensors movements --out repaired
spot word.wav 6s.wav --out matches.csv
spot word.wav 1000-clips --out matches.csv
separate 6s.wav --out parts
separate 600s.wav --out parts
train-separation 20-songs.csv --voice-channel right --out tracker
"""


def write_tables():
    rng = np.random.default_rng(1)
    path = np.cumsum(rng.random(2_000_000) < 0.05) % 3
    frames = 2 * rng.normal(size=(3, 4))[path] + rng.normal(size=(len(path), 4))
    for size in (2, 200, 2000):
        np.savetxt(
            f"{size}k.csv", frames[: 1000 * size], "%.5f", ",", header="a,b,c,d", comments=""
        )
    Path("sweep.toml").write_text(
        'inputs = "2k.csv"\n[[models]]\nmodel = "hmm"\nstates = [2, 3, 4]'
    )


def write_clips(recordings):
    clips = np.random.default_rng(1).permutation(sorted(recordings.glob("*.wav")))
    Path("word.wav").symlink_to(clips[0])
    for count in (100, 1000):
        folder, lines = Path(f"{count}-clips"), ["path,speaker,text"]
        folder.mkdir()
        for clip in clips[:count]:
            (folder / clip.name).symlink_to(clip)
            digit, speaker, _ = clip.stem.split("_")
            lines.append(f"{folder / clip.name},{speaker},{digit}")
        folder.with_suffix(".csv").write_text("\n".join(lines))


def write_speech(an4):
    speech = np.concatenate([read_audio(path)[0] for path in sorted(an4.rglob("*.flac"))[:300]])
    for seconds in (6, 600):
        soundfile.write(f"{seconds}s.wav", speech[: seconds * 16000], 16000)


def write_manifests(stem, mir):
    Path("movements").symlink_to(stem / "matfiles")
    files = sorted(stem.glob("matfiles/*.mat"))
    pairs = [(stem / "wavfiles" / f"{file.stem}.flac", file) for file in files]
    write_csv(Path("movements.csv"), ["path", "articulation"], pairs)
    write_csv(Path("20-songs.csv"), ["path"], zip(sorted((mir / "Wavfile").iterdir())[:20]))


def write_inputs(folder):
    fsdd, an4, stem, mir = (corpus(c).resolve() for c in ("fsdd", "an4", "stem_e2va", "mir1k"))
    os.chdir(folder)
    write_tables()
    write_clips(fsdd / "recordings")
    write_speech(an4)
    write_manifests(stem, mir)


if __name__ == "__main__":
    header("sonorant ...", "cold, s", "warm, s", "GB")
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(scratch)
        for line in COMMANDS.strip().splitlines():
            if sys.argv[1:] and not any(word in line for word in sys.argv[1:]):
                continue
            writes = line.split()[0] not in ("--help", "score", "compare")
            again = ["--overwrite"] if writes else []
            command = "-m", "sonorant", *shlex.split(line), *again
            with tempfile.TemporaryDirectory() as cache:
                cold = whole_process(*command, cache=cache)
                # A sweep would find its work done.
                shutil.rmtree("swept", ignore_errors=True)
                warm = whole_process(*command, cache=cache)
            row(f"`{line.split(' --out')[0]}`", cold.seconds, warm.seconds, cold.gigabytes)
