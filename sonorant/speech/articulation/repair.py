"""Finding and mending swapped and lost sensors, by comparing explanations of each frame."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sonorant.data.dataset import Dataset
from sonorant.data.formats.writers import write_series
from sonorant.models.factor_density import FactorDensity, Frames, rough_density
from sonorant.models.factors import MixtureOfFactorAnalyzers
from sonorant.speech.articulation.tracks import load_articulation, load_matching, sensors_of

MAX_SENSORS = 32
# The prior shares of frames that are clean, have a swap, and have a lost sensor.
_CLEAN, _SWAPPED, _LOST = 0.97, 0.01, 0.02
_MOST_FAULTS = 3
_LEAST_FRAMES, _MOST_FRAMES, _FRAMES_PER_COMPONENT, _MOST_COMPONENTS = 50, 12_000, 500, 10
_MEMBERS = 4
_BLOCK_FRAMES = 16_384
_TAIL_WIDTH, _TAIL_SHARE = 2.0, 0.25


class Repair(NamedTuple):
    """One sequence of movements after repair.

    Attributes:
        name: The sequence's name.
        values: The repaired positions, with shape (frames, coordinates).
        sd: Their standard deviations, which are zero except where a value was estimated.
        changed: Which values differ from those recorded, including missing ones that were filled.
        sources: For each sensor, the sensor under which its reading had been recorded, with shape
            (frames, sensors).
        lost: Which readings were discarded, with shape (frames, sensors).
        fault_probability: The posterior probability that each frame had a fault, with shape
            (frames,).
    """

    name: str
    values: Frames
    sd: Frames
    changed: Bool[np.ndarray, "frames features"]
    sources: Int[np.ndarray, "frames sensors"]
    lost: Bool[np.ndarray, "frames sensors"]
    fault_probability: Float[np.ndarray, " frames"]

    @property
    def swapped(self) -> Bool[np.ndarray, "frames sensors"]:
        """Which readings were moved from another sensor, with shape (frames, sensors)."""
        return self.sources != np.arange(self.sources.shape[1])


@dataclass(frozen=True, eq=False)
class Shapes:
    """The shapes that one speaker's mouth takes, by which faulty sensors are found.

    `learn_shapes` makes one.

    Attributes:
        density: The density of a frame, as a mixture of factor analysers.
        columns: The names of the coordinates, if they have any.
        sensors: The columns of each sensor, with shape (sensors, axes).
        region: The extent along each axis of the space in which a lost sensor may turn up.
    """

    density: FactorDensity
    columns: tuple[str, ...] | None
    sensors: Int[np.ndarray, "sensors axes"]
    region: Float[np.ndarray, " axes"]

    def repair(self, articulation: Any) -> list[Repair]:
        """Exchange swapped sensors, and estimate lost and missing ones from the others.

        Each frame is judged alone, and may have up to three faults. A frame with no value at all
        stays missing.

        Args:
            articulation: Anything that `load_articulation` takes, with the same coordinates.

        Returns:
            Each sequence after repair, with what was changed.
        """
        data = load_matching(articulation, self.columns, self.sensors.size, "the model")
        frames = np.concatenate(data.sequences)
        blocks = np.split(frames, range(_BLOCK_FRAMES, len(frames), _BLOCK_FRAMES))
        found = [self._repair(block)[1:] for block in blocks]
        fields = (
            np.split(np.concatenate(f), data.lengths.cumsum()[:-1])
            for f in zip(*found, strict=True)
        )
        return list(map(Repair, data.names, *fields))

    def _repair(self, recorded: Frames) -> Repair:
        frames, count = np.array(recorded, float), len(self.sensors)
        pairs = list(itertools.combinations(range(count), 2))
        sources = np.tile(np.arange(count), (len(frames), 1))
        lost, rows = np.zeros(sources.shape, bool), np.arange(len(frames))
        for turn in range(_MOST_FAULTS):
            scores = self._explanations(frames[rows], pairs)
            if not turn:
                doubt = -np.expm1(scores[:, 0] - np.logaddexp.reduce(scores, 1))
            best = scores.argmax(1) - 1
            for choice in np.unique(best[best >= 0]):
                chosen = rows[best == choice]
                if choice < count:
                    frames[np.ix_(chosen, self.sensors[choice])] = np.nan
                    lost[chosen, choice] = True
                    continue
                pair = list(pairs[choice - count])
                frames[chosen] = frames[chosen][:, self._exchange(pair)]
                for record in (sources, lost):
                    record[np.ix_(chosen, pair)] = record[np.ix_(chosen, pair[::-1])]
            rows = rows[best >= 0]
        blank = np.isnan(frames).all(1, keepdims=True)
        values, sd = (np.where(blank, np.nan, part) for part in self.density.fill(frames))
        changed = (values != recorded) & ~(np.isnan(values) & np.isnan(recorded))
        return Repair("", values, sd, changed, sources, lost, doubt)

    def _exchange(self, pair: Sequence[int]) -> np.ndarray:
        order = np.arange(self.sensors.size)
        order[self.sensors[list(pair)]] = self.sensors[list(pair)[::-1]]
        return order

    def _explanations(self, frames: Frames, pairs: list[tuple[int, int]]) -> np.ndarray:
        """log p(frame, explanation): clean, then each sensor lost, then each pair swapped."""
        score = self.density.log_density
        scores = [score(frames) + np.log(_CLEAN)]
        for columns in self.sensors:
            others = frames.copy()
            others[:, columns] = np.nan
            anywhere = ~np.isnan(frames[:, columns]) @ np.log(self.region)
            scores.append(score(others) - anywhere + np.log(_LOST / len(self.sensors)))
        for pair in pairs:
            scores.append(score(frames[:, self._exchange(pair)]) + np.log(_SWAPPED / len(pairs)))
        return np.column_stack(scores)


def learn_shapes(
    articulation: Any, *, axes: int | None = None, components: int | None = None, seed: int = 0
) -> Shapes:
    """Learn one speaker's mouth shapes, from recordings that may themselves have faults.

    Args:
        articulation: Anything that `load_articulation` takes, with 2 to 32 sensors.
        axes: The number of neighbouring columns that make a sensor. By default sensors are told by
            column names such as tip_x.
        components: The number of components in a mixture. By default there is one for every 500
            frames, up to 10.
        seed: The seed of the first guesses.

    Returns:
        The shapes, whose `repair` mends these recordings or others.

    Example:
        ```py
        from sonorant.speech.articulation import learn_shapes

        for repair in learn_shapes("ema/").repair("ema/"):
            print(repair.name, repair.swapped.any(1).sum(), repair.lost.any(1).sum())
        ```
    """
    data = load_articulation(articulation)
    sensors, frames = _sensors(data, axes), np.concatenate(data.sequences).astype(float)
    frames = frames[~np.isnan(frames).all(1)]
    if (counts := (~np.isnan(frames)).sum(0)).min() < _LEAST_FRAMES:
        raise ValueError(
            f"{data.names[0]}: learning shapes needs {_LEAST_FRAMES} values of each coordinate, "
            f"but {data.feature_names[counts.argmin()]} has {counts.min()}"
        )
    rng = np.random.default_rng(seed)
    frames = rng.permutation(frames)[:_MOST_FRAMES]
    # Medians make the first judge, since a mixture would give frequent faults a component.
    center = np.nanmedian(frames, 0)
    spread = 1.4826 * np.nanmedian(abs(frames - center), 0)
    spread = np.maximum(spread, 0.05 * spread.max() or 1.0)
    rough = FactorDensity(
        np.ones(1), center[None], np.zeros((1, len(center), 1)), spread[None] ** 2
    )
    region = (center + 5 * spread)[sensors].max(0) - (center - 5 * spread)[sensors].min(0)
    shapes = Shapes(rough, data.columns, sensors, region)
    count = int(np.clip(len(frames) // _FRAMES_PER_COMPONENT, 1, _MOST_COMPONENTS))
    model = MixtureOfFactorAnalyzers(components or count, sensors.size * 2 // 3)
    for members in (1, _MEMBERS):
        found = shapes._repair(frames)
        clean = np.where((found.lost | found.swapped).any(1, keepdims=True), np.nan, frames)
        fits = [rough_density(model, clean, rng, 20) for _ in range(members)]
        shapes = replace(shapes, density=_with_tails(FactorDensity.pool(fits)))
    return shapes


def _with_tails(density: FactorDensity) -> FactorDensity:
    """Add a wider copy of each component: new sentences bring new shapes."""
    weights, centers, loadings, noise = density
    wide = FactorDensity(
        _TAIL_SHARE * weights, centers, _TAIL_WIDTH * loadings, _TAIL_WIDTH**2 * noise
    )
    return FactorDensity.pool([density, wide])


def _sensors(data: Dataset, axes: int | None) -> Int[np.ndarray, "sensors axes"]:
    name = data.names[0]
    if axes is not None:
        if axes < 1 or data.num_features % axes:
            raise ValueError(f"{name}: {data.num_features} columns are not sensors of {axes} axes")
        sensors = np.arange(data.num_features).reshape(-1, axes)
    else:
        try:
            named = sensors_of(data.feature_names).values()
        except ValueError as error:
            raise ValueError(f"{name}: {error}; say how many axes a sensor has (--axes)") from None
        if len({tuple(own) for own in named}) > 1 or sum(map(len, named)) < data.num_features:
            raise ValueError(f"{name}: every sensor must have one column for each of the same axes")
        sensors = np.array([list(own.values()) for own in named])
    if not 2 <= len(sensors) <= MAX_SENSORS:
        raise ValueError(f"{name}: needs 2 to {MAX_SENSORS} sensors, but has {len(sensors)}")
    return sensors


def write_repairs(folder: Path, data: Dataset, repairs: Sequence[Repair]) -> str:
    """Write a table for each of the `data`'s files, and return a line on what was changed."""
    for repair, times in zip(repairs, data.times or (), strict=True):
        table: dict[str, np.ndarray] = {}
        for suffix, part in (("", repair.values), ("_sd", repair.sd), ("_changed", repair.changed)):
            table |= {name + suffix: v for name, v in zip(data.feature_names, part.T, strict=True)}
        write_series(folder / f"{repair.name}.csv", np.asarray(times), table)
    swapped, lost, changed = np.sum(
        [[part.any(1).sum() for part in (r.swapped, r.lost, r.changed)] for r in repairs], 0
    )
    return (
        f"Changed {changed} of {data.num_frames} frames, of which {swapped} had a swap and {lost} "
        f"a lost sensor. Wrote {len(repairs)} tables to {folder}"
    )
