"""Writing tables and TextGrids."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import numpy as np

from sonorant.runtime.writing import atomically

_BLOCK_ROWS = 4096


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
