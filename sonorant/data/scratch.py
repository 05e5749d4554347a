"""Sequences too large for memory, mapped from a temporary file."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from sonorant.data.dataset import Dataset
from sonorant.runtime.spool import scratch_file

MOST_BYTES_IN_MEMORY = 2**30


def spilled(parts: Iterator[Dataset]) -> list[Dataset]:
    """The parts, of which those past the first gigabyte have their frames mapped from a file."""
    kept: list[Dataset] = []
    size = 0
    for part in parts:
        size += sum(frames.nbytes for frames in part)
        if size > MOST_BYTES_IN_MEMORY:
            return kept + _mapped([part], parts)
        kept.append(part)
    return kept


def _mapped(*sources: Iterable[Dataset]) -> list[Dataset]:
    stubs, places = [], []
    with scratch_file() as file:
        for part in (part for source in sources for part in source):
            for frames in part:
                places.append((frames.shape, frames.dtype, file.tell()))
                file.write(np.ascontiguousarray(frames).data)
                file.write(bytes(-file.tell() % 8))
            # One frame of each sequence stands in for it, so that the rest can be freed.
            first_frames = tuple(frames[:1].copy() for frames in part)
            stubs.append((replace(part, sequences=first_frames, inputs=None), part.inputs))
        file.flush()
        contents = np.memmap(file, np.uint8, "r")
    views = (np.ndarray(shape, dtype, contents, offset) for shape, dtype, offset in places)
    return [
        replace(part, sequences=tuple(next(views) for _ in part), inputs=own) for part, own in stubs
    ]
