"""The acoustic tube's speed beside its peers (--pyin adds one), or with --hour its memory."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
import soxr
import speech
from common import corpus, header, race, row
from speech import RATE

from sonorant.speech.analysis import analyze


def speed(name, audio):
    seconds = sum(map(len, audio)) / RATE
    contenders = {
        "sonorant, pitch only": lambda: len(analyze(audio, RATE, pitch_only=True)),
        "sonorant, pitch only, a call per file": lambda: [
            len(analyze(samples, RATE, pitch_only=True)) for samples in audio
        ],
        "Praat": lambda: list(map(speech.praat, audio)),
        "SwiftF0": lambda: list(map(speech.swift, audio)),
    }
    header(f"{name}, {seconds:.0f} s, warm", "times real time")
    for label, milliseconds in zip(contenders, race(*contenders.values()), strict=True):
        row(label, 1000 * seconds / milliseconds)
    if "--pyin" in sys.argv:
        row("pYIN, one file", 1000 * len(audio[0]) / RATE / race(lambda: speech.pyin(audio[0]))[0])
    row("sonorant, full", 1000 * seconds / race(lambda: len(analyze(audio, RATE)), rounds=3)[0])


def hour(audio):
    """The command line on stereo at 48 kHz."""
    once = np.tile(soxr.resample(np.concatenate(audio), RATE, 48000)[:, None], 2)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "hour.wav"
        with soundfile.SoundFile(path, "w", 48000, 2) as file:
            while file.frames < 3600 * 48000:
                file.write(once[: 3600 * 48000 - file.frames])
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "sonorant", "analyze", path, "--out", folder], check=True
        )
    header("an hour, full analysis", "seconds", "peak memory, GB")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    row("sonorant analyze", time.perf_counter() - began, peak)


if __name__ == "__main__":
    recordings = [speech.read(path) for path in sorted(corpus("fda").glob("*.wav"))]
    if "--hour" in sys.argv:
        sys.exit(hour(recordings))
    speed("fda", recordings)
    speed("an4", [speech.read(path) for path in sorted(corpus("an4").rglob("*.flac"))[::30]])
