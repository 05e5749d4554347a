"""Saved fits. The format is described in docs/formats.md."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding
from sonorant.data.formats.archives import read_dataset, write_dataset
from sonorant.inference.model import AbstractModel, outline
from sonorant.inference.part import from_spec, to_spec
from sonorant.inference.problem import Outcome
from sonorant.inference.result import Fit
from sonorant.runtime.store import SavedFormat, grouped, read_arrays, write_json

FIT = SavedFormat("a saved fit", "fit.json", version=1)
check_destination = FIT.check_destination


def saved_job(path: Path) -> str | None:
    """The digest of the data and settings whose fit was saved at `path`, even if it is damaged."""
    try:
        return FIT.describe(path).get("job")
    except (OSError, ValueError):
        return None


def is_whole(path: Path) -> bool:
    """Whether the fit at `path` has all its arrays."""
    try:
        with FIT.opening(path):
            return (path / "summary.json").is_file()
    except (OSError, ValueError):
        return False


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
    if description["model"]["type"] == "Program":
        description["log_likelihood"] = _first_log_likelihood(fit)
    with FIT.writing(path, overwrite, description) as draft:
        write_json(draft / "summary.json", fit.summary())
        np.savez(draft / "posterior.npz", allow_pickle=False, trace=outcome.trace, **arrays)
        description |= write_dataset(draft / "data.npz", fit.data, fit.labels)


def _first_log_likelihood(fit: Fit) -> float:
    """A function is not saved, so this shows whether the one given on opening is the same."""
    first = {name: draws[0, 0] for name, draws in fit.outcome.features.items()}
    return float(sum(scores.sum() for scores in next(fit.log_likelihoods(None, [first]))))


def _built(spec: dict[str, Any], data: Dataset) -> AbstractModel:
    if spec["type"] == "Program":
        raise ValueError(
            f"it is of the program {spec['name']}; open it with load_fit(path, model=...)"
        )
    return from_spec(spec)


def read_fit(
    path: Path, model_of: Callable[[dict[str, Any], Dataset], AbstractModel] = _built
) -> Fit:
    """`model_of` builds the model from its saved description and the training data."""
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
        fit = Fit(
            model_of(description["model"], data),
            description["method"],
            description["settings"],
            Encoding(**arrays["encoding"]),
            data,
            arrays.get("frozen", {}),
            outcome,
            labels,
            description.get("job"),
        )
        if "arrays" not in description:
            _check_blocks(fit)
        saved = description.get("log_likelihood")
        if saved is not None and not np.isclose(found := _first_log_likelihood(fit), saved, 1e-8):
            raise ValueError(
                f"{fit.model.title} is not the program that was fitted: it gives the data a "
                f"log-likelihood of {found:.8g} where that gave {saved:.8g}"
            )
        return fit


def _check_blocks(fit: Fit) -> None:
    """The first release listed no arrays, so there the model says which to expect."""
    groups = {"features": fit.outcome.features}
    if fit.method in ("vi", "svi"):
        groups["statistics"] = fit.outcome.statistics or {}
    for block in outline(fit.model, fit.encoding):
        for group, arrays in groups.items():
            if block not in arrays:
                raise ValueError(f"posterior.npz lacks the array {group}/{block}")
