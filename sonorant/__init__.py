"""Bayesian sequence models for speech and other time series."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sonorant.data import Dataset, SonorantWarning, load
    from sonorant.inference import Fit, compare, fit, fit_many
    from sonorant.sweeps import sweep

__all__ = [
    "Dataset",
    "Fit",
    "SonorantWarning",
    "compare",
    "fit",
    "fit_many",
    "load",
    "load_fit",
    "sweep",
]

# Names are imported on first use, so that the command line starts without JAX.
_HOMES = {
    "data": ("Dataset", "SonorantWarning", "load"),
    "inference": ("Fit", "compare", "fit", "fit_many"),
    "sweeps": ("sweep",),
}
_SUBPACKAGES = ("data", "distributions", "inference", "kernels", "models", "plots", "speech")


def load_fit(path: str | Path) -> "Fit":
    """Open a fit that `Fit.save` or `sonorant fit` wrote."""
    importlib.import_module("sonorant.models.catalog")  # A model is rebuilt from its class.
    from sonorant.inference.storage import FIT, read_fit

    with FIT.opening(Path(path)) as description:
        is_tube = "recordings" in description
    if is_tube:
        from sonorant.models.tube.storage import read_tube

        return read_tube(Path(path))  # type: ignore[return-value]
    return read_fit(Path(path))


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"sonorant.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"sonorant.{home}"), name)
    raise AttributeError(f"module 'sonorant' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]
