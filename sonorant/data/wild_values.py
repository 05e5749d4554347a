"""Marks for a missing value, such as -999, and other values far from all the rest."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from sonorant.data.dataset import LoadSettings
from sonorant.runtime.notices import notify

_USUAL_MARK = re.compile(r"-?9{2,}(\.(9+|25))?|-?(8{3,}|7{3,}|32767|32768)|65535|-?1e\+[2-9]\d")
_LEAST_OTHERS = 10
_SAMPLE_FRAMES = 2000
# Distances from the nearest other value, in units of the range of all the others.
_FAR_FOR_A_MARK, _FAR, _FAR_FOR_A_REPEAT, _WILD = 0.5, 4, 10, 50


def with_missing(values: np.ndarray, marks: Sequence[str]) -> np.ndarray:
    """The values with NaN for those of the `marks` that are numbers."""
    for mark in marks:
        with suppress(ValueError):
            values = np.where(values == float(mark), np.nan, values)
    return values


def check_values(
    sequences: Sequence[np.ndarray],
    features: Sequence[str],
    settings: LoadSettings,
    place: Callable[[int, int], str],
) -> None:
    """Raise on a value that a fit would spend a state on. `place(sequence, frame)` names a row."""
    if "none" in settings.missing:
        return
    stride = 1 + sum(map(len, sequences)) // _SAMPLE_FRAMES
    sample = np.concatenate([frames[::stride] for frames in sequences]).astype(float)
    extremes = [
        np.array([way.reduce([way.reduce(frames) for frames in sequences])])
        for way in (np.fmin, np.fmax)
    ]
    inner = np.where((sample == extremes[0]) | (sample == extremes[1]), np.nan, sample)
    low, high = np.fmin.reduce(inner), np.fmax.reduce(inner)
    # A sample can only overstate the distance, so most columns are cleared by it alone.
    for extreme, distance in zip(
        extremes, (low - extremes[0][0], extremes[1][0] - high), strict=True
    ):
        for column, value in enumerate(extreme[0]):
            least = _FAR_FOR_A_MARK if _is_usual_mark(value) else _FAR
            if np.isfinite(value) and not distance[column] <= least * (high - low)[column]:
                own = [frames[:, column] for frames in sequences]
                _check_extreme(own, value, features[column], settings, place)


def _is_usual_mark(value: float) -> bool:
    return bool(_USUAL_MARK.fullmatch(f"{value:.7g}")) or abs(value) > 1e30


def _check_extreme(
    sequences: list[np.ndarray],
    value: float,
    feature: str,
    settings: LoadSettings,
    place: Callable[[int, int], str],
) -> None:
    values = np.concatenate(sequences)
    others, count = values[(values != value) & np.isfinite(values)], int((values == value).sum())
    if len(others) < _LEAST_OTHERS or not np.ptp(others):
        return
    distance = abs(others - value).min() / np.ptp(others)
    # The rest of a column of mostly zeros says nothing about the size of its events.
    varied = len(np.unique(others[:_SAMPLE_FRAMES])) >= _LEAST_OTHERS
    if _is_usual_mark(value):
        is_mark = distance > (_FAR_FOR_A_MARK if count > 1 else _FAR)
    else:
        is_mark = varied and count > 1 and distance > _FAR_FOR_A_REPEAT
    if not is_mark and not (varied and distance > _FAR):
        return
    sequence = next(index for index, own in enumerate(sequences) if (own == value).any())
    shown = np.format_float_positional(value, trim="-") if abs(value) < 1e15 else str(value)
    frame = int(np.argmax(sequences[sequence] == value))
    repeats = f", as in {count - 1} more rows" if count > 1 else ""
    found = (
        f"{place(sequence, frame)}: {feature} is {shown}{repeats}, "
        f"but its other values lie from {others.min():.4g} to {others.max():.4g}"
    )
    # New data is scored in order to find such values, so there only a mark is an error.
    if is_mark or (distance > _WILD and not settings.inherited):
        raise ValueError(
            f"{found}; if it marks a missing value, use --missing {shown}, "
            "and if it is real, --missing none"
        )
    notify(f"{found}.")
