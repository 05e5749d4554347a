"""Analyses and their audio as the archives of a saved fit: see docs/formats.md."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sonorant.data.recording import Recording
from sonorant.models.tube.background import Channel
from sonorant.models.tube.checking import Check
from sonorant.models.tube.result import Analysis, Pitch, Shape
from sonorant.runtime.store import FIT, grouped, read_arrays, write_json, write_member


def write_analyses(
    path: Path,
    overwrite: bool,
    description: dict[str, Any],
    name: str,
    analyses: Sequence[Analysis],
    checks: Sequence[Check],
) -> None:
    about = [{"name": one.recording.name, "rate": one.recording.rate} for one in analyses]
    description = description | {"recordings": about}
    with (
        FIT.writing(path, overwrite, description) as draft,
        zipfile.ZipFile(draft / "data.npz", "w") as audio,
        zipfile.ZipFile(draft / "posterior.npz", "w") as results,
    ):
        write_json(draft / "summary.json", {"model": name, "method": description["method"]})
        for index, analysis in enumerate(analyses):
            write_member(audio, str(index), analysis.recording.read(0, analysis.recording.length))
            for group, arrays in _groups(analysis, checks[index] if checks else None).items():
                for field, array in arrays.items():
                    write_member(results, f"{index}/{group}/{field}", np.asarray(array))


def _groups(analysis: Analysis, check: Check | None) -> dict[str, dict[str, Any]]:
    groups = {"pitch": analysis.pitch._asdict(), "hum": {"lines": analysis.hum}}
    if analysis.shape:
        groups["shape"] = analysis.shape._asdict()
        groups["channel"] = groups["shape"].pop("channel")._asdict()
    if check:
        groups["check"] = check.records | {"frames": check.frames}
    return groups


def read_analyses(path: Path) -> tuple[dict[str, Any], tuple[Analysis, ...], tuple[Check, ...]]:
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
        return (description, tuple(analyses), tuple(checks))
