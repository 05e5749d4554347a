"""Saved fits. The format is described in docs/formats.md."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from sonorant.data.archives import read_dataset, write_dataset
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding
from sonorant.data.writing import atomically, check_run_free
from sonorant.inference.parts import from_spec, to_spec
from sonorant.inference.problem import Outcome
from sonorant.inference.result import Fit

FORMAT_VERSION = 1


def check_destination(path: Path, overwrite: bool) -> None:
    check_run_free(path, overwrite, "fit.json", "saved fit")


def saved_job(path: Path) -> str | None:
    """The digest of the data and settings whose fit is saved at `path`, if one is."""
    try:
        return json.loads((path / "fit.json").read_text(encoding="utf-8-sig")).get("job")
    except (OSError, ValueError):
        return None


def save_fit(fit: Fit, path: Path, overwrite: bool) -> None:
    check_destination(path, overwrite)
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
        "format_version": FORMAT_VERSION,
        "model": to_spec(fit.model),
        "method": fit.method,
        "settings": fit.settings,
        "converged": fit.converged,
        "objective": fit.objective,
        "diagnostics": fit.diagnostics,
        "job": fit.job,
    }
    with atomically(path) as draft:
        draft.mkdir()
        np.savez(draft / "posterior.npz", allow_pickle=False, trace=outcome.trace, **arrays)
        description |= write_dataset(draft / "data.npz", fit.data, fit.labels)
        for name, content in (("fit.json", description), ("summary.json", fit.summary())):
            text = json.dumps(content, indent=2, default=lambda number: number.item())
            (draft / name).write_text(text + "\n", encoding="utf-8")


def read_fit(path: Path) -> Fit:
    if not (path / "fit.json").is_file():
        raise FileNotFoundError(f"{path}: is not a saved fit, since it has no fit.json")
    try:
        description = json.loads((path / "fit.json").read_text(encoding="utf-8-sig"))
        if description["format_version"] > FORMAT_VERSION:
            raise ValueError(f"it has format {description['format_version']}; upgrade sonorant")
        return _assemble(
            description,
            _read(path / "posterior.npz"),
            *read_dataset(path / "data.npz", description),
        )
    except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path}: cannot be opened as a fit: {cause}") from None


def _read(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        return dict(archive)


def _assemble(
    description: dict[str, Any],
    arrays: dict[str, np.ndarray],
    dataset: Dataset,
    labels: list[np.ndarray] | None,
) -> Fit:
    def group(prefix: str) -> dict[str, Any]:
        return {key.split("/")[1]: v for key, v in arrays.items() if key.startswith(prefix + "/")}

    outcome = Outcome(
        group("features"),
        group("statistics") or None,
        description["objective"],
        description["converged"],
        arrays["trace"],
        group("per_draw"),
        description["diagnostics"],
    )
    model, encoding = from_spec(description["model"]), Encoding(**group("encoding"))
    return Fit(
        model,
        description["method"],
        description["settings"],
        encoding,
        dataset,
        group("frozen"),
        outcome,
        labels,
        description.get("job"),
    )
