"""Arrays kept in temporary files, which vanish with the process however it ends."""

import os
import tempfile
import threading
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np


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
