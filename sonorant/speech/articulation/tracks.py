"""Movements of the articulators, from tables and from the corpora's own files."""

import io
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from sonorant.data.dataset import Dataset, LoadSettings, concatenate
from sonorant.data.formats.est import Track, is_est_track, read_est_track
from sonorant.data.formats.tables.columns import column_key
from sonorant.data.formats.text import numbered_lines
from sonorant.data.loading import as_dataset, find_files
from sonorant.runtime.inputs import read_input
from sonorant.runtime.notices import listing, notify

ARTICULATION_SUFFIXES = frozenset({".csv", ".tsv", ".mat", ".ema", ".txy"})

_STEM_RATE = 250
_STEM_SENSORS = (
    *("upper_lip", "lower_lip", "left_lip", "right_lip"),
    *("tongue_root", "tongue_middle", "tongue_tip"),
)
_MICROBEAM_PELLETS = ("ul", "ll", "t1", "t2", "t3", "t4", "mni", "mnm")
_MICROBEAM_MISSING = 1_000_000
_MOCHA_COILS = (("ui", "li", "ul", "ll", "tt"), ("tb", "td", "v", "spare", "bn"))
_MOCHA_CHANNELS = tuple(f"{c}_{axis}" for coils in _MOCHA_COILS for axis in "xy" for c in coils)


def read_articulation(path: str | Path, columns: Sequence[str] | None = None) -> Track:
    """Read the movements of the articulators from one file.

    Positions from STEM-E2VA, MVIEW, MOCHA-TIMIT and the X-ray microbeam are converted to
    millimetres. Tables and other EST tracks keep their own units.

    Args:
        path: A table with a `time` column, an EST track, or a corpus's own `.mat`, `.ema` or `.txy`
            file.
        columns: The coordinates to keep, by name; by default all.

    Returns:
        The times in seconds and the coordinates, with NaN where a sensor was lost.

    Example:
        ```py
        from sonorant.speech.articulation import read_articulation

        times, values, channels = read_articulation("sentence.ema", ["tt_x", "tt_y"])
        ```
    """
    path = Path(path)
    readers = {".mat": _read_matlab, ".txy": _read_microbeam, ".ema": _read_mocha_text}
    if is_est_track(path):
        track = _from_mocha(read_est_track(path))
    else:
        track = readers.get(path.suffix.lower(), _read_table)(path)
    track = with_channels(track, columns, path)
    if not np.isfinite(track.times).all():
        raise ValueError(f"{path}: frame {np.isfinite(track.times).argmin()} has no time")
    if (stalls := np.diff(track.times) <= 0).any():
        raise ValueError(
            f"{path}: time must rise from row to row, but {track.times[stalls.argmax()]:g} is "
            f"followed by {track.times[stalls.argmax() + 1]:g}"
        )
    if np.isinf(track.values).any():
        raise ValueError(f"{path}: holds an infinite value; write NaN for a missing one")
    return track


def load_articulation(source: Any, columns: Sequence[str] | None = None) -> Dataset:
    """Read the movements in many files as a data set, which `sonorant.fit` takes.

    Args:
        source: A file, a folder or a `Track`, or a list of them. Arrays and data sets are taken as
            `sonorant.load` takes them.
        columns: The coordinates to keep from files and tracks, by name; by default all.

    Returns:
        A sequence of shape (frames, coordinates) for each file or track, with its times.

    Example:
        ```py
        import sonorant
        from sonorant.models import LDS
        from sonorant.speech.articulation import load_articulation

        fit = sonorant.fit(LDS(6), load_articulation("ema/"))
        ```
    """
    items: Any = [source] if isinstance(source, str | os.PathLike | Track) else source
    first = items[0] if isinstance(items, list | tuple) and items else None
    if isinstance(first, Track):
        tracks = {
            f"sequence {index}": with_channels(track, columns, f"track {index}")
            for index, track in enumerate(items)
        }
    elif isinstance(first, str | os.PathLike):
        files = find_files(items, ARTICULATION_SUFFIXES)
        tracks = {name: read_articulation(path, columns) for name, path in files.items()}
    else:
        return as_dataset(source)
    parts = [Dataset((t.values,), (name,), t.channels, (t.times,)) for name, t in tracks.items()]
    return concatenate(parts, LoadSettings())


