"""Track files of the Edinburgh Speech Tools, which Festival, MOCHA-TIMIT and mngu0 use."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.runtime.inputs import read_input

_OPENING = re.compile(rb"(\xef\xbb\xbf)?\s*EST_File[ \t]+Track", re.IGNORECASE)
_HEADER_END = re.compile(rb"EST_Header_End[ \t]*(\r?\n|\Z)")


class Track(NamedTuple):
    """Values over time, such as the positions of sensors on the tongue.

    Attributes:
        times: Rising times in seconds, with shape (frames,).
        values: An array of shape (frames, channels), with NaN for a missing value.
        channels: The name of each column of `values`.
    """

    times: Float[np.ndarray, " frames"]
    values: Float[np.ndarray, "frames channels"]
    channels: tuple[str, ...]


def is_est_track(path: str | Path) -> bool:
    """Whether the file opens as a track does. Tracks have no suffix of their own."""
    with Path(path).open("rb") as file:
        return bool(_OPENING.match(file.read(64)))


def read_est_track(path: str | Path) -> Track:
    """An ASCII or binary track. A channel with no name of its own is called track0, track1..."""
    path = Path(path)
    if not is_est_track(path):
        raise ValueError(f"{path}: is not an EST track, which begins with 'EST_File Track'")
    content = read_input(path)
    end = _HEADER_END.search(content)
    if not end:
        raise ValueError(f"{path}: its header has no EST_Header_End")
    text = content[: end.start()].decode("utf-8", "replace")
    header = dict(re.findall(r"(?m)^[ \t]*(\S+)[ \t]+(.*?)\s*$", text))
    frames, channels = (_count(path, header, key) for key in ("NumFrames", "NumChannels"))
    if not channels:
        raise ValueError(f"{path}: has no channels, only times, as a file of pitch marks does")
    if not frames:
        raise ValueError(f"{path}: has no frames")
    if header.get("NumAuxChannels", "0") != "0":
        raise ValueError(f"{path}: has auxiliary channels, which cannot be read")
    breaks = header.get("BreaksPresent", "false").lower() not in ("false", "0")
    numbers, width = _numbers(path, header, content[end.end() :]), 1 + breaks + channels
    if numbers.size != frames * width:
        raise ValueError(
            f"{path}: holds {numbers.size} numbers, but its header promises {frames} frames of "
            f"{width}; it may be cut short"
        )
    rows = numbers.reshape(frames, width)
    absent = breaks & (rows[:, 1:2] == 0)
    names = [header.get(f"Channel_{index}", "") for index in range(channels)]
    # MOCHA-TIMIT calls both of its spare channels ****.
    unique = (n if n and names.count(n) == 1 else f"track{i}" for i, n in enumerate(names))
    return Track(rows[:, 0], np.where(absent, np.nan, rows[:, -channels:]), tuple(unique))


def _count(path: Path, header: dict[str, str], key: str) -> int:
    if not header.get(key, "").isdecimal():
        raise ValueError(f"{path}: its header needs a whole number for {key}")
    return int(header[key])


def _numbers(path: Path, header: dict[str, str], body: bytes) -> np.ndarray:
    kind = header.get("DataType", "ascii").lower()
    if kind == "binary":
        order = ">" if header.get("ByteOrder") == "10" else "<"
        return np.frombuffer(body, f"{order}f4", len(body) // 4).astype(float)
    if kind != "ascii":
        raise ValueError(f"{path}: its DataType is {kind!r}, but must be ascii or binary")
    try:
        return np.array(re.sub(r";.*", "", body.decode("utf-8", "replace")).split(), float)
    except ValueError as error:
        raise ValueError(f"{path}: has a value that is not a number: {error}") from None
