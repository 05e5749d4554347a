"""From files and folders to a Dataset."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from sonorant.data.archives import cached
from sonorant.data.audio import (
    AUDIO_SUFFIXES,
    analysis_rate,
    map_files,
    read_audio,
    sample_rate,
    to_mono,
)
from sonorant.data.dataframes import dataframes_in, from_dataframes
from sonorant.data.dataset import (
    Dataset,
    LoadSettings,
    concatenate,
    from_arrays,
    in_one_order,
)
from sonorant.data.feature_files import (
    TABLE_SUFFIXES,
    TOOLKIT_SUFFIXES,
    holds_features,
    pick,
    read_features,
)
from sonorant.data.features import AudioFeatures
from sonorant.data.labels import LABEL_SUFFIXES
from sonorant.data.notices import listing, notify
from sonorant.data.scratch import spilled


def load(
    source: Any,
    *,
    features: AudioFeatures | str | None = None,
    columns: Sequence[str] | None = None,
    sequence_column: str | None = None,
    groups: Sequence[Any] | Literal["folder"] | None = None,
    cache: str | os.PathLike | None = None,
) -> Dataset:
    """Read sequences from files and folders, or wrap arrays of frames by features.

    Audio becomes `features`: "mfcc" (the default), "plp", "log-mel" or an `AudioFeatures`. A table,
    array, HTK or EST file is one sequence, unless `sequence_column` splits it; a Kaldi archive has
    many. `columns` picks features by name, or by position from 0 where there is no header. `groups`
    gives each sequence's speaker or subject; "folder" takes the folder that holds it.

    Frames past the first gigabyte stay on disk. `cache` is a folder that keeps them for reuse.
    """
    if isinstance(features, str):
        features = AudioFeatures(features)
    if isinstance(columns, str):
        columns = [columns]
    chosen = tuple(map(str, columns)) if columns else None
    by_folder = isinstance(groups, str)
    if by_folder and groups != "folder":
        raise ValueError(f"groups must be 'folder' or one name per sequence, not {groups!r}")
    data = as_dataset(source, LoadSettings(features, chosen, sequence_column, by_folder), cache)
    if sequence_column and not data.settings.sequence_column:
        raise ValueError("sequence_column needs a table or a DataFrame")
    if chosen and data.settings.columns != chosen:
        data = pick(data, chosen, data.names[0])
    if by_folder and not data.settings.group_by_folder:
        raise ValueError("groups='folder' needs files or folders; give arrays one name each")
    return data if groups is None or by_folder else replace(data, groups=tuple(map(str, groups)))


def as_dataset(
    source: Any, settings: LoadSettings | None = None, cache: str | os.PathLike | None = None
) -> Dataset:
    """`source` as a Dataset, reading any files by `settings`."""
    if isinstance(source, Dataset):
        return source
    if isinstance(source, str | os.PathLike):
        source = [source]
    elif not hasattr(source, "ndim"):
        source = list(source)
    settings = settings or LoadSettings()
    if dataframes := dataframes_in(source):
        return from_dataframes(dataframes, settings.columns, settings.sequence_column)
    if hasattr(source, "ndim") or not source or not isinstance(source[0], str | os.PathLike):
        return from_arrays(source)
    files = find_files(source, AUDIO_SUFFIXES | TABLE_SUFFIXES, TOOLKIT_SUFFIXES)
    if cache is None:
        return _load_files(files, settings)
    return cached(Path(cache), files, settings, lambda: _load_files(files, settings))


def _load_files(files: dict[str, Path], settings: LoadSettings) -> Dataset:
    for path in files.values():
        if path.suffix.lower() in LABEL_SUFFIXES:
            raise ValueError(f"{path}: holds labels, not audio or features; give the recording")
    tables = [path for path in files.values() if holds_features(path)]
    if not tables:
        return _load_audio(files, settings)
    if len(tables) < len(files):
        audio = next(path for path in files.values() if not holds_features(path))
        raise ValueError(f"{tables[0]} holds features, but {audio} is audio; give only one kind")
    parts = (part for name, path in files.items() for part in read_features(path, name, settings))
    return concatenate(spilled(in_one_order(parts)), replace(settings, audio=None))


def find_files(inputs: Iterable[str | os.PathLike], *kinds: Collection[str]) -> dict[str, Path]:
    """The files named, and those under the folders named, by unique name.

    A folder gives the files of the first of the `kinds`, or sets of suffixes, that it holds.
    A name is the path below the folder that all inputs share, without its suffix.
    """
    files, roots, skipped = [], [], []
    for path in map(Path, inputs):
        if not path.exists():
            raise FileNotFoundError(f"{path}: no such file or folder")
        roots.append(path if path.is_dir() else path.parent)
        if not path.is_dir():
            files.append(path)
            continue
        inside = _walk(path)
        present = {file.suffix.lower() for file in inside}
        suffixes = next((kind for kind in kinds if not present.isdisjoint(kind)), None)
        if suffixes is None:
            raise ValueError(f"{path}: holds no files of a kind that can be read")
        files += [file for file in inside if file.suffix.lower() in suffixes]
        skipped += [file for file in inside if file.suffix.lower() not in suffixes]
    if skipped:
        notify(f"Passed over {len(skipped)} files of other kinds: {listing(skipped, 3)}.")
    unique = {Path(os.path.abspath(file)): file for file in files}  # noqa: PTH100 (keeps links)
    if len(unique) < len(files):
        notify(f"{len(files) - len(unique)} files were given twice, and are read once.")
    root = os.path.commonpath([os.path.abspath(folder) for folder in roots])  # noqa: PTH100
    relative = [file.relative_to(root) for file in unique]
    names = [file.with_suffix("").as_posix() for file in relative]
    if len({name.casefold() for name in names}) < len(names):
        names = [file.as_posix() for file in relative]
    return dict(zip(names, unique.values(), strict=True))


def _walk(folder: Path) -> list[Path]:
    """The files under a folder, following links but entering no folder twice."""

    def fail(error: OSError) -> None:
        raise error

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        seen.add(Path(parent).resolve())
        visible = (name for name in sorted(folders) if not name.startswith("."))
        folders[:] = [name for name in visible if Path(parent, name).resolve() not in seen]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files)


def _load_audio(files: dict[str, Path], settings: LoadSettings) -> Dataset:
    if settings.sequence_column:
        raise ValueError(f"{next(iter(files.values()))}: audio has no sequence column")
    features = settings.audio or AudioFeatures()
    rate = analysis_rate({path: sample_rate(path) for path in files.values()}, features.rate)

    names = {path: name for name, path in files.items()}

    def extract(path: Path) -> Dataset:
        frames = features(to_mono(read_audio(path, rate)[0]), rate)
        times = features.times(len(frames), rate)
        return pick(
            Dataset((frames,), (names[path],), features.columns, (times,)), settings.columns, path
        )

    parts = spilled(map_files(extract, names))
    return concatenate(parts, replace(settings, audio=replace(features, rate=rate)))