def load_matching(source: Any, columns: Sequence[str] | None, count: int, owner: str) -> Dataset:
    """Articulation with the `count` coordinates of `owner`, in the order of its `columns`."""
    data = load_articulation(source).with_columns(columns, owner)
    if data.num_features != count:
        raise ValueError(
            f"{data.names[0]}: has {data.num_features} coordinates, but {owner} has {count}"
        )
    return data


def with_channels(track: Track, columns: Sequence[str] | None, name: Path | str) -> Track:
    """The track with only these `columns`, if any are given. Errors call it `name`."""
    if columns is None:
        return track
    keys = list(map(column_key, track.channels))
    for column in columns:
        if column_key(column) not in keys:
            known = listing(track.channels, 24)
            raise ValueError(f"{name}: has no column {column!r}; it has {known}")
    chosen = [keys.index(column_key(column)) for column in columns]
    return Track(track.times, track.values[:, chosen], tuple(track.channels[i] for i in chosen))


def resample(track: Track, times: Float[np.ndarray, " frames"]) -> np.ndarray:
    """The values at `times`, by linear interpolation. Nothing is made up beyond the ends, next to
    a missing value, or across three or more absent rows.
    """
    if len(track.times) < 2:
        return np.full((len(times), len(track.channels)), np.nan)
    steps = np.diff(track.times)
    before = np.clip(np.searchsorted(track.times, times, "right") - 1, 0, len(steps) - 1)
    share = ((times - track.times[before]) / steps[before])[:, None]
    left, right = track.values[before], track.values[before + 1]
    between = np.where(
        steps[before, None] < 3.5 * np.median(steps), left + share * (right - left), np.nan
    )
    between = np.where((share > 0) & (share < 1), between, np.nan)
    return np.where(abs(share) < 1e-6, left, np.where(abs(share - 1) < 1e-6, right, between))


def sensors_of(columns: Iterable[str]) -> dict[str, dict[str, int]]:
    """For each sensor, the position of each axis's column, from names such as tt_x or TTy."""
    sensors: dict[str, dict[str, int]] = {}
    for index, column in enumerate(columns):
        match = re.fullmatch(r"(.+?)[\s._-]*([xyz])\s*(_mm|[(\[]\w+[)\]])?", column, re.IGNORECASE)
        if not match:
            raise ValueError(f"the column {column!r} is not a sensor and an axis, as tip_x is")
        sensors.setdefault(match[1], {})[match[2].lower()] = index
    return {name: dict(sorted(axes.items())) for name, axes in sensors.items()}


def read_mview_audio(path: Path) -> tuple[np.ndarray, int]:
    """The samples and rate of the audio that an MVIEW file holds beside its sensors."""
    for name, rate, signal in _mview_signals(path, _matlab_variable(path)):
        if name.upper() == "AUDIO":
            return signal.ravel(), round(rate)
    raise ValueError(f"{path}: holds no audio; give the recording's own file")


def _read_table(path: Path) -> Track:
    from sonorant.data.formats.tables.delimited import read_table
    from sonorant.data.formats.tables.roles import measured_columns

    table = read_table(path, series=True)
    table = replace(table, cells=table.cells[~table.rows_without_values()])
    clock = table.find_clock()
    others = [column for column in measured_columns(table) if column != clock]
    # Recovered and repaired tables have these beside each coordinate.
    notes = {f"{column_key(column)}_{kind}" for column in others for kind in ("sd", "changed")}
    channels = [c for c in others if column_key(c) not in notes and not table.is_text(c)]
    if words := [column for column in others if table.is_text(column)]:
        notify(f"Columns that hold no plain number are not coordinates: {listing(words)}.")
    if not channels:
        raise ValueError(f"{path}: has no column of coordinates")
    return Track(table.seconds(clock), table.numbers(channels), tuple(channels))


