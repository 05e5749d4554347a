"""Separating from file to file, a block at a time, so that a song of any length fits in memory."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from sonorant.data.recording import Recording, as_recording, write_audio
from sonorant.data.spectra import ShortTime
from sonorant.models.source_filter import SourceFilterNMF
from sonorant.runtime.destinations import check_files_free
from sonorant.runtime.notices import notify
from sonorant.speech.separation.masking import voice_blocks
from sonorant.speech.separation.melodies import Melody, check_timing, read_melody, write_melody
from sonorant.speech.separation.melody.cues import HOP_SECONDS
from sonorant.speech.separation.melody.tracker import as_tracker

# What a WAV file of floats can hold, less room for its header.
MAX_SAMPLES = 2**30 - 2**10
_COPY_BLOCK = 2**20
_OUTPUTS = (".voice.wav", ".accompaniment.wav", ".melody.csv")
_MELODY_SUFFIXES = (".melody.csv", ".csv", ".tsv", ".txt", ".pv")


class Written(NamedTuple):
    voice: Recording
    accompaniment: Recording
    melody: Melody


def separate_files(
    recordings: Sequence[Recording],
    folder: Path,
    model: Path | None = None,
    melodies: Path | None = None,
    overwrite: bool = False,
    reserved: Sequence[str] = (),
) -> Iterator[tuple[Path, Written]]:
    """Write each song's results, and give the stem of their names with what was written.

    Everything is checked first, including the names with the `reserved` suffixes.
    """
    tracker = as_tracker(model)
    sources = _melody_files(melodies, recordings) if melodies else {}
    given = {one: check_timing(read_melody(file), one, file) for one, file in sources.items()}
    if model and melodies:
        notify(f"The melody is given, so {model} is not needed to track it.")
    # A melody that was corrected in place stays as it was left.
    own = {(folder / f"{one.name}{_OUTPUTS[2]}").resolve(): file for one, file in sources.items()}
    kept = {place for place, file in own.items() if place == file.resolve()}
    _check_outputs(recordings, folder, [*_OUTPUTS, *reserved], kept, overwrite)
    for recording in recordings:
        stem, melody = folder / recording.name, given.get(recording) or tracker.track(recording)
        voice_file, backing_file, melody_file = (Path(f"{stem}{suffix}") for suffix in _OUTPUTS)
        layout = recording.rate, recording.channels
        write_audio(voice_file, voice_blocks(recording, melody, SourceFilterNMF()), *layout)
        voice = as_recording(voice_file)
        spans = pairwise([*range(0, recording.length, _COPY_BLOCK), recording.length])
        write_audio(backing_file, (recording.read(*s) - voice.read(*s) for s in spans), *layout)
        if melody_file.resolve() not in kept:
            framed = melody.at(ShortTime(recording, HOP_SECONDS).times)
            write_melody(melody_file, framed, overwrite=overwrite)
        yield stem, Written(voice, as_recording(backing_file), melody)


def _melody_files(source: Path, recordings: Sequence[Recording]) -> dict[Recording, Path]:
    """A file for each song: `source` itself, or the one in that folder which has its name."""
    if not source.is_dir():
        if source.exists() and len(recordings) > 1:
            raise ValueError(
                f"{source}: is one melody, but there are {len(recordings)} songs; "
                "give a folder that has a file named after each"
            )
        return dict.fromkeys(recordings, source)
    files = {}
    for recording in recordings:
        options = [source / f"{recording.name}{suffix}" for suffix in _MELODY_SUFFIXES]
        if not (found := [option for option in options if option.is_file()]):
            raise FileNotFoundError(
                f"{source}: has no melody for {recording}; name it {recording.name} "
                f"with one of {', '.join(_MELODY_SUFFIXES)}"
            )
        files[recording] = found[0]
    return files


def _check_outputs(
    recordings: Sequence[Recording],
    folder: Path,
    suffixes: Sequence[str],
    kept: set[Path],
    overwrite: bool,
) -> None:
    for recording in recordings:
        if recording.length * recording.channels > MAX_SAMPLES:
            raise ValueError(f"{recording}: is too long for a 4 GiB WAV file; cut it into parts")
    outputs = (folder / f"{one.name}{suffix}" for one in recordings for suffix in suffixes)
    check_files_free((path for path in outputs if path.resolve() not in kept), overwrite)
