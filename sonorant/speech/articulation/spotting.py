"""Finding a word in a stream from one example of it."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sonorant.data.dataset import Dataset
from sonorant.data.features import AudioFeatures
from sonorant.data.formats.audio import AUDIO_SUFFIXES
from sonorant.data.formats.writers import as_text, write_csv
from sonorant.data.loading import load
from sonorant.data.pauses import is_prominent
from sonorant.inference.part import check_positive
from sonorant.kernels import warp_template
from sonorant.speech.articulation.tracks import load_articulation

MAX_TEMPLATE_FRAMES = 4096
# Streams are matched in windows of one size, so that one compiled program serves them all.
_LEAST_WINDOW = 2048
_WALL = 2


class Match(NamedTuple):
    """A stretch of a stream that is like the template.

    Attributes:
        sequence: The stream's name.
        start: Its first frame.
        stop: The frame after its last.
        cost: 0 for a copy of the template, and about 1 for random frames.
        seconds: The times of its first and last frame, if the stream has times.
    """

    sequence: str
    start: int
    stop: int
    cost: float
    seconds: tuple[float, float] | None = None


def spot(template: Any, streams: Any, threshold: float = 0.4, penalty: float = 0.3) -> list[Match]:
    """Find a word in streams of movement or sound from one example, by dynamic time warping.

    A match may be up to twice as long as the template.

    Args:
        template: The example, of 2 to 4,096 frames. It is an audio file, or else one sequence of
            anything that `load_articulation` takes, such as an array of shape (frames, features).
        streams: What to search, of the same kind and frame rate.
        threshold: The cost under which a stretch is a match.
        penalty: The cost of each frame that is held or skipped.

    Returns:
        The matches, cheapest first. One that lies over a quarter within cheaper ones is left out.

    Example:
        ```python
        import numpy as np
        from sonorant.speech.articulation import spot

        stream = np.random.default_rng(0).normal(size=(300, 8))
        best = spot(stream[100:150], stream)[0]
        print(best.start, best.stop)  # 100 150
        ```
    """
    check_positive("threshold", threshold)
    check_positive("penalty", penalty, or_zero=True)
    example, data = load_pair(template, streams)
    data = data.with_columns(example.columns, "the template")
    name, word = example.names[0], example[0]
    if len(example) > 1 or not 2 <= len(word) <= MAX_TEMPLATE_FRAMES or np.isnan(word).all():
        raise ValueError(f"{name}: a template is one sequence of 2 to {MAX_TEMPLATE_FRAMES} frames")
    if data.num_features != example.num_features:
        raise ValueError(
            f"{data.names[0]}: has {data.num_features} features, but the template has "
            f"{example.num_features}"
        )
    clocks = [times for part in (example, data) for times in part.times or [None] * len(part)]
    steps = [np.median(np.diff(t)) for t in clocks if t is not None and t.size > 1]
    if steps and max(steps) > 1.25 * min(steps):
        raise ValueError(f"{name}: the template and the streams must share one frame rate")
    # How much of a recording is silence must not change the units.
    sounding = (
        [frames[is_prominent(frames[:, 0])] for frames in data] if data.settings.audio else data
    )
    everything = np.ma.masked_invalid(np.concatenate([word, *sounding]).astype(float))
    center, scale = everything.mean(0).filled(0), everything.std(0).filled(0)
    scale = np.where(scale > 0, scale, 1)
    # In these units, the template's mean squared distance from a random frame is 1.
    scale *= np.sqrt(1 + np.nanmean(((word - center) / scale) ** 2))
    # Short streams are matched together, end to end, with walls between them.
    wall = np.full((_WALL, data.num_features), np.inf)
    joined = np.concatenate([part for frames in data for part in (frames, wall)])
    all_costs, all_starts = _warp((word - center) / scale, (joined - center) / scale, penalty)
    matches, offset = [], 0
    for sequence, frames, times in zip(data.names, data, clocks[1:], strict=True):
        own = slice(offset, offset + len(frames))
        costs, starts, offset = all_costs[own], all_starts[own] - offset, own.stop + _WALL
        for start, stop, cost in _distinct(costs, starts, threshold):
            seconds = None if times is None else (float(times[start]), float(times[stop - 1]))
            matches.append(Match(sequence, start, stop, cost, seconds))
    return sorted(matches, key=lambda match: match.cost)


def write_matches(path: Path, matches: Iterable[Match]) -> None:
    rows = (
        [as_text(match.sequence), *np.round(match.seconds or [np.nan] * 2, 4), f"{match.cost:.4f}"]
        for match in matches
    )
    write_csv(path, ["sequence", "start", "end", "cost"], rows)


def load_pair(template: Any, streams: Any) -> tuple[Dataset, Dataset]:
    if isinstance(template, str | Path) and Path(template).suffix.lower() in AUDIO_SUFFIXES:
        example = load(template, features=AudioFeatures(deltas=0))
        return example, load(streams, features=example.settings.audio)
    return load_articulation(template), load_articulation(streams)


def _warp(word: np.ndarray, stream: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    def padded(frames: np.ndarray, size: int) -> np.ndarray:
        return np.pad(frames.astype(np.float32), [(0, size - len(frames)), (0, 0)])

    steps = max(128, 1 << (len(word) - 1).bit_length())
    size, reach, parts = max(_LEAST_WINDOW, 8 * steps), 2 * len(word), []
    for start in range(0, len(stream), size - reach):
        first = max(0, start - reach)
        window = padded(stream[first : first + size], size)
        costs, starts = warp_template(padded(word, steps), window, float(penalty), len(word), 1.0)
        kept = slice(start - first, start - first + size - reach)
        parts.append((np.asarray(costs)[kept], np.asarray(starts)[kept] + first))
    costs, starts = (np.concatenate(part)[: len(stream)] for part in zip(*parts, strict=True))
    return costs, starts


def _distinct(
    costs: np.ndarray, starts: np.ndarray, threshold: float
) -> Iterator[tuple[int, int, float]]:
    """Local minima, without those that lie over a quarter within cheaper ones."""
    padded = np.r_[np.inf, costs, np.inf]
    ends = np.flatnonzero((costs < threshold) & (costs <= padded[:-2]) & (costs < padded[2:]))
    taken = np.zeros(len(costs), bool)
    for end in ends[np.argsort(costs[ends], kind="stable")]:
        if taken[starts[end] : end + 1].mean() <= 0.25:
            taken[starts[end] : end + 1] = True
            yield int(starts[end]), int(end) + 1, float(costs[end])
