"""Every kind of saved result: a folder of arrays, with a versioned JSON description."""

import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sonorant.runtime.destinations import check_run_free
from sonorant.runtime.inputs import note_input
from sonorant.runtime.writing import atomically

# What reading a damaged description or archive raises.
DAMAGE = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
)


class SavedFormat(NamedTuple):
    """`noun` is what messages call it, with its article. The next two fields name its files."""

    noun: str
    description: str
    archive: str
    version: int

    def check_destination(self, path: Path, overwrite: bool) -> None:
        check_run_free(path, overwrite, self.description, self.noun)

    @contextmanager
    def writing(self, path: Path, overwrite: bool, description: dict[str, Any]) -> Iterator[Path]:
        """A draft folder for the arrays. The description may grow until it is left."""
        self.check_destination(path, overwrite)
        with atomically(path, self.noun) as draft:
            draft.mkdir()
            yield draft
            arrays = {file.name: _array_names(file) for file in sorted(draft.glob("*.npz"))}
            whole = {"format_version": self.version} | description | {"arrays": arrays}
            write_json(draft / self.description, whole)

    def save(
        self, path: Path, overwrite: bool, description: dict[str, Any], arrays: dict[str, Any]
    ) -> None:
        with self.writing(path, overwrite, description) as draft:
            np.savez(draft / self.archive, allow_pickle=False, **arrays)

    @contextmanager
    def opening_arrays(self, path: Path) -> Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]:
        """`opening`, with the arrays of the main archive."""
        with self.opening(path) as description:
            yield description, read_arrays(path / self.archive)

    def describe(self, path: Path) -> dict[str, Any]:
        """The description alone, whatever the state of the arrays."""
        file = path / self.description
        if not file.is_file():
            raise FileNotFoundError(f"{path}: is not {self.noun}, since it has no {file.name}")
        with self._blamed(path):
            description = json.loads(file.read_text(encoding="utf-8-sig"))
            if description["format_version"] > self.version:
                raise ValueError(f"it has format {description['format_version']}; upgrade sonorant")
        return description

    @contextmanager
    def opening(self, path: Path) -> Iterator[dict[str, Any]]:
        """The description. Whatever is found wrong while it is in use is blamed on the folder."""
        description = self.describe(path)
        for file in [path / self.description, path / "summary.json", *path.glob("*.npz")]:
            note_input(file, self.noun)
        with self._blamed(path):
            for name, listed in description.get("arrays", {}).items():
                if lost := sorted(set(listed) - set(_array_names(path / name))):
                    raise ValueError(f"{name} lacks the array {lost[0]}")
            yield description

    @contextmanager
    def _blamed(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (*DAMAGE, FileNotFoundError) as error:
            cause = str(error)
            if isinstance(error, KeyError):
                cause = f"{error} is missing"
            elif isinstance(error, FileNotFoundError):
                cause = f"{Path(error.filename).name} is missing"
            elif isinstance(error, zipfile.BadZipFile | zlib.error | EOFError):
                cause = f"its arrays are cut short or damaged ({error})"
            raise ValueError(f"{path}: cannot be opened as {self.noun}: {cause}") from None


FIT = SavedFormat("a saved fit", "fit.json", "posterior.npz", version=2)
RECOGNIZER = SavedFormat("a recogniser", "recognizer.json", "acoustics.npz", version=3)
INVERTER = SavedFormat("an inversion model", "inverter.json", "inverter.npz", version=1)
TRACKER = SavedFormat("a separation model", "separation.json", "tracker.npz", version=1)


def _array_names(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def write_json(path: Path, content: Any) -> None:
    text = json.dumps(content, indent=2, default=lambda number: number.item())
    with atomically(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8")


def write_member(archive: zipfile.ZipFile, name: str, *parts: np.ndarray) -> None:
    """Add the array that `parts` make end to end."""
    dtype = np.result_type(*{part.dtype for part in parts})
    shape = (sum(map(len, parts)), *parts[0].shape[1:]) if parts[0].ndim else ()
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, header)
        for part in parts:
            member.write(np.ascontiguousarray(part, dtype).reshape(-1).data.cast("B"))


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        return dict(archive)


def grouped(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """The arrays, with those called "group/name" in a dict for each group."""
    found: dict[str, Any] = {}
    for key, array in arrays.items():
        group, _, name = key.rpartition("/")
        (found.setdefault(group, {}) if group else found)[name] = array
    return found
