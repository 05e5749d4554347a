"""Kaldi's archives of matrices, and the script files that point into them.

kaldiio is not used, because it runs a script file's commands and unpickles an archive's contents.
"""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from sonorant.data.formats.text import locate, numbered_lines
from sonorant.runtime.inputs import note_input

KALDI_SUFFIXES = frozenset({".ark", ".scp"})
_LONGEST_TOKEN = 1000


def read_kaldi(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Each matrix with its key, from a binary or text archive or a script file."""
    if path.suffix.lower() == ".scp":
        yield from _from_script(path)
        return
    with _opened(path) as file:
        while key := _token(file):
            yield key.decode("utf-8-sig"), _matrix(file)


def kaldi_entries(path: Path) -> dict[str, str]:
    """A Kaldi table: the rest of each line, by its first field. A missing file is empty."""
    entries: dict[str, str] = {}
    for number, line in numbered_lines(path).items() if path.exists() else ():
        key, *rest = line.split(maxsplit=1)
        if key in entries:
            raise ValueError(f"{path}: line {number} lists {key} a second time")
        entries[key] = "".join(rest)
    return entries


def kaldi_file(script: Path, key: str, entry: str) -> Path:
    """The file that an entry of a Kaldi script names."""
    if entry.endswith("|") or entry.startswith("|"):
        raise ValueError(
            f"{script}: {key} is a command, and commands are never run; "
            "write its output to a file and list that"
        )
    # Kaldi's paths start from the recipe, which holds data/<name>.
    return locate(entry, script.parent, script.absolute().parent.parent.parent, Path())


def _from_script(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    for key, entry in kaldi_entries(path).items():
        name, offset = re.fullmatch(r"(.*?)(?::(\d+))?", entry).groups()  # type: ignore[union-attr]
        if name.endswith("]"):
            raise ValueError(
                f"{path}: {key} asks for a range of its matrix; copy the features first"
            )
        with _opened(kaldi_file(path, key, name)) as file:
            file.seek(int(offset or 0))
            yield key, _matrix(file)


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    note_input(path)
    with path.open("rb") as file:
        try:
            yield file
        except (ValueError, struct.error) as error:
            raise ValueError(f"{path}: cannot be read as Kaldi features: {error}") from None


def _token(file: BinaryIO) -> bytes:
    """The next word, and the one space that ends it."""
    word = b""
    while (byte := file.read(1)) and not (word and byte.isspace()):
        word += byte.strip()
        if len(word) > _LONGEST_TOKEN:
            raise ValueError("it does not begin with a key")
    return word


def _matrix(file: BinaryIO) -> np.ndarray:
    if (opening := file.read(2)) != b"\0B":
        return _text_matrix(file, opening)
    match kind := _token(file):
        case b"FM" | b"DM":
            return _array(
                file, "<f4" if kind == b"FM" else "<f8", *struct.unpack("<xixi", file.read(10))
            )
        case b"FV" | b"DV":
            return _array(
                file, "<f4" if kind == b"FV" else "<f8", *struct.unpack("<xi", file.read(5))
            )
        case b"CM" | b"CM2" | b"CM3":
            return _decompressed(file, kind).astype(np.float32)
    raise ValueError("an entry is not a matrix or vector of real numbers")


def _array(file: BinaryIO, dtype: str, *shape: int) -> np.ndarray:
    size = np.dtype(dtype).itemsize * int(np.prod(shape, dtype=object))
    if min(shape) < 0 or size > os.fstat(file.fileno()).st_size - file.tell():
        raise ValueError("it is cut short")
    return np.frombuffer(file.read(size), dtype).reshape(shape)


def _decompressed(file: BinaryIO, kind: bytes) -> np.ndarray:
    least, span, rows, columns = struct.unpack("<ffii", file.read(16))

    def scaled(dtype: str, *shape: int) -> np.ndarray:
        return least + span / np.iinfo(dtype).max * _array(file, dtype, *shape)

    if kind != b"CM":
        return scaled("<u2" if kind == b"CM2" else "u1", rows, columns)
    # Each column's bytes are linear between its extremes and quartiles.
    pairs = zip(scaled("<u2", columns, 4), _array(file, "u1", columns, rows), strict=True)
    return np.array([np.interp(codes, [0, 64, 192, 255], knots) for knots, codes in pairs]).T


def _text_matrix(file: BinaryIO, opening: bytes) -> np.ndarray:
    lines = [opening + file.readline()]
    if not re.match(rb"\s*\[", lines[0]):
        raise ValueError("an entry is not a matrix; audio and alignments are not features")
    while b"]" not in lines[-1]:
        lines.append(file.readline())
        if not lines[-1]:
            raise ValueError("it is cut short")
    rows = [row for line in lines if (row := line.translate(None, b"[]").split())]
    values = np.array(rows, float).reshape(len(rows), -1 if rows else 0)
    return values.ravel() if len(lines) == 1 else values
