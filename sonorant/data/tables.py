"""Delimited text as people and spreadsheets write it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float

from sonorant.data.columns import column_key, ticks_per_second
from sonorant.data.limits import check_room
from sonorant.data.notices import listing
from sonorant.data.text import read_text

_HEAD_CHARACTERS = 2**17
_BYTES_PER_CELL = 150
_MISSING = ["", "nan", "na", "n/a", "#n/a", "null", "none", "-", "?", "."]
_NUMBER = re.compile(r"[-+\u2212]?(\d[\d.,]*|[.,]\d+|inf(inity)?)(e[-+]?\d+)?", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_THOUSANDS = r"[-+]?[1-9]\d{0,2},\d{3}"


@dataclass(frozen=True)
class Table:
    """Cells as text, indexed by line number. Without a header, columns are named 0, 1, 2...

    In a large table of series, columns of numbers are numbers already.
    """

    path: Path
    cells: pd.DataFrame
    has_header: bool
    units: dict[str, str] = field(default_factory=dict)

    def find(self, name: str) -> str:
        """The column that `name` means, whatever its case or spacing."""
        matches = [column for column in self.cells if column_key(column) == column_key(name)]
        if not matches:
            columns = listing(list(self.cells), 20)
            raise ValueError(f"{self.path}: has no column {name!r}; its columns are {columns}")
        return name if name in matches else matches[0]

    @property
    def clock(self) -> str | None:
        """The first column that is named as a time."""
        return next(filter(ticks_per_second, self.cells), None)

    def ticks(self, column: str) -> int:
        """How many of a clock's units make a second, by its name or the row of units."""
        unit = self.units.get(column, "")
        return ticks_per_second(f"{column} {unit}") or ticks_per_second(column) or 1

    def without_blank_rows(self) -> "Table":
        return replace(self, cells=self.cells[(self.cells != "").any(axis=1)])

    def rows_without_values(self) -> np.ndarray:
        """Which rows hold nothing but marks for a missing value."""
        absent = np.ones(len(self.cells), bool)
        for _, cells in self.cells.items():
            rest = cells[absent]
            absent[absent] = (
                rest.isna() if cells.dtype == float else rest.str.lower().isin(_MISSING)
            )
        return absent

    def is_text(self, column: str) -> bool:
        """Whether a column holds words and not a single number."""
        if self.cells[column].dtype == float:
            return False
        filled = (cell for cell in self.cells[column] if cell.lower() not in _MISSING)
        first = next(filled, "0")
        return _is_word(first) and all(map(_is_word, filled))

    def numbers(self, columns: list[str]) -> Float[np.ndarray, "rows columns"]:
        """The columns as numbers, with either decimal mark and NaN for a missing value."""
        if (self.cells[columns].dtypes == np.float64).all():
            return self.cells[columns].to_numpy()
        cells = self.cells[columns].to_numpy(object)
        try:
            return np.where(cells == "", "nan", cells).astype(float)
        except ValueError:
            text = (
                pd.Series(cells.ravel(), dtype=str).str.normalize("NFKC").str.replace("\u2212", "-")
            )
        text = text.mask(text.str.lower().isin(_MISSING), "nan")
        commas = text.str.contains(",", regex=False)
        if commas.any():
            points = text.str.contains(".", regex=False)
            if points.any() or text[commas].str.fullmatch(_THOUSANDS).all():
                raise self._bad_cell(
                    columns,
                    commas.argmax(),
                    "is ambiguous; use one decimal mark and no thousands separator",
                )
            text = text.str.replace(",", ".")
        bad = pd.to_numeric(text, errors="coerce").isna() & (text != "nan")
        if bad.any():
            raise self._bad_cell(
                columns, bad.argmax(), "is not a number; correct it, or pick other columns"
            )
        return text.to_numpy(object).astype(float).reshape(cells.shape)

    def _bad_cell(self, columns: list[str], position: int, problem: str) -> ValueError:
        row, column = divmod(position, len(columns))
        return ValueError(
            f"{self.path}: line {self.cells.index[row]}, column {columns[column]}: "
            f"{self.cells[columns[column]].iloc[row]!r} {problem}"
        )


