"""A folder that keeps loaded data for later commands."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from sonorant.data.dataset import Dataset, LoadSettings
from sonorant.data.formats.archives import read_dataset, write_dataset
from sonorant.runtime.eviction import evict, remove
from sonorant.runtime.limits import GIGABYTE
from sonorant.runtime.notices import notify
from sonorant.runtime.store import DAMAGE, write_json
from sonorant.runtime.writing import atomically

MOST_BYTES = 20 * GIGABYTE
_NAME_DIGITS = 24


def cached(
    folder: Path, files: dict[str, Path], settings: LoadSettings, load: Callable[[], Dataset]
) -> Dataset:
    """`load()`, unless `folder` has its result for files of these names, sizes and dates.

    The same files and settings always have one entry, so a changed file leaves none behind.
    """
    places = [(name, str(path.resolve())) for name, path in files.items()]
    dates = [(s.st_size, s.st_ctime_ns, s.st_mtime_ns) for s in map(Path.stat, files.values())]
    entry, stamp = folder / _digest(places, settings), _digest(dates, version("sonorant"))
    with suppress(OSError, *DAMAGE):
        return _read(entry, stamp)
    data = load()
    try:
        remove(entry)
        with atomically(entry) as draft:
            draft.mkdir()
            description = write_dataset(draft / "data.npz", data)
            write_json(draft / "data.json", description | {"stamp": stamp})
    except OSError as error:
        notify(f"Nothing could be kept in the cache {folder}: {error.strerror}.")
        return data
    descriptions = folder.glob("[0-9a-f]" * _NAME_DIGITS + "/data.json")
    evict((description.parent for description in descriptions), MOST_BYTES)
    return _read(entry, stamp)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:_NAME_DIGITS]


def _read(entry: Path, stamp: str) -> Dataset:
    description = json.loads((entry / "data.json").read_bytes())
    if description["stamp"] != stamp:
        raise ValueError("the files have changed")
    # Many disks do not record reading, and eviction goes by the last use.
    with suppress(OSError):
        (entry / "data.json").touch()
    return read_dataset(entry / "data.npz", description)[0]
