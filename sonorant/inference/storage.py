"""Saved fits. The format is described in docs/formats.md."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from sonorant.data.archives import read_dataset, write_dataset
from sonorant.data.encoding import Encoding
from sonorant.data.writing import atomically, check_run_free
from sonorant.inference.parts import from_spec, to_spec
from sonorant.inference.problem import Outcome
from sonorant.inference.result import Fit

FORMAT_VERSION = 1


def check_destination(path: Path, overwrite: bool) -> None:
    check_run_free(path, overwrite, "fit.json", "saved fit")


@contextmanager
def writing(
    path: Path, overwrite: bool, description: dict[str, Any], summary: dict[str, Any]
) -> Iterator[Path]:
    """A draft folder for a fit's arrays. The description may grow until it is left."""
    check_destination(path, overwrite)
    with atomically(path) as draft:
        draft.mkdir()
        yield draft
        versioned = {"format_version": FORMAT_VERSION} | description
        for name, content in (("fit.json", versioned), ("summary.json", summary)):
            text = json.dumps(content, indent=2, default=lambda number: number.item())
            (draft / name).write_text(text + "\n", encoding="utf-8")


@contextmanager
def opening(path: Path) -> Iterator[dict[str, Any]]:
    """A fit's description. Whatever is found wrong while it is in use is blamed on the folder."""
    if not (path / "fit.json").is_file():
        raise FileNotFoundError(f"{path}: is not a saved fit, since it has no fit.json")
    try:
        description = json.loads((path / "fit.json").read_text(encoding="utf-8-sig"))
        if description["format_version"] > FORMAT_VERSION:
            raise ValueError(f"it has format {description['format_version']}; upgrade sonorant")
        yield description
    except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path}: cannot be opened as a fit: {cause}") from None


def read_arrays(path: Path) -> dict[str, Any]:
    """An archive, with the arrays called "group/name" in a dict for each group."""
    found: dict[str, Any] = {}
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        for key, array in archive.items():
            group, _, name = key.rpartition("/")
            (found.setdefault(group, {}) if group else found)[name] = array
    return found


def saved_job(path: Path) -> str | None:
    """The digest of the data and settings whose fit is saved at `path`, if one is."""
    try:
        with opening(path) as description:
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
    with writing(path, overwrite, description, fit.summary()) as draft:
        np.savez(draft / "posterior.npz", allow_pickle=False, trace=outcome.trace, **arrays)
        description |= write_dataset(draft / "data.npz", fit.data, fit.labels)


def read_fit(path: Path) -> Fit:
    with opening(path) as description:
        if "recordings" in description:
            raise ValueError("it analyses recordings, and has no states or scores")
        arrays = read_arrays(path / "posterior.npz")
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
