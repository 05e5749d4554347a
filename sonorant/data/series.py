"""From a table to sequences: which columns are features, and which rows belong together."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from sonorant.data.columns import column_key, is_counter, rises_evenly, ticks_per_second
from sonorant.data.dataset import Dataset
from sonorant.data.notices import listing, notify
from sonorant.data.tables import Table

_GROUP_NAME = re.compile(r"(seq|sequence|trial|subject|speaker|utterance|session)(_?id)?|id")


def table_sequences(
    table: Table,
    name: str,
    columns: Sequence[str] | None,
    sequence_column: str | None,
    spacers: bool = True,
) -> Dataset:
    """The table as one sequence, or as one per value of `sequence_column`.

    `spacers` says that an empty row may be only layout, as it may be in a file.
    """
    group = table.find(sequence_column) if sequence_column else None
    candidates = [column for column in table.cells if column != group]
    time = next(filter(ticks_per_second, candidates), None)
    counters = list(filter(is_counter, candidates))
    if spacers:
        table = _without_spacer_rows(table, identified=bool(group or counters))
    rows = _rows_by_sequence(table, name, group)
    chosen = [table.find(column) for column in columns or ()]
    _check_one_order(table, rows, [c for c in counters if c not in chosen])
    if not chosen:
        if group is None:
            _check_ungrouped(table)
        chosen = [
            column for column in candidates if column not in counters and not table.is_text(column)
        ]
        chosen = [c for c in chosen if len(chosen) == 1 or not _counts_rows(table, c, rows)]
        left_out = [column or "(unnamed)" for column in candidates if column not in chosen]
        if not chosen:
            raise ValueError(f"{table.path}: has only time, index or text columns")
        if left_out:
            notify(
                f"Not modelled, as time, index or text columns: {listing(left_out)}. "
                "Name the features (--columns) or the sequences (--sequence-column) to use them."
            )
    values = table.numbers(chosen)
    times = _numbers_or_none(table, time) if time else None
    return Dataset(
        tuple(values[index] for index in rows.values()),
        tuple(rows),
        tuple(chosen) if table.has_header else None,
        tuple(None if times is None else times[index] for index in rows.values()),
    )


def _numbers_or_none(table: Table, column: str) -> np.ndarray | None:
    """Times are in seconds. Dates and other text give None."""
    if table.is_text(column):
        return None
    return table.numbers([column])[:, 0] / table.ticks(column)


def _without_spacer_rows(table: Table, identified: bool) -> Table:
    """Where frames carry a time or a name, a row of empty cells is no frame. Otherwise it is."""
    if identified:
        return replace(table, cells=table.cells[~table.rows_without_values()])
    empty = (table.cells.isna() | (table.cells == "")).all(axis=1)
    if empty.any():
        notify(
            f"{table.path}: rows of empty cells are read as missing frames "
            f"(lines {listing(list(table.cells.index[empty]))}). Delete them if they are spacing."
        )
    return table


def _rows_by_sequence(table: Table, name: str, group: str | None) -> dict[str, np.ndarray]:
    if group is None:
        return {name: np.arange(len(table.cells))}
    keys = table.cells[group]
    if (keys == "").any():
        raise ValueError(f"{table.path}: line {(keys == '').idxmax()} has no value for {group}")
    return {f"{name}/{key}": rows for key, rows in keys.groupby(keys, sort=False).indices.items()}


def _check_one_order(table: Table, rows: dict[str, np.ndarray], counters: list[str]) -> None:
    """Time that runs backwards means unsorted rows, or several sequences taken for one."""
    for column in counters[:1]:
        values = _numbers_or_none(table, column)
        for index in rows.values() if values is not None else ():
            backwards = np.flatnonzero(np.diff(np.asarray(values)[index]) < 0)
            if len(backwards):
                raise ValueError(
                    f"{table.path}: {column or 'the index'} goes backwards at line "
                    f"{table.cells.index[index[backwards[0] + 1]]}; sort the rows, or name the "
                    "column that tells sequences apart (--sequence-column)"
                )


def _check_ungrouped(table: Table) -> None:
    for column in table.cells:
        if _GROUP_NAME.fullmatch(column_key(column)) and not table.cells[column].is_unique:
            raise ValueError(
                f"{table.path}: {column} looks like the name of a sequence; split by it "
                "(--sequence-column) or name the features (--columns)"
            )


def _counts_rows(table: Table, column: str, rows: dict[str, np.ndarray]) -> bool:
    """Whether a column rises in even steps, as a clock or a row number does."""
    longest = max(rows.values(), key=len)
    cells = table.cells[column].iloc[longest[:1000]].astype(str).str.replace(",", ".")
    return bool(rises_evenly(pd.to_numeric(cells, errors="coerce").to_numpy(), least=4))
