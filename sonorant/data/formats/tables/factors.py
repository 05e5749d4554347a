"""Columns of text as numbers: a code for each label of a feature, and indicators for an input."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from sonorant.data.dataset import Dataset, LoadSettings
from sonorant.data.formats.tables.cells import MISSING
from sonorant.data.formats.tables.columns import column_key
from sonorant.runtime.notices import listing

if TYPE_CHECKING:
    from sonorant.data.formats.tables.table import Table

MOST_LABELS = 1000
# Among labels, "none" is a level, such as that of a control group.
_NO_LABEL = set(MISSING) - {"none"}


class NewLabels(ValueError):
    """It ends the reading only of data for a fit, which knows its labels already."""

    def __init__(self, where: str, column: str, new: list[str], known: Sequence[str]) -> None:
        had = f"whose labels were {listing(known)}" if known else "which held numbers"
        super().__init__(f"{where}: {new[0]!r} is new in the column {column}, {had} in fitting")
        self.column, self.labels = column, sorted([*known, *new])


def with_all_labels(
    read: Callable[[LoadSettings], Dataset], settings: LoadSettings, fitted: bool
) -> Dataset:
    """`read`, begun again whenever a table has further labels, so that all tables agree."""
    while True:
        try:
            return read(settings)
        except NewLabels as found:
            if fitted:
                raise
            others = (own for own in settings.levels if own[0] != found.column)
            settings = replace(settings, levels=(*others, (found.column, *found.labels)))


def with_codes(table: "Table", columns: Sequence[str], settings: LoadSettings) -> "Table":
    """The table with numbers for the labels of those `columns` that hold text."""
    coded = {}
    for column in columns:
        known = settings.labels_of(column)
        if not known and not table.is_text(column):
            continue
        cells = [_label(str(cell)) for cell in table.cells[column]]
        new = sorted({cell for cell in cells if cell.lower() not in _NO_LABEL} - set(known))
        _check_labels(table, column, [*known, *new])
        if new:
            line = table.cells.index[cells.index(new[0])]
            raise NewLabels(f"{table.path}: line {line}", column_key(column), new, known)
        codes = {label: float(code) for code, label in enumerate(known)}
        coded[column] = [codes.get(cell, np.nan) for cell in cells]
    return replace(table, cells=table.cells.assign(**coded))


def _label(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).split())


def _check_labels(table: "Table", column: str, labels: list[str]) -> None:
    if len(labels) > MOST_LABELS:
        raise ValueError(f"{table.path}: {column} has over {MOST_LABELS:,} labels")
    spellings: dict[str, str] = {}
    for label in labels:
        if (other := spellings.setdefault(label.casefold().rstrip("."), label)) != label:
            raise ValueError(
                f"{table.path}: {column} has both {other!r} and {label!r}; spell them one way, or "
                "so that they differ in more than case or a full stop"
            )


def with_indicators(inputs: np.ndarray, settings: LoadSettings) -> np.ndarray:
    """The inputs, with each coded one as a column for every label but its first."""
    columns = []
    for name, values in zip(settings.inputs, np.hsplit(inputs, inputs.shape[1]), strict=True):
        labels = settings.labels_of(name)
        indicators = np.where(np.isnan(values), np.nan, values == np.arange(1, len(labels)))
        columns.append(indicators if labels else values)
    return np.hstack(columns)
