"""Opening a saved fit of any model."""

from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import sonorant.models.catalog  # noqa: F401 (a model is rebuilt from its class)
from sonorant.data.dataset import Dataset
from sonorant.inference.model import AbstractModel
from sonorant.inference.result import Fit
from sonorant.inference.storage import FIT, read_fit


def load_fit(path: str | Path, model: Callable | None = None) -> Fit:
    """Open a fit that `Fit.save` or `sonorant fit` wrote.

    No code is saved, so the fit of a NumPyro function needs that function as `model`.
    """
    description = FIT.describe(Path(path))
    if "recordings" in description:
        from sonorant.models.tube.storage import read_tube

        return read_tube(Path(path))  # type: ignore[return-value]
    if model is None or isinstance(model, AbstractModel):
        return read_fit(Path(path))
    return read_fit(Path(path), partial(_program, model))


def _program(function: Callable, spec: dict[str, Any], data: Dataset) -> AbstractModel:
    from sonorant.inference.program.model import Program

    program = Program.of(function, data)
    if spec["type"] != "Program":
        raise ValueError(f"it is of a {spec['type']}; open it without model=")
    own, saved = program.spec()["sites"], spec["sites"]
    # The order matters too, since the sites' values are saved end to end.
    for site, other in zip_longest(saved.items(), own.items()):
        if site != other:
            raise ValueError(
                f"{program.name} is not the program that was fitted: they differ at the site "
                f"{(site or other)[0]!r}"
            )
    return program
