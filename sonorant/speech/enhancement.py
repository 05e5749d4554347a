"""Noise reduction by the tube's spectrum: a comb at the tracked pitch under a smooth envelope."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sonorant.data.spectra import ShortTime, mean_power
from sonorant.kernels.numerics import matmul
from sonorant.models.tube.background import quiet_frames, thin, triangles
from sonorant.models.tube.model import AcousticTube
from sonorant.models.tube.result import Analysis
from sonorant.models.tube.timeline import FRAME_RATE
from sonorant.speech.analysis import analysis_of

_HOP_SECONDS = 0.01
_BLOCK, _MARGIN = 256, 16
# The background is estimated from the pauses within this many frames of each block.
_NOISE_REACH = 1000


class Settings(NamedTuple):
    """Checked on cmu_arctic and an4's training speakers by benchmarks/enhancement.py --tune."""

    least_gain: float = 0.08
    harmonic_share: float = 0.9
    # The frequency at which that share has halved.
    harmonic_reach: float = 3000.0
    # The weight of each neighbouring frame in the envelope's fit.
    sharing: float = 0.5
    oversubtraction: float = 1.2
    # How far each bin's own power may correct the model's.
    own_weight: float = 0.2


def enhance(
    audio: Any, rate: int | None = None, *, model: AcousticTube | None = None
) -> tuple[np.ndarray, int]:
    """Reduce steady background noise in one recording of speech.

    Each frame is fitted by harmonics at the tracked pitch under a smooth envelope, over a
    background that is taken from the pauses nearby. The result is the Wiener estimate of the
    speech.

    Args:
        audio: A file, a pair (samples, rate), an array of samples, or a recording's `Analysis`.
        rate: The sampling rate in Hz of a bare array.
        model: An `AcousticTube`, to set the range of pitch.

    Returns:
        The samples and their rate, which is the recording's. They have shape (samples,) if it is
            mono, and otherwise (samples, channels).

    Example:
        ```py
        import soundfile
        from sonorant.speech import enhance

        soundfile.write("clean.wav", *enhance("noisy.wav"))
        ```
    """
    analysis = analysis_of(audio, rate, model, pitch_only=True)
    samples = np.concatenate(list(enhanced_blocks(analysis)))
    return samples[:, 0] if samples.shape[1] == 1 else samples, analysis.recording.rate


def _background(transform: ShortTime, first: int, voiced: np.ndarray) -> np.ndarray:
    """The noise's mean periodogram around a block."""
    from scipy.ndimage import median_filter, uniform_filter1d

    start, stop = max(0, first - _NOISE_REACH), min(transform.count, first + _BLOCK + _NOISE_REACH)
    power = mean_power(transform.spectra(start, stop - start))
    # Frames that hang over an end are too quiet.
    inner = slice(2, -2) if len(power) > 8 else slice(None)
    power, voiced = power[inner], voiced[start:stop][inner]
    typical = np.quantile(thin(power), 0.3, axis=0) + 1e-12 * power.max() + 1e-300
    quiet = quiet_frames((power / typical).mean(1), voiced)
    if len(quiet) >= 3:
        return uniform_filter1d(power[quiet].mean(0), 3 if len(quiet) > 40 else 7).clip(0)
    # With no pause, the valleys between harmonics and the lulls in time have to serve.
    return median_filter(np.quantile(power, 0.1, axis=0), 25).clip(0, np.median(typical)) * 2


@partial(jax.jit, static_argnames="steps")
def _gains(
    power: Array,
    noise: Array,
    pitch: Float[Array, "3 frames"],
    frequencies: Array,
    basis: Array,
    settings: Settings,
    steps: int = 12,
) -> Float[Array, "frames bins"]:
    """Wiener gains, after fitting the envelope by multiplicative Whittle-likelihood updates."""
    f0, chirp, probability = (part[:, None] for part in pitch)
    frequencies, noise = frequencies[None], settings.oversubtraction * noise[None]
    offset = frequencies - f0 * jnp.maximum(1, jnp.round(frequencies / f0))
    width = jnp.hypot(0.13 / _HOP_SECONDS, frequencies * jnp.hypot(0.005, 0.007 * chirp))
    teeth = f0 / (width * np.sqrt(2 * np.pi)) * jnp.exp(-((offset / width) ** 2) / 2)
    share = (
        probability * settings.harmonic_share / (1 + (frequencies / settings.harmonic_reach) ** 4)
    )
    comb = 1 - share + share * teeth

    def pooled(values: Array) -> Array:
        bands = matmul(values, basis.T)
        return bands + settings.sharing * (jnp.roll(bands, 1, 0) + jnp.roll(bands, -1, 0))

    def update(_: int, envelope: Array) -> Array:
        inverse = 1 / (comb * matmul(envelope, basis) + noise)
        return envelope * pooled(comb * (power * inverse) * inverse) / pooled(comb * inverse)

    start = matmul(jnp.maximum(power - noise, 0.1 * noise), basis.T) / (basis.sum(1)[None] + 1e-9)
    speech = comb * matmul(jax.lax.fori_loop(0, steps, update, start), basis)
    gain = speech / (speech + noise)
    speech += settings.own_weight * (gain * (noise + gain * power) - speech)
    return jnp.maximum(speech / (speech + noise), settings.least_gain)


def enhanced_blocks(
    analysis: Analysis, settings: Settings | None = None
) -> Iterator[Float[np.ndarray, "samples channels"]]:
    """Consecutive parts of the result. Every channel gets the same gains."""
    recording, pitch = analysis.recording, analysis.pitch
    transform = ShortTime(recording, _HOP_SECONDS)
    hop, basis = transform.hop, triangles(transform.frequencies, 1500, 9)
    rows = np.round(np.arange(transform.count) * hop / recording.rate * FRAME_RATE).astype(int)
    rows = rows.clip(0, len(pitch.f0) - 1)
    voiced = analysis.voiced[rows]
    f0, chirp = np.nan_to_num(pitch.f0, nan=100), np.nan_to_num(pitch.chirp)
    tracks = np.stack([f0, chirp, pitch.voiced_probability * analysis.voiced], dtype=np.float32)
    noise = np.zeros(0)
    step = _BLOCK - 2 * _MARGIN
    for index, first in enumerate(range(0, transform.count, step)):
        if index % 3 == 0:
            noise = _background(transform, first, voiced)
        spectra = transform.spectra(first - _MARGIN, _BLOCK)
        power = mean_power(spectra)
        frames = (np.arange(_BLOCK) + first - _MARGIN).clip(0, len(rows) - 1)
        # In these units float32 holds any recording level.
        unit = power.max() + noise.max() + 1e-300
        mixed, steady = (np.asarray(part / unit + 1e-13, np.float32) for part in (power, noise))
        here = tracks[:, rows[frames]]
        gains = _gains(mixed, steady, here, transform.frequencies, basis, settings or Settings())
        samples = transform.invert(spectra * np.asarray(gains, np.float32))
        yield samples[_MARGIN * hop :][: min(step * hop, recording.length - first * hop)]
