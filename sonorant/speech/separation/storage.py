"""Saved melody trackers. The format is described in docs/separation.md."""

import json
import zipfile
from pathlib import Path

import numpy as np

from sonorant.data.writing import atomically, check_run_free
from sonorant.models.melody.tracker import MelodyTracker

FORMAT_VERSION = 1
_DESCRIPTION, _ARRAYS = "separation.json", "tracker.npz"


def check_destination(path: Path, overwrite: bool) -> None:
    check_run_free(path, overwrite, _DESCRIPTION, "separation model")


def save_tracker(tracker: MelodyTracker, path: str | Path, overwrite: bool = False) -> None:
    check_destination(Path(path), overwrite)
    description = {"format_version": FORMAT_VERSION, "model": "melody-tracker"}
    with atomically(Path(path)) as draft:
        draft.mkdir()
        np.savez(draft / _ARRAYS, allow_pickle=False, **tracker.to_arrays())
        text = json.dumps(description | {"training": tracker.training}, indent=2)
        (draft / _DESCRIPTION).write_text(text + "\n", encoding="utf-8")


def load_tracker(path: str | Path) -> MelodyTracker:
    """Open what `save_tracker` or `sonorant train-separation` wrote."""
    path = Path(path)
    if not (path / _DESCRIPTION).is_file():
        raise FileNotFoundError(
            f"{path}: is not a separation model, since it has no {_DESCRIPTION}"
        )
    try:
        description = json.loads((path / _DESCRIPTION).read_text(encoding="utf-8-sig"))
        if description["format_version"] > FORMAT_VERSION:
            raise ValueError(f"it has format {description['format_version']}; upgrade sonorant")
        with (path / _ARRAYS).open("rb") as file, np.load(file, allow_pickle=False) as archive:
            return MelodyTracker.from_arrays(dict(archive), description["training"])
    except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path}: cannot be opened as a separation model: {cause}") from None


def as_tracker(model: MelodyTracker | str | Path | None) -> MelodyTracker:
    """A tracker as it is, the one saved in a folder, or the default."""
    if model is None:
        return MelodyTracker.default()
    return model if isinstance(model, MelodyTracker) else load_tracker(model)
