"""CMU ARCTIC slt, a0001-a0200 to train and the last 50 to test: `accuracy` and `speed`.

Settings were chosen by training on the first 160 and scoring the next 40. Silence is a class, but
is not counted in any figure.
"""

import contextlib
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import corpus, header, row, whole_process

import sonorant
from sonorant.data import AudioFeatures
from sonorant.data.labels import phone_name
from sonorant.inference.fitting import make_job, run_all
from sonorant.inference.jobs import sharing_programs
from sonorant.inference.resources import Resources
from sonorant.models import GaussianHMM, GaussianMixture
from sonorant.speech.recognition import Manifest, Utterance, train
from sonorant.speech.recognition.ldm.recognizer import with_phones_as_words

MODELS = {
    "factor analyser": {"dynamics": "none", "regions": 1},
    "LDM": {"regions": 1},
    "factor analyser with regions": {"dynamics": "none"},
    "LDM with regions, state reset": {},
    "LDM with regions, state passed": {"dynamics": "pass"},
}
# Each model's penalty, and the HMM's language weight too, are the best on the 40 with MFCCs.
PENALTIES = dict(zip(MODELS, (0, -6, 0, -12, -6), strict=True))
HMM_DECODING = {"lm_weight": 3, "word_penalty": 6, "adapt": "none"}


def split(count=200, end=250):
    folder = corpus("cmu_arctic") / "slt"
    files = sorted(folder.glob("wav/*.flac"))
    all_ = [Utterance(str(f), f, "slt", labels=folder / "lab" / f"{f.stem}.lab") for f in files]
    return Manifest(tuple(all_[:count])), Manifest(tuple(all_[count:end]))


def tokens(manifest):
    """The name and frames of every labelled interval, less its utterance's mean cepstrum."""
    for index, labels in enumerate(manifest.read_labels()):
        frames = manifest.utterances[index].frames.copy()
        frames[:, :13] -= frames[:, :13].mean(0)
        for label, (start, end) in zip(labels, manifest.frame_edges(index, labels), strict=True):
            start = min(start, len(frames) - 1)
            yield phone_name(label.text), frames[start : max(end, start + 1)]


def classify_by_hmm(training, test, components):
    """A three-state HMM for each phone, fitted to the same intervals as the segment models."""
    examples = {}
    for name, frames in tokens(training):
        examples.setdefault(name, []).append(frames)
    model = GaussianHMM(3, GaussianMixture(components), "left-to-right")
    # Every phone's prior takes its scale from a sample of them all.
    sample = [frames for own in examples.values() for frames in own[::5]]
    job = make_job(model, sample, None, 0, max_iterations=15, restarts=1)
    jobs = sharing_programs([replace(job, data=sonorant.load(own)) for own in examples.values()])
    unknown = sonorant.load([frames for _, frames in tokens(test)])
    fits = run_all(jobs, Resources(), lambda _, work: work())
    scores = [fit.score(unknown) + 3 * np.log(len(fit.data)) for fit in fits]
    return np.array([*examples])[np.argmax(scores, 0)]


def gain(new, old, owners):
    """The difference in points, with a 95% interval from resampling utterances."""
    changes, sizes = np.bincount(owners, 1.0 * new - old), np.bincount(owners)
    picks = np.random.default_rng(0).integers(len(sizes), size=(10_000, len(sizes)))
    low, high = np.quantile(100 * changes[picks].sum(1) / sizes[picks].sum(1), [0.025, 0.975])
    return f"{100 * changes.sum() / sizes.sum():+.1f} ({low:+.1f} to {high:+.1f})"


def accuracy():
    for features in (AudioFeatures("plp", deltas=0), AudioFeatures()):
        training, test = (part.analyzed(features) for part in split())
        labels = test.read_labels()
        truth = np.array([phone_name(label.text) for own in labels for label in own])
        spoken = truth != ""
        owners, right = np.repeat(range(len(labels)), [*map(len, labels)])[spoken], {}
        title = f"{len(features.columns)} {features.kind}, {spoken.sum()} phones"
        header(title, "parameters", "classification", "recognition")
        for name, settings in MODELS.items():
            model = train(training, model="ldm", **settings)
            found = np.array([label.text for own in model.classify(test) for label in own])
            right[name] = (found == truth)[spoken]
            errors = model.errors(test, model.recognize(test, word_penalty=PENALTIES[name]))
            row(name, model.num_parameters, f"{right[name].mean():.1%}", f"{1 - errors.rate:.1%}")
            if name == "LDM":
                budget = model.num_parameters
        per_component = 3 * 41 * (2 * len(features.columns) + 1)
        training, test = (with_phones_as_words(part, None) for part in (training, test))
        lexicon = {phone: ((phone,),) for u in training for phone in u.words}
        for size in (round(count / per_component) for count in (budget, model.num_parameters)):
            hmm = train(training, lexicon, components=size, rank=0, context_count=0)
            errors = hmm.errors(test, hmm.recognize(test, **HMM_DECODING))
            share = (classify_by_hmm(training, test, size) == truth)[spoken].mean()
            row(
                f"HMM, 3 states of {size}",
                size * per_component,
                f"{share:.1%}",
                f"{1 - errors.rate:.1%}",
            )
        plain, moving, cut, reset, _ = right.values()
        print(f"\nDynamics add {gain(moving, plain, owners)} in classification,")
        print(f"or {gain(reset, cut, owners)} with regions.")
        print(f"Regions add {gain(reset, moving, owners)}.")


def speed():
    """Whole commands from an empty compilation cache."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, parts = Path(scratch), split()
        for name, part in zip(("train", "test"), parts, strict=True):
            lines = (f"{u.file.absolute()},{u.labels.absolute()}\n" for u in part)
            (folder / f"{name}.csv").write_text("path,labels\n" + "".join(lines))
        recognize = "recognize run test.csv --out out.csv --overwrite"
        commands = {
            "train": ("train train.csv --model ldm --out run", parts[0]),
            "recognize, cold": (recognize, parts[1]),
            "recognize, compilation cached": (recognize, parts[1]),
        }
        header("whole command", "seconds", "times real time")
        for name, (command, part) in commands.items():
            with contextlib.chdir(folder):
                arguments = "-m", "sonorant", *command.split()
                seconds = whole_process(*arguments, cache=str(folder / "cache")).seconds
            row(name, seconds, sum(u.seconds for u in part.analyzed()) / seconds)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in sys.argv[1:] or ["accuracy"]:
        {"accuracy": accuracy, "speed": speed}[part]()
