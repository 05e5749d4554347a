"""Inversion, repair, fill-in, the map game, word spotting and speakers.

Usage: articulation.py [PART...] [--development]

`stem_e2va` trains on texts 1-12 and tests on 13-16. `--development` uses 1-9 and 10-12, and the
first half of `fsdd`'s takes; settings were chosen there. `speed` times the two commands.
"""

import itertools
import runpy
import sys
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from common import corpus, header, row, whole_process
from scipy.ndimage import gaussian_filter1d

import sonorant
from sonorant.data.features import AudioFeatures
from sonorant.data.formats.audio import read_audio
from sonorant.data.formats.writers import write_csv
from sonorant.models import Lattice
from sonorant.speech import articulation
from sonorant.speech.articulation import Accuracy, read_articulation
from sonorant.speech.articulation.corpus import cepstra_of, recordings_of

DEVELOPMENT = "--development" in sys.argv
TRAIN, TEST = (range(1, 10), range(10, 13)) if DEVELOPMENT else (range(1, 13), range(13, 17))
SENSORS = ("upper_lip", "lower_lip", "tongue_root", "tongue_middle", "tongue_tip")
THRESHOLDS = (0.3, 0.35, 0.4, 0.45, 0.5)
COLUMNS = [f"{sensor}_{axis}" for sensor in SENSORS for axis in "xz"]


def pairs(texts):
    root = corpus("stem_e2va")
    files = [file for file in sorted(root.glob("matfiles/*.mat")) if int(file.stem[-2:]) in texts]
    return [(root / "wavfiles" / f"{file.stem}.flac", file) for file in files]


def tracks(texts, columns=COLUMNS):
    return [read_articulation(file, columns) for _, file in pairs(texts)]


@cache
def inverter(columns=tuple(COLUMNS)):
    return articulation.train_inversion(pairs(TRAIN), columns=columns)


def recover(texts, model):
    """The movements of the texts' recordings, and the truth at the same frames."""
    movements = model.invert([audio for audio, _ in pairs(texts)])
    measured = tracks(texts, model.columns)
    return movements, [m.truth(track) for m, track in zip(movements, measured, strict=True)]


def regression(inputs, outputs, ridge=0.0):
    center, scale, offset = inputs.mean(0), inputs.std(0), outputs.mean(0)
    inputs = (inputs - center) / scale
    gram = inputs.T @ inputs + ridge * np.eye(len(center))
    weights = np.linalg.solve(gram, inputs.T @ (outputs - offset))
    return lambda new: (new - center) / scale @ weights + offset


def complete(*parts):
    parts = [np.concatenate(part) for part in parts]
    return [part[~np.isnan(np.hstack(parts)).any(1)] for part in parts]


def inversion():
    def windows(texts):
        for frames in sonorant.load([a for a, _ in pairs(texts)], features=AudioFeatures(deltas=0)):
            around = np.arange(len(frames))[:, None] + np.arange(-10, 11)
            yield frames[around.clip(0, len(frames) - 1)].reshape(len(frames), -1).astype(float)

    (_, known), (found, truths) = (recover(texts, inverter()) for texts in (TRAIN, TEST))
    ridge = regression(*complete(list(windows(TRAIN)), known), ridge=1000.0)
    linear = [gaussian_filter1d(ridge(frames), 3, axis=0) for frames in windows(TEST)]
    header("method", "RMS error (mm)", "correlation", "90% intervals cover")
    errors = np.concatenate(truths) - np.nanmean(np.concatenate(known), 0)
    row("the training mean", np.sqrt(np.nanmean(errors**2, 0)).mean(), "", "")
    baseline = Accuracy.of([m._replace(mean=v) for m, v in zip(found, linear, strict=True)], truths)
    row("ridge regression, smoothed", baseline.rms.mean(), baseline.correlation.mean(), "")
    for name, model in (("sonorant", inverter()), ("sonorant, all 21 trained", inverter(None))):
        shared = [model.columns.index(column) for column in COLUMNS]
        rms, correlation, coverage = (part[shared] for part in Accuracy.of(*recover(TEST, model)))
        spread = f"{coverage.mean():.1%} ({coverage.min():.1%} to {coverage.max():.1%})"
        row(name, rms.mean(), correlation.mean(), spread)


