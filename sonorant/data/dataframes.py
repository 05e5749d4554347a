"""pandas DataFrames, read by the same rules as tables in files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sonorant.data.columns import column_key
from sonorant.data.dataset import Dataset, LoadSettings, concatenate


def dataframes_in(source: Any) -> list[Any]:
    """`source` as a list of DataFrames, which is empty if it is anything else."""
    items = list(source) if isinstance(source, list | tuple) else [source]
    return items if all(hasattr(item, "iloc") and item.ndim == 2 for item in items) else []


def from_dataframes(
    dataframes: Sequence[Any], columns: Sequence[str] | None, sequence_column: str | None
) -> Dataset:
    from pandas.api.types import is_numeric_dtype

    from sonorant.data.series import table_sequences
    from sonorant.data.tables import Table

    parts = []
    for index, frame in enumerate(dataframes):
        cells, name = frame.rename(columns=str).reset_index(drop=True), f"sequence {index}"
        if cells.empty or not cells.columns.is_unique:
            raise ValueError(f"{name}: is empty, or has two columns of one name")
        for column, values in cells.items():
            names_sequences = sequence_column and column_key(column) == column_key(sequence_column)
            if is_numeric_dtype(values) and not names_sequences:
                cells[column] = values.astype(float)
            else:
                cells[column] = values.astype(str).astype(object).where(values.notna(), "")
        table = Table(Path(name), cells, has_header=True)
        parts.append(table_sequences(table, name, columns, sequence_column, spacers=False))
    return concatenate(parts, LoadSettings(None, tuple(columns or ()) or None, sequence_column))
