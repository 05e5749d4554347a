"""Saved fits. The format is described in docs/formats.md."""

import dataclasses
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from sonorant.data.dataset import Dataset, LoadSettings
from sonorant.data.encoding import Encoding
from sonorant.data.features import AudioFeatures
from sonorant.data.writing import atomically, check_run_free
from sonorant.inference.parts import from_spec, to_spec
from sonorant.inference.problem import Outcome
from sonorant.inference.result import Fit

FORMAT_VERSION = 1


def check_destination(path: Path, overwrite: bool) -> None:
    check_run_free(path, overwrite, "fit.json", "saved fit")


def save_fit(fit: Fit, path: Path, overwrite: bool) -> None:
    check_destination(path, overwrite)
    outcome, data = fit.outcome, fit.data
    groups: dict[str, dict] = {
        "features": outcome.features,
        "statistics": outcome.statistics or {},
        "per_draw": outcome.per_draw,
        "frozen": fit.frozen,
        "encoding": {name: v for name, v in fit.encoding._asdict().items() if v is not None},
    }
    arrays = {f"{group}/{name}": v for group, items in groups.items() for name, v in items.items()}
    times = [
        np.full(length, np.nan) if times is None else times
        for length, times in zip(data.lengths, data.times or [None] * len(data), strict=True)
    ]
    description = {
        "format_version": FORMAT_VERSION,
        "model": to_spec(fit.model),
        "method": fit.method,
        "settings": fit.settings,
        "converged": fit.converged,
        "objective": fit.objective,
        "diagnostics": fit.diagnostics,
        "loading": dataclasses.asdict(data.settings),
        "columns": data.columns,
        "sequences": data.names,
        "groups": data.groups,
    }
    with atomically(path) as draft:
        draft.mkdir()
        np.savez(draft / "posterior.npz", allow_pickle=False, trace=outcome.trace, **arrays)
        np.savez(
            draft / "data.npz",
            frames=np.concatenate(data.sequences),
            lengths=data.lengths,
            times=np.concatenate(times),
            labels=np.concatenate(fit.labels or [np.zeros(0)]).astype(np.int32),
        )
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
        return _assemble(description, _read(path / "posterior.npz"), _read(path / "data.npz"))
    except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path}: cannot be opened as a fit: {cause}") from None


def _read(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        return dict(archive)


def _assemble(
    description: dict[str, Any], arrays: dict[str, np.ndarray], data: dict[str, np.ndarray]
) -> Fit:
    def group(prefix: str) -> dict[str, Any]:
        return {key.split("/")[1]: v for key, v in arrays.items() if key.startswith(prefix + "/")}

    loading, edges = description["loading"], np.cumsum(data["lengths"])[:-1]
    dataset = Dataset(
        tuple(np.split(data["frames"], edges)),
        tuple(description["sequences"]),
        description["columns"] and tuple(description["columns"]),
        tuple(None if np.isnan(times).all() else times for times in np.split(data["times"], edges)),
        LoadSettings(
            loading["audio"] and AudioFeatures(**loading["audio"]),
            loading["columns"] and tuple(loading["columns"]),
            loading["sequence_column"],
            loading["group_by_folder"],
        ),
        description["groups"] and tuple(description["groups"]),
    )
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
        np.split(data["labels"], edges) if len(data["labels"]) else None,
    )
