"""Audio, noises and peers' pitch trackers, shared by the acoustic tube's benchmarks."""

import functools

import joblib
import numpy as np
import platformdirs
from common import corpus

from sonorant.data.formats.audio import read_audio

RATE, LOWEST, HIGHEST = 16000, 55.0, 500.0
remembered = joblib.Memory(platformdirs.user_cache_path("sonorant") / "peers", verbose=0).cache


def read(path):
    return read_audio(path, RATE)[0][:, 0]


def spread(paths, count):
    paths = sorted(paths)
    return [paths[index] for index in np.linspace(0, len(paths) - 1, count).astype(int)]


@functools.cache
def talkers(part):
    return [read(path) for path in spread((corpus("an4") / "wav" / part).rglob("*.flac"), 60)]


def noise(rng, kind, length, part="an4test_clstk"):
    """White, pink or brown noise, or the babble of eight talkers from a `part` of an4."""
    if kind == "babble":
        voices = [talkers(part)[index] for index in rng.choice(60, 8, replace=False)]
        rolled = (np.roll(voice, rng.integers(len(voice))) / voice.std() for voice in voices)
        return sum(np.resize(voice, length) for voice in rolled)
    size = 1 << (length - 1).bit_length()
    slope = {"white": 0, "pink": 0.5, "brown": 1}[kind]
    shape = np.maximum(np.fft.rfftfreq(size, 1 / RATE), 20) ** -slope
    return np.fft.irfft(np.fft.rfft(rng.normal(size=size)) * shape)[:length]


def add_noise(rng, samples, kind, snr, **options):
    added = noise(rng, kind, len(samples), **options)
    return (samples + added * samples.std() / added.std() * 10 ** (-snr / 20)).astype(np.float32)


def nearest(times, values, wanted):
    after = np.searchsorted(times, wanted).clip(1, len(times) - 1)
    return values[after - (abs(times[after - 1] - wanted) <= abs(times[after] - wanted))]


def praat(samples):
    import parselmouth

    pitch = parselmouth.Sound(samples, RATE).to_pitch_ac(0.01, LOWEST, pitch_ceiling=HIGHEST)
    f0 = pitch.selected_array["frequency"]
    return pitch.xs(), np.where(f0 > 0, f0, np.nan)


@functools.cache
def _swift():
    from swift_f0 import SwiftF0

    return SwiftF0(spin=False)


def swift(samples):
    result = _swift().detect(samples, RATE, LOWEST, HIGHEST)
    return result.timestamps, np.where(result.confidence >= 0.5, result.pitch_hz, np.nan)


def pyin(samples):
    import librosa

    f0 = librosa.pyin(samples, fmin=LOWEST, fmax=HIGHEST, sr=RATE)[0]
    return librosa.times_like(f0, sr=RATE), f0
