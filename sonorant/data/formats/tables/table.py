"""A table's cells, and the numbers and times that they stand for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from sonorant.data.formats.tables import dates
from sonorant.data.formats.tables.cells import MISSING, is_word
from sonorant.data.formats.tables.columns import (
    column_key,
    is_surely_time,
    may_be_time,
    seconds_per_unit,
)
from sonorant.runtime.notices import listing

_THOUSANDS = r"[-+]?[1-9]\d{0,2},\d{3}"
# The years 1990 to 2100 in Unix time, by which its unit can be told.
_RECENT_SECONDS = 6e8, 4e9


@dataclass(frozen=True)
class Table:
    """Cells as text, indexed by line number. Without a header, columns are named 0, 1, 2...

    In a DataFrame or a large file, columns of numbers are numbers already, and `dates` are seconds.
    """

    path: Path
    cells: pd.DataFrame
    has_header: bool
    units: dict[str, str] = field(default_factory=dict)
    dates: frozenset[str] = frozenset()
    index_columns: frozenset[str] = frozenset()
    # In a table of one column, where they may be missing values.
    blank_lines: tuple[int, ...] = ()
    # Whether it may come from a locale that writes a thousand as 1.000.
    point_may_group: bool = False

    def has(self, name: str) -> bool:
        return name in self.cells or column_key(name) in map(column_key, self.cells)

    def find(self, name: str) -> str:
        """The column that `name` means, whatever its case or spacing."""
        if name in self.cells:
            return name
        for column in self.cells:
            if column_key(column) == column_key(name):
                return column
        columns = listing(list(self.cells), 20)
        raise ValueError(f"{self.path}: has no column {name!r}; its columns are {columns}")

    def find_clock(self) -> str:
        """The column that is named as a time, in a table that must have one."""
        named = [*filter(is_surely_time, self.cells), *filter(may_be_time, self.cells)]
        return next((name for name in named if not self.is_date(name)), None) or self.find("time")

    def seconds(self, column: str) -> Float[np.ndarray, " rows"]:
        """A clock's values, by the unit in its name or under it."""
        cells = self.cells[column]
        if column in self.dates:
            return cells.to_numpy()
        if self.is_date(column):
            try:
                seconds = dates.parse_dates(cells)
            except ValueError as error:
                raise ValueError(f"{self.path}: in {column}, {error}") from None
            if (bad := np.isnan(seconds) & ~cells.str.lower().isin(MISSING).to_numpy()).any():
                raise self._bad_cell([column], bad.argmax(), "is not a date or a time")
            return seconds
        values = self.numbers([column])[:, 0]
        unit = seconds_per_unit(f"{column} {self.units.get(column, '')}")
        if (
            not unit
            and (coded := dates.of_numbers(values, column_key(column) == "date")) is not None
        ):
            return coded
        for power in () if unit else (3, 6, 9):
            if _RECENT_SECONDS[0] < np.fmin.reduce(values) / 10**power < _RECENT_SECONDS[1]:
                unit = 10.0**-power
        return values * unit if unit and unit >= 1 else values / round(1 / (unit or 1))

    def with_missing(self, marks: Sequence[str]) -> "Table":
        """The table with empty cells for those of the `marks` that are words."""
        words = [mark for mark in marks if is_word(mark)]
        return replace(self, cells=self.cells.mask(self.cells.isin(words), "")) if words else self

    def without_blank_rows(self) -> "Table":
        return replace(self, cells=self.cells[(self.cells != "").any(axis=1)])

    def rows_without_values(self) -> Bool[np.ndarray, " rows"]:
        """Which rows hold nothing but marks for a missing value."""
        absent = np.ones(len(self.cells), bool)
        for _, cells in self.cells.items():
            rest = cells.to_numpy()[absent]
            if cells.dtype == float:
                absent[absent] = np.isnan(rest)
            else:
                absent[absent] = [cell.lower() in MISSING for cell in rest]
            if not absent.any():
                break
        return absent

    def _filled(self, column: str) -> Iterator[str]:
        return (cell for cell in self.cells[column].to_numpy() if cell.lower() not in MISSING)

    def is_text(self, column: str) -> bool:
        """Whether a column holds words and not a single number."""
        if self.cells[column].dtype == float:
            return False
        filled = self._filled(column)
        return is_word(next(filled, "0")) and all(map(is_word, filled))

    def is_date(self, column: str) -> bool:
        if self.cells[column].dtype == float:
            return column in self.dates
        first = list(islice(self._filled(column), 3))
        return bool(first) and all(map(dates.is_date, first))

    def loose_numbers(self, column: str) -> Float[np.ndarray, " rows"]:
        """NaN for any cell that is not a number. It serves to judge a column, never to model it."""
        cells = self.cells[column]
        if cells.dtype == float:
            return cells.to_numpy()
        try:
            return cells.to_numpy().astype(float)
        except ValueError:
            return pd.to_numeric(cells.str.replace(",", "."), errors="coerce").to_numpy(float)

    def numbers(self, columns: list[str]) -> Float[np.ndarray, "rows columns"]:
        """The columns as numbers, with either decimal mark and NaN for a missing value."""
        values = self._parsed(columns)
        for index in range(len(columns)) if self.point_may_group else ():
            if (row := _grouped_by_a_point(values[:, index])) is not None:
                raise self._bad_cell(
                    [columns[index]],
                    row,
                    "may be in thousands, beside the column's whole numbers; "
                    "write no thousands separator, or give every number its decimals",
                )
        return values

    def _parsed(self, columns: list[str]) -> Float[np.ndarray, "rows columns"]:
        if (self.cells[columns].dtypes == np.float64).all():
            return self.cells[columns].to_numpy()
        cells = self.cells[columns].to_numpy(object)
        try:
            return np.where(cells == "", "nan", cells).astype(float)
        except ValueError:
            text = (
                pd.Series(cells.ravel(), dtype=str).str.normalize("NFKC").str.replace("\u2212", "-")
            )
        text = text.mask(text.isna() | text.str.lower().isin(MISSING), "nan")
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
            f"{str(self.cells[columns[column]].iloc[row])!r} {problem}"
        )


def _grouped_by_a_point(values: Float[np.ndarray, " rows"]) -> int | None:
    """The first row like 1.012 in a column whose other rows are like 987."""
    sizes = np.where(np.isfinite(values), abs(values), np.nan)
    pointed, whole = sizes[sizes % 1 > 0], sizes[sizes % 1 == 0]
    if not len(pointed) or not len(whole) or pointed.min() < 1:
        return None
    thousands = np.allclose(pointed.round(3), pointed, 0, 1e-9)
    three_digits = not np.allclose(pointed.round(2), pointed, 0, 1e-9)
    if thousands and three_digits and 10 * np.median(pointed) < whole.max() < 1000:
        return int(np.argmax(sizes % 1 > 0))
    return None
