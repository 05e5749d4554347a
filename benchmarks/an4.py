"""Word error and speaker identification on AN4.

python benchmarks/an4.py best          the default recogniser on the test set, and its i-vectors
python benchmarks/an4.py methods       the ways to adapt, on the test set
python benchmarks/an4.py folds         adapting to one utterance, in cross-validation
python benchmarks/an4.py development   the quarter of the training speakers that chose the settings
"""

import itertools
import sys
import warnings
from collections import defaultdict

import jiwer
import numpy as np
from common import corpus, header, row

from sonorant.data.corpora import load_an4
from sonorant.speech.recognition import train, word_errors
from sonorant.speech.recognition.scoring import errors_removed
from sonorant.speech.recognition.settings import METHODS

BASELINE = {"none": {"adapt": "none"}}
ADAPTATIONS = BASELINE | {adapt: {"adapt": adapt} for adapt in ("utterance", "speaker")}


def by_speaker(manifest, counts):
    return np.array([counts[members].sum() for members in manifest.groups("speaker")])


def with_interval(baseline, errors):
    return "{:.0%} ({:.0%} to {:.0%})".format(*errors_removed(baseline, errors))


def compare(an4, tests, systems):
    """Print each system's word error, and the share of the baseline's errors that it removes."""
    errors, words = defaultdict(list), 0
    for recognizer, test in tests:
        words += sum(len(utterance.words) for utterance in test)
        for name, settings in systems.items():
            texts = recognizer.recognize(test, **{"lm": an4.language_model} | settings)
            errors[name] += list(by_speaker(test, word_errors(test, texts).errors))
    header("adaptation", f"word error of {words}", "errors removed")
    for name, counts in errors.items():
        removed = with_interval(np.array(errors["none"]), np.array(counts))
        row(name, f"{sum(counts) / words:.2%}", removed * (name != "none"))


def held_out(an4, fold, folds, **settings):
    """A recogniser, and the training speakers whom it has not heard."""
    held = sorted({utterance.speaker for utterance in an4.train})[fold::folds]
    recognizer = train(an4.train.where(lambda u: u.speaker not in held), an4.lexicon, **settings)
    return recognizer, an4.train.where(lambda u: u.speaker in held)


def methods(an4):
    systems = {
        f"per {adapt}: {method}": {"adapt": adapt, "method": method}
        for adapt in ("speaker", "utterance")
        for method in METHODS
    }
    compare(an4, [(train(an4.train, an4.lexicon), an4.test)], BASELINE | systems)


def folds(an4):
    """Each utterance is normalised alone, so that nothing else of its speaker is used."""
    tests = (held_out(an4, fold, 2, normalize="utterance") for fold in range(2))
    compare(an4, tests, BASELINE | {"utterance": {"adapt": "utterance"}})


def development(an4):
    compare(an4, [held_out(an4, 0, 4)], ADAPTATIONS)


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


def confidence(recognizer, an4):
    rated = []
    for utterance, words in zip(
        an4.test, recognizer.words(an4.test, lm=an4.language_model), strict=True
    ):
        heard = " ".join(word.text for word in words).lower()
        for part in jiwer.process_words(" ".join(utterance.words).lower(), heard).alignments[0]:
            own = words[part.hyp_start_idx : part.hyp_end_idx]
            rated += [(word.confidence, part.type == "equal") for word in own]
    header("confidence", "words", "mean confidence", "right")
    for low, high in itertools.pairwise([0, 0.7, 0.9, 0.99, 1]):
        own = [pair for pair in rated if low < pair[0] <= high]
        row(f"{low} to {high}", len(own), *(f"{share:.1%}" for share in np.mean(own, 0)))


def best(an4):
    recognizer = train(an4.train, an4.lexicon)
    print(recognizer)
    systems = ADAPTATIONS | {"speaker, with the training bigram": {"lm": None}}
    compare(an4, [(recognizer, an4.test)], systems)
    confidence(recognizer, an4)
    header("speakers", "utterances", "identified from one utterance")
    share = identify(recognizer, an4.test)
    row(len(an4.test.groups("speaker")), len(an4.test), f"{share:.1%}")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "In the language model")
    jobs = {"best": best, "methods": methods, "folds": folds, "development": development}
    if len(sys.argv) != 2 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    an4 = load_an4(corpus("an4"))
    jobs[sys.argv[1]](
        an4._replace(train=an4.train.analyzed(detailed=True), test=an4.test.analyzed())
    )
