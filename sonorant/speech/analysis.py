"""Pitch, formants and the glottal source of recordings, and the files that hold them."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sonorant.data.formats import contours
from sonorant.data.formats.writers import write_series
from sonorant.data.labels import Label
from sonorant.data.recording import Recording, as_recording, as_recordings
from sonorant.models.tube.model import AcousticTube
from sonorant.models.tube.result import Analysis
from sonorant.runtime.notices import SonorantWarning


def analyze(
    audio: Any,
    rate: int | None = None,
    *,
    pitch_only: bool = False,
    model: AcousticTube | None = None,
    speakers: Sequence[Any] | None = None,
    vowels: Sequence[Sequence[Label]] | None = None,
) -> list[Analysis]:
    """Track pitch, formants and the glottal source every 10 ms, with 90% intervals.

    This is the staged fit of the acoustic tube. It needs no ceiling or number of formants, since it
    learns the length of each speaker's vocal tract.

    Args:
        audio: A file or a folder, a pair (samples, rate), an array of samples, or a list of any one
            of these kinds. An array has shape (samples,) or (samples, channels).
        rate: The sampling rate in Hz of bare arrays.
        pitch_only: Whether to stop after pitch and voicing, which is much quicker.
        model: An `AcousticTube`, to set the range of pitch.
        speakers: A name for each recording, so that a speaker is learnt from all of theirs. By
            default each recording has a speaker of its own.
        vowels: For each recording, its labelled vowels as (start, end, phone) in seconds. They help
            to tell which resonance is which formant.

    Returns:
        An analysis of each recording, in order.

    Example:
        ```python
        import numpy as np
        from scipy.signal import sawtooth
        from sonorant.speech import analyze

        buzz = sawtooth(2 * np.pi * 140 * np.arange(16000) / 16000)
        (analysis,) = analyze(buzz, 16000, pitch_only=True)
        print(analysis.to_pandas().iloc[50])
        ```

        ```py
        (analysis,) = analyze("word.wav")
        print(analysis["f1"], analysis["f1_low"], analysis["f1_high"])
        ```
    """
    recordings = as_recordings(audio, rate)
    return list((model or AcousticTube()).analyze(recordings, pitch_only, speakers, vowels))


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
    times, f0 = analysis.time[analysis.voiced], analysis.f0[analysis.voiced]
    contours.write_pitch_tier(path, times, f0, analysis.recording.duration)


def write_closures(path: Path, analysis: Analysis) -> None:
    """The glottal closures as a Praat PointProcess."""
    contours.write_point_process(path, analysis.closures(), analysis.recording.duration)


def recordings_beside_labels(audio: Any) -> list[Recording]:
    """`as_recordings`, with no notice of the TextGrids and transcripts among the audio."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Passed over", SonorantWarning)
        return as_recordings(audio)
