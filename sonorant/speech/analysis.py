"""Pitch, formants and the glottal source of recordings, and the files that hold them."""

from pathlib import Path
from typing import Any

import numpy as np

from sonorant.data.formats.writers import write_series
from sonorant.data.recording import as_recording, as_recordings
from sonorant.models.tube.model import AcousticTube
from sonorant.models.tube.result import Analysis
from sonorant.runtime.writing import atomically


def analyze(
    audio: Any,
    rate: int | None = None,
    *,
    pitch_only: bool = False,
    model: AcousticTube | None = None,
) -> list[Analysis]:
    """An `Analysis` for each recording: files, folders, (samples, rate), or arrays at `rate`."""
    return list((model or AcousticTube()).analyze(as_recordings(audio, rate), pitch_only))


def analysis_of(
    audio: Any, rate: int | None, model: AcousticTube | None, pitch_only: bool
) -> Analysis:
    """`audio` if it is an analysis already, and otherwise that of the one recording that it is."""
    if isinstance(audio, Analysis):
        return audio
    return analyze(as_recording(audio, rate), pitch_only=pitch_only, model=model)[0]


def write_table(path: Path, analysis: Analysis) -> None:
    """A CSV file of every column, with empty cells for NaN."""
    columns = dict(analysis.columns)
    write_series(path, columns.pop("time"), columns, digits=6, clock="%.2f")


def write_pitch_tier(path: Path, analysis: Analysis) -> None:
    """The voiced frames as a Praat PitchTier."""
    from praatio.data_classes.data_point import PointObject2D

    points = zip(analysis.time.tolist(), analysis.f0.astype(float).round(3).tolist(), strict=True)
    voiced = [(time, f0) for time, f0 in points if np.isfinite(f0)]
    with atomically(path) as draft:
        PointObject2D(voiced, "PitchTier", 0, analysis.recording.duration).save(str(draft))
