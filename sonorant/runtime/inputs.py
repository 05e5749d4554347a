"""Reading files, and the record of those that were read, which no result may replace.

Every reader adds to it and every writer consults it, so a command need not list its own inputs.
"""

import bz2
import gzip
import lzma
import os
import stat
import zlib
from pathlib import Path
from typing import Any

type Identity = tuple[int, int, int, int]

MOST_BYTES = 2**31
_COMPRESSED: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}

_read: dict[Identity, str] = {}
_written: set[Identity] = set()


def uncompressed(path: Path) -> Path:
    """The name that a file has once it is unpacked."""
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path


def suffix_of(path: Path) -> str:
    """What says a file's kind: ".csv" for both a.CSV and a.csv.gz."""
    return uncompressed(path).suffix.lower()


def read_input(path: Path, most: int = MOST_BYTES, advice: str = "split it") -> bytes:
    """All of a file, unpacked. One of more than `most` bytes is refused."""
    note_input(path)
    size = f"{most >> 30} GiB" if most >> 30 else f"{most >> 20} MiB"
    too_large = ValueError(f"{path}: is over {size}; {advice}")
    if path.stat().st_size > most:
        raise too_large
    if path == uncompressed(path):
        return path.read_bytes()
    try:
        with _COMPRESSED[path.suffix.lower()].open(path) as file:
            content = file.read(most + 1)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"{path}: cannot be unpacked: {error}") from None
    if len(content) > most:
        raise too_large
    return content


def _identity(path: Path) -> Identity | None:
    """The same under every name and link of a file, until its content changes."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a third of the time, over thousands of clips)
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def note_input(path: Path, kind: str = "") -> None:
    """`kind` names a result that can be opened, edited and saved in its place, such as a fit."""
    identity = _identity(path)
    if identity and (kind or identity not in _read):
        _read[identity] = kind


def note_output(path: Path) -> None:
    """A program may read its own result back, and still write it again."""
    if identity := _identity(path):
        _written.add(identity)


def check_not_input(path: Path, kind: str = "") -> None:
    """Raise if writing a result of this `kind` at `path` would replace a file that was read."""
    identity = _identity(path)
    if identity in _read and identity not in _written and not (kind and _read[identity] == kind):
        raise ValueError(f"{path}: is an input, which would be lost; choose another name")


def forget_inputs() -> None:
    """Begin a new record, as each command does."""
    _read.clear()
    _written.clear()
