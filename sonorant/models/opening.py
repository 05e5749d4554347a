"""Opening a saved fit of any model."""

from collections.abc import Callable
from pathlib import Path

import sonorant.models.catalog  # noqa: F401 (a model is rebuilt from its class)
from sonorant.inference.result import Fit, read_fit
from sonorant.runtime.store import FIT


def load_fit(path: str | Path, model: Callable | None = None) -> Fit:
    """Open a fit that `Fit.save` or `sonorant fit` wrote.

    No code is saved, so the fit of a NumPyro function needs that function as `model`.
    """
    description = FIT.describe(Path(path))
    if "recordings" in description:
        from sonorant.models.tube.model import read_tube

        return read_tube(Path(path))  # type: ignore[return-value]
    return read_fit(Path(path), model)