def forward():
    model = inverter()

    def heard(texts):
        recordings = recordings_of([audio for audio, _ in pairs(texts)])
        return [model.features.log_mel(cepstra_of(r, model.features)[1]) for r in recordings]

    (_, known), (_, moved) = (recover(texts, model) for texts in (TRAIN, TEST))
    inputs, outputs = complete(known, heard(TRAIN))
    ours = [spectra.values for spectra in model.spectra(moved)]
    sounds = recordings_of(model.synthesize(moved, pitch=220))
    again = [model.features.log_mel(cepstra_of(sound, model.features)[1]) for sound in sounds]
    positions, truth, ours, again = complete(moved, heard(TEST), ours, again)
    header("forward map", "RMS error of the log-mel spectrum (dB)")
    for name, guess in {
        "the training mean": outputs.mean(0),
        "linear regression": regression(inputs, outputs)(positions),
        "sonorant": ours,
        "sonorant's audio, analysed again": again,
    }.items():
        row(name, 10 / np.log(10) * np.sqrt(np.mean((guess - truth) ** 2)))


def plant(rng, frames, axes):
    """Runs of 100 ms in which two sensors swap (5%), or one is 10 to 30 mm off (2%)."""
    faulty = frames.reshape(len(frames), -1, axes).copy()
    kinds = rng.choice(3, -(-len(frames) // 25), p=[0.93, 0.05, 0.02]).repeat(25)[: len(frames)]
    for start in range(0, len(frames), 25):
        run, chosen = faulty[start : start + 25], rng.choice(faulty.shape[1], 2, replace=False)
        if kinds[start] == 1:
            run[:, chosen] = run[:, chosen[::-1]]
        elif kinds[start] == 2:
            direction = rng.normal(size=axes)
            run[:, chosen[0]] += rng.uniform(10, 30) * direction / np.linalg.norm(direction)
    return faulty.reshape(frames.shape), kinds


def repair():
    header("sensors", "learnt from", "swaps undone", "lost sensors found", "clean frames touched")
    for name, columns, axes in (("5, X and Z", COLUMNS, 2), ("7, X, Y and Z", None, 3)):
        rng = np.random.default_rng(0)
        known, truth = (np.vstack([t.values for t in tracks(s, columns)]) for s in (TRAIN, TEST))
        truth = np.tile(truth, (3, 1))
        faulty, kinds = plant(rng, truth, axes)
        for source, frames in {
            "clean training texts": known,
            "faulty training texts": plant(rng, known, axes)[0],
            "the faulty test texts": faulty,
        }.items():
            (found,) = articulation.learn_shapes(frames, axes=axes).repair(faulty)
            undone = (found.values == truth).all(1)[kinds == 1]
            lost = (found.lost == (faulty != truth)[:, ::axes]).all(1)[kinds == 2]
            shares = undone, lost, found.changed.any(1)[kinds == 0]
            row(name, source, *(f"{share.mean():.2%}" for share in shares))


def fill():
    known, truth = (np.vstack([t.values for t in tracks(texts)]) for texts in (TRAIN, TEST))
    density = articulation.learn_shapes(known, axes=2).density
    header("hidden sensor", "linear regression (mm)", "sonorant (mm)", "90% intervals cover")
    for sensor in SENSORS[2:]:
        hidden = np.array([column.startswith(sensor) for column in COLUMNS])
        mean, sd = (part[:, hidden] for part in density.fill(np.where(hidden, np.nan, truth)))
        linear = regression(known[:, ~hidden], known[:, hidden])(truth[:, ~hidden])
        errors = [np.sqrt(np.mean((guess - truth[:, hidden]) ** 2)) for guess in (linear, mean)]
        row(sensor, *errors, f"{np.mean(abs(mean - truth[:, hidden]) < 1.645 * sd):.1%}")


def maps():
    game = runpy.run_path(str(Path(__file__).parent.parent / "examples/map_game.py"))
    seeds = range(100, 120) if DEVELOPMENT else range(50)
    header("map", "noise", "seeds 0-9 solved", f"of {len(seeds)} seeds")
    for side, noise in ((3, 0.0), (5, 0.15), (5, 0.3), (7, 0.15)):
        wins = [game["solved"](*game["play"](s, Lattice(side, stay=False), noise)) for s in seeds]
        row(f"{side} x {side}", f"{noise:.0%}", sum(wins[:10]), sum(wins))


def detections(template, stream, spans, wanted):
    """The cost of every match, and whether it is the first whose middle is in a wanted span."""
    left = set(np.flatnonzero(wanted))
    for match in articulation.spot(template, stream, threshold=1.0):
        place = np.searchsorted(spans, (match.start + match.stop) / 2)
        yield match.cost, place in left
        left.discard(place)


def spotting_row(name, searches):
    """Each search is a template, the words of a stream, and which of them are the template's."""
    found, precisions, total = [], [], 0
    for template, words, wanted in searches:
        spans = np.cumsum([len(word) for word in words])
        own = list(detections(template, np.vstack(words), spans, wanted))
        hits = np.array([hit for _, hit in own], bool)
        precisions.append((np.cumsum(hits) / (1 + np.arange(len(hits))))[hits].sum() / sum(wanted))
        found, total = found + own, total + sum(wanted)
    costs, hits = np.array(found).T
    cells = [f"{np.mean(precisions):.1%}"]
    for threshold in THRESHOLDS:
        kept = hits[costs < threshold]
        cells.append(f"{kept.sum() / max(len(kept), 1):.1%} / {kept.sum() / total:.1%}")
    row(name, *cells)


def digit_searches(analyze, across=False):
    """One take of each digit and speaker, sought among 240 other words in a random order."""
    first, folder = 0 if DEVELOPMENT else 25, corpus("fsdd") / "recordings"
    speakers = sorted({file.stem.split("_")[1] for file in folder.glob("*.wav")})

    def said(speaker, digit, take):
        return read_audio(folder / f"{digit}_{speaker}_{take}.wav")[0][:, 0]

    for index, speaker in enumerate(speakers):
        takes = list(itertools.product(range(10), range(first + 1, first + 25)))
        order = np.random.default_rng(index).permutation(takes)
        sounds = [said(speaker, *take) for take in order]
        edges = np.cumsum([len(sound) for sound in sounds])[:-1] // 80
        words = np.split(analyze(np.concatenate(sounds)), edges)
        for digit in range(10):
            template = analyze(said(speakers[index - across], digit, first))
            yield template, words, order[:, 0] == digit


def sentence_searches(sequences):
    """The middle 550 ms of each recording, sought in all the others; a hit is the same text."""
    texts = np.array([file.stem[-2:] for _, file in pairs(TEST)])
    for index, frames in enumerate(sequences):
        others = [one for place, one in enumerate(sequences) if place != index]
        middle = len(frames) // 2
        yield frames[middle - 27 : middle + 28], others, np.delete(texts == texts[index], index)


def spotting():
    def cepstra(samples):
        return AudioFeatures(deltas=0)(samples, 8000)

    def moved(samples):
        return inverter().invert((samples, 8000))[0].mean

    header("stream", "mean average precision", *(f"P / R at {t}" for t in THRESHOLDS))
    spotting_row("`fsdd`, cepstra", digit_searches(cepstra))
    spotting_row("`fsdd`, cepstra, another speaker's template", digit_searches(cepstra, True))
    spotting_row("`fsdd`, movements by the `stem_e2va` model", digit_searches(moved))
    found, truths = recover(TEST, inverter())
    spotting_row("`stem_e2va`, true movements", sentence_searches(truths))
    spotting_row("`stem_e2va`, recovered movements", sentence_searches([m.mean for m in found]))


def speakers():
    """No corpus here has many speakers, so the seven emotions of one stand in for them."""
    known, heard = ({} for _ in range(2))
    for texts, groups in ((TRAIN, known), (TEST, heard)):
        for (_, file), track in zip(pairs(texts), tracks(texts, None), strict=True):
            groups.setdefault(file.stem[4:6], []).append(track.values)
    files = sorted(corpus("ema_samples").glob("haskins/*.mat"))
    halves = {f.stem[:3]: np.array_split(read_articulation(f).values, 2) for f in files}
    header("task", "right", "chance")
    for name, enrolled, tests in (
        ("Haskins, half a sentence", *({s: [h[i]] for s, h in halves.items()} for i in (0, 1))),
        ("`stem_e2va`, the emotion of a sentence", known, heard),
    ):
        model = articulation.enroll_speakers(enrolled)
        right = [found == s for s, examples in tests.items() for found in model.identify(examples)]
        row(name, f"{sum(right)} of {len(right)}", f"1 in {len(enrolled)}")


def speed():
    header("command", "seconds, whole process, nothing cached")
    with tempfile.TemporaryDirectory() as scratch:
        manifest, run = Path(scratch, "train.csv"), Path(scratch, "run")
        write_csv(manifest, ["path", "articulation"], pairs(TRAIN))
        for arguments in (
            ["train-inversion", manifest, "--out", run, "--columns", ",".join(COLUMNS)],
            ["invert", run, *(audio for audio, _ in pairs(TEST)), "--out", Path(scratch, "out")],
        ):
            row(arguments[0], whole_process("-m", "sonorant", *arguments).seconds)


if __name__ == "__main__":
    warnings.simplefilter("ignore", sonorant.SonorantWarning)
    parts = inversion, forward, repair, fill, maps, spotting, speakers, speed
    chosen = [name for name in sys.argv[1:] if not name.startswith("--")]
    for part in parts:
        if part.__name__ in chosen or not chosen:
            part()
