"""Waveforms from files or arrays, read a block at a time so that long ones fit in memory."""

import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from sonorant.data.formats.audio import AUDIO_SUFFIXES, audio_shape, open_audio, read_audio, to_mono
from sonorant.data.loading import find_files
from sonorant.runtime.limits import check_room
from sonorant.runtime.notices import notify
from sonorant.runtime.writing import atomically

_BLOCK = 2**20
LOWEST_RATE = 4000


@dataclass(frozen=True, eq=False)
class Recording:
    """`source` is a file, or samples by channels."""

    name: str
    source: Path | Float[np.ndarray, "samples channels"]
    rate: int
    length: int
    channels: int

    def __post_init__(self) -> None:
        if not self.length:
            raise ValueError(f"{self}: holds no audio samples")
        if self.rate < LOWEST_RATE:
            raise ValueError(f"{self}: has {self.rate} samples a second, but needs {LOWEST_RATE}")

    def __str__(self) -> str:
        return str(self.source) if isinstance(self.source, Path) else self.name

    @property
    def duration(self) -> float:
        return self.length / self.rate

    def read(self, start: int, stop: int) -> Float[np.ndarray, "samples channels"]:
        """The samples from `start` to `stop`, with zeros beyond the recording's ends."""
        first, last = max(start, 0), min(stop, self.length)
        if isinstance(self.source, Path):
            with open_audio(self.source) as file:
                if file.frames == self.length:
                    file.seek(first)
                    inside = file.read(last - first, dtype="float32", always_2d=True)
                else:
                    inside = _whole(self)[first:last]
        else:
            inside = self.source[first:last]
        if not np.isfinite(inside).all():
            raise ValueError(f"{self}: holds samples that are NaN or infinite")
        if len(inside) == stop - start:
            return inside
        return np.pad(inside, ((first - start, stop - first - len(inside)), (0, 0)))

    def mono(self, rate: int) -> Float[np.ndarray, " samples"]:
        """All of it in one channel at `rate`, in a new array."""
        import soxr

        check_room(12 * self.duration * rate * self.channels, str(self), "cut it into parts")
        stream = soxr.ResampleStream(self.rate, rate, self.channels)
        samples = np.zeros((-(-self.length * rate // self.rate), self.channels), np.float32)
        filled = 0
        for start in range(0, self.length, _BLOCK):
            stop = min(start + _BLOCK, self.length)
            block = stream.resample_chunk(self.read(start, stop), last=stop == self.length)
            samples[filled : filled + len(block)] = block
            filled += len(block)
        return to_mono(samples)


@functools.lru_cache(1)
def _whole(recording: Recording) -> Float[np.ndarray, "samples channels"]:
    """A file whose header misstates its length cannot be read from the middle."""
    return read_audio(str(recording))[0]


def as_recordings(audio: Any, rate: int | None = None) -> list[Recording]:
    """Files and folders, pairs (samples, rate), arrays at `rate`, or a list of one such kind."""
    pair = isinstance(audio, tuple) and len(audio) == 2 and isinstance(audio[1], Real)
    items = list(audio) if isinstance(audio, list | tuple) and not pair else [audio]
    if not items:
        raise ValueError("there is no audio: the list of inputs is empty")
    if all(isinstance(item, str | os.PathLike) for item in items):
        return [_from_file(*named) for named in find_files(items, AUDIO_SUFFIXES).items()]
    return [_from_array(f"recording {index}", item, rate) for index, item in enumerate(items)]


def as_recording(audio: Any, rate: int | None = None) -> Recording:
    recordings = as_recordings(audio, rate)
    if len(recordings) > 1:
        raise ValueError(f"give one recording, not {len(recordings)}")
    return recordings[0]


def _from_file(name: str, path: Path) -> Recording:
    return Recording(name, path, *audio_shape(path))


def _from_array(name: str, item: Any, rate: Any) -> Recording:
    if isinstance(item, Recording):
        return item
    if isinstance(item, tuple) and len(item) == 2:
        item, rate = item
    if not hasattr(item, "ndim") or item.ndim not in (1, 2) or item.dtype.kind not in "fi":
        raise ValueError(f"{name}: must be an audio file or an array of samples, not features")
    if rate is None or rate != int(rate):
        raise ValueError(f"{name}: needs its sampling rate in whole Hz; pass (samples, rate)")
    samples = np.ascontiguousarray(item if item.ndim == 2 else item[:, None], np.float32)
    if item.dtype.kind == "i":
        samples /= -float(np.iinfo(item.dtype).min)
    if samples.shape[1] > max(8, len(samples)) or not 1 <= samples.shape[1] <= 64:
        raise ValueError(f"{name}: has shape {item.shape}, but must be samples by channels")
    return Recording(name, samples, int(rate), *samples.shape)


def audio_format(path: Path) -> str:
    import soundfile

    kind = path.suffix[1:].upper()
    if kind not in soundfile.available_formats() or kind == "RAW":
        raise ValueError(f"{path}: the suffix names no audio format; use .wav or .flac")
    return kind


def write_audio(path: Path, blocks: Iterable[np.ndarray], rate: int, channels: int) -> None:
    """Write in the format that the suffix names. WAV holds floats, which neither clip nor round."""
    import soundfile

    kind = audio_format(path)
    subtype = next((s for s in ("FLOAT", "PCM_24") if soundfile.check_format(kind, s)), None)
    clipped = 0
    try:
        with (
            atomically(path) as draft,
            soundfile.SoundFile(draft, "w", rate, channels, subtype, format=kind) as file,
        ):
            for block in blocks:
                clipped += 0 if subtype == "FLOAT" else int((abs(block) > 1).sum())
                file.write(block if subtype == "FLOAT" else block.clip(-1, 1))
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path}: cannot be written: {error.error_string}") from None
    if clipped:
        notify(f"{path}: {clipped} samples were clipped; a .wav file would hold them.")
