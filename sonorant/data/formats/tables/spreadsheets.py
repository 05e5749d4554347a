"""Tables in Excel and OpenDocument workbooks, and in Parquet files."""

import io
from pathlib import Path

import pandas as pd

from sonorant.data.formats.tables.cells import NUMBER
from sonorant.data.formats.tables.dataframes import as_table
from sonorant.data.formats.tables.delimited import table_of_rows
from sonorant.data.formats.tables.table import Table
from sonorant.runtime.inputs import read_input
from sonorant.runtime.notices import listing, notify


def read_workbook(path: Path) -> dict[str, Table]:
    """The table on each sheet that holds numbers, by the sheet's name."""
    from python_calamine import CalamineError

    content = io.BytesIO(read_input(path))
    try:
        sheets = pd.read_excel(
            content, None, header=None, dtype=str, na_filter=False, engine="calamine"
        )
    except (CalamineError, ValueError) as error:
        raise ValueError(f"{path}: cannot be read as a workbook: {error}") from None
    tables, notes = {}, []
    for name, sheet in sheets.items():
        rows = {n: [cell.strip() for cell in row] for n, row in enumerate(sheet.to_numpy(), 1)}
        if any(NUMBER.fullmatch(cell) for row in rows.values() for cell in row):
            where = path if len(sheets) == 1 else Path(f"{path}, sheet {name}")
            tables[name] = table_of_rows(where, rows, series=True)
        elif rows:
            notes.append(name)
    if not tables:
        raise ValueError(f"{path}: has no sheet that holds a table")
    if notes:
        notify(f"{path}: passed over sheets with no numbers: {listing(notes)}.")
    return tables


def read_parquet(path: Path) -> Table:
    content = io.BytesIO(read_input(path))
    try:
        frame = pd.read_parquet(content)
    except (ValueError, OSError) as error:
        raise ValueError(f"{path}: cannot be read as Parquet: {error}") from None
    return as_table(frame, path)
