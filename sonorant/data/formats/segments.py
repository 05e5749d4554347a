"""Writing the states of sequences as a table or as TextGrids."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from sonorant.data.batch import runs
from sonorant.data.dataset import Dataset
from sonorant.data.formats.writers import as_text, write_csv, write_textgrid


def frame_times(data: Dataset) -> list[np.ndarray]:
    """Each frame's time, or its number where the data has no clock."""
    known = data.times or [None] * len(data)
    return [
        np.arange(length) if times is None else times
        for length, times in zip(data.lengths, known, strict=True)
    ]


def write_segment_table(
    path: Path, data: Dataset, segments: Sequence[tuple[np.ndarray, np.ndarray]]
) -> None:
    """`segments` holds each sequence's states and their probabilities."""

    def rows() -> Iterator[tuple]:
        for name, times, (states, chances) in zip(
            data.names, frame_times(data), segments, strict=True
        ):
            columns = times.round(9).tolist(), states.tolist(), chances.round(6).tolist()
            label = as_text(name)
            yield from ((label, *row) for row in zip(range(len(states)), *columns, strict=True))

    write_csv(path, ["sequence", "frame", "time", "state", "probability"], rows())


def textgrid_paths(folder: Path, data: Dataset) -> list[Path]:
    """A file for each sequence. Names can come from a table's cells, so none may leave `folder`."""
    for name in data.names:
        if {"", ".", ".."} & set(name.replace("\\", "/").split("/")) or Path(name).anchor:
            raise ValueError(f"the sequence {name!r} cannot name a file; write a table instead")
    return [folder / f"{name}.TextGrid" for name in data.names]


def write_segment_textgrids(folder: Path, data: Dataset, paths: Sequence[np.ndarray]) -> None:
    """One tier of states. In audio, boundaries fall halfway between the centres of frames."""
    clocks = frame_times(data)
    for name, times in zip(data.names, clocks, strict=True):
        if not (np.diff(times) > 0).all() or np.isnan(times).any():
            raise ValueError(f"{name}: a TextGrid needs times that rise from frame to frame")
    audio = data.settings.audio
    for file, times, states in zip(textgrid_paths(folder, data), clocks, paths, strict=True):
        if audio:
            first, last = 0.0, times[-1] + audio.window_seconds / 2
            edges = np.r_[first, (times[1:] + times[:-1]) / 2, last]
        else:
            # A table's time is taken as the start of its frame.
            edges = np.r_[times, times[-1] + (times[-1] - times[-2] if len(times) > 1 else 1)]
        edges = edges.astype(float).round(9).tolist()
        visits = [(edges[a], edges[b], str(states[a])) for a, b in zip(*runs(states), strict=True)]
        write_textgrid(file, {"state": visits})
