"""pandas DataFrames, read by the same rules as tables in files."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sonorant.data.dataset import Dataset, LoadSettings, concatenate

if TYPE_CHECKING:
    from sonorant.data.formats.tables.table import Table


def dataframes_in(source: Any) -> list[Any]:
    """`source` as a list of DataFrames and Series, which is empty if it is anything else."""
    items = list(source) if isinstance(source, list | tuple) else [source]
    return items if all(hasattr(item, "iloc") for item in items) else []


def from_dataframes(dataframes: Sequence[Any], settings: LoadSettings) -> Dataset:
    from sonorant.data.formats.tables.series import table_sequences

    parts = []
    for index, frame in enumerate(dataframes):
        name = f"sequence {index}"
        parts.append(table_sequences(as_table(frame, Path(name)), name, settings, layout=False))
    return concatenate(parts, settings)


def as_table(frame: Any, path: Path) -> "Table":
    """An index becomes columns, unless it only numbers the rows."""
    import pandas as pd

    from sonorant.data.formats.tables.dates import seconds_of
    from sonorant.data.formats.tables.headers import joined_names
    from sonorant.data.formats.tables.table import Table

    has_header = frame.ndim == 2
    frame = frame if has_header else frame.to_frame("0")
    levels = frame.columns.to_frame().astype(str).to_numpy().T.tolist()
    columns = list(zip(joined_names(levels), (values for _, values in frame.items()), strict=True))
    own = [name for name, _ in columns]
    index = [(name, values) for name, values in _index_columns(frame.index) if name not in own]
    if frame.empty or len(set(own)) < len(own):
        raise ValueError(f"{path}: is empty, or has two columns of one name")
    cells, dates = {}, set()
    for name, values in [*index, *columns]:
        if values.dtype.kind in "mM" or isinstance(values.dtype, pd.PeriodDtype):
            cells[name] = seconds_of(values)
            dates.add(name)
        elif values.dtype.kind == "c":
            raise ValueError(f"{path}: {name} is not a column of real numbers")
        elif pd.api.types.is_numeric_dtype(values) and not _has_long_identifiers(values):
            cells[name] = values.to_numpy(float, na_value=float("nan"))
        else:
            text = values.astype(str).astype(object).where(values.notna(), "")
            cells[name] = pd.Series(text.to_numpy(), dtype=object)
    in_index = frozenset(name for name, _ in index)
    return Table(
        path, pd.DataFrame(cells), has_header, dates=frozenset(dates), index_columns=in_index
    )


def _has_long_identifiers(values: Any) -> bool:
    """Whole numbers that floats would run together."""
    return values.dtype.kind in "iu" and values.notna().any() and values.abs().max() > 2**53


def _index_columns(index: Any) -> list[tuple[str, Any]]:
    if index.nlevels == 1 and index.name is None:
        timed = index.dtype.kind in "mM" or str(index.dtype).startswith("period")
        return [("date", index.to_series())] if timed else []
    # `pandas.concat` with keys leaves its levels unnamed, and the innermost numbers the rows.
    unnamed = [*(f"level {level} id" for level in range(index.nlevels - 1)), "index"]
    return [
        (default if name is None else str(name), index.get_level_values(level).to_series())
        for level, (name, default) in enumerate(zip(index.names, unnamed, strict=True))
    ]
