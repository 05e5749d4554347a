"""Pitch and formants over time, as Praat's point files and as tables."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from sonorant.data.formats.text import as_unicode
from sonorant.runtime.inputs import read_input
from sonorant.runtime.writing import atomically

MAX_BYTES = 2**28
TRACKS = ("f0", "f1", "f2", "f3")
_OTHER_NAMES = {"f0": ("pitch", "frequency", "hz")}
_UNITS = ("", " (Hz)", "(Hz)", "_Hz")
# Text in quotes and comments, which are passed over, or a number that stands by itself.
_PRAAT_TOKEN = re.compile(r'"[^"]*"|![^\n]*|(?<![^\s=])([-+]?\.?\d\S*|--undefined--)')


def read_contours(path: Path) -> dict[str, np.ndarray]:
    """`time` and any of `TRACKS`, from a PitchTier in any of Praat's text forms, or a table."""
    content = read_input(path, MAX_BYTES, "that is too large for a contour")
    if content.startswith(b"ooBinaryFile"):
        raise ValueError(f"{path}: is a binary Praat file; save it again as a text file")
    text = as_unicode(content, path)
    return _pitch_tier(path, text) if "ooTextFile" in text[:200] else _table(path)


def _pitch_tier(path: Path, text: str) -> dict[str, np.ndarray]:
    if '"PitchTier"' not in text[:400]:
        raise ValueError(f"{path}: is a Praat file, but not a PitchTier")
    try:
        numbers = [float(token) for token in _PRAAT_TOKEN.findall(text) if token]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if len(numbers) < 3 or len(numbers) != 3 + 2 * numbers[2]:
        raise ValueError(f"{path}: is cut short, or holds another number of points than it says")
    time, f0 = np.reshape(numbers[3:], (-1, 2)).T
    return {"time": time, "f0": f0}


def _table(path: Path) -> dict[str, np.ndarray]:
    from sonorant.data.formats.tables.delimited import read_table

    table = read_table(path, series=True, most_bytes=MAX_BYTES).without_blank_rows()
    table = replace(table, cells=table.cells[~table.rows_without_values()])
    if not table.has_header and len(table.cells.columns) == 2:
        return dict(zip(("time", "f0"), table.numbers(list(table.cells)).T, strict=True))
    found = {}
    for track in TRACKS:
        names = [own + unit for own in (track, *_OTHER_NAMES.get(track, ())) for unit in _UNITS]
        if name := next(filter(table.has, names), None):
            found[track] = table.numbers([table.find(name)])[:, 0]
    if not found:
        raise ValueError(f"{path}: needs the column time, and one or more of f0, f1, f2 and f3")
    return {"time": table.seconds(table.find_clock())} | found


def write_pitch_tier(path: Path, times: np.ndarray, f0: np.ndarray, duration: float) -> None:
    from praatio.data_classes.data_point import PointObject2D

    points = list(zip(times.tolist(), f0.astype(float).round(3).tolist(), strict=True))
    with atomically(path) as draft:
        PointObject2D(points, "PitchTier", 0, duration).save(str(draft))


def write_point_process(path: Path, times: np.ndarray, duration: float) -> None:
    from praatio.data_classes.data_point import PointObject1D

    points = [(time,) for time in times.round(6).tolist()]
    with atomically(path) as draft:
        PointObject1D(points, "PointProcess", 0, duration).save(str(draft))
