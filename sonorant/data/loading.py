"""From files and folders to a Dataset."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from sonorant.data.arrays import as_sequences, check_not_transposed, checked, from_arrays, pick
from sonorant.data.cache import cached
from sonorant.data.dataset import (
    Dataset,
    LoadSettings,
    concatenate,
    in_one_order,
)
from sonorant.data.features import AudioFeatures
from sonorant.data.formats.audio import (
    AUDIO_SUFFIXES,
    analysis_rate,
    map_files,
    read_audio,
    sample_rate,
    to_mono,
)
from sonorant.data.formats.feature_files import (
    ARRAY_SUFFIXES,
    TABLE_SUFFIXES,
    TOOLKIT_SUFFIXES,
    holds_features,
    read_features,
)
from sonorant.data.formats.tables.dataframes import dataframes_in, from_dataframes
from sonorant.data.formats.tables.factors import with_all_labels
from sonorant.data.labels import LABEL_SUFFIXES
from sonorant.data.scratch import spilled
from sonorant.runtime.inputs import note_input, suffix_of, uncompressed
from sonorant.runtime.notices import listing, notify, recorded_notices


def load(
    source: Any,
    *,
    features: AudioFeatures | str | None = None,
    columns: Sequence[str] | None = None,
    sequence_column: str | Sequence[str] | None = None,
    clock: str | None = None,
    missing: Any = None,
    inputs: Any = None,
    factors: str | Sequence[str] = (),
    groups: Sequence[Any] | Literal["folder"] | None = None,
    cache: str | os.PathLike | None = None,
    frame_rate: float | None = None,
) -> Dataset:
    """Read sequences from audio, tables or arrays, ready to be fitted.

    Audio becomes features, by default 39 MFCCs every 10 ms. A table's columns are given their roles
    (feature, key, clock or label) by their names and values, and the arguments below overrule that.
    NaN is a missing value. Frames past the first gigabyte stay on disk.

    Args:
        source: A file or a folder, which is searched recursively; a DataFrame; an array of shape
            (frames, features); or a list of any one of these kinds. A vector is one feature, and an
            array with three axes is several sequences of one length.
        features: For audio: "mfcc" (the default), "plp", "log-mel" or an `AudioFeatures`.
        columns: The features, by name, or by position from 0 where there is no header.
        sequence_column: The column or columns that tell sequences apart, or "none".
        clock: The column of times, or "none" to take the rows as they stand.
        missing: A number or word that marks a missing value, or several; or "none" to say that even
            the wildest values are real.
        inputs: Covariates: the names of a table's columns, or an array of shape (frames, inputs)
            for each sequence. A column of text gives an indicator for each label but the first.
        factors: Features that may hold text, whose labels are numbered in sorted order.
        groups: Each sequence's speaker or subject; "folder" takes the folder that holds it.
        cache: A folder that keeps the frames, so that unchanged files are not read again.
        frame_rate: Frames per second, for features that have no clock of their own.

    Returns:
        The sequences, each of shape (frames, features), with their names, times and groups.

    Example:
        ```python
        import numpy as np
        import sonorant

        rng = np.random.default_rng(0)
        sequences = [rng.normal(size=(length, 3)) for length in (100, 80)]
        data = sonorant.load(sequences, groups=["ann", "bob"])
        print(data.lengths, data.group_names)
        ```

        ```py
        speech = sonorant.load("recordings/", groups="folder")
        trials = sonorant.load("trials.csv", columns=["x", "y"], sequence_column="subject")
        ```
    """
    if isinstance(features, str):
        features = AudioFeatures(features)
    by_folder = isinstance(groups, str)
    if by_folder and groups != "folder":
        raise ValueError(f"groups must be 'folder' or one name per sequence, not {groups!r}")
    choices = table_choices(columns, sequence_column, clock, missing)
    names = [inputs] if isinstance(inputs, str) else inputs
    by_name = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    settings = LoadSettings(
        features, group_by_folder=by_folder, inputs=tuple(names) if by_name else (), **choices
    )
    settings = replace(settings, factors=(factors,) if isinstance(factors, str) else tuple(factors))
    if isinstance(source, Dataset):
        data = _chosen_from(source, settings)
    else:
        data = as_dataset(source, settings, cache)
    if frame_rate is not None:
        data = _at_frame_rate(data, frame_rate)
    if settings.inputs and data.inputs is None:
        raise ValueError("inputs by name need a table or a DataFrame; give arrays their own array")
    if inputs is not None and not by_name:
        data = replace(data, inputs=as_sequences(inputs))
    if by_folder and not data.settings.group_by_folder:
        raise ValueError("groups='folder' needs files or folders; give arrays one name each")
    return data if groups is None or by_folder else replace(data, groups=tuple(map(str, groups)))


def _at_frame_rate(data: Dataset, rate: float) -> Dataset:
    if not 0 < rate < np.inf:
        raise ValueError(f"frame_rate must be positive, not {rate!r}")
    if any(own is not None for own in data.times or ()):
        raise ValueError(f"{data.names[0]}: has times of its own; leave out the frame rate")
    times = tuple(np.arange(length) / rate for length in data.lengths)
    return replace(data, times=times, settings=replace(data.settings, frame_rate=float(rate)))


def table_choices(
    columns: Any = None, sequence_column: Any = None, clock: str | None = None, missing: Any = None
) -> dict[str, Any]:
    """Those of `load`'s arguments that were given, as fields of `LoadSettings`."""

    def texts(values: Any) -> tuple[str, ...]:
        return tuple(map(str, np.atleast_1d(np.asarray(values, object))))

    choices: dict[str, Any] = {"clock": clock} if clock else {}
    for name, values in (
        ("columns", columns),
        ("sequence_column", sequence_column),
        ("missing", missing),
    ):
        if values is not None and texts(values):
            choices[name] = texts(values)
    if len(choices.get("sequence_column", ())) == 1:
        (choices["sequence_column"],) = choices["sequence_column"]
    return choices