def _bare_numbers(path: Path, width: int, kind: str) -> np.ndarray:
    rows = {number: line.split() for number, line in numbered_lines(path).items()}
    for number, row in rows.items():
        if len(row) != width:
            raise ValueError(f"{path}: line {number} has {len(row)} values, but {kind} has {width}")
    if not rows:
        raise ValueError(f"{path}: is empty")
    try:
        return np.array(list(rows.values()), float)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_microbeam(path: Path) -> Track:
    """Microseconds and micrometres."""
    rows = _bare_numbers(path, 17, "an X-ray microbeam file")
    values = np.where(rows[:, 1:] == _MICROBEAM_MISSING, np.nan, rows[:, 1:] / 1000)
    channels = tuple(f"{pellet}_{axis}" for pellet in _MICROBEAM_PELLETS for axis in "xy")
    return Track(rows[:, 0] / 1e6, values, channels)


def _read_mocha_text(path: Path) -> Track:
    """The rows of an EST track without its header."""
    rows = _bare_numbers(path, 22, "a MOCHA-TIMIT file")
    values = np.where(rows[:, 1:2] == 0, np.nan, rows[:, 2:])
    return _from_mocha(Track(rows[:, 0], values, _MOCHA_CHANNELS))


def _from_mocha(track: Track) -> Track:
    """MOCHA-TIMIT counts hundredths of a millimetre, and has a spare coil. Other tracks stay."""
    used = [i for i, name in enumerate(_MOCHA_CHANNELS) if not name.startswith("spare")]
    names = tuple(_MOCHA_CHANNELS[i] for i in used)
    if len(track.channels) != 20 or tuple(track.channels[i] for i in used) != names:
        return track
    return Track(track.times, track.values[:, used] / 100, names)


def _matlab_variable(path: Path) -> np.ndarray:
    import zlib

    from scipy.io.matlab import MatReadError, loadmat

    content = io.BytesIO(read_input(path))
    try:
        variables = {k: v for k, v in loadmat(content).items() if not k.startswith("__")}
    except NotImplementedError:
        raise ValueError(f"{path}: is a MATLAB 7.3 file; save it again with -v7") from None
    except (MatReadError, ValueError, TypeError, IndexError, OSError, zlib.error) as error:
        raise ValueError(f"{path}: cannot be read as a MATLAB file: {error}") from None
    if len(variables) != 1:
        raise ValueError(f"{path}: must hold one variable, not {len(variables)}")
    return np.asarray(*variables.values())


def _mview_signals(path: Path, variable: np.ndarray) -> list[tuple[str, float, np.ndarray]]:
    """Each signal's name, rate and samples. A plain matrix has none."""
    if not {"NAME", "SRATE", "SIGNAL"} <= set(variable.dtype.names or ()):
        return []
    try:
        return [
            (str(one["NAME"].item()), float(one["SRATE"].item()), one["SIGNAL"].astype(float))
            for one in variable.ravel()
        ]
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: is not a valid MVIEW struct: {error}") from None


def _read_matlab(path: Path) -> Track:
    """Only positions are kept: the angles and the fitting error that follow them are not."""
    variable = _matlab_variable(path)
    signals = _mview_signals(path, variable)
    if variable.shape[1:] == (6 * len(_STEM_SENSORS),) and variable.dtype.kind in "fi":
        parts = zip(_STEM_SENSORS, np.split(variable.astype(float), 7, axis=1), strict=True)
        signals = [(name, _STEM_RATE, part) for name, part in parts]
    sensors = {name: part[:, :3] for name, _, part in signals if min(part.shape) > 1}
    if not sensors:
        raise ValueError(
            f"{path}: is neither a STEM-E2VA matrix of 42 columns nor an MVIEW struct of sensors; "
            "save it as a table with a time column"
        )
    layouts = {(rate, len(part)) for name, rate, part in signals if name in sensors}
    (rate, frames), *others = layouts
    if others or not rate > 0:
        raise ValueError(f"{path}: its sensors must share one length and one positive rate")
    channels = tuple(
        f"{name}_{a}" for name, part in sensors.items() for a in "xyz"[: part.shape[1]]
    )
    return Track(np.arange(frames) / rate, np.hstack(list(sensors.values())), channels)
