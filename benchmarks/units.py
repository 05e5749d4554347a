"""The phone loop against reference phones. Pass `accuracy`, `seeds`, `time` or `pretrained`.

Settings were chosen on cmu_arctic and on every other speaker of timit_sample, from the first.
`pretrained` takes the folder that examples/pretrained_units.py made from timit_sample/corpus.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from common import corpus, header, row, whole_process

import sonorant
from sonorant.models import PhoneLoop
from sonorant.speech.units import agreement, reference_labels

COLUMNS = "units", "phone NMI", "speaker NMI", "boundary F", "segments a phone"
AUDIO = {"timit_sample": "corpus", "mboshi": "audio"}


def report(title, name, data, states):
    labels = reference_labels(corpus(name) / "labels", data)
    parts = {title: labels}
    if name == "timit_sample":
        other = [
            own if group % 2 else None for own, group in zip(labels, data.group_index, strict=True)
        ]
        parts[f"{title}, speakers not tuned on"] = other
    for part, own in parts.items():
        found = agreement(data, states, own)
        figures = found.phone_nmi, found.speaker_nmi, found.boundary_f, found.segments_per_phone
        row(part, found.units, *figures)


def accuracy(seeds=(0,)):
    header("corpus", *COLUMNS)
    for name, folder in AUDIO.items():
        data = sonorant.load(corpus(name) / folder, groups="folder")
        for seed in seeds:
            report(
                f"{name}, seed {seed}",
                name,
                data,
                sonorant.fit(PhoneLoop(), data, seed=seed).states(),
            )


def time():
    """The larger corpus is ten copies of the first, under the same three speakers."""
    header("mboshi, whole command, cold", "seconds", "GB")
    with tempfile.TemporaryDirectory() as scratch:
        for copies in (1, 10):
            folder = Path(scratch, str(copies))
            for path in (corpus("mboshi") / "audio").glob("*/*"):
                (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
                for copy in range(copies):
                    (folder / path.parent.name / f"{copy}-{path.name}").symlink_to(path.resolve())
            command = "fit", "phone-loop", folder, "--groups", "folder", "--out", f"{folder}-run"
            row(f"{32 * copies} minutes", *whole_process("-m", "sonorant", *command))


def pretrained(folder):
    from sklearn.cluster import KMeans

    header("wav2vec2, timit_sample", *COLUMNS)
    data = sonorant.load(folder, frame_rate=50, groups="folder")
    fit = sonorant.fit(PhoneLoop(), data)
    report("phone loop", "timit_sample", data, fit.states())
    for title, frames in ("k-means", data), ("k-means, after our front end", fit.data):
        found = KMeans(fit.states_used, random_state=0).fit_predict(np.vstack(frames.sequences))
        report(title, "timit_sample", data, np.split(found, data.lengths.cumsum()[:-1]))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    name, *arguments = sys.argv[1:] or ["accuracy"]
    parts = {"accuracy": accuracy, "seeds": lambda: accuracy(range(5)), "time": time}
    (parts | {"pretrained": pretrained})[name](*arguments)
