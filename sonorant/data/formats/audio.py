"""Reading audio in any format that libsndfile knows."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from sonorant.data.formats import containers
from sonorant.runtime.inputs import note_input
from sonorant.runtime.limits import check_room
from sonorant.runtime.notices import listing, notify
from sonorant.runtime.threads import in_threads

AUDIO_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in (
        *("wav", "wave", "w64", "rf64", "flac", "ogg", "oga", "opus", "mp3", "aif", "aiff"),
        *("aifc", "au", "snd", "caf", "sph", "nist", "voc", "avr", "paf", "pvf", "svx", "sf"),
    )
)
MAX_SAMPLES = 2**31
_BLOCK_SAMPLES = 2**17
_LEAST_THREADED_BYTES = 20_000


@contextmanager
def open_audio(path: Path) -> Iterator[Any]:
    import soundfile

    note_input(path)
    try:
        with soundfile.SoundFile(path) as file:
            yield file
    except soundfile.LibsndfileError as error:
        if "lost sync" in error.error_string:
            raise ValueError(f"{path}: is cut short or damaged; copy it again") from None
        raise ValueError(f"{path}: cannot be read as audio: {error.error_string}") from None


@functools.cache
def _sequential_reader() -> Any:
    import soundfile

    class Sequential(soundfile.SoundFile):
        """soundfile seeks after every read, which fails where the length is unknown."""

        def seekable(self) -> bool:
            return False

    return Sequential


def _decoded(path: Path, file: Any) -> Iterator[Float[np.ndarray, "samples channels"]]:
    """The blocks of an open file, to its true end."""
    total = 0
    with (
        containers.without_stated_length(path, file.format) as source,
        _sequential_reader()(source, closefd=False) as stream,
    ):
        promised = stream.frames if file.format == "MP3" else file.frames
        while len(block := stream.read(_BLOCK_SAMPLES, "float32", always_2d=True)):
            total += len(block)
            yield block
    # An MP3's count may be out by its encoder's padding.
    slack = 4608 if file.format == "MP3" else 0
    if total + slack < promised < containers.UNKNOWN_LENGTH:
        raise containers.cut_short(path, total / promised)


def audio_shape(path: Path) -> tuple[int, int, int]:
    """The rate, the true number of samples, and the channels."""
    with open_audio(path) as file:
        containers.check_header(path, file)
        counted = file.format in containers.COUNTED_FORMATS
        length = sum(map(len, _decoded(path, file))) if counted else file.frames
        return file.samplerate, length, file.channels


def sample_rate(path: Path) -> int:
    with open_audio(path) as file:
        return file.samplerate


def map_files[T](function: Callable[[Path], T], files: Collection[Path]) -> Iterator[T]:
    """`map`, in threads unless the clips are so short that those would only queue for Python."""
    size = sum(file.stat().st_size for file in files)
    return (in_threads if size > _LEAST_THREADED_BYTES * len(files) else map)(function, files)


def analysis_rate(rates: Mapping[Any, int], wanted: int | None) -> int:
    """The one rate for recordings of these `rates`: by default the lowest, and at most 16 kHz."""
    rate = wanted or min(16000, *rates.values())
    if narrow := [name for name, own in rates.items() if own < rate]:
        notify(
            f"Sampled below the features' {rate} Hz, so upper bands are empty: {listing(narrow)}."
        )
    elif not wanted and rate < min(16000, max(rates.values())):
        lowest = min(rates, key=rates.__getitem__)
        notify(f"All audio is analysed at {rate} Hz, the rate of {lowest}.")
    return rate


def read_audio(
    path: str | Path, rate: int | None = None
) -> tuple[Float[np.ndarray, "samples channels"], int]:
    """Samples on a scale of ±1 and their rate, resampled to `rate` if that is given."""
    path = Path(path)
    with open_audio(path) as file:
        containers.check_header(path, file)
        own_rate = file.samplerate
        blocks = _checked_blocks(path, file)
        if rate not in (None, own_rate):
            # Block by block, so that a long recording is never held at its own rate.
            blocks = _resampled(blocks, own_rate, rate, file.channels)
        return np.concatenate(list(blocks)), rate or own_rate


def _checked_blocks(path: Path, file: Any) -> Iterator[Float[np.ndarray, "samples channels"]]:
    if file.frames < containers.UNKNOWN_LENGTH:
        _check_size(path, file.frames * file.channels)
    if file.format in containers.COUNTED_FORMATS:
        blocks = _decoded(path, file)
    else:
        reads = (file.read(_BLOCK_SAMPLES, "float32", always_2d=True) for _ in itertools.count())
        blocks = itertools.takewhile(len, reads)
    total = 0
    for block in blocks:
        _check_size(path, total := total + block.size)
        if not np.isfinite(block).all():
            raise ValueError(f"{path}: holds samples that are NaN or infinite")
        yield block
    if not total:
        raise ValueError(f"{path}: holds no audio samples")


def _resampled(
    blocks: Iterator[np.ndarray], own_rate: int, rate: int | None, channels: int
) -> Iterator[np.ndarray]:
    import soxr

    stream = soxr.ResampleStream(own_rate, rate, channels)
    yield from map(stream.resample_chunk, blocks)
    yield stream.resample_chunk(np.zeros((0, channels), np.float32), last=True)


def _check_size(path: Path, samples: int) -> None:
    if samples > MAX_SAMPLES:
        raise ValueError(f"{path}: has over {MAX_SAMPLES:,} samples; cut it into parts")
    check_room(12 * samples, str(path), "cut it into parts")


def to_mono(samples: Float[np.ndarray, "samples channels"]) -> Float[np.ndarray, " samples"]:
    """The mean of the channels, after flipping any that is wired in opposite phase."""
    if samples.shape[1] == 1:
        return samples[:, 0]
    products = samples.T @ samples
    power = products.diagonal()
    loudest = power.argmax()
    opposed = products[loudest] < -0.5 * np.sqrt(power * power[loudest])
    return samples @ np.where(opposed, -1, 1).astype(samples.dtype) / samples.shape[1]
