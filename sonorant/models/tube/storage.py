"""Saved fits of the tube. The format is described in docs/formats.md."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from sonorant.data.recording import Recording
from sonorant.inference.part import from_spec, to_spec
from sonorant.inference.storage import FIT
from sonorant.models.tube.background import Channel
from sonorant.models.tube.checking import Check
from sonorant.models.tube.model import TubeFit
from sonorant.models.tube.result import Analysis, Pitch, Shape
from sonorant.runtime.store import grouped, read_arrays, write_json, write_member


def save_tube(fit: TubeFit, path: Path, overwrite: bool) -> None:
    about = [{"name": one.recording.name, "rate": one.recording.rate} for one in fit]
    description = {"model": to_spec(fit.model), "method": fit.method, "recordings": about}
    with (
        FIT.writing(path, overwrite, description) as draft,
        zipfile.ZipFile(draft / "data.npz", "w") as audio,
        zipfile.ZipFile(draft / "posterior.npz", "w") as results,
    ):
        write_json(draft / "summary.json", {"model": fit.model.name, "method": fit.method})
        for index, analysis in enumerate(fit):
            write_member(audio, str(index), analysis.recording.read(0, analysis.recording.length))
            for group, arrays in _groups(
                analysis, fit.checks[index] if fit.checks else None
            ).items():
                for name, array in arrays.items():
                    write_member(results, f"{index}/{group}/{name}", np.asarray(array))


def _groups(analysis: Analysis, check: Check | None) -> dict[str, dict[str, Any]]:
    groups = {"pitch": analysis.pitch._asdict(), "hum": {"lines": analysis.hum}}
    if analysis.shape:
        groups["shape"] = analysis.shape._asdict()
        groups["channel"] = groups["shape"].pop("channel")._asdict()
    if check:
        groups["check"] = check.records | {"frames": check.frames}
    return groups


def read_tube(path: Path) -> TubeFit:
    with FIT.opening(path) as description:
        audio, groups = read_arrays(path / "data.npz"), grouped(read_arrays(path / "posterior.npz"))
        analyses, checks = [], []
        for index, about in enumerate(description["recordings"]):
            samples, shape = audio[str(index)], groups.get(f"{index}/shape")
            recording = Recording(about["name"], samples, about["rate"], *samples.shape)
            if shape:
                fields: Any = {name: v if v.ndim else v.item() for name, v in shape.items()}
                shape = Shape(**fields, channel=Channel(**groups[f"{index}/channel"]))
            pitch, hum = Pitch(**groups[f"{index}/pitch"]), groups[f"{index}/hum"]["lines"]
            analyses.append(Analysis(recording, pitch, shape, hum))
            if records := groups.get(f"{index}/check"):
                checks.append(Check(analyses[-1], records.pop("frames"), records))
        model = from_spec(description["model"])
        return TubeFit(model, description["method"], tuple(analyses), tuple(checks))
