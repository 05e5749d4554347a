"""Saved fits. The format is described in docs/formats.md."""

import os
from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from sonorant.data.encoding import Encoding
from sonorant.data.formats.archives import read_dataset, write_dataset
from sonorant.inference.model import AbstractModel, FunctionModel
from sonorant.inference.part import from_spec, to_spec
from sonorant.inference.posterior import Posterior
from sonorant.inference.problem import Outcome
from sonorant.inference.program.additions import OCCUPANCY
from sonorant.inference.program.program import Program, as_model
from sonorant.runtime.store import FIT, grouped, read_arrays, write_json

# The names that format 1 gave to what are now these sites.
_FORMER_NAMES = {
    "probabilities": "emission",
    "observation_equation": "emission",
    "state_equation": "dynamics",
}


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


def save_posterior(fit: Posterior, summary: dict[str, Any], path: Path, overwrite: bool) -> None:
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
        "converged": bool(outcome.converged),
        "objective": outcome.objective,
        "diagnostics": outcome.diagnostics,
        "job": fit.job,
    }
    if fit.data.folder and fit.data.front_end:
        # A relative path survives moving the project, and tells little of its owner.
        description["folder"] = os.path.relpath(fit.data.folder.resolve(), path.resolve())
    if isinstance(fit.model, FunctionModel):
        description["sites"] = _sites(fit.program)
        description["log_likelihood"] = _first_log_likelihood(fit)
    with FIT.writing(path, overwrite, description) as draft:
        write_json(draft / "summary.json", summary)
        np.savez(draft / FIT.archive, allow_pickle=False, trace=outcome.trace, **arrays)
        description |= write_dataset(draft / "data.npz", fit.data, fit.labels)


def _first_log_likelihood(fit: Posterior) -> float:
    """A function is not saved, so this shows whether the one given on opening is the same."""
    first = {name: draws[0, 0] for name, draws in fit.outcome.features.items()}
    return float(sum(scores.sum() for scores in next(fit.log_likelihoods(None, [first]))))


def _sites(program: Program) -> list[list]:
    """In order, since the values of those that are not conjugate are saved end to end."""
    return [[site.name, list(site.shape), site.update] for site in program.structure.sites]


def _model(spec: dict[str, Any], function: Callable | None) -> AbstractModel:
    if "function" not in spec:
        if function is not None and not isinstance(function, AbstractModel):
            raise ValueError(f"it is of a {spec['type']}; open it without model=")
        return from_spec(spec)
    if function is None:
        raise ValueError(
            f"it is of the program {spec['function']}; open it with load_fit(path, model=...)"
        )
    return as_model(function)


def read_posterior(path: Path, function: Callable | None) -> Posterior:
    with FIT.opening(path) as description:
        if "recordings" in description:
            raise ValueError("it analyses recordings, and has no states or scores")
        arrays = grouped(read_arrays(path / FIT.archive))
        data, labels = read_dataset(path / "data.npz", description)
        if "folder" in description:
            data = replace(data, folder=(path / description["folder"]).resolve())
        model = _model(description["model"], function)
        program = Program.of(model, Encoding(**arrays["encoding"]), data)
        if description["format_version"] == 1:
            arrays = _from_format_1(arrays, program, description["method"])
        outcome = Outcome(
            arrays["features"],
            arrays.get("statistics"),
            description["objective"],
            description["converged"],
            arrays["trace"],
            arrays.get("per_draw", {}),
            description["diagnostics"],
        )
        settings, frozen = description["settings"], arrays.get("frozen", {})
        job = description.get("job")
        fit = Posterior(
            program, description["method"], settings, data, frozen, outcome, labels, job
        )
        if isinstance(model, FunctionModel):
            _check_same_function(fit, description)
        return fit


def _check_same_function(fit: Posterior, description: dict[str, Any]) -> None:
    refusal = f"{fit.model.title} is not the program that was fitted"
    for site, other in zip_longest(description["sites"], _sites(fit.program)):
        if site != other:
            raise ValueError(f"{refusal}: they differ at the site {(site or other)[0]!r}")
    found, saved = _first_log_likelihood(fit), description["log_likelihood"]
    if not np.isclose(found, saved, 1e-8):
        raise ValueError(
            f"{refusal}: it gives the data a log-likelihood of {found:.8g} where that gave "
            f"{saved:.8g}"
        )


def _from_format_1(arrays: dict[str, Any], program: Program, method: str) -> dict[str, Any]:
    """Its blocks had other names and no tilt. It may list no arrays, so they are counted here."""
    names = {site.name: _FORMER_NAMES.get(site.name, site.name) for site in program.structure.sites}
    renamed = dict(arrays)
    for group in ["features", "frozen", *["statistics"] * (method in ("vi", "svi"))]:
        saved = arrays.get(group, {})
        if group != "frozen" and (lost := set(names.values()) - saved.keys()):
            raise ValueError(f"posterior.npz lacks the array {group}/{min(lost)}")
        renamed[group] = {name: saved[former] for name, former in names.items() if former in saved}
    if program.structure.num_states and not program.structure.entering:
        occupancy = arrays["per_draw"]["occupancy"]
        renamed["features"][OCCUPANCY] = np.zeros_like(occupancy)
        if "statistics" in renamed:
            renamed["statistics"][OCCUPANCY] = occupancy[0, 0]
    return renamed