def read_table(path: Path, units: bool = False, text_columns: Sequence[str] | None = None) -> Table:
    """Read a table, finding its delimiter and header and passing over titles and comments.

    With `units`, words between the header and the numbers are passed over too. Given
    `text_columns`, a large and regular table has its other numbers parsed at once.
    """
    text = read_text(path)
    delimiter = _delimiter(text[:_HEAD_CHARACTERS])
    if text_columns is not None and len(text) > 2 * _HEAD_CHARACTERS:
        with suppress(ValueError):
            return _read_regular(path, text, delimiter, units, text_columns)
    cells = text.count(delimiter) + text.count("\n")
    check_room(_BYTES_PER_CELL * cells, str(path), "split it, or save it as .npy")
    return _parse(path, text, delimiter, units)


def _read_regular(
    path: Path, text: str, delimiter: str, units: bool, text_columns: Sequence[str]
) -> Table:
    """The table by the layout of its head. It raises unless every row is like those."""
    head = _parse(path, text[: text.rindex("\n", 0, _HEAD_CHARACTERS)], delimiter, units)
    names, first = list(head.cells), head.cells.index[0]
    kept = set(map(column_key, text_columns))
    numeric = [n for n in names if column_key(n) not in kept and not head.is_text(n)]
    expected = head.numbers(numeric)
    body = text.split("\n", first - 1)[-1].rstrip("\n").encode()
    rows = body.count(b"\n") + 1
    if body.count(delimiter.encode()) != rows * (len(names) - 1):
        raise ValueError("its rows differ in length")
    commas = any(head.cells[name].str.contains(",", regex=False).any() for name in numeric)
    cells = pd.read_csv(
        io.BytesIO(body),
        sep=delimiter,
        names=names,
        dtype={name: float if name in numeric else object for name in names},
        decimal="," if commas else ".",
        na_values={name: [*_MISSING, *map(str.upper, _MISSING), "NaN"] for name in numeric},
        keep_default_na=False,
        skip_blank_lines=False,
    ).set_axis(range(first, first + rows))
    if not np.allclose(cells[numeric][: len(expected)], expected, 1e-12, 0, equal_nan=True):
        raise ValueError("its head reads otherwise")
    words = {name: cells[name].fillna("").str.strip() for name in names if name not in numeric}
    return replace(head, cells=cells.assign(**words))


def _parse(path: Path, text: str, delimiter: str, units: bool) -> Table:
    if delimiter == " ":
        text = re.sub(r"(?m)^ +| +$", "", text)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = {reader.line_num: [cell.strip() for cell in row] for row in reader if row}  # noqa: B035
    except csv.Error as error:
        raise ValueError(f"{path}: line {reader.line_num}: {error}") from None
    rows = _body(path, rows)
    first_line, first = next(iter(rows.items()))
    has_header = _is_header(first, list(rows.values())[1:50])
    width, unit_row = len(first), []
    if has_header:
        del rows[first_line]
        second = next(iter(rows), first_line)
        if units and _is_units(rows.get(second, []), list(rows.values())[1:2]):
            unit_row = rows.pop(second)
        while not first[width - 1]:
            width -= 1
    for line, row in rows.items():
        if any(row[width:]) or (len(row) < width and any(row)):
            raise ValueError(
                f"{path}: line {line} has {len(row)} cells, but line {first_line} has {width}"
            )
    if not rows:
        raise ValueError(f"{path}: has a header but no rows")
    names = first[:width] if has_header else list(map(str, range(width)))
    cells = pd.DataFrame(list(rows.values()), list(rows), dtype=object)
    cells = cells.reindex(columns=range(width)).fillna("").set_axis(names, axis=1)
    # Spreadsheets pad a table with blank columns; a named one is a feature that is all missing.
    blank = (cells == "").all().to_numpy() & [not has_header or not name for name in names]
    cells = cells.loc[:, ~blank]
    repeated = [key for key, count in Counter(map(column_key, cells)).items() if count > 1]
    if repeated:
        raise ValueError(f"{path}: more than one column is named {repeated[0]!r}")
    return Table(path, cells, has_header, dict(zip(names, unit_row, strict=False)))


