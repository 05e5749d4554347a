"""Splitting a song into voice and accompaniment."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sonorant.data.recording import as_recording
from sonorant.models.source_filter import SourceFilterNMF
from sonorant.speech.separation.masking import voice_blocks
from sonorant.speech.separation.melodies import Melody, check_timing, read_melody
from sonorant.speech.separation.melody.tracker import MelodyTracker, as_tracker

type Model = MelodyTracker | str | Path | None


class Separation(NamedTuple):
    """The two parts have the song's channels and length, and sum to it."""

    voice: np.ndarray
    accompaniment: np.ndarray
    rate: int
    melody: Melody


def track_melody(audio: Any, rate: int | None = None, *, model: Model = None) -> Melody:
    """The sung melody of a file, (samples, rate), or an array at `rate`."""
    return as_tracker(model).track(as_recording(audio, rate))


def separate(
    audio: Any,
    rate: int | None = None,
    *,
    melody: Melody | str | Path | None = None,
    model: Model = None,
    nmf: SourceFilterNMF | None = None,
) -> Separation:
    """Split one song. Unless given, its `melody` is tracked by `model` or by the default."""
    recording = as_recording(audio, rate)
    if melody is None:
        melody = track_melody(recording, model=model)
    elif isinstance(melody, Melody):
        check_timing(melody, recording, "the melody")
    else:
        melody = check_timing(read_melody(melody), recording, melody)
    voice = np.concatenate(list(voice_blocks(recording, melody, nmf or SourceFilterNMF())))
    parts = voice, recording.read(0, recording.length) - voice
    voice, accompaniment = (part[:, 0] if recording.channels == 1 else part for part in parts)
    return Separation(voice, accompaniment, recording.rate, melody)
