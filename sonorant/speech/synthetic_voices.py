"""Synthetic voices with known pitch and formants: polynomial glottal pulses through resonators.

They are made in the time domain and share no code with the acoustic tube, so they can test it.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float

RATE = 16000
_OVERSAMPLING = 4
_BLOCK = 80
# F1 to F3 of vowels around the vowel space, for a tract of 17.5 cm.
_VOWELS = np.array([
    (290, 2250, 2950), (410, 1980, 2600), (540, 1820, 2500), (680, 1700, 2420), (740, 1150, 2480),
    (580, 880, 2450), (450, 1080, 2300), (320, 900, 2260), (630, 1220, 2450), (480, 1360, 1720),
])  # fmt: skip
UPPER_FORMANTS = np.array([3450, 4450, 5450, 6450, 7400])
BANDWIDTHS = np.array([70, 90, 130, 180, 240, 300, 400, 500])

type Signal = Float[np.ndarray, " samples"]


class Voice(NamedTuple):
    """Samples at `RATE`, and the pitch at each of them, which is NaN where there is none."""

    samples: Signal
    f0: Signal


def random_tract(rng: np.random.Generator, scale: float = 1.0) -> Float[np.ndarray, "2 8"]:
    """The frequencies and bandwidths of a vowel. `scale` is about 1.17 for women."""
    formants = np.r_[rng.choice(_VOWELS), UPPER_FORMANTS] * scale
    formants *= np.exp(rng.normal(0, [0.06, 0.05, 0.03, 0.03, 0.02, 0.02, 0.01, 0.01]))
    return np.stack([np.sort(formants), BANDWIDTHS * np.exp(rng.normal(0, 0.25, 8))])


def sections(tract: np.ndarray) -> Float[np.ndarray, "formants 6"]:
    """Second-order sections at the oversampled rate. Further poles continue the tube's series."""
    spacing = tract[0, -1] / 7.5
    further = tract[0, -1] + spacing * np.arange(1, 25)
    further = further[further < RATE]
    frequency, bandwidth = np.r_[tract[0], further], np.r_[tract[1], np.full(len(further), 600)]
    poles = np.exp(np.pi * (2j * frequency - bandwidth) / (2 * RATE))
    denominator = np.stack([np.ones(len(poles)), -2 * poles.real, abs(poles) ** 2], 1)
    return np.c_[denominator.sum(1), np.zeros((len(poles), 2)), denominator]


def tract_response(tract: np.ndarray, frequencies: np.ndarray) -> Complex[np.ndarray, " bins"]:
    from scipy.signal import sosfreqz

    return sosfreqz(sections(tract), frequencies, fs=2 * RATE)[1]


def glottal_pulse(phase: np.ndarray, open_quotient: float) -> np.ndarray:
    """The derivative of the flow x²(1 - x) while the glottis is open. It closes at whole turns."""
    opened = (phase % 1 - 1) / open_quotient + 1
    return np.where(opened > 0, opened * (2 - 3 * opened), 0)


def vowel(
    rng: np.random.Generator,
    f0: Signal,
    tract: np.ndarray,
    *,
    final_tract: np.ndarray | None = None,
    open_quotient: float = 0.6,
    tilt: float = 3000.0,
    breath: float = 0.01,
    loudness: Signal | float = 1.0,
) -> Signal:
    """A vowel that follows the pitch `f0`. `tilt` is the corner of the return phase, in Hz."""
    import soxr
    from scipy.signal import lfilter, sosfilt

    fine = RATE * _OVERSAMPLING
    phase = np.cumsum(np.repeat(f0, _OVERSAMPLING)) / fine
    source = glottal_pulse(phase, open_quotient) + breath * rng.normal(size=len(phase))
    source *= np.repeat(np.broadcast_to(loudness, f0.shape), _OVERSAMPLING)
    pole = np.exp(-2 * np.pi * tilt / fine)
    source = soxr.resample(lfilter([1 - pole], [1, -pole], source), fine, 2 * RATE)
    first = sections(tract)
    if final_tract is None:
        return soxr.resample(sosfilt(first, source), 2 * RATE, RATE)
    last, state = first.copy(), np.zeros((len(first), 2))
    last[:5] = sections(final_tract)[:5]
    for start in range(0, len(source), 2 * _BLOCK):
        block = slice(start, start + 2 * _BLOCK)
        now = first + (last - first) * start / len(source)
        source[block], state = sosfilt(now, source[block], zi=state)
    return soxr.resample(source, 2 * RATE, RATE)


def _wander(rng: np.random.Generator, length: int, step: float) -> Signal:
    """A smooth random curve with a unit normal value every `step` seconds."""
    from scipy.interpolate import CubicSpline

    knots = np.arange(length / RATE / step + 3) * step
    return CubicSpline(knots, rng.normal(size=len(knots)))(np.arange(length) / RATE)


def _hiss(rng: np.random.Generator, length: int) -> Signal:
    frequencies = np.fft.rfftfreq(length, 1 / RATE)
    centre, width = rng.uniform(500, 6000), rng.uniform(200, 2000)
    shape = 1 / np.hypot(1, (frequencies - centre) / width)
    noise = np.fft.irfft(np.fft.rfft(rng.normal(size=length)) * shape, length)
    return noise / noise.std() * np.hanning(length) ** 0.5


def utterance(rng: np.random.Generator, pitch: float, seconds: float = 2.0) -> Voice:
    """Syllables around the pitch `pitch`, with jitter and shimmer, between hisses and pauses."""
    length, scale = int(seconds * RATE), np.clip((pitch / 120) ** 0.28, 0.92, 1.35)
    samples, truth = np.zeros(length + RATE), np.full(length + RATE, np.nan)
    start, jitter, tail = int(rng.uniform(0.05, 0.3) * RATE), rng.uniform(0.001, 0.01), RATE // 25
    while start < length - RATE // 8:
        size = int(rng.uniform(0.07, 0.5) * RATE)
        contour = 0.1 * _wander(rng, size + tail, 0.2) + 0.01 * _wander(rng, size + tail, 0.04)
        f0 = pitch * np.exp(contour + jitter * _wander(rng, size + tail, 1 / pitch))
        ramps = np.cumsum([0, rng.uniform(0.002, 0.02) * RATE])
        loudness = np.interp(
            np.arange(size + tail), [*ramps, size * rng.uniform(0.6, 0.95), size, size + 40],
            [0.2, 1, rng.uniform(0.5, 1), 0.2, 0],
        ) * np.exp(0.04 * _wander(rng, size + tail, 1 / pitch))  # fmt: skip
        voiced = vowel(
            rng,
            f0,
            random_tract(rng, scale),
            final_tract=random_tract(rng, scale) if size > RATE // 6 else None,
            open_quotient=rng.uniform(0.4, 0.85),
            tilt=np.exp(rng.uniform(np.log(300), np.log(5000))),
            breath=np.exp(rng.uniform(np.log(0.005), np.log(0.15))),
            loudness=loudness,
        )
        samples[start : start + len(voiced)] += voiced / voiced.std() * np.exp(rng.normal(0, 0.4))
        truth[start : start + size] = f0[:size]
        gap = int(rng.uniform(0.05, 0.25) * RATE)
        if rng.random() < 0.6:
            samples[start + size :][:gap] += _hiss(rng, gap) * np.exp(rng.normal(-1.8, 0.7))
        start += size + gap
    return Voice(0.5 * samples[:length] / abs(samples).max(), truth[:length])
