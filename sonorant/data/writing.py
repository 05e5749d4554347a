"""Writing files, tables and TextGrids so that nothing is ever half-written."""

import csv
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import numpy as np

from sonorant.data.destinations import is_stream
from sonorant.data.inputs import check_not_input, note_output

_BLOCK_ROWS = 4096


@contextmanager
def atomically(path: Path, kind: str = "") -> Iterator[Path]:
    """A scratch path for a file or folder, which takes the place of `path` once it is complete.

    Every result is written through here. It replaces no input (see `check_not_input` for `kind`),
    keeps the permissions of what it replaces, and carries over whatever else a folder held.
    """
    check_not_input(path, kind)
    if is_stream(path):
        # Writers may seek, which a pipe cannot.
        with tempfile.TemporaryDirectory() as folder:
            yield (draft := Path(folder, "new"))
            with draft.open("rb") as source, path.open("ab") as stream:
                shutil.copyfileobj(source, stream)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{path.name}.", dir=path.parent))
    draft, previous = scratch / "new", scratch / "previous"
    try:
        yield draft
        places = {new: path / new.relative_to(draft) for new in [*draft.rglob("*"), draft]}
        for new, place in places.items():
            check_not_input(place, kind)
            if new.is_file():
                with new.open("rb+") as handle:
                    os.fsync(handle.fileno())
            if place.exists():
                _inherit_access(place, new)
        # A folder cannot be renamed onto one that holds files.
        if draft.is_dir() and path.is_dir():
            path.rename(previous)
        draft.replace(path)
        for entry in previous.iterdir() if previous.exists() else ():
            if not (path / entry.name).exists():
                entry.rename(path / entry.name)
    except BaseException:
        if previous.exists() and not path.exists():
            previous.rename(path)
        if not previous.exists():
            shutil.rmtree(scratch)
        raise
    shutil.rmtree(scratch)
    for place in places.values():
        note_output(place)


def _inherit_access(old: Path, new: Path) -> None:
    """Give `new` the group, owner, mode and access lists of `old`, as far as the user may."""
    status = old.stat()
    with suppress(OSError, AttributeError):  # Windows has no chown.
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    with suppress(PermissionError):  # Some disks have no modes.
        shutil.copystat(old, new)
        os.utime(new)


def as_text(cell: str) -> str:
    """Guard text that a spreadsheet would run as a formula."""
    risky = re.match(r"\s*[=+\-@]|[\t\r]", cell) and not re.fullmatch(r"[-+]?[\d.]+", cell)
    return f"'{cell}" if risky else cell


@contextmanager
def _table(path: Path, header: Sequence[str], kind: str = "") -> Iterator[TextIO]:
    with atomically(path, kind) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow(map(as_text, header))
        yield file


def write_csv(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], kind: str = ""
) -> None:
    """Write rows as they are; pass the user's own text through `as_text` first."""
    with _table(path, header, kind) as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def write_series(
    path: Path,
    times: np.ndarray,
    columns: Mapping[str, np.ndarray],
    digits: int = 8,
    clock: str = "%.12g",
) -> None:
    """A table of `time` and columns of numbers, with empty cells for NaN."""
    line = clock + f",%.{digits}g" * len(columns) + "\n"
    table = np.column_stack([times.round(7), *columns.values()])
    with _table(path, ["time", *columns]) as file:
        for block in np.split(table, range(_BLOCK_ROWS, len(table), _BLOCK_ROWS)):
            file.write((line * len(block) % tuple(block.ravel().tolist())).replace("nan", ""))


def write_textgrid(path: Path, tiers: dict[str, list[tuple[float, float, str]]]) -> None:
    """Write interval tiers of (start, end, label), in seconds."""
    from praatio import textgrid

    grid = textgrid.Textgrid()
    start = min(0.0, *(intervals[0][0] for intervals in tiers.values() if intervals))
    end = max(intervals[-1][1] for intervals in tiers.values() if intervals)
    for name, intervals in tiers.items():
        grid.addTier(textgrid.IntervalTier(name, intervals, start, end))
    with atomically(path) as draft:
        grid.save(str(draft), format="long_textgrid", includeBlankSpaces=True)
