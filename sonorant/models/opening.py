"""Opening a saved fit of any model."""

from pathlib import Path

import sonorant.models.catalog  # noqa: F401 (a model is rebuilt from its class)
from sonorant.inference.result import Fit
from sonorant.inference.storage import FIT, read_fit


def load_fit(path: str | Path) -> Fit:
    """Open a fit that `Fit.save` or `sonorant fit` wrote."""
    if "recordings" in FIT.describe(Path(path)):
        from sonorant.models.tube.storage import read_tube

        return read_tube(Path(path))  # type: ignore[return-value]
    return read_fit(Path(path))
