"""Speech structure: `invariance`, `warping` on FSDD, `talkers` and `imitation` on Hillenbrand's
vowels, and `speed`. Pictures go to the current folder.
"""

import sys
import time
import warnings
from dataclasses import replace

import numpy as np
from common import corpus, header, row
from matplotlib.figure import Figure

from sonorant.data import AudioFeatures
from sonorant.data.corpora import load_fsdd
from sonorant.data.formats.audio import read_audio
from sonorant.data.labels import Label
from sonorant.plots import structure as plots
from sonorant.speech import structure
from sonorant.speech.recognition import Manifest, Utterance, train
from sonorant.speech.structure.extraction import FEATURES

ALPHAS = np.linspace(-0.4, 0.4, 9).round(1)


def digits(takes):
    return load_fsdd(corpus("fsdd")).where(lambda u: int(u.name.split("_")[2]) in takes)


def warped(manifest, alpha, *kinds):
    """The manifest with each kind of features, taken from the same warped audio."""
    signals = [structure.warp_audio(read_audio(u.file)[0][:, 0], 8000, alpha) for u in manifest]
    pairs = list(zip(manifest, signals, strict=True))
    return [
        Manifest(
            tuple(replace(u, frames=kind(s, 8000)) for u, s in pairs), replace(kind, rate=8000)
        )
        for kind in kinds
    ]


def accuracy(recognizer, test, **settings):
    return (
        1 - recognizer.errors(test, recognizer.recognize(test, single_word=True, **settings)).rate
    )


def invariance():
    rng, changes = np.random.default_rng(0), []
    for utterance in digits([0]).analyzed(FEATURES):
        frames = utterance.frames[:, 1:].astype(float)
        moved = frames @ rng.normal(size=(12, 12)) + 10 * rng.normal(size=12)
        before, after = (structure.find_events(own).vector() for own in (frames, moved))
        changes.append(abs(after / before - 1).max())
    header("utterances", "median of the largest relative change", "worst")
    row(len(changes), f"{np.median(changes):.1e}", f"{max(changes):.1e}")


def warping():
    """Takes 5-19 train, and 0-4 test. The settings were chosen on takes 47-49."""
    training, test = digits(range(5, 20)), digits(range(5))
    structures = {w: train(training, model="structure", width=w) for w in (1, 2, 4, 12)}
    bare = train(training, model="structure", energy=False)
    centered, hmm = train(training, normalize="utterance", rank=0), train(training)
    results = {}
    for alpha in ALPHAS:
        usual, fine = warped(test, alpha, AudioFeatures(), FEATURES)
        matched = train(*warped(training, alpha, AudioFeatures()), normalize="utterance", rank=0)
        found = {f"structure, width {w}": accuracy(own, fine) for w, own in structures.items()} | {
            "structure, width 2, no energy": accuracy(bare, fine),
            "word HMM, utterance's mean removed": accuracy(centered, usual, adapt="none"),
            "word HMM, speaker normalised": accuracy(hmm, usual, adapt="none"),
            "supervector HMM, adapted to the speaker": accuracy(hmm, usual, adapt="speaker"),
            "word HMM, retrained at each warp": accuracy(matched, usual, adapt="none"),
        }
        for name, share in found.items():
            results.setdefault(name, []).append(share)
    header("% right at warp", *ALPHAS)
    for name, shares in results.items():
        row(name, *(f"{100 * share:.1f}" for share in shares))
    figure = Figure((9, 4), layout="constrained")
    plots.accuracy_under_warping(figure.subplots(), ALPHAS, results)
    figure.savefig("warping.png", dpi=90)


def vowels():
    """Each talker's twelve vowels, between the corpus's own marks."""
    folder = corpus("hillenbrand")
    lines = map(str.split, (folder / "timedata.dat").read_text().splitlines()[6:])
    spans = {line[0]: (float(line[1]) / 1000, float(line[2]) / 1000) for line in lines if line}
    files = sorted(folder.glob("*/*.flac"))
    manifest = Manifest(tuple(Utterance(file.stem, file, file.stem[:3]) for file in files))
    labels = [[Label(*spans[file.stem], file.stem[3:])] for file in files]
    return structure.phone_events(manifest, labels=labels)


def talkers():
    from sklearn.metrics import adjusted_rand_score, silhouette_score

    events = vowels()
    men = np.array([name[0] == "m" for name in events])
    choices = {
        "plain": {"structural": False},
        "structural": {},
        "structural, normalised": {"normalize": True},
        "structural, width 2": {"width": 2},
        "structural, width 2, normalised": {"width": 2, "normalize": True},
    }
    print(f"{men.sum()} men and {(~men).sum()} women")
    header(
        "distance", "two clusters match sex", "adjusted Rand", "nearest is same sex", "silhouette"
    )
    figure = Figure((12, 4), layout="constrained")
    panels = iter(figure.subplots(1, 3))
    for name, settings in choices.items():
        tree = structure.cluster_speakers(events, **settings)
        groups = np.array([*tree.groups(2).values()])
        match, nearest = np.mean(groups == men), tree.distances.argsort(1)[:, 1]
        shares = (f"{s:.0%}" for s in (max(match, 1 - match), np.mean(men[nearest] == men)))
        silhouette = silhouette_score(tree.distances, men, metric="precomputed")
        row(
            name,
            next(shares),
            f"{adjusted_rand_score(men, groups):.2f}",
            *shares,
            f"{silhouette:.2f}",
        )
        if axes := next(panels, None):
            plots.speaker_map(axes, tree, {s: "man" if s[0] == "m" else "woman" for s in events})
            axes.set_title(name)
    figure.savefig("talkers.png", dpi=80)


def imitation(pairs=slice(8, None)):
    """A woman imitates a man from six of her vowels. The first 8 pairs chose the settings."""
    events, known = vowels(), ["iy", "ae", "ah", "uw", "er", "ih"]
    men, women = ([own for name, own in events.items() if name[0] == sex] for sex in "mw")
    errors = []
    for man, woman in list(zip(men, women, strict=False))[pairs]:
        found = structure.imitate(man, woman.only(known))
        hidden = [name for name in woman.names if name not in known]
        gaps = (g.only(hidden).means - woman.only(hidden).means for g in (man, *found[1::-1]))
        errors.append([np.linalg.norm(gap, axis=1).mean() for gap in gaps])
    header("pairs", "copy the man", "affine map", "structure")
    row(len(errors), *map(float, np.mean(errors, 0)))


def speed():
    training, test = digits(range(5, 20)), digits(range(5))
    began = time.perf_counter()
    recognizer = train(training, model="structure")
    trained = time.perf_counter()
    recognizer.recognize(test)
    header("seconds to train on 900 words", "seconds to recognise 300")
    row(trained - began, time.perf_counter() - trained)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "With 6 speakers")
    parts = {part.__name__: part for part in (invariance, warping, talkers, imitation, speed)}
    for name in sys.argv[1:] or list(parts)[:-1]:
        parts[name]()
