"""Saved results: a folder of arrays, with a versioned JSON description."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sonorant.data.destinations import check_run_free
from sonorant.data.writing import atomically


class SavedFormat(NamedTuple):
    """`noun` is what messages call it, with its article, and `description` names its JSON file."""

    noun: str
    description: str
    version: int

    def check_destination(self, path: Path, overwrite: bool) -> None:
        check_run_free(path, overwrite, self.description, self.noun)

    @contextmanager
    def writing(self, path: Path, overwrite: bool, description: dict[str, Any]) -> Iterator[Path]:
        """A draft folder for the arrays. The description may grow until it is left."""
        self.check_destination(path, overwrite)
        with atomically(path) as draft:
            draft.mkdir()
            yield draft
            write_json(draft / self.description, {"format_version": self.version} | description)

    @contextmanager
    def opening(self, path: Path) -> Iterator[dict[str, Any]]:
        """The description. Whatever is found wrong while it is in use is blamed on the folder."""
        file = path / self.description
        if not file.is_file():
            raise FileNotFoundError(f"{path}: is not {self.noun}, since it has no {file.name}")
        try:
            description = json.loads(file.read_text(encoding="utf-8-sig"))
            if description["format_version"] > self.version:
                raise ValueError(f"it has format {description['format_version']}; upgrade sonorant")
            yield description
        except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{path}: cannot be opened as {self.noun}: {cause}") from None


def write_json(path: Path, content: Any) -> None:
    text = json.dumps(content, indent=2, default=lambda number: number.item())
    with atomically(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8")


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
