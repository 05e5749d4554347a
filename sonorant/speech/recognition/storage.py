"""Saved recognisers. The format is described in docs/recognition.md."""

import json
import math
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from sonorant.data.encoding import Encoding
from sonorant.data.features import AudioFeatures
from sonorant.data.writing import atomically, check_run_free
from sonorant.speech.recognition.acoustics import Acoustics
from sonorant.speech.recognition.language import Bigram
from sonorant.speech.recognition.recognizer import Recognizer
from sonorant.speech.recognition.settings import Training
from sonorant.speech.recognition.units import Units

FORMAT_VERSION = 1
MODEL = "supervector-hmm"
_DESCRIPTION, _ARRAYS = "recognizer.json", "acoustics.npz"
_MODELS = ("independent", "supervector", "eigenvoices")


def check_destination(path: Path, overwrite: bool) -> None:
    check_run_free(path, overwrite, _DESCRIPTION, "recogniser")


def save_recognizer(recognizer: Recognizer, path: Path, overwrite: bool) -> None:
    check_destination(path, overwrite)
    description = {
        "format_version": FORMAT_VERSION,
        "model": MODEL,
        **{name: asdict(getattr(recognizer, name)) for name in ("settings", "features", "units")},
        "spellings": recognizer.spellings,
        "bigram": recognizer.bigram._asdict(),
        "traces": recognizer.traces,
    }
    arrays: dict[str, Any] = {
        f"{group}/{name}": values
        for group in ("encoding", *_MODELS)
        for name, values in getattr(recognizer, group)._asdict().items()
        if values is not None
    }
    with atomically(path) as draft:
        draft.mkdir()
        np.savez(draft / _ARRAYS, allow_pickle=False, **arrays)
        text = json.dumps(description, ensure_ascii=False, default=lambda number: number.item())
        (draft / _DESCRIPTION).write_text(text + "\n", encoding="utf-8")


def load_recognizer(path: str | Path) -> Recognizer:
    """Open a recogniser that `Recognizer.save` or `sonorant train` wrote."""
    path = Path(path)
    if not (path / _DESCRIPTION).is_file():
        raise FileNotFoundError(f"{path}: is not a recogniser, since it has no {_DESCRIPTION}")
    try:
        description = json.loads((path / _DESCRIPTION).read_text(encoding="utf-8-sig"))
        if description["format_version"] > FORMAT_VERSION:
            raise ValueError(f"it has format {description['format_version']}; upgrade sonorant")
        with (path / _ARRAYS).open("rb") as file, np.load(file, allow_pickle=False) as archive:
            return _assemble(description, dict(archive))
    except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path}: cannot be opened as a recogniser: {cause}") from None


def _assemble(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Recognizer:
    saved = description["units"]
    units = Units(
        {word: tuple(map(tuple, variants)) for word, variants in saved["lexicon"].items()},
        tuple(saved["phones"]),
        tuple(map(tuple, saved["contexts"])),
        saved["states_per_unit"],
    )
    models = {m: Acoustics(*(arrays[f"{m}/{name}"] for name in Acoustics._fields)) for m in _MODELS}
    for name, model in models.items():
        if any(len(part) != len(units.parents) or not math.isfinite(part.sum()) for part in model):
            raise ValueError(f"the arrays of its {name} model do not fit its units")
    return Recognizer(
        Training(**description["settings"]),
        AudioFeatures(**description["features"]),
        Encoding(*(arrays[f"encoding/{name}"] for name in ("center", "scale", "noise"))),
        units,
        description["spellings"],
        Bigram(**description["bigram"]),
        traces=description["traces"],
        **models,
    )
