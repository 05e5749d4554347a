"""Keeping a cache within its size."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def remove(entry: Path) -> None:
    """Delete a file or folder of a cache, which another process may have deleted already."""
    if entry.is_dir():
        shutil.rmtree(entry, ignore_errors=True)
    with suppress(OSError):
        entry.unlink()


def evict(entries: Iterable[Path], most_bytes: float) -> None:
    """Remove the entries that were used longest ago, until the rest fit. The latest one stays."""
    uses = []
    for entry in entries:
        with suppress(OSError):
            files = [file.stat() for file in (entry.iterdir() if entry.is_dir() else [entry])]
            last_use = max((max(file.st_atime, file.st_mtime) for file in files), default=0)
            uses.append((last_use, sum(file.st_size for file in files), entry))
    total = 0
    for age, (_, size, entry) in enumerate(sorted(uses, reverse=True)):
        total += size
        if age and total > most_bytes:
            remove(entry)