def _chosen_from(data: Dataset, settings: LoadSettings) -> Dataset:
    if settings.keys and not data.settings.keys:
        raise ValueError("sequence_column needs a table or a DataFrame")
    if settings.columns != data.settings.columns:
        data = pick(data, settings, data.names[0])
    return checked(data, settings) if settings.missing else data


def as_dataset(
    source: Any,
    settings: LoadSettings | None = None,
    cache: str | os.PathLike | None = None,
    fitted: bool = False,
) -> Dataset:
    """`source` as a Dataset, reading any files by `settings`, which a fit may have `fitted`."""
    if isinstance(source, Dataset):
        return source
    with recorded_notices() as given:
        data = _read(source, settings or LoadSettings(), cache, fitted)
    return replace(data, notices=tuple(given)) if given else data


def _read(
    source: Any, settings: LoadSettings, cache: str | os.PathLike | None, fitted: bool
) -> Dataset:
    if isinstance(source, str | os.PathLike):
        source = [source]
    elif not hasattr(source, "ndim"):
        source = list(source)
    in_memory = replace(settings, audio=None, group_by_folder=False)
    if dataframes := dataframes_in(source):
        return with_all_labels(partial(from_dataframes, dataframes), in_memory, fitted)
    if hasattr(source, "ndim") or not source or not isinstance(source[0], str | os.PathLike):
        return from_arrays(source, in_memory)
    files = find_files(source, AUDIO_SUFFIXES | TABLE_SUFFIXES, TOOLKIT_SUFFIXES)
    read = partial(with_all_labels, partial(_load_files, files), settings, fitted)
    data = read() if cache is None else cached(Path(cache), files, settings, read)
    name, path = next(iter(files.items()))
    return replace(data, folder=path.absolute().parents[name.count("/")])


def conforming(data: Any, original: Dataset, **choices: Any) -> Dataset:
    """`data`, read as the `original` training data was and with the same features.

    `choices` are those of `table_choices`, and replace the original's.
    """
    if original.front_end:
        return _through_front_end(data, original, choices)
    reading = replace(original.settings, inherited=True)
    reading = replace(reading, columns=reading.columns or original.columns)
    given = table_choices(**choices)
    reading = replace(reading, **given, inherited=not given.keys() & {"columns", "sequence_column"})
    if _holds_own_sequences(data, original):
        reading = replace(reading, columns=None)
    if isinstance(data, Dataset) and not data.settings.columns:
        data = replace(
            pick(data, reading, data.names[0]),
            settings=replace(data.settings, columns=reading.columns),
        )
    data = as_dataset(data, reading, fitted=True)
    if data.settings.levels and set(data.settings.levels) != set(original.settings.levels):
        raise ValueError(
            f"{data.names[0]}: numbers its labels in another way than the fit did; "
            "pass the table itself, or use fit.load"
        )
    own, other = original.settings.audio, data.settings.audio
    if other and not own:
        raise ValueError(f"{data.names[0]}: is audio, but the fit was not made from audio")
    if other and own != other:
        raise ValueError(
            f"{data.names[0]}: was loaded as {other}, but the fit needs {own}; "
            "pass the paths themselves, or use fit.load"
        )
    data = data.with_columns(original.columns, "the fit")
    if data.num_features != original.num_features:
        raise ValueError(
            f"{data.names[0]}: has {data.num_features} features, "
            f"but the fit has {original.num_features}"
        )
    if data.num_inputs != original.num_inputs:
        raise ValueError(
            f"{data.names[0]}: has {data.num_inputs} inputs, but the fit has "
            f"{original.num_inputs}; give them to sonorant.load"
        )
    if original.settings.frame_rate and all(own is None for own in data.times or ()):
        data = _at_frame_rate(data, original.settings.frame_rate)
    data.check_rate(original.period, "the fit")
    return data


