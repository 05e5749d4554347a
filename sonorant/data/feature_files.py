"""Files that hold features already: tables, arrays, and the formats of speech toolkits."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sonorant.data import scratch
from sonorant.data.dataset import Dataset, LoadSettings, as_frames
from sonorant.data.est import is_est_track, read_est_track
from sonorant.data.htk import HTK_SUFFIXES, read_htk
from sonorant.data.kaldi import KALDI_SUFFIXES, read_kaldi
from sonorant.data.notices import listing

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".npy"})
# A script file is left out, since it lists what its archives hold.
TOOLKIT_SUFFIXES = HTK_SUFFIXES | {".ark", ".est", ".mcep"}
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")


def holds_features(path: Path) -> bool:
    known = {*TABLE_SUFFIXES, *TOOLKIT_SUFFIXES, *KALDI_SUFFIXES, *_TEXT_SUFFIXES}
    return path.suffix.lower() in known or is_est_track(path)


def read_features(path: Path, name: str, settings: LoadSettings) -> Iterator[Dataset]:
    """The file's sequences, a few at a time."""
    suffix = path.suffix.lower()
    if suffix in _TEXT_SUFFIXES:
        # pandas takes longer to import than a small fit takes to run.
        from sonorant.data.series import table_sequences
        from sonorant.data.tables import read_table

        table = read_table(path, units=True, text_columns=[settings.sequence_column or ""])
        yield table_sequences(table, name, settings.columns, settings.sequence_column)
        return
    if settings.sequence_column:
        raise ValueError(f"{path}: a {suffix} file has no sequence column")
    for key, values, columns, times in _arrays(path, suffix):
        # Errors name the file, and results the sequence.
        where = f"{path}, {key}" if key else str(path)
        data = Dataset((as_frames(values, where),), (where,), columns, (times,))
        data = replace(data, names=(f"{name}/{key}" if key else name,))
        yield pick(data, settings.columns, path)


def _arrays(path: Path, suffix: str) -> Iterator[tuple]:
    """The key, frames, columns and times of each sequence, as far as the format has them."""
    if suffix == ".npy":
        yield None, _read_npy(path), None, None
    elif suffix in KALDI_SUFFIXES:
        count = 0
        for count, (key, values) in enumerate(read_kaldi(path), 1):  # noqa: B007
            yield key, values, None, None
        if not count:
            raise ValueError(f"{path}: is empty")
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


def pick(data: Dataset, wanted: Sequence[str] | None, path: Path | str) -> Dataset:
    """The `wanted` features: by name, or else by position."""
    if wanted is None:
        return data
    names = data.columns or tuple(map(str, range(data.num_features)))
    for column in wanted:
        if column not in names:
            raise ValueError(f"{path}: has no column {column!r}; its columns are {listing(names)}")
    order = [names.index(column) for column in wanted]
    return replace(
        data,
        sequences=tuple(frames[:, order] for frames in data),
        columns=data.columns and tuple(wanted),
    )
