"""Lists of labelled songs, from which the melody tracker learns."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from sonorant.data.formats.text import locate
from sonorant.data.recording import Recording, as_recording
from sonorant.runtime.notices import listing, notify
from sonorant.speech.separation.melodies import MAX_BYTES, Melody, check_timing, read_melody
from sonorant.speech.synthetic_voices import RATE, Signal

MAX_HOURS = 4
_COLUMNS = ("path", "voice", "accompaniment", "melody")
_CHANNELS = ("left", "right")


class Song(NamedTuple):
    """A song for `train_separation` to learn from, in mono samples at 16 kHz.

    Attributes:
        lead: The voice alone if there is an `accompaniment`, and otherwise the whole mixture. It
            has shape (samples,).
        accompaniment: The accompaniment alone, with shape (samples,).
        melody: The sung melody. A mixture needs one, and a lone voice can do without.
    """

    lead: Signal
    accompaniment: Signal | None = None
    melody: Melody | None = None


def read_songs(manifest: str | Path, voice_channel: str | None = None) -> list[Song]:
    """A table of files, relative to it: `path` (the mixture), `voice`, `accompaniment`, `melody`.

    A row needs any two of the first three, or a mixture and its melody. With `voice_channel`,
    "left" or "right", that channel of the mixture is the voice and the other the accompaniment.
    """
    path = Path(manifest)
    if voice_channel not in (None, *_CHANNELS):
        raise ValueError(f"the voice's channel must be left or right, not {voice_channel!r}")
    rows = []
    for line, files in _listed_files(path).items():
        if absent := [file for file in files.values() if not file.is_file()]:
            raise FileNotFoundError(f"{path}: line {line}: there is no file {absent[0]}")
        melody = files.pop("melody", None)
        if not (len(files) > 1 or ("path" in files and (melody or voice_channel))):
            raise ValueError(
                f"{path}: line {line} needs a path with a melody, or two of path, voice and "
                "accompaniment; if the voice has a channel of its own, use --voice-channel"
            )
        rows.append(({name: as_recording(file) for name, file in files.items()}, melody))
    if sum(max(one.duration for one in audio.values()) for audio, _ in rows) > 3600 * MAX_HOURS:
        raise ValueError(f"{path}: lists over {MAX_HOURS} hours of songs; choose fewer")
    return [_read_song(audio, melody, voice_channel) for audio, melody in rows]


def _listed_files(path: Path) -> dict[int, dict[str, Path]]:
    """Each line's files, by column."""
    from sonorant.data.formats.listings import read_listing

    rows = read_listing(path, most_bytes=MAX_BYTES)
    columns = next(iter(rows.values()), _COLUMNS)
    if set(_COLUMNS).isdisjoint(columns):
        raise ValueError(f"{path}: needs a header with some of the columns {listing(_COLUMNS)}")
    if unused := [column for column in columns if column not in _COLUMNS]:
        notify(f"{path}: these columns are not used: {listing(unused)}.")
    return {
        line: {name: locate(row[name], path.parent) for name in _COLUMNS if row.get(name)}
        for line, row in rows.items()
    }


def _read_song(audio: dict[str, Recording], labels: Path | None, voice_channel: str | None) -> Song:
    first, *others = audio.values()
    for other in others:
        if abs(other.duration - first.duration) > 0.1:
            raise ValueError(
                f"{other}: lasts {other.duration:.2f} s, but {first} lasts {first.duration:.2f} s"
            )
    melody = None if labels is None else check_timing(read_melody(labels), first, labels)
    if voice_channel and not others:
        if first.channels != 2:
            raise ValueError(f"{first}: is not stereo, so it has no {voice_channel} channel")
        left, right = (
            as_recording(part, first.rate).mono(RATE) for part in first.read(0, first.length).T
        )
        return Song(left, right, melody) if voice_channel == "left" else Song(right, left, melody)
    parts = {name: recording.mono(RATE) for name, recording in audio.items()}
    length = min(map(len, parts.values()))
    mixture, voice, backing = (parts.get(name, np.zeros(0))[:length] for name in _COLUMNS[:3])
    if not others:
        return Song(mixture, None, melody)
    return Song(
        voice if len(voice) else mixture - backing,
        backing if len(backing) else mixture - voice,
        melody,
    )