def _through_front_end(data: Any, original: Dataset, choices: dict[str, Any]) -> Dataset:
    front_end = original.front_end
    assert front_end is not None
    if isinstance(data, Dataset) and data.front_end:
        if not np.array_equal(data.front_end.center, front_end.center):  # type: ignore[arg-type]
            raise ValueError(f"{data.names[0]}: was normalised for another fit; load it again")
        return data
    if _holds_own_sequences(data, original):
        return conforming(data, replace(original, front_end=None), **choices)
    longest = original[[int(original.lengths.argmax())]]
    frames = np.broadcast_to(0.0, (longest.num_frames, front_end.width))
    as_read = replace(longest, sequences=(frames,), columns=front_end.columns, front_end=None)
    data = conforming(data, as_read, **choices)
    return replace(data, settings=replace(data.settings, audio=original.settings.audio)).normalized(
        front_end
    )


def _holds_own_sequences(data: Any, original: Dataset) -> bool:
    """Arrays that were taken from the fit's own data have had their columns picked."""
    first = data[0] if isinstance(data, list | tuple | Dataset) and len(data) else data
    if not isinstance(first, np.ndarray) or first.shape[1:] != (original.num_features,):
        return False
    return any(np.may_share_memory(first, own) for own in original)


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
    data = concatenate(spilled(_at_one_rate(in_one_order(parts))), replace(settings, audio=None))
    if suffix_of(tables[0]) in ARRAY_SUFFIXES and not data.columns:
        check_not_transposed(replace(data, names=(str(tables[0]), *data.names[1:])), settings)
    return data


def _at_one_rate(parts: Iterable[Dataset]) -> Iterator[Dataset]:
    period, owner = None, ""
    for part in parts:
        if period is None:
            period, owner = part.period, part.names[0]
        else:
            part.check_rate(period, owner)
        yield part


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
        present = {suffix_of(file) for file in inside}
        suffixes = next((kind for kind in kinds if not present.isdisjoint(kind)), None)
        if suffixes is None:
            raise ValueError(f"{path}: holds no files of a kind that can be read")
        files += [file for file in inside if suffix_of(file) in suffixes]
        skipped += [file for file in inside if suffix_of(file) not in suffixes]
    if skipped:
        notify(f"Passed over {len(skipped)} files of other kinds: {listing(skipped, 3)}.")
    unique = {Path(os.path.abspath(file)): file for file in files}  # noqa: PTH100 (keeps links)
    if len(unique) < len(files):
        notify(f"{len(files) - len(unique)} files were given twice, and are read once.")
    for file in unique:
        note_input(file)
    root = os.path.commonpath([os.path.abspath(folder) for folder in roots])  # noqa: PTH100
    relative = [file.relative_to(root) for file in unique]
    names = [uncompressed(file).with_suffix("").as_posix() for file in relative]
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
        # Excel marks an open workbook with a file whose name starts with ~$.
        files += [Path(parent, name) for name in names if not name.startswith((".", "~$"))]
    return sorted(files)


def _load_audio(files: dict[str, Path], settings: LoadSettings) -> Dataset:
    if settings.keys and not settings.inherited:
        raise ValueError(f"{next(iter(files.values()))}: audio has no sequence column")
    features = settings.audio or AudioFeatures()
    rate = analysis_rate({path: sample_rate(path) for path in files.values()}, features.rate)

    names = {path: name for name, path in files.items()}

    def extract(path: Path) -> Dataset:
        frames, _ = features.of_recording(to_mono(read_audio(path, rate)[0]), rate)
        times = features.times(len(frames), rate)
        return pick(Dataset((frames,), (names[path],), features.columns, (times,)), settings, path)

    parts = spilled(map_files(extract, names))
    return concatenate(parts, replace(settings, audio=replace(features, rate=rate)))
