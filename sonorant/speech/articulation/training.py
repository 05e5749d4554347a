"""Learning the joint density of sound and movement, and how far to trust it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sonorant.data.clustering import cluster
from sonorant.data.dataset import Dataset
from sonorant.data.formats.tables.columns import column_key
from sonorant.inference.part import check_count
from sonorant.kernels.numerics import INTERVAL_90
from sonorant.models.factor_density import rough_density
from sonorant.models.factors import MixtureOfFactorAnalyzers
from sonorant.runtime.notices import listing, notify
from sonorant.runtime.progress import progress_bar
from sonorant.speech.articulation.context import Context
from sonorant.speech.articulation.corpus import align, read_pairs
from sonorant.speech.articulation.inversion import Accuracy, Inverter, follow
from sonorant.speech.articulation.smoothing import with_velocities

MAX_COORDINATES = 128
_LEAST_FRAMES, _LEAST_VALUES = 100, 20
_CONTEXT_SIZE, _FACTORS = 56, 14
_FRAMES_PER_COMPONENT, _MOST_COMPONENTS = 600, 64
# Neighbouring frames are nearly copies, so past the first count only half are used.
_AMPLE_FRAMES, _MOST_FRAMES = 4000, 32_000
_LONGEST_PIECE = 1000


def train_inversion(
    manifest: Any,
    *,
    columns: Sequence[str] | None = None,
    components: int | None = None,
    members: int = 8,
    iterations: int = 12,
    seed: int = 0,
    progress: bool | None = None,
) -> Inverter:
    """Learn how one speaker's sound and articulation go together.

    Several mixtures of factor analysers are averaged. Each leaves out its own share of the
    recordings, on which the widths of the intervals are then set.

    Args:
        manifest: A table of `path` and `articulation`, with paths relative to it; or a list of
            pairs (audio, articulation), whose second item is a file or a `Track`.
        columns: The coordinates to learn, by name; by default all.
        components: The number of components in a mixture. By default there is one for every 6 s of
            speech, up to 64.
        members: The number of mixtures, from 2 to 64.
        iterations: The number of EM steps for each.
        seed: The seed of the folds and of the first guesses.
        progress: Whether to show a progress bar; by default only in a terminal or notebook.

    Returns:
        The model, whose `held_out` says how accurate it is.

    Example:
        ```py
        from sonorant.speech.articulation import train_inversion

        inverter = train_inversion("train.csv")
        (movement,) = inverter.invert("new.wav")
        ((samples, rate),) = inverter.synthesize(movement.track, pitch=120)
        ```
    """
    check_count("members", members, least=2, most=64)
    check_count("components", 1 if components is None else components, most=1024)
    check_count("iterations", iterations)
    check_count("seed", seed, least=0)
    features, cepstra, positions = align(read_pairs(manifest, columns))
    names, rng = _check_coordinates(positions), np.random.default_rng(seed)
    count = sum(int((~np.isnan(frames)).any(1).sum()) for frames in positions)
    context = Context.learn(cepstra, min(_CONTEXT_SIZE, count // 20))
    joined = [
        np.hstack([context.encode(sound), with_velocities(moved)])
        for sound, moved in zip(cepstra, positions, strict=True)
    ]
    coordinates = slice(context.size, context.size + len(names))
    pieces = _cut(joined, coordinates, min(_LONGEST_PIECE, count // members))
    folds = _folds(rng, [piece[:, coordinates] for piece in pieces], members)
    model = MixtureOfFactorAnalyzers(
        components or int(np.clip(count // _FRAMES_PER_COMPONENT, 1, _MOST_COMPONENTS)),
        min(_FACTORS, context.size),
    )
    densities, paths, truths = [], [], []
    samples = _samples(rng, pieces, folds, coordinates)
    for fold, frames in enumerate(progress_bar(progress, samples, unit="mixture")):
        densities.append(rough_density(model, frames, rng, iterations))
        for index in np.flatnonzero(folds == fold):
            paths.append(follow(densities[-1:], pieces[index][:, : context.size]))
            truths.append(pieces[index][:, coordinates])
    surprises = [abs(truth - p.mean) / p.sd for p, truth in zip(paths, truths, strict=True)]
    widening = np.nanquantile(np.concatenate(surprises), 0.9, axis=0) / INTERVAL_90
    widening = np.maximum(widening, 1e-3)
    held_out = Accuracy.of([path._replace(sd=path.sd * widening) for path in paths], truths)
    return Inverter(features, names, context, tuple(densities), widening, held_out)


def _check_coordinates(positions: Dataset) -> tuple[str, ...]:
    names, first = positions.feature_names, positions.names[0]
    if len(names) > MAX_COORDINATES:
        raise ValueError(f"{first}: has over {MAX_COORDINATES} coordinates; pick some (--columns)")
    keys = list(map(column_key, names))
    if clashes := [key for key in keys if f"{key}_sd" in keys or keys.count(key) > 1]:
        raise ValueError(
            f"{first}: the results would have two columns for {clashes[0]} or its _sd; "
            "pick each coordinate once (--columns)"
        )
    seen = ~np.isnan(np.concatenate(positions.sequences))
    if seen.any(1).sum() < _LEAST_FRAMES:
        raise ValueError(f"{first}: training needs at least 1 s of audio with its articulation")
    if rare := [name for name, n in zip(names, seen.sum(0), strict=True) if n < _LEAST_VALUES]:
        raise ValueError(
            f"{first} and the rest: hardly any value of {listing(rare)} was measured; "
            "pick the other coordinates (--columns)"
        )
    if seen.any(1).sum() < 60 * _LEAST_FRAMES:
        notify("There is under a minute of speech to learn from, so expect a rough model.")
    return names


def _cut(recordings: list[np.ndarray], coordinates: slice, longest: int) -> list[np.ndarray]:
    """Even pieces of at most `longest` frames, without those in which nothing was measured."""
    pieces = (p for r in recordings for p in np.array_split(r, -(-len(r) // longest)))
    return [piece for piece in pieces if not np.isnan(piece[:, coordinates]).all()]


def _folds(rng: np.random.Generator, pieces: list[np.ndarray], count: int) -> np.ndarray:
    """Equal folds that keep similar movements together.

    Corpora repeat their sentences, and a repeat that is held out alone is too easy to recover.
    """
    frames = np.concatenate(pieces)
    center, scale = np.nanmean(frames, 0), np.nanstd(frames, 0) + 1e-30
    summaries = []
    for piece in pieces:
        totals = np.nancumsum(np.vstack([0 * center, (piece - center) / scale]), 0)
        edges = np.linspace(0, len(piece), 13).round().astype(int)
        summaries.append(np.diff(totals[edges], axis=0).ravel() / len(piece))
    groups = cluster(rng, np.array(summaries), count, runs=10)
    rank = np.argsort(np.argsort(groups, kind="stable"))
    return rank * count // len(pieces)


def _samples(
    rng: np.random.Generator, pieces: list[np.ndarray], folds: np.ndarray, coordinates: slice
) -> list[np.ndarray]:
    """For each fold, frames from the others. All samples have equally many complete and partial
    frames, so that their fits share one compiled program.
    """
    frames = np.concatenate(pieces)
    owners = np.repeat(folds, list(map(len, pieces)))
    missing = np.isnan(frames[:, coordinates])
    kinds = ~missing.any(1), missing.any(1) & ~missing.all(1)
    pools = [
        [np.flatnonzero(k & (owners != fold)) for k in kinds] for fold in range(folds.max() + 1)
    ]
    sizes = np.array([list(map(len, pool)) for pool in pools])
    least = sizes.min(0) if sizes.min(0).sum() > sizes.sum(1).min() / 2 else sizes
    samples = []
    for pool, own in zip(pools, np.broadcast_to(least, sizes.shape), strict=True):
        share = min(1, np.clip(own.sum() / 2, _AMPLE_FRAMES, _MOST_FRAMES) / own.sum())
        picks = (
            rng.permutation(rows)[: round(n * share)] for rows, n in zip(pool, own, strict=True)
        )
        samples.append(frames[np.concatenate(list(picks))])
    return samples
