"""What silence, room noise and gain around AN4's recordings do to word error and word edges.

python benchmarks/silence.py               on the test set
python benchmarks/silence.py development   on a fifth of the training speakers
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import soundfile
from common import corpus, header, row
from scipy.signal import lfilter

from sonorant.data.corpora import load_an4
from sonorant.speech.recognition import Manifest, train, word_errors

RATE = 16000
RNG = np.random.default_rng(0)


def zeros(signal, count):
    return np.zeros(count)


def room(signal, count):
    """Noise with the spectrum of the recording's quietest tenth of a second."""
    pieces = signal[: len(signal) // 1600 * 1600].reshape(-1, 1600)
    quiet = pieces[pieces.var(1).argmin()]
    taps = (quiet - quiet.mean()) * np.hanning(1600)
    noise = np.convolve(RNG.normal(size=count + 1599), taps, "valid")
    return quiet.mean() + noise * quiet.std() / noise.std()


def below_speech(decibels, pole):
    def noise(signal, count):
        values = lfilter([1], [1, -pole], RNG.normal(size=count))
        return values / values.std() * signal.std() * 10 ** (-decibels / 20)

    return noise


CONDITIONS = [
    *(("zeros", zeros, seconds, 1) for seconds in (0.25, 1, 5)),
    *(("its own room noise", room, seconds, 1) for seconds in (0.25, 1, 5)),
    *(("white noise 40 dB down", below_speech(40, 0), seconds, 1) for seconds in (0.25, 3)),
    ("white noise 25 dB down", below_speech(25, 0), 3, 1),
    ("rumble 20 dB down", below_speech(20, 0.95), 3, 1),
    ("a gain of -30 dB", zeros, 0, 0.03),
]


def changed(manifest, folder, padding, seconds, gain):
    utterances = []
    for index, utterance in enumerate(manifest):
        signal, count = soundfile.read(utterance.file)[0], round(seconds * RATE)
        whole = gain * np.r_[padding(signal, count), signal, padding(signal, count)]
        soundfile.write(folder / f"{index}.wav", whole, RATE, "FLOAT")
        utterances.append(replace(utterance, file=folder / f"{index}.wav"))
    return Manifest(tuple(utterances))


def measure(recognizer, manifest, seconds=0):
    manifest = manifest.analyzed(recognizer.features)
    words = (word for found in recognizer.align(manifest) for word in found.words)
    edges = np.ravel([word[:2] for word in words if word[2]]) - seconds
    return word_errors(manifest, recognizer.recognize(manifest)).rate, edges


if __name__ == "__main__":
    an4 = load_an4(corpus("an4"))
    training, test = an4.train, an4.test
    if sys.argv[1:] == ["development"]:
        held = sorted({utterance.speaker for utterance in training})[::5]
        test = training.where(lambda utterance: utterance.speaker in held)
        training = training.where(lambda utterance: utterance.speaker not in held)
    recognizer = train(training, an4.lexicon)
    error, edges = measure(recognizer, test)
    header("at each end", "seconds", "word error", "mean shift of edges, ms", "within 30 ms")
    row("nothing", 0, f"{error:.2%}", "", "")
    with tempfile.TemporaryDirectory() as folder:
        for name, padding, seconds, gain in CONDITIONS:
            manifest = changed(test, Path(folder), padding, seconds, gain)
            error, moved = measure(recognizer, manifest, seconds)
            shifts = 1000 * abs(moved - edges)
            row(
                name,
                seconds,
                f"{error:.2%}",
                f"{shifts.mean():.1f}",
                f"{np.mean(shifts < 30.5):.1%}",
            )
