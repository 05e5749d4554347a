"""Word error and speaker identification on AN4.

python benchmarks/an4.py table     Ou & Luo's table: monophones, on the test set
python benchmarks/an4.py folds     its rows per utterance, cross-validated over training speakers
python benchmarks/an4.py best      the default recogniser on the test set, and its i-vectors
"""

import sys
import warnings
from collections import defaultdict

import numpy as np
from common import corpus, header, row

from sonorant.data.corpora import load_an4
from sonorant.speech.recognition import Training, train, word_errors
from sonorant.speech.recognition.scoring import errors_removed
from sonorant.speech.recognition.training import train_sizes

SIZES = (1, 2, 4)
FOLDS = 2
METHODS = {"MLLR": "mllr", "MAP": "map", "MLLR+EV": "eigenvoice", "EM+EV": "supervector"}
# The baselines get no residual, so neither does the model that they are compared with.
SYSTEMS = {"baseline": {"adapt": "none"}} | {
    f"per {adapt}: {name}": {"adapt": adapt, "method": method, "residual_strength": np.inf}
    for adapt in ("speaker", "utterance")
    for name, method in METHODS.items()
}


def by_speaker(manifest, counts):
    return np.array([counts[members].sum() for members in manifest.groups("speaker")])


def with_interval(baseline, errors):
    return "{:.0%} ({:.0%} to {:.0%})".format(*errors_removed(baseline, errors))


def compare(an4, splits, systems):
    """Print each system's word error, and the share of the baseline's errors that it removes."""
    errors, words = defaultdict(list), 0
    for training, test in splits:
        words += sum(len(utterance.words) for utterance in test)
        recognizers = train_sizes(training, an4.lexicon, Training(context_count=0), SIZES)
        for size, recognizer in zip(SIZES, recognizers, strict=True):
            for name, settings in systems.items():
                texts = recognizer.recognize(test, lm=an4.language_model, **settings)
                errors[name, size] += list(by_speaker(test, word_errors(test, texts).errors))
    errors = {key: np.array(counts) for key, counts in errors.items()}
    header(
        f"{words} words", *(c for size in SIZES for c in (f"{size} per state", "errors removed"))
    )
    for name in systems:
        cells = [
            f"{errors[name, size].sum() / words:.2%} | "
            + with_interval(errors["baseline", size], errors[name, size]) * (name != "baseline")
            for size in SIZES
        ]
        row(name, *cells)
    header("EM+EV per utterance removes, of the errors of", *SIZES)
    for name in list(METHODS)[:-1]:
        pairs = ([errors[f"per utterance: {n}", size] for n in (name, "EM+EV")] for size in SIZES)
        row(name, *(with_interval(*pair) for pair in pairs))


def table(an4):
    compare(an4, [(an4.train, an4.test)], SYSTEMS)


def folds(an4):
    speakers = sorted({utterance.speaker for utterance in an4.train})
    fold = {speaker: index % FOLDS for index, speaker in enumerate(speakers)}

    def split(held):
        return [an4.train.where(lambda u, t=t: (fold[u.speaker] == held) == t) for t in (0, 1)]

    systems = {name: settings for name, settings in SYSTEMS.items() if "speaker" not in name}
    compare(an4, map(split, range(FOLDS)), systems)


def identify(recognizer, manifest):
    """Each utterance against every speaker's other utterances, by the cosine of i-vectors."""
    vectors = recognizer.ivectors(manifest).means
    vectors = vectors - vectors.mean(0)
    variances, directions = np.linalg.eigh(np.cov(vectors.T))
    vectors = vectors @ directions / np.sqrt(variances)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    speakers = np.unique([utterance.speaker for utterance in manifest], return_inverse=True)[1]
    own = np.eye(speakers.max() + 1)[speakers]
    enrolled = (own.T @ vectors)[None] - own[..., None] * vectors[:, None]
    cosines = np.einsum("usr,ur->us", enrolled, vectors) / np.linalg.norm(enrolled, axis=2)
    return np.mean(cosines.argmax(1) == speakers)


def best(an4):
    recognizer = train(an4.train, an4.lexicon)
    print(recognizer)
    header("adaptation", "an4.lm", "training bigram")
    for adapt in ("none", "utterance", "speaker"):
        texts = (
            recognizer.recognize(an4.test, lm=lm, adapt=adapt) for lm in (an4.language_model, None)
        )
        row(adapt, *(f"{word_errors(an4.test, found).rate:.2%}" for found in texts))
    header("speakers", "utterances", "identified from one utterance")
    for manifest in (an4.test, an4.train):
        share = identify(recognizer, manifest)
        row(len(manifest.groups("speaker")), len(manifest), f"{share:.1%}")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "In the language model")
    jobs = {"table": table, "folds": folds, "best": best}
    if len(sys.argv) != 2 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    an4 = load_an4(corpus("an4"))
    jobs[sys.argv[1]](an4._replace(train=an4.train.analyzed(), test=an4.test.analyzed()))
