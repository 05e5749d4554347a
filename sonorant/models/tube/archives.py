"""Analyses and their audio as the archives of a saved fit: see docs/formats.md."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sonorant.data.recording import Recording
from sonorant.inference.result import read_fit
from sonorant.kernels.numerics import INTERVAL_90
from sonorant.models.tube import spectrum
from sonorant.models.tube.background import Channel
from sonorant.models.tube.checking import Check
from sonorant.models.tube.numbering import COUNT
from sonorant.models.tube.result import Analysis, Formants, Pitch, Shape
from sonorant.models.tube.shapes import NUMBERED_BANDWIDTHS
from sonorant.models.tube.speakers import Speaker
from sonorant.runtime.store import FIT, grouped, read_arrays, write_json, write_member

# Of the tube's own arrays. The first had no such number.
_VERSION = 2


def write_analyses(
    path: Path,
    overwrite: bool,
    description: dict[str, Any],
    summary: dict[str, Any],
    analyses: Sequence[Analysis],
    checks: Sequence[Check],
) -> None:
    about = [
        {"name": one.recording.name, "rate": one.recording.rate, "speaker": _plain(one.speaker)}
        for one in analyses
    ]
    description = description | {"tube_version": _VERSION, "recordings": about}
    with (
        FIT.writing(path, overwrite, description) as draft,
        zipfile.ZipFile(draft / "data.npz", "w") as audio,
        zipfile.ZipFile(draft / "posterior.npz", "w") as results,
    ):
        write_json(draft / "summary.json", summary)
        for index, analysis in enumerate(analyses):
            check = checks[index] if checks else None
            write_member(audio, str(index), analysis.recording.read(0, analysis.recording.length))
            for group, arrays in _groups(analysis, check).items():
                for field, array in arrays.items():
                    write_member(results, f"{index}/{group}/{field}", np.asarray(array))
            if check and check.fit:
                check.fit.save(draft / f"check-{index}")


def _plain(speaker: Speaker | None) -> dict[str, Any] | None:
    return speaker._asdict() if speaker else None


def _speaker(fields: dict[str, Any]) -> Speaker:
    vowels = {phone: tuple(own) for phone, own in fields["vowels"].items()}
    pitch_range, channel = tuple(fields["pitch_range"]), tuple(fields["channel"])
    return Speaker(fields["name"], fields["tract_length"], pitch_range, channel, vowels)


def _groups(analysis: Analysis, check: Check | None) -> dict[str, dict[str, Any]]:
    groups = {"pitch": analysis.pitch._asdict(), "hum": {"lines": analysis.hum}}
    if analysis.shape:
        groups["shape"] = analysis.shape._asdict()
        groups["channel"] = groups["shape"].pop("channel")._asdict()
        groups["formants"] = analysis.full_formants()._asdict()
    if check:
        groups["check"] = check.records | {"frames": check.frames}
    return groups


def read_analyses(path: Path) -> tuple[dict[str, Any], tuple[Analysis, ...], tuple[Check, ...]]:
    with FIT.opening(path) as description:
        if (version := description.get("tube_version", 1)) > _VERSION:
            raise ValueError(f"its tube has version {version}; upgrade sonorant")
        audio, groups = read_arrays(path / "data.npz"), grouped(read_arrays(path / "posterior.npz"))
        analyses, checks = [], []
        for index, about in enumerate(description["recordings"]):
            samples, shape, tracks = audio[str(index)], groups.get(f"{index}/shape"), None
            recording = Recording(about["name"], samples, about["rate"], *samples.shape)
            pitch, hum = Pitch(**groups[f"{index}/pitch"]), groups[f"{index}/hum"]["lines"]
            if shape:
                fields: Any = {name: v if v.ndim else v.item() for name, v in shape.items()}
                shape = Shape(**fields, channel=Channel(**groups[f"{index}/channel"]))
                if version == 1:
                    shape, tracks = _from_version_1(shape, pitch.f0)
                else:
                    tracks = Formants(**groups[f"{index}/formants"])
            speaker = _speaker(about["speaker"]) if about.get("speaker") else None
            analyses.append(Analysis(recording, pitch, shape, hum, tracks, speaker))
            if records := groups.get(f"{index}/check"):
                frames = records.pop("frames")
                fit = None if records else read_fit(path / f"check-{index}")
                checks.append(Check(analyses[-1], frames, fit, records))
        return (description, tuple(analyses), tuple(checks))


def _from_version_1(shape: Shape, f0: np.ndarray) -> tuple[Shape, Formants]:
    """It had no low cut, and formants only in voiced frames, with these floors on their spread.

    The low cut takes a little of the glottal resonance, and so the open quotient's scale differed.
    """
    voiced = np.flatnonzero(np.isfinite(f0))
    sd = np.hypot(shape.sd[:, :COUNT], np.outer(f0[voiced] / 200, [0.02, 0.008, 0.006, 0.008]))
    centres, reach = np.exp(shape.mean[:, :COUNT]), np.exp(INTERVAL_90 * sd)
    absent = np.where(centres < shape.channel.band[1], 0, np.nan)
    hertz = (part + absent for part in (centres, centres / reach, centres * reach))
    bandwidths = np.exp(shape.mean[:, NUMBERED_BANDWIDTHS]) + absent
    bandwidth_sd = np.hypot(shape.sd[:, NUMBERED_BANDWIDTHS], 0.15)
    doubt, creak = np.full(len(sd), np.nan), np.zeros(len(sd))
    tracks = Formants._make([*hertz, bandwidths, bandwidth_sd, doubt, creak])
    mean, spread = (np.insert(part, spectrum.LOW_CUT, 0, 1) for part in (shape.mean, shape.sd))
    return shape._replace(mean=mean, sd=spread, quotient_scale=0.55), tracks.spread(voiced, len(f0))
