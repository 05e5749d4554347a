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
    """A song's two parts, which sum to it.

    Attributes:
        voice: The voice, with shape (samples,) for a mono song and otherwise (samples, channels).
        accompaniment: The rest, with the same shape.
        rate: The sampling rate in Hz, which is the song's.
        melody: The melody that was given or tracked.
    """

    voice: np.ndarray
    accompaniment: np.ndarray
    rate: int
    melody: Melody


def track_melody(audio: Any, rate: int | None = None, *, model: Model = None) -> Melody:
    """Track the pitch of the singing voice in a song, every 20 ms and from 65 to 1,036 Hz.

    Args:
        audio: A file, a pair (samples, rate), or an array of shape (samples,) or (samples,
            channels).
        rate: The sampling rate in Hz of a bare array.
        model: A tracker from `train_separation`, or the folder of a saved one. The default was
            trained on synthetic songs.

    Returns:
        The pitch and the probability of voicing at each frame.

    Example:
        ```py
        from sonorant.speech.separation import track_melody, write_melody

        write_melody("song.melody.csv", track_melody("song.wav"))
        ```
    """
    return as_tracker(model).track(as_recording(audio, rate))


def separate(
    audio: Any,
    rate: int | None = None,
    *,
    melody: Melody | str | Path | None = None,
    model: Model = None,
    nmf: SourceFilterNMF | None = None,
) -> Separation:
    """Split a song into its singing voice and its accompaniment.

    The melody is tracked first. A source-filter NMF that is held to it then gives Wiener masks.

    Args:
        audio: A file, a pair (samples, rate), or an array of shape (samples,) or (samples,
            channels).
        rate: The sampling rate in Hz of a bare array.
        melody: The sung melody or its file, if it is known. It is then not tracked.
        model: A tracker from `train_separation`, or the folder of a saved one.
        nmf: A `SourceFilterNMF`, to change the sizes of the factorisation.

    Returns:
        The voice and the accompaniment with the song's channels and length, their rate, and the
            melody.

    Example:
        ```py
        import soundfile
        from sonorant.speech import separate

        voice, accompaniment, rate, melody = separate("song.wav")
        soundfile.write("karaoke.wav", accompaniment, rate)
        ```
    """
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
