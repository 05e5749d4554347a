"""Reading audio in any format that libsndfile knows."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from sonorant.data.limits import check_room
from sonorant.data.notices import listing, notify
from sonorant.data.threads import in_threads

AUDIO_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in (
        *("wav", "wave", "w64", "rf64", "flac", "ogg", "oga", "opus", "mp3", "aif", "aiff"),
        *("aifc", "au", "snd", "caf", "sph", "nist", "voc", "avr", "paf", "pvf", "svx", "sf"),
    )
)
MAX_SAMPLES = 2**31
_LEAST_THREADED_BYTES = 20_000


@contextmanager
def open_audio(path: Path) -> Iterator[Any]:
    import soundfile

    try:
        with soundfile.SoundFile(path) as file:
            yield file
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path}: cannot be read as audio: {error.error_string}") from None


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
    with open_audio(Path(path)) as file:
        if file.frames * file.channels > MAX_SAMPLES:
            raise ValueError(f"{path}: has over {MAX_SAMPLES:,} samples; cut it into parts")
        check_room(12 * file.frames * file.channels, str(path), "cut it into parts")
        samples, own_rate = file.read(dtype="float32", always_2d=True), file.samplerate
    if not len(samples):
        raise ValueError(f"{path}: holds no audio samples")
    if not np.isfinite(samples).all():
        raise ValueError(f"{path}: holds samples that are NaN or infinite")
    if rate is None or rate == own_rate:
        return samples, own_rate
    import soxr

    return soxr.resample(samples, own_rate, rate), rate


def to_mono(samples: Float[np.ndarray, "samples channels"]) -> Float[np.ndarray, " samples"]:
    """The mean of the channels, after flipping any that is wired in opposite phase."""
    if samples.shape[1] == 1:
        return samples[:, 0]
    products = samples.T @ samples
    power = products.diagonal()
    loudest = power.argmax()
    opposed = products[loudest] < -0.5 * np.sqrt(power * power[loudest])
    return samples @ np.where(opposed, -1, 1).astype(samples.dtype) / samples.shape[1]
