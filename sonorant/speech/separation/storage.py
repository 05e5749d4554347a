"""Saved melody trackers. The format is described in docs/separation.md."""

from pathlib import Path

import numpy as np

from sonorant.runtime.store import SavedFormat, read_arrays
from sonorant.speech.separation.melody.tracker import MelodyTracker

_FORMAT = SavedFormat("a separation model", "separation.json", version=1)
_ARRAYS = "tracker.npz"
check_destination = _FORMAT.check_destination


def save_tracker(tracker: MelodyTracker, path: str | Path, overwrite: bool = False) -> None:
    description = {"model": "melody-tracker", "training": tracker.training}
    with _FORMAT.writing(Path(path), overwrite, description) as draft:
        np.savez(draft / _ARRAYS, allow_pickle=False, **tracker.to_arrays())


def load_tracker(path: str | Path) -> MelodyTracker:
    """Open what `save_tracker` or `sonorant train-separation` wrote."""
    with _FORMAT.opening(Path(path)) as description:
        return MelodyTracker.from_arrays(read_arrays(Path(path, _ARRAYS)), description["training"])


def as_tracker(model: MelodyTracker | str | Path | None) -> MelodyTracker:
    """A tracker as it is, the one saved in a folder, or the default."""
    if model is None:
        return MelodyTracker.default()
    return model if isinstance(model, MelodyTracker) else load_tracker(model)
