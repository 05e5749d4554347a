"""Delimited text as people and spreadsheets write it."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from sonorant.data.formats.tables.cells import MISSING, is_comment
from sonorant.data.formats.tables.columns import column_key
from sonorant.data.formats.tables.headers import Rows, split_header
from sonorant.data.formats.tables.table import Table
from sonorant.data.formats.text import read_text
from sonorant.runtime.inputs import MOST_BYTES
from sonorant.runtime.limits import check_room

_HEAD_CHARACTERS = 2**17
_BYTES_PER_CELL = 150


def read_table(path: Path, series: bool = False, most_bytes: int = MOST_BYTES) -> Table:
    """Read a table, finding its delimiter and header and passing over titles and comments.

    A table of `series` may have units or further levels under its header, and if it is large and
    regular its numbers are parsed at once.
    """
    text = read_text(path, most_bytes, "split it or save it as .npy")
    delimiter = _delimiter(text[:_HEAD_CHARACTERS])
    if series and len(text) > 2 * _HEAD_CHARACTERS:
        with suppress(ValueError):
            return _read_regular(path, text, delimiter)
    cells = text.count(delimiter) + text.count("\n")
    check_room(_BYTES_PER_CELL * cells, str(path), "split it, or save it as .npy")
    return _parse(path, text, delimiter, series)


def _read_regular(path: Path, text: str, delimiter: str) -> Table:
    """The table by the layout of its head. It raises unless every row is like those."""
    head = _parse(path, text[: text.rindex("\n", 0, _HEAD_CHARACTERS)], delimiter, series=True)
    names, first = list(head.cells), head.cells.index[0]
    numeric = [name for name in names if _holds_plain_numbers(head, name)]
    expected = head.numbers(numeric)
    body = text.split("\n", first - 1)[-1].rstrip("\n").encode()
    rows = body.count(b"\n") + 1
    if body.count(delimiter.encode()) != rows * (len(names) - 1) or b"\n\n" in body:
        raise ValueError("its rows differ in length")
    commas = any(head.cells[name].str.contains(",", regex=False).any() for name in numeric)
    cells = pd.read_csv(
        io.BytesIO(body),
        sep=delimiter,
        names=names,
        dtype={name: float if name in numeric else object for name in names},
        decimal="," if commas else ".",
        na_values={name: [*MISSING, *map(str.upper, MISSING), "NaN"] for name in numeric},
        keep_default_na=False,
        skip_blank_lines=False,
    ).set_axis(range(first, first + rows))
    if not np.allclose(cells[numeric][: len(expected)], expected, 1e-12, 0, equal_nan=True):
        raise ValueError("its head reads otherwise")
    words = {name: cells[name].fillna("").str.strip() for name in names if name not in numeric}
    return replace(head, cells=cells.assign(**words))


def _holds_plain_numbers(head: Table, name: str) -> bool:
    """Identifiers such as 007, or longer than a float holds, stay text."""
    if head.is_text(name) or head.is_date(name):
        return False
    return not head.cells[name].str.fullmatch(r"0\d+|\d{16,}").any()


def _parse(path: Path, text: str, delimiter: str, series: bool) -> Table:
    if delimiter == " ":
        text = re.sub(r"(?m)^ +| +$", "", text)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, blank = {}, []
    try:
        for row in reader:
            if row:
                rows[reader.line_num] = [cell.strip() for cell in row]
            else:
                blank.append(reader.line_num)
    except csv.Error as error:
        raise ValueError(f"{path}: line {reader.line_num}: {error}") from None
    table = table_of_rows(path, rows, series)
    lines = table.cells.index
    blank = [line for line in blank if lines[0] < line < lines[-1]]
    # A blank line after every row is only double spacing.
    if series and len(table.cells.columns) == 1 and blank and np.diff(lines).min() == 1:
        cells = table.cells.reindex(sorted([*lines, *blank]), fill_value="")
        return replace(table, cells=cells, blank_lines=tuple(blank))
    return replace(table, point_may_group=delimiter in ";\t")


def table_of_rows(path: Path, all_rows: Rows, series: bool) -> Table:
    header, units, rows, first_line = split_header(path, all_rows, series)
    if not rows:
        raise ValueError(f"{path}: has a header but no rows")
    width = len(header or rows[first_line])
    while header and not header[width - 1]:
        width -= 1
    for line, row in rows.items():
        if any(row[width:]) or (len(row) < width and any(row)):
            raise ValueError(
                f"{path}: line {line} has {len(row)} cells, but line {first_line} has {width}"
            )
    names = header[:width] if header else list(map(str, range(width)))
    cells = pd.DataFrame(list(rows.values()), list(rows), dtype=object)
    cells = cells.reindex(columns=range(width)).fillna("").set_axis(names, axis=1)
    # Spreadsheets pad a table with blank columns; a named one is a feature that is all missing.
    blank = (cells == "").all().to_numpy() & [not header or not name for name in names]
    cells = cells.loc[:, ~blank]
    repeated = [key for key, count in Counter(map(column_key, cells)).items() if count > 1]
    if repeated:
        raise ValueError(f"{path}: more than one column is named {repeated[0]!r}")
    return Table(path, cells, bool(header), dict(zip(names, units, strict=False)))


def _delimiter(text: str) -> str:
    """The first candidate that splits most lines. Commas come late, as they may be decimal."""
    lines = [line.strip(" ") for line in text.split("\n", 200)[:200]]
    lines = [re.sub(r'"[^"]*"', "", line) for line in lines if line and not is_comment(line)]
    for candidate in "\t;|, ":
        if 2 * sum(candidate in line for line in lines) > len(lines):
            return candidate
    return "\t"
