"""Finding a table among the rows of a file: its header, its units, and what surrounds it."""

import re
from functools import partial
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

from sonorant.data.formats.tables.cells import NUMBER, SPREADSHEET_ERROR, is_comment, is_word
from sonorant.data.formats.tables.dates import is_date

type Rows = dict[int, list[str]]

_MOST_HEADER_ROWS = 6


class Headed(NamedTuple):
    """`names` is None if there is no header. `line` is the table's first."""

    names: list[str] | None
    units: list[str]
    rows: Rows
    line: int


def split_header(path: Path, all_rows: Rows, levels: bool) -> Headed:
    """With `levels`, further rows of words above the numbers belong to the header too."""
    rows = _body(path, all_rows)
    lines = list(rows)
    first, others = rows[lines[0]], [rows[line] for line in lines[1:50]]
    if not _is_header(first, others):
        _check_not_numeric_header(path, lines[0], first, others)
        return Headed(None, [], rows, lines[0])
    header = [first, *(_further_levels(others) if levels else [])]
    body = {line: rows[line] for line in lines[len(header) :]}
    above = all_rows.get(lines[0] - 1, [])
    if levels and _repeats(first) and len(above) == len(first) and not is_comment(above[0]):
        # A row of merged cells has few entries, and so was taken for a title.
        header = [above, *header]
    if len(header) > 1 and (_repeats(header[0]) or _has_merged_cells(header)):
        return Headed(joined_names(_spread(header)), [], body, lines[0])
    return Headed(first, header[1] if len(header) > 1 else [], body, lines[0])


def joined_names(levels: list[list[str]]) -> list[str]:
    """One name for each column of a header of several rows, less any row that is all alike."""
    alike = [len(level) > 2 and len(set(level[1:])) == 1 for level in levels]
    telling = [level for level, same in zip(levels, alike, strict=True) if not same] or levels
    return ["_".join(filter(None, parts)) for parts in zip(*telling, strict=True)]


def _repeats(row: list[str]) -> bool:
    filled = [cell for cell in row if cell]
    return len(set(filled)) < len(filled)


def _has_merged_cells(header: list[list[str]]) -> bool:
    return any(
        under and not over for over, under in zip(header[0][1:], header[1][1:], strict=False)
    )


def _spread(header: list[list[str]]) -> list[list[str]]:
    """The header with each merged cell repeated over its columns."""
    width = max(map(len, header))
    levels = [row + [""] * (width - len(row)) for row in header]
    if not any(levels[-1][1:]):
        # pandas names the index on a row of its own, and the levels in the column above it.
        index_name = levels.pop()[0]
        for level in levels:
            level[0] = index_name if level is levels[-1] else ""
    for level in levels[:-1]:
        for column in range(1, width):
            level[column] = level[column] or (level[column - 1] if levels[-1][column] else "")
    return levels


def _further_levels(below: list[list[str]]) -> list[list[str]]:
    """Rows with no number, of which one has a word where the first row of values has a number."""
    for count, row in enumerate(below[:_MOST_HEADER_ROWS]):
        if any(NUMBER.fullmatch(cell) or SPREADSHEET_ERROR.match(cell) for cell in row):
            pairs = (pair for level in below[:count] for pair in zip(level, row, strict=False))
            if len(row) < 2 or not any(is_word(a) and NUMBER.fullmatch(b) for a, b in pairs):
                break
            return list(takewhile(partial(_may_be_level, frames=below[count:]), below[:count]))
    return []


def _may_be_level(row: list[str], frames: list[list[str]]) -> bool:
    """A frame has no number either, if its values are all missing or mistyped beside its label."""
    pairs = (pair for frame in frames for pair in zip(row, frame, strict=False))
    has_label = any(cell == under and is_word(cell) for cell, under in pairs)
    return not is_date(row[0]) and any(map(is_word, row)) and not has_label


def _check_not_numeric_header(
    path: Path, line: int, first: list[str], others: list[list[str]]
) -> None:
    """Wavelengths, frequencies and channel numbers head columns too."""
    try:
        heads = [float(cell) for cell in first]
        columns = [
            [float(cell.replace(",", ".")) for cell in cells if NUMBER.fullmatch(cell)]
            for cells in zip(*others, strict=False)
        ]
    except ValueError:
        return
    if (
        len(heads) < 2
        or len(others) < 3
        or not all(columns)
        or not all(a < b for a, b in pairwise(heads))
    ):
        return
    below = [value for column in columns for value in column]
    whole_above_decimals = all(map(str.isdecimal, first)) and sum(
        v % 1 != 0 for v in below
    ) > 0.9 * len(below)
    far = all(
        not 3 * min(column) - 2 * max(column) <= head <= 3 * max(column) - 2 * min(column)
        for head, column in zip(heads, columns, strict=False)
    )
    if whole_above_decimals or (far and len(others) >= 10):
        raise ValueError(
            f"{path}: line {line} may be a header of numbers or the first frame; start each name "
            f"with a letter, as in x{first[0]}, or add a header above it"
        )


def _is_aside(row: list[str], width: int) -> bool:
    """A comment among the rows. A full row is data even so: its name may begin with #."""
    return is_comment(row[0]) and (sum(map(bool, row)) == 1 or len(row) != width)


def _body(path: Path, rows: Rows) -> Rows:
    """The rows from the header on, without comments, titles or blank rows at either end."""
    lines = [line for line, row in rows.items() if any(row) and not is_comment(row[0])]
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
    if len(above) == len(first) and above[0].startswith("#") and not any(map(is_word, first)):
        # numpy.savetxt writes the header as a comment.
        return {lines[start] - 1: [above[0].lstrip("# "), *above[1:]]} | body
    return body


def _is_title(row: list[str], below: list[str], filled: list[int]) -> bool:
    """Words above the table: a lone cell, or a line that is shorter than the header under it."""
    cells = [cell for cell in row if cell]
    above_words = any(map(is_word, below))
    if max(filled) == 1:
        return is_word(cells[0]) and above_words
    narrow = len(cells) < sorted(filled)[len(filled) // 2]
    lone = len(cells) == 1 and bool(row[0])
    return is_word(cells[0]) and (lone or (narrow and bool(row[0]) and above_words))


def _is_header(first: list[str], others: list[list[str]]) -> bool:
    """A header has a word above a number or only words, or is pandas' 0, 1, 2..."""
    numbered = [cell for cell in first if cell]
    if len(first) > 1 and numbered == list(map(str, range(len(numbered)))):
        return not first[0] or any("." in cell for row in others for cell in row)
    below = others[0] if others else []
    if any(map(is_date, first)):
        return False
    return all(map(is_word, numbered)) or any(
        is_word(cell) and not is_word(under) for cell, under in zip(first, below, strict=False)
    )
