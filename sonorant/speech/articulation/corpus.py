"""Recordings paired with their articulation, as cepstra and positions on one clock."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.data.dataset import Dataset, LoadSettings, concatenate
from sonorant.data.features import AudioFeatures
from sonorant.data.formats.audio import AUDIO_SUFFIXES, analysis_rate
from sonorant.data.formats.est import Track
from sonorant.data.formats.text import locate
from sonorant.data.loading import find_files
from sonorant.data.pauses import level_of
from sonorant.data.recording import Recording, as_recording, as_recordings
from sonorant.runtime.notices import listing, notify
from sonorant.speech.articulation.tracks import (
    read_articulation,
    read_mview_audio,
    resample,
    with_channels,
)

MAX_MINUTES = 60
FEATURES = AudioFeatures(num_bands=40, num_cepstra=16, deltas=0)


class Pair(NamedTuple):
    """`origin` is what messages call the track."""

    recording: Recording
    track: Track
    origin: str


def recordings_of(audio: Any) -> list[Recording]:
    """Whatever `as_recordings` takes, and MVIEW files that are named themselves."""
    items = [audio] if isinstance(audio, str | os.PathLike) else audio
    if isinstance(items, list | tuple) and items and isinstance(items[0], str | os.PathLike):
        files = find_files(items, AUDIO_SUFFIXES)
        recordings = [replace(_open(path), name=name) for name, path in files.items()]
    else:
        recordings = as_recordings(audio)
    for recording in recordings:
        if recording.duration > 60 * MAX_MINUTES:
            raise ValueError(f"{recording}: lasts over {MAX_MINUTES} minutes; cut it into parts")
    return recordings


def _open(path: Path) -> Recording:
    return as_recording(read_mview_audio(path) if path.suffix.lower() == ".mat" else path)


def read_pairs(source: Any, columns: Sequence[str] | None = None) -> list[Pair]:
    """A manifest of `path` and `articulation`, or a list of (audio, file or Track)."""
    rows = _manifest_rows(Path(source)) if isinstance(source, str | os.PathLike) else source
    pairs = []
    for index, (audio, movement) in enumerate(rows):
        (recording,) = recordings_of(audio)
        if isinstance(movement, Track):
            origin = f"track {index}"
            pairs.append(Pair(recording, with_channels(movement, columns, origin), origin))
        else:
            pairs.append(Pair(recording, read_articulation(movement, columns), str(movement)))
    if not pairs:
        raise ValueError(f"{source}: lists no recordings")
    return pairs


def measured_files(manifest: Path, inputs: Sequence[Path]) -> dict[str, Path]:
    """The articulation that a manifest lists for each recording among the inputs, by its name."""
    files = {audio.resolve(): movement for audio, movement in _manifest_rows(manifest)}
    recordings = find_files(inputs, AUDIO_SUFFIXES)
    listed = {name: files.get(path.resolve()) for name, path in recordings.items()}
    absent = [name for name, file in listed.items() if file is None]
    if len(absent) == len(listed):
        raise ValueError(f"{manifest}: lists none of the recordings, such as {absent[0]}")
    if absent:
        notify(f"{manifest}: has no movements for {listing(absent)}, which are not scored.")
    return {name: file for name, file in listed.items() if file}


def _manifest_rows(path: Path) -> list[list[Path]]:
    from sonorant.data.formats.listings import read_listing

    def file(line: int, column: str, name: str) -> Path:
        if not (found := locate(name, path.parent)).is_file():
            cause = f"names {name}, which is not a file" if name else f"has no {column}"
            raise ValueError(f"{path}: line {line} {cause}")
        return found

    columns = "path", "articulation"
    rows = read_listing(path, *columns).items()
    return [[file(line, column, row[column]) for column in columns] for line, row in rows]


def cepstra_of(
    recording: Recording, features: AudioFeatures
) -> tuple[Float[np.ndarray, " frames"], Float[np.ndarray, "frames cepstra"]]:
    """Times and cepstra. Energy is relative to the recording's loud frames, so gain is ignored."""
    rate = features.rate or recording.rate
    cepstra = features.of_recording(recording.mono(rate), rate)[0].astype(float)
    cepstra[:, 0] -= level_of(cepstra[:, 0])
    return features.times(len(cepstra), rate), cepstra


def align(pairs: Sequence[Pair]) -> tuple[AudioFeatures, list[np.ndarray], Dataset]:
    """The features used, each recording's cepstra, and the positions at the same frames."""
    rate = analysis_rate({pair.recording: pair.recording.rate for pair in pairs}, None)
    features, cepstra, positions = replace(FEATURES, rate=rate), [], []
    for pair in pairs:
        _check_clock(pair)
        times, frames = cepstra_of(pair.recording, features)
        cepstra.append(frames)
        moved = resample(pair.track, times)
        positions.append(Dataset((moved,), (pair.origin,), pair.track.channels))
    return features, cepstra, concatenate(positions, LoadSettings())


def _check_clock(pair: Pair) -> None:
    first, last = pair.track.times[[0, -1]]
    seconds = pair.recording.duration
    if first >= seconds or last > 2 * seconds + 1:
        raise ValueError(
            f"{pair.origin}: runs from {first:g} to {last:g}, but {pair.recording} lasts "
            f"{seconds:.2f} s; time must be in seconds from the start of the audio"
        )
