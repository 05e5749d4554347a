"""Spoken digits, takes 0-14, with each speaker held out in turn and whole-word models."""

import warnings

import numpy as np
from common import corpus, header, row

from sonorant.data.corpora import load_fsdd
from sonorant.speech.recognition import train, word_errors

ADAPTATIONS = ("none", "utterance", "speaker")

if __name__ == "__main__":
    warnings.filterwarnings("ignore", "With 5 speakers")
    digits = load_fsdd(corpus("fsdd")).where(lambda u: int(u.name.split("_")[2]) < 15).analyzed()
    header("held out", *(f"adapt {adapt}" for adapt in ADAPTATIONS))
    shares = []
    for speaker in sorted({utterance.speaker for utterance in digits}):
        recognizer = train(digits.where(lambda u, held=speaker: u.speaker != held))
        test = digits.where(lambda u, held=speaker: u.speaker == held)
        texts = (recognizer.recognize(test, single_word=True, adapt=a) for a in ADAPTATIONS)
        shares.append([1 - word_errors(test, found).rate for found in texts])
        row(speaker, *(f"{share:.1%}" for share in shares[-1]))
    row("all", *(f"{share:.1%}" for share in np.mean(shares, 0)))
