"""Arrays, and lists of them, as sequences."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sonorant.data.dataset import Dataset, LoadSettings, as_frames
from sonorant.data.wild_values import check_values, with_missing
from sonorant.runtime.notices import listing

_MOST_FEATURES_UNASKED = 32
_LONGEST_LIKELY_FRAME = 8


def _listed(data: Any) -> list[Any]:
    single = data.ndim < 3 if hasattr(data, "ndim") else len(data) > 0 and np.isscalar(data[0])
    return [data] if single else list(data)


def as_sequences(data: Any) -> tuple[np.ndarray, ...]:
    """From a list of sequences, a 3-D array of them, or one sequence."""
    return tuple(as_frames(own, f"sequence {index}") for index, own in enumerate(_listed(data)))


def from_arrays(data: Any, settings: LoadSettings) -> Dataset:
    arrays, sequences = _listed(data), as_sequences(data)
    names = tuple(f"sequence {index}" for index in range(len(arrays)))
    if arrays and all(np.ndim(array) == 1 for array in arrays):
        _check_not_frames(sequences, typed=not hasattr(arrays[0], "ndim"))
    if settings.keys and not settings.inherited:
        raise ValueError("sequence_column needs a table or a DataFrame")
    data = pick(Dataset(sequences, names), settings, "sequence 0")
    if data.num_features > 2 * data.num_frames:
        check_not_transposed(data, settings)
    return checked(replace(data, settings=settings), settings)


def _check_not_frames(vectors: Sequence[np.ndarray], typed: bool) -> None:
    """Equal vectors may be sequences of one feature, or the frames of one sequence."""
    if len(vectors) < 2 or len({len(vector) for vector in vectors}) > 1 or len(vectors[0]) < 2:
        return
    smooth = _is_smoother_down(np.hstack(vectors[:1000]).T)
    count, length = len(vectors), len(vectors[0])
    if count > length and (typed or length <= _LONGEST_LIKELY_FRAME or smooth):
        raise ValueError(
            f"a list of {count} vectors of {length} may be {count} frames or {count} sequences; "
            "pass np.array(data) for frames, or np.array(data)[..., None] for sequences"
        )


def _is_smoother_down(table: np.ndarray) -> bool:
    """Whether neighbouring rows are far more alike than neighbouring columns, as frames are."""
    table = table[:1000, :1000]
    down, along = (np.nansum(np.diff(table, axis=axis) ** 2) for axis in (0, 1))
    return bool(down * (table.size - len(table)) < along * (table.size - table.shape[1]) / 2)


def pick(data: Dataset, settings: LoadSettings, path: Path | str) -> Dataset:
    """The chosen features: by name, or else by position."""
    if settings.columns is None:
        return data
    names = data.columns or tuple(map(str, range(data.num_features)))
    for column in settings.columns:
        if column not in names:
            if settings.inherited:
                # New data may hold only the features.
                return data
            raise ValueError(f"{path}: has no column {column!r}; its columns are {listing(names)}")
    order = [names.index(column) for column in settings.columns]
    return replace(
        data,
        sequences=tuple(frames[:, order] for frames in data),
        columns=data.columns and settings.columns,
    )


def checked(data: Dataset, settings: LoadSettings) -> Dataset:
    """Arrays with their marks for missing applied, unless they are plainly not what was meant."""
    data = replace(data, sequences=tuple(with_missing(own, settings.missing) for own in data))
    check_values(
        data.sequences,
        data.feature_names,
        settings,
        lambda index, frame: f"{data.names[index]}, frame {frame}",
    )
    return data


def check_not_transposed(data: Dataset, settings: LoadSettings) -> None:
    """Short, wide sequences are what they seem if their lengths differ or their frames flow."""
    if settings.columns or settings.inherited or np.ptp(data.lengths):
        return
    wide = data.num_features > max(_MOST_FEATURES_UNASKED, 2 * len(data[0]))
    if wide and not _is_smoother_down(data[0]):
        raise ValueError(
            f"{data.names[0]}: has {len(data[0])} frames of {data.num_features} features, so it "
            "looks transposed; put a frame in each row, or if it is right, name the columns"
        )
