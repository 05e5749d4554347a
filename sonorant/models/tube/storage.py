"""Saved fits of the tube. The format is described in docs/formats.md."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sonorant.data.recording import Recording
from sonorant.data.saved import grouped, read_arrays, write_json
from sonorant.inference.parts import from_spec, to_spec
from sonorant.inference.storage import FIT
from sonorant.models.tube.background import Channel
from sonorant.models.tube.checking import Check
from sonorant.models.tube.model import TubeFit
from sonorant.models.tube.result import Analysis, Pitch, Shape


def save_tube(fit: TubeFit, path: Path, overwrite: bool) -> None:
    about = [{"name": one.recording.name, "rate": one.recording.rate} for one in fit]
    description = {"model": to_spec(fit.model), "method": fit.method, "recordings": about}
    with FIT.writing(path, overwrite, description) as draft:
        write_json(draft / "summary.json", {"model": fit.model.name, "method": fit.method})
        for index, analysis in enumerate(fit):
            arrays: Any = _flattened(analysis, fit.checks[index] if fit.checks else None)
            np.savez(draft / f"recording-{index}.npz", allow_pickle=False, **arrays)


def _flattened(analysis: Analysis, check: Check | None) -> dict[str, Any]:
    recording, shape = analysis.recording, analysis.shape
    arrays = {"samples": recording.read(0, recording.length), "hum": analysis.hum}
    groups = {"pitch": analysis.pitch._asdict()}
    if shape:
        groups["shape"] = shape._asdict()
        groups["channel"] = groups["shape"].pop("channel")._asdict()
    if check:
        groups["check"] = check.records | {"frames": check.frames}
    return arrays | {f"{group}/{n}": v for group, items in groups.items() for n, v in items.items()}


def read_tube(path: Path) -> TubeFit:
    with FIT.opening(path) as description:
        found = [
            _assembled(about, grouped(read_arrays(path / f"recording-{index}.npz")))
            for index, about in enumerate(description["recordings"])
        ]
        analyses, checks = zip(*found, strict=True)
        model = from_spec(description["model"])
        return TubeFit(model, description["method"], analyses, tuple(filter(None, checks)))


def _assembled(about: Mapping[str, Any], groups: dict[str, Any]) -> tuple[Analysis, Check | None]:
    samples, shape, records = groups["samples"], groups.get("shape"), groups.get("check")
    recording = Recording(about["name"], samples, about["rate"], *samples.shape)
    if shape:
        fields: Any = {name: v if v.ndim else v.item() for name, v in shape.items()}
        shape = Shape(**fields, channel=Channel(**groups["channel"]))
    analysis = Analysis(recording, Pitch(**groups["pitch"]), shape, groups["hum"])
    return analysis, Check(analysis, records.pop("frames"), records) if records else None
