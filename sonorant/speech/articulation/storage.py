"""Saved inversion models. The format is described in docs/articulation.md."""

import json
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from sonorant.data.features import AudioFeatures
from sonorant.data.writing import atomically, check_run_free
from sonorant.models.factor_density import FactorDensity
from sonorant.speech.articulation.context import Context
from sonorant.speech.articulation.inversion import Accuracy, Inverter

FORMAT_VERSION = 1
_DESCRIPTION, _ARRAYS = "inverter.json", "inverter.npz"


def check_destination(path: Path, overwrite: bool) -> None:
    check_run_free(path, overwrite, _DESCRIPTION, "saved inversion model")


def save_inverter(inverter: Inverter, path: Path, overwrite: bool) -> None:
    check_destination(path, overwrite)
    description = {
        "format_version": FORMAT_VERSION,
        "features": asdict(inverter.features),
        "columns": inverter.columns,
        "widening": inverter.widening.tolist(),
        "held_out": {
            name: np.ma.masked_invalid(values).tolist()
            for name, values in inverter.held_out._asdict().items()
        },
    }
    stacked = FactorDensity(*map(np.stack, zip(*inverter.members, strict=True)))
    arrays: dict[str, Any] = inverter.context._asdict() | stacked._asdict()
    with atomically(path) as draft:
        draft.mkdir()
        np.savez(draft / _ARRAYS, allow_pickle=False, **arrays)
        text = json.dumps(description, indent=2, ensure_ascii=False)
        (draft / _DESCRIPTION).write_text(text + "\n", encoding="utf-8")


def load_inverter(path: str | Path) -> Inverter:
    """Open a model that `Inverter.save` or `sonorant train-inversion` wrote."""
    path = Path(path)
    if not (path / _DESCRIPTION).is_file():
        raise FileNotFoundError(f"{path}: is not an inversion model: it has no {_DESCRIPTION}")
    try:
        description = json.loads((path / _DESCRIPTION).read_text(encoding="utf-8-sig"))
        if description["format_version"] > FORMAT_VERSION:
            raise ValueError(f"it has format {description['format_version']}; upgrade sonorant")
        with (path / _ARRAYS).open("rb") as file, np.load(file, allow_pickle=False) as archive:
            return _assemble(description, dict(archive))
    except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path}: cannot be opened as an inversion model: {cause}") from None


def _assemble(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Inverter:
    context = Context(*(arrays[name] for name in Context._fields))
    members = zip(*(arrays[name] for name in FactorDensity._fields), strict=True)
    columns, widening = tuple(description["columns"]), np.array(description["widening"], float)
    width = context.size + 2 * len(columns)
    if arrays["centers"].shape[-1] != width or len(widening) != len(columns):
        raise ValueError("its arrays do not fit its columns")
    return Inverter(
        AudioFeatures(**description["features"]),
        columns,
        context,
        tuple(FactorDensity(*parts) for parts in members),
        widening,
        Accuracy(**{name: np.array(v, float) for name, v in description["held_out"].items()}),
    )
