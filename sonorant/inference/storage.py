"""Saved fits. The format is described in docs/formats.md."""

from pathlib import Path

import numpy as np

from sonorant.data.archives import read_dataset, write_dataset
from sonorant.data.encoding import Encoding
from sonorant.data.saved import SavedFormat, grouped, read_arrays, write_json
from sonorant.inference.parts import from_spec, to_spec
from sonorant.inference.problem import Outcome
from sonorant.inference.result import Fit

FIT = SavedFormat("a saved fit", "fit.json", version=1)
check_destination = FIT.check_destination


def saved_job(path: Path) -> str | None:
    """The digest of the data and settings whose fit is saved at `path`, if one is."""
    try:
        with FIT.opening(path) as description:
            return description.get("job")
    except (OSError, ValueError):
        return None


def save_fit(fit: Fit, path: Path, overwrite: bool) -> None:
    outcome = fit.outcome
    groups: dict[str, dict] = {
        "features": outcome.features,
        "statistics": outcome.statistics or {},
        "per_draw": outcome.per_draw,
        "frozen": fit.frozen,
        "encoding": {name: v for name, v in fit.encoding._asdict().items() if v is not None},
    }
    arrays = {f"{group}/{name}": v for group, items in groups.items() for name, v in items.items()}
    description = {
        "model": to_spec(fit.model),
        "method": fit.method,
        "settings": fit.settings,
        "converged": fit.converged,
        "objective": fit.objective,
        "diagnostics": fit.diagnostics,
        "job": fit.job,
    }
    with FIT.writing(path, overwrite, description) as draft:
        write_json(draft / "summary.json", fit.summary())
        np.savez(draft / "posterior.npz", allow_pickle=False, trace=outcome.trace, **arrays)
        description |= write_dataset(draft / "data.npz", fit.data, fit.labels)


def read_fit(path: Path) -> Fit:
    with FIT.opening(path) as description:
        if "recordings" in description:
            raise ValueError("it analyses recordings, and has no states or scores")
        arrays = grouped(read_arrays(path / "posterior.npz"))
        data, labels = read_dataset(path / "data.npz", description)
        outcome = Outcome(
            arrays["features"],
            arrays.get("statistics"),
            description["objective"],
            description["converged"],
            arrays["trace"],
            arrays.get("per_draw", {}),
            description["diagnostics"],
        )
        return Fit(
            from_spec(description["model"]),
            description["method"],
            description["settings"],
            Encoding(**arrays["encoding"]),
            data,
            arrays.get("frozen", {}),
            outcome,
            labels,
            description.get("job"),
        )
