"""Arrays kept in temporary files, which vanish with the process however it ends."""

import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import IO, Any

import numpy as np

from sonorant.data.dataset import Dataset

MOST_BYTES_IN_MEMORY = 2**30


def scratch_file() -> IO[bytes]:
    """A file under TMPDIR or the user's cache. The usual /tmp is often memory itself."""
    import platformdirs

    folder = os.environ.get("TMPDIR") or platformdirs.user_cache_dir("sonorant", ensure_exists=True)
    return tempfile.TemporaryFile(dir=folder)


class Spool(Sequence[Any]):
    """A list of nested arrays that holds none of them in memory."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self.file, self.lock = scratch_file(), threading.Lock()
        self.entries: list[tuple[int, Any]] = []
        for item in items:
            self.append(item)

    def append(self, item: Any) -> None:
        import jax

        leaves, structure = jax.tree.flatten(item)
        with self.lock:
            self.entries.append((self.file.seek(0, os.SEEK_END), structure))
            for leaf in leaves:
                np.lib.format.write_array(self.file, np.asarray(leaf), allow_pickle=False)

    def __getitem__(self, index: Any) -> Any:
        offset, structure = self.entries[index]
        with self.lock:
            self.file.seek(offset)
            leaves = [np.lib.format.read_array(self.file) for _ in range(structure.num_leaves)]
        return structure.unflatten(leaves)

    def __len__(self) -> int:
        return len(self.entries)

    def __del__(self) -> None:
        self.file.close()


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
    outlines, places = [], []
    with scratch_file() as file:
        for part in (part for source in sources for part in source):
            for frames in part:
                places.append((frames.shape, frames.dtype, file.tell()))
                file.write(np.ascontiguousarray(frames).data)
                file.write(bytes(-file.tell() % 8))
            outlines.append(
                (
                    replace(part, sequences=tuple(f[:1].copy() for f in part), inputs=None),
                    part.inputs,
                )
            )
        file.flush()
        contents = np.memmap(file, np.uint8, "r")
    views = (np.ndarray(shape, dtype, contents, offset) for shape, dtype, offset in places)
    return [
        replace(part, sequences=tuple(next(views) for _ in part), inputs=own)
        for part, own in outlines
    ]
