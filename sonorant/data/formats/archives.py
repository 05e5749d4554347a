"""A Dataset as an .npz file and a JSON description, neither of which needs it all in memory."""

import dataclasses
import struct
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sonorant.data import scratch
from sonorant.data.dataset import Dataset, LoadSettings
from sonorant.data.features import AudioFeatures
from sonorant.data.front_end import FrontEnd
from sonorant.runtime.store import write_member

_FRONT_END = "front_end_"


def write_dataset(
    path: Path, data: Dataset, labels: Sequence[np.ndarray] | None = None
) -> dict[str, Any]:
    """Write the arrays, and return the description."""
    times = [
        np.broadcast_to(np.nan, length) if times is None else times
        for length, times in zip(data.lengths, data.times or [None] * len(data), strict=True)
    ]
    with zipfile.ZipFile(path, "w") as archive:
        write_member(archive, "frames", *data)
        write_member(archive, "lengths", data.lengths)
        write_member(archive, "times", *times)
        write_member(archive, "labels", *(x.astype(np.int32) for x in labels or [np.zeros(0)]))
        if data.inputs:
            write_member(archive, "inputs", *data.inputs)
        fields = vars(data.front_end) if data.front_end else {}
        arrays = {name: own for name, own in fields.items() if isinstance(own, np.ndarray)}
        for name, own in arrays.items():
            write_member(archive, f"{_FRONT_END}{name}", own)
    return {
        "front_end": {name: own for name, own in fields.items() if name not in arrays} or None,
        "loading": dataclasses.asdict(data.settings),
        "columns": data.columns,
        "sequences": data.names,
        "groups": data.groups,
    }


def read_dataset(
    path: Path, description: dict[str, Any]
) -> tuple[Dataset, list[np.ndarray] | None]:
    """The data and its labels. Large frames stay on disk."""
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        member = archive.zip.getinfo("frames.npy")
        large = member.compress_size == member.file_size > scratch.MOST_BYTES_IN_MEMORY
        frames = _map_member(path, member) if large else archive["frames"]
        edges, times, labels = archive["lengths"].cumsum()[:-1], archive["times"], archive["labels"]
        inputs = tuple(np.split(archive["inputs"], edges)) if "inputs" in archive else None
        learnt = {
            n.removeprefix(_FRONT_END): archive[n] for n in archive if n.startswith(_FRONT_END)
        }
    if front_end := description.get("front_end"):
        front_end = FrontEnd(**front_end | learnt)
        front_end = dataclasses.replace(
            front_end, columns=front_end.columns and tuple(front_end.columns)
        )
    loading: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in description["loading"].items()
    }
    loading["levels"] = tuple(map(tuple, loading.get("levels", ())))
    loading["audio"] = loading["audio"] and AudioFeatures.saved(description["loading"]["audio"])
    data = Dataset(
        tuple(np.split(frames, edges)),
        tuple(description["sequences"]),
        description["columns"] and tuple(description["columns"]),
        tuple(None if np.isnan(part).all() else part for part in np.split(times, edges)),
        LoadSettings(**loading),
        description["groups"] and tuple(description["groups"]),
        inputs,
        front_end=front_end,
    )
    return data, np.split(labels, edges) if len(labels) else None


def _map_member(path: Path, member: zipfile.ZipInfo) -> np.ndarray:
    with path.open("rb") as file:
        # A member's local header ends with the sizes of its name and extra field.
        file.seek(member.header_offset + 26)
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        np.lib.format.read_magic(file)
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
        return np.asarray(np.memmap(file, dtype, "r", file.tell(), shape, "F" if fortran else "C"))
