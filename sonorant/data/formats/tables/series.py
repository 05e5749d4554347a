"""From a table to sequences, once its columns have their roles."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sonorant.data.dataset import Dataset, LoadSettings
from sonorant.data.formats.tables import clocks
from sonorant.data.formats.tables.columns import column_key
from sonorant.data.formats.tables.factors import with_codes, with_indicators
from sonorant.data.formats.tables.roles import Kind, Roles, assign_roles
from sonorant.data.formats.tables.table import Table
from sonorant.data.wild_values import check_values, with_missing
from sonorant.runtime.limits import check_room
from sonorant.runtime.notices import listing, notify

_SUMMARY = re.compile(
    r"(grand |sub)?(totals?|sum|mean|average|avg|median|std|sd|stdev|min|max|count):?",
    re.IGNORECASE,
)


def table_sequences(
    table: Table, name: str, settings: LoadSettings, layout: bool = True
) -> Dataset:
    """The table's sequences. `layout` says that it may have rows which are no frames, as a file
    may: spacing, and totals at the foot.
    """
    table = table.with_missing(settings.missing)
    if settings.inherited and settings.columns and not all(map(table.has, settings.columns)):
        # New data may hold only the features, under no names or under others.
        settings = replace(settings, columns=None)
    if layout:
        table = _without_summary(table)
        _check_blank_lines(table, settings)
    blank = table.rows_without_values()
    if blank.all():
        raise ValueError(f"{table.path}: every value is missing")
    filled = replace(table, cells=table.cells[~blank]) if blank.any() else table
    roles = assign_roles(filled, settings)
    if blank.any() and not (roles.split.keys or roles.clock):
        # With nothing to number the frames, an empty row is a frame too.
        if layout and len(table.cells.columns) > 1:
            notify(
                f"{table.path}: rows of empty cells are read as missing frames "
                f"(lines {listing(list(table.cells.index[blank]))}). "
                "Delete them if they are spacing."
            )
        filled, rows = table, [np.arange(len(blank))]
    else:
        rows = roles.split.rows
    columns = [*roles.features, *map(table.find, settings.inputs)]
    factors = {*map(column_key, settings.factors + settings.inputs)}
    filled = with_codes(filled, [name for name in columns if column_key(name) in factors], settings)
    values = with_missing(filled.numbers(columns), settings.missing)
    lines = filled.cells.index
    if layout:
        _check_no_total(filled, values)
    check_values([values], columns, settings, lambda _, row: f"{table.path}: line {lines[row]}")
    if not settings.columns:
        _report(roles)
    names, sequences, times = zip(*_sequences(filled, name, roles, rows, values), strict=True)
    features, inputs = zip(
        *(np.hsplit(own, [len(roles.features)]) for own in sequences), strict=True
    )
    header = tuple(roles.features) if table.has_header else None
    covariates = tuple(with_indicators(own, settings) for own in inputs if settings.inputs)
    return Dataset(features, names, header, times, inputs=covariates or None)


def _report(roles: Roles) -> None:
    """The same for every file of a kind, so that it is shown once."""
    if not roles.unused:
        return
    said = [f"Not modelled: {listing([name or '(unnamed)' for name in roles.unused])}."]
    if roles.clock:
        said.append(f"The clock is {roles.clock.name}.")
    if roles.split.keys:
        said.append(f"Sequences are told apart by {listing([k.name for k in roles.split.keys])}.")
    notify(" ".join([*said, "To choose otherwise, name the features (--columns)."]))


def _sequences(
    table: Table, name: str, roles: Roles, rows: list[np.ndarray], values: np.ndarray
) -> Iterator[tuple[str, np.ndarray, np.ndarray | None]]:
    """The name, frames and times of each sequence. Rows absent from the clock are missing."""
    keys = [table.cells[key.name].to_numpy() for key in roles.split.keys]
    names = ["/".join([name, *(_key_text(key[own[0]]) for key in keys)]) for own in rows]
    clock = roles.clock
    if clock is None:
        yield from ((name, values[own], None) for name, own in zip(names, rows, strict=True))
        return
    ticks = clocks.weekdays_as_frames(clock.times) if clock.is_date else clock.times
    period = clocks.period_of(roles.split.steps(ticks))
    pieces = [clocks.stretches(ticks[own], period) for own in rows]
    total = sum(frames[-1] + 1 for piece in pieces for _, frames in piece)
    check_room(8 * total * values.shape[1], f"{table.path}, with its gaps", "use --clock none")
    if period is None and len(values) > len(rows):
        notify(f"{clock.name} is uneven, but each row is taken as the next frame.")
    if total > len(values):
        notify(f"{table.path}: {total - len(values)} frames that {clock.name} skips are missing.")
    if any(len(piece) > 1 for piece in pieces):
        notify(f"{table.path}: a new sequence starts at each very long gap in {clock.name}.")
    for name, own, piece in zip(names, rows, pieces, strict=True):
        for number, (part, frames) in enumerate(piece, 1):
            filled = np.full((frames[-1] + 1, values.shape[1]), np.nan)
            filled[frames] = values[own[part]]
            times = np.interp(np.arange(len(filled)), frames, clock.times[own[part]])
            title = name if len(piece) == 1 else f"{name} ({number})"
            yield title, filled, None if clock.kind == Kind.FRAMES else times


def _key_text(cell: str | float) -> str:
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell)
    return str(int(cell)) if cell % 1 == 0 else str(cell)


def _without_summary(table: Table) -> Table:
    """Without the rows at the foot that are headed Total, Mean and the like."""
    cells, end = table.cells, len(table.cells)
    while end > 2:
        row = cells.iloc[end - 1]
        heads = [name for name, cell in row.items() if _SUMMARY.fullmatch(str(cell))]
        if not heads or (cells[heads[0]].iloc[: end - 1] == row[heads[0]]).any():
            break
        end -= 1
    if end == len(cells):
        return table
    notify(f"{table.path}: the summary from line {cells.index[end]} on is left out.")
    last = np.flatnonzero(~table.rows_without_values()[:end]).max(initial=0)
    return replace(table, cells=cells.iloc[: last + 1])


def _check_no_total(table: Table, values: np.ndarray) -> None:
    above, last = values[:-1], values[-1]
    if len(above) < 5 or not np.allclose(np.nansum(above, 0), last, 1e-3, 0):
        return
    if (abs(last) > 2 * np.fmax.reduce(abs(above))).any():
        raise ValueError(
            f"{table.path}: line {table.cells.index[-1]} is the sum of the rows above; "
            "delete it if it is a total"
        )


def _check_blank_lines(table: Table, settings: LoadSettings) -> None:
    """In one column, a spreadsheet writes a missing value as a blank line."""
    if table.blank_lines and "" not in settings.missing:
        raise ValueError(
            f"{table.path}: line {table.blank_lines[0]} is blank, which may be spacing or a "
            "missing value; delete such lines, or say that they are missing (--missing '')"
        )