def _is_comment(start: str) -> bool:
    return start.startswith(("#", "sep=")) and not _SPREADSHEET_ERROR.match(start)


def _is_aside(row: list[str], width: int) -> bool:
    """A comment among the rows. A full row is data even so: its name may begin with #."""
    return _is_comment(row[0]) and (sum(map(bool, row)) == 1 or len(row) != width)


def _is_word(cell: str) -> bool:
    return cell.lower() not in _MISSING and not _NUMBER.fullmatch(cell)


def _delimiter(text: str) -> str:
    """The first candidate that splits most lines. Commas come late, as they may be decimal."""
    lines = [line.strip(" ") for line in text.split("\n", 200)[:200]]
    lines = [re.sub(r'"[^"]*"', "", line) for line in lines if line and not _is_comment(line)]
    for candidate in "\t;|, ":
        if 2 * sum(candidate in line for line in lines) > len(lines):
            return candidate
    return "\t"


def _body(path: Path, rows: dict[int, list[str]]) -> dict[int, list[str]]:
    """The rows from the header on, without comments, titles or blank rows at either end."""
    lines = [line for line, row in rows.items() if any(row) and not _is_comment(row[0])]
    if not lines:
        raise ValueError(f"{path}: is empty")
    filled = [sum(map(bool, rows[line])) for line in lines[:200]]
    start = 0
    while start + 1 < len(filled) and _is_title(rows[lines[start]], rows[lines[start + 1]], filled):
        start += 1
    first = rows[lines[start]]
    above = rows.get(lines[start] - 1, [])
    if start and len(above) == 1 and len(first) == 2 and re.fullmatch(r"-?\d+", "".join(first)):
        raise ValueError(
            f"{path}: line {lines[start]} may be two columns or one number with a decimal comma; "
            "name every column in the header, or use decimal points"
        )
    last = max(line for line, row in rows.items() if any(row) and not _is_aside(row, len(first)))
    body = {
        line: row
        for line, row in rows.items()
        if lines[start] <= line <= last and not _is_aside(row, len(first))
    }
    if max(filled) > 1:
        body = {line: row for line, row in body.items() if row != [""]}
    if len(above) == len(first) and above[0].startswith("#") and not any(map(_is_word, first)):
        # numpy.savetxt writes the header as a comment.
        return {lines[start] - 1: [above[0].lstrip("# "), *above[1:]]} | body
    return body


def _is_title(row: list[str], below: list[str], filled: list[int]) -> bool:
    """Words above the table: a lone cell, or a line that is shorter than the header under it."""
    cells = [cell for cell in row if cell]
    above_words = any(map(_is_word, below))
    if max(filled) == 1:
        return _is_word(cells[0]) and above_words
    narrow = len(cells) < sorted(filled)[len(filled) // 2]
    lone = len(cells) == 1 and bool(row[0])
    return _is_word(cells[0]) and (lone or (narrow and bool(row[0]) and above_words))


def _is_units(row: list[str], below: list[list[str]]) -> bool:
    """A second header row: it has no number, and has a word where the next row has one."""
    pairs = zip(row, below[0] if below else (), strict=False)
    numeric = (_is_word(cell) and _NUMBER.fullmatch(under) for cell, under in pairs)
    values = any(_NUMBER.fullmatch(cell) or _SPREADSHEET_ERROR.match(cell) for cell in row)
    return len(row) > 1 and not values and any(numeric)


def _is_header(first: list[str], others: list[list[str]]) -> bool:
    """A header has a word above a number or only words, or is pandas' 0, 1, 2..."""
    numbered = [cell for cell in first if cell]
    if len(first) > 1 and numbered == list(map(str, range(len(numbered)))):
        return not first[0] or any("." in cell for row in others for cell in row)
    below = others[0] if others else []
    return all(map(_is_word, numbered)) or any(
        _is_word(cell) and not _is_word(under) for cell, under in zip(first, below, strict=False)
    )
