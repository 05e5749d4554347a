"""Speech written down in the units of a fit."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sonorant.data.batch import runs
from sonorant.data.formats.writers import as_text, write_csv


def write_transcripts(path: Path, names: Sequence[str], paths: Sequence[np.ndarray]) -> None:
    """A table of `sequence` and `text`, which has the number of each visit's unit."""
    texts = (" ".join(map(str, states[runs(states)[0]])) for states in paths)
    write_csv(path, ["sequence", "text"], zip(map(as_text, names), texts, strict=True))
