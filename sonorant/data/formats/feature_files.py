"""Files that hold features already: tables, arrays, and the formats of speech toolkits."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from sonorant.data import scratch
from sonorant.data.arrays import checked, pick
from sonorant.data.dataset import Dataset, LoadSettings, as_frames
from sonorant.data.formats.est import is_est_track, read_est_track
from sonorant.data.formats.htk import HTK_SUFFIXES, read_htk
from sonorant.data.formats.kaldi import KALDI_SUFFIXES, read_kaldi
from sonorant.data.formats.tables.dataframes import as_table
from sonorant.runtime.inputs import suffix_of
from sonorant.runtime.notices import listing, notify
from sonorant.runtime.store import DAMAGE, read_arrays

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
ARRAY_SUFFIXES = (".npy", ".npz")
TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".parquet", *ARRAY_SUFFIXES, *_WORKBOOK_SUFFIXES})
# A script file is left out, since it lists what its archives hold.
TOOLKIT_SUFFIXES = HTK_SUFFIXES | {".ark", ".est", ".mcep"}
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")


def holds_features(path: Path) -> bool:
    known = {*TABLE_SUFFIXES, *TOOLKIT_SUFFIXES, *KALDI_SUFFIXES, *_TEXT_SUFFIXES}
    return suffix_of(path) in known or is_est_track(path)


def read_features(path: Path, name: str, settings: LoadSettings) -> Iterator[Dataset]:
    """The file's sequences, a few at a time."""
    suffix = suffix_of(path)
    if suffix in (*_TEXT_SUFFIXES, *_WORKBOOK_SUFFIXES, ".parquet"):
        yield from _table_sequences(path, suffix, name, settings)
        return
    if suffix != path.suffix.lower():
        raise ValueError(f"{path}: only tables are read while compressed; unpack it first")
    arrays = _read_npz(path) if suffix == ".npz" else {}
    if _are_columns(arrays):
        import pandas as pd

        from sonorant.data.formats.tables.series import table_sequences

        yield table_sequences(as_table(pd.DataFrame(arrays), path), name, settings, layout=False)
        return
    if settings.keys and not settings.inherited:
        raise ValueError(f"{path}: a {suffix} file has no sequence column")
    found = (
        _numpy_sequences(arrays or {"": _read_npy(path)})
        if suffix in ARRAY_SUFFIXES
        else _arrays(path, suffix)
    )
    for key, values, columns, times in found:
        # Errors name the file, and results the sequence.
        where = f"{path}, {key}" if key else str(path)
        data = pick(
            Dataset((as_frames(values, where),), (where,), columns, (times,)), settings, path
        )
        if suffix in ARRAY_SUFFIXES or settings.missing:
            data = checked(data, settings)
        yield replace(data, names=(f"{name}/{key}" if key else name,))


def _table_sequences(
    path: Path, suffix: str, name: str, settings: LoadSettings
) -> Iterator[Dataset]:
    # pandas takes longer to import than a small fit takes to run.
    from sonorant.data.formats.tables.delimited import read_table
    from sonorant.data.formats.tables.series import table_sequences
    from sonorant.data.formats.tables.spreadsheets import read_parquet, read_workbook

    if suffix == ".parquet":
        yield table_sequences(read_parquet(path), name, settings, layout=False)
        return
    tables = (
        read_workbook(path) if suffix in _WORKBOOK_SUFFIXES else {"": read_table(path, series=True)}
    )
    for sheet, table in tables.items():
        yield table_sequences(table, f"{name}/{sheet}" if len(tables) > 1 else name, settings)


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        arrays = read_arrays(path)
    except DAMAGE as error:
        raise ValueError(f"{path}: is not a NumPy archive of numbers: {error}") from None
    if not arrays:
        raise ValueError(f"{path}: is empty")
    return arrays


def _are_columns(arrays: dict[str, np.ndarray]) -> bool:
    """Equal vectors called `time`, `x` and `y` are a table, and `trial1`, `trial2` sequences."""
    shapes = {array.shape for array in arrays.values()}
    stems = {name.rstrip("0123456789") for name in arrays}
    return len(shapes) == 1 and len(shapes.pop()) == 1 and len(stems) > 1


def _numpy_sequences(arrays: dict[str, np.ndarray]) -> Iterator[tuple]:
    for name, array in arrays.items():
        key = name if len(arrays) > 1 else ""
        if array.ndim == 3:
            for index, frames in enumerate(array):
                yield f"{key}/{index}".lstrip("/"), frames, None, None
        else:
            yield key, array, None, None


def _arrays(path: Path, suffix: str) -> Iterator[tuple]:
    """The key, frames, columns and times of each sequence, as far as the format has them."""
    if suffix in KALDI_SUFFIXES:
        count, empty = 0, []
        for key, values in read_kaldi(path):
            if values.size:
                count += 1
                yield key, values, None, None
            else:
                empty.append(key)
        if not count:
            raise ValueError(f"{path}: is empty")
        if empty:
            notify(f"{path}: left out, as they have no frames: {listing(empty)}.")
    elif suffix in HTK_SUFFIXES and not is_est_track(path):
        frames, period = read_htk(path)
        yield None, frames, None, period * np.arange(len(frames))
    else:
        track = read_est_track(path)
        yield None, track.values, track.channels, track.times


def _read_npy(path: Path) -> np.ndarray:
    try:
        mapped = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path}: is not a NumPy array of numbers: {error}") from None
    # A map holds its file open, so only a large one is worth keeping.
    return np.asarray(mapped) if mapped.nbytes > scratch.MOST_BYTES_IN_MEMORY else np.array(mapped)
