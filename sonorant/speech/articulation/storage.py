"""Saved inversion models. The format is described in docs/articulation.md."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from sonorant.data.features import AudioFeatures
from sonorant.models.factor_density import FactorDensity
from sonorant.runtime.store import SavedFormat, read_arrays
from sonorant.speech.articulation.context import Context
from sonorant.speech.articulation.inversion import Accuracy, Inverter

_FORMAT = SavedFormat("an inversion model", "inverter.json", version=1)
_ARRAYS = "inverter.npz"
check_destination = _FORMAT.check_destination


def save_inverter(inverter: Inverter, path: Path, overwrite: bool) -> None:
    description = {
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
    with _FORMAT.writing(path, overwrite, description) as draft:
        np.savez(draft / _ARRAYS, allow_pickle=False, **arrays)


def load_inverter(path: str | Path) -> Inverter:
    """Open a model that `Inverter.save` or `sonorant train-inversion` wrote."""
    with _FORMAT.opening(Path(path)) as description:
        return _assemble(description, read_arrays(Path(path, _ARRAYS)))


def _assemble(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Inverter:
    context = Context(*(arrays[name] for name in Context._fields))
    members = zip(*(arrays[name] for name in FactorDensity._fields), strict=True)
    columns, widening = tuple(description["columns"]), np.array(description["widening"], float)
    width = context.size + 2 * len(columns)
    if arrays["centers"].shape[-1] != width or len(widening) != len(columns):
        raise ValueError("its arrays do not fit its columns")
    return Inverter(
        AudioFeatures.saved(description["features"]),
        columns,
        context,
        tuple(FactorDensity(*parts) for parts in members),
        widening,
        Accuracy(**{name: np.array(v, float) for name, v in description["held_out"].items()}),
    )
