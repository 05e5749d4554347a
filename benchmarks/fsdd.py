"""Spoken digits, with each speaker held out in turn and whole-word models.

python benchmarks/fsdd.py               takes 0-14
python benchmarks/fsdd.py development   takes 15-29, on which settings were chosen
"""

import sys
import warnings
from dataclasses import replace

import numpy as np
from common import corpus, header, row

from sonorant.data.corpora import load_fsdd
from sonorant.data.formats.audio import read_audio
from sonorant.speech.recognition import train, word_errors

ADAPTATIONS = ("none", "utterance", "speaker")
RATE, TAPS = 8000, 128


def through_channels(manifest, rng):
    """Each recording through a filter of its own, whose gain is four cosines of about 6 dB."""
    waves = np.cos(np.outer(np.linspace(0, np.pi, TAPS // 2 + 1), np.arange(1, 5)))

    def filtered(utterance):
        response = np.fft.fftshift(np.fft.irfft(10 ** (waves @ rng.normal(0, 6, 4) / 20)))
        signal = np.convolve(read_audio(utterance.file)[0][:, 0], response, "same")
        return utterance.hearing(signal, manifest.features, RATE)

    return replace(manifest, utterances=tuple(map(filtered, manifest)))


def load(takes):
    digits = load_fsdd(corpus("fsdd")).where(lambda u: int(u.name.split("_")[2]) in takes)
    return digits.analyzed(detailed=True)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "With 5 speakers")
    digits = load(range(15, 30) if sys.argv[1:] == ["development"] else range(15))
    tests = {"": digits, "varied channels, ": through_channels(digits, np.random.default_rng(0))}
    header("held out", *(f"{name}adapt {adapt}" for name in tests for adapt in ADAPTATIONS))
    shares = []
    for speaker in sorted({utterance.speaker for utterance in digits}):
        recognizer = train(digits.where(lambda u, held=speaker: u.speaker != held))
        shares.append([])
        for whole in tests.values():
            test = whole.where(lambda u, held=speaker: u.speaker == held)
            texts = (recognizer.recognize(test, single_word=True, adapt=a) for a in ADAPTATIONS)
            shares[-1] += [1 - word_errors(test, found).rate for found in texts]
        row(speaker, *(f"{share:.1%}" for share in shares[-1]))
    row("all", *(f"{share:.1%}" for share in np.mean(shares, 0)))
