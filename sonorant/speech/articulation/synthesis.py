"""Audio with given mel spectra, from noise or from harmonics."""

from typing import Any

import numpy as np
from jaxtyping import Float

from sonorant.data.features import AudioFeatures, mel_filters

_PITCHES = 40, 1000
_LOUD_RMS = 0.1
# Where the voice gives way to breath, in hertz.
_BREATH = 3500


def render(
    log_mel: Float[np.ndarray, "frames bands"], features: AudioFeatures, pitch: Any, seed: int
) -> Float[np.ndarray, " samples"]:
    """A frame whose bands sum to 1 is loud speech. `pitch` is None, or as for `synthesize`."""
    from scipy.signal import ShortTimeFFT, get_window

    rate = features.rate or 16000
    hop, size = (round(s * rate) for s in (features.hop_seconds, features.window_seconds))
    transform = ShortTimeFFT(get_window("hann", size), hop, rate)
    length = size + hop * (len(log_mel) - 1)
    clock = features.times(len(log_mel), rate)
    nearest = np.interp(transform.t(length), clock, np.arange(len(clock))).round().astype(int)
    source = _unit(transform.stft(np.random.default_rng(seed).standard_normal(length)))
    if pitch is not None:
        f0 = _checked(pitch, len(log_mel))
        voiced = ~np.isnan(f0)
        if voiced.any():
            contour = np.interp(np.arange(length) / rate, clock[voiced], f0[voiced])
            share = voiced[nearest] / (1 + (transform.f[:, None] / _BREATH) ** 4)
            buzz = _unit(transform.stft(_harmonics(contour, rate)))
            source = np.sqrt(share) * buzz + np.sqrt(1 - share) * source
    shaped = _unit(source * np.sqrt(_envelopes(log_mel, rate, size)[nearest].T))
    energy = np.exp(log_mel).sum(1)[nearest] * (transform.win**2).sum()
    samples = _LOUD_RMS * transform.istft(shaped * np.sqrt(energy), k1=length)
    return samples.astype(np.float32)


def _checked(pitch: Any, frames: int) -> np.ndarray:
    f0, (least, most) = np.asarray(pitch, float), _PITCHES
    if f0.shape not in ((), (frames,)):
        raise ValueError(f"pitch must be one number or {frames}, not of shape {f0.shape}")
    if ((f0 < least) | (f0 > most)).any():
        raise ValueError(f"pitch must be from {least} to {most} Hz, or NaN where unvoiced")
    return np.broadcast_to(f0, frames)


def _unit(spectra: np.ndarray) -> np.ndarray:
    """Each frame, which is a column, with a mean power of one."""
    return spectra / np.sqrt((abs(spectra) ** 2).mean(0) + 1e-30)


def _harmonics(f0: np.ndarray, rate: int) -> np.ndarray:
    """Equal harmonics up to half the rate, summed in closed form."""
    half = np.pi * ((np.cumsum(f0 / rate) + 0.5) % 1 - 0.5) + 1e-9
    return np.sin((2 * np.floor(rate / 2 / f0) + 1) * half) / np.sin(half) - 1


def _envelopes(log_mel: np.ndarray, rate: int, size: int) -> Float[np.ndarray, "frames bins"]:
    """Power densities between the bands, with the analysis's pre-emphasis undone."""
    filters = mel_filters(rate, size, log_mel.shape[1])
    emphasis = abs(np.fft.rfft([1, -0.97], size)) ** 2
    return np.exp(log_mel) / (emphasis @ filters) @ filters.T
