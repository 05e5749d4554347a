"""The evidence for each pitch on a grid, with the harmonics' amplitudes integrated out.

Gaussian amplitudes make the spectrum's variance a comb. In each band the scale is integrated out
too, which leaves a Bayes factor against noise that takes one matrix product for the whole grid.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sonorant.kernels.numerics import matmul

RATE = 8000
STEPS_PER_OCTAVE = 48
BANDS = (45, 800, 1800, 3400)
# The harmonic share of a band's power, and its prior in each band; the rest is on a share of zero.
SHARES = (0.6, 0.93)
_SHARE_PRIOR = ((0.4, 0.55), (0.3, 0.15), (0.15, 0.05))
# Kinds of evidence from one window: a Bayes factor per band, and a correlation with the comb.
KINDS = len(BANDS)
_LEVEL_EDGES = (40, 150, 280, 450, 700, 1100, 1800, 2800, 4000)
LEVEL_WINDOW = 128
FLOOR = 1e-7


class Comb(NamedTuple):
    """Constants for one window. The lists have an entry per band."""

    window: Float[Array, " samples"]
    to_envelope: Float[Array, "bins knots"]
    from_envelope: Float[Array, "knots bins"]
    inverse: list[Float[Array, "band_bins shares*pitches"]]
    log_determinant: list[Float[Array, "shares pitches"]]
    contrast: Float[Array, "bins pitches"]


def pitch_grid(lowest: float, highest: float) -> Float[np.ndarray, " pitches"]:
    steps = int(np.ceil(np.log2(highest / lowest) * STEPS_PER_OCTAVE))
    return lowest * 2 ** (np.arange(steps + 1) / STEPS_PER_OCTAVE)


def _transform_size(length: int) -> int:
    return 1 << (length - 1).bit_length()


def _band_edges(length: int) -> list[int]:
    return [int(np.ceil(edge * _transform_size(length) / RATE)) for edge in BANDS]


def _hann(length: int) -> np.ndarray:
    return np.hanning(length + 1)[:-1]


def comb_spectra(grid: np.ndarray, length: int) -> Float[np.ndarray, "pitches bins"]:
    """The expected periodogram of equal harmonics whose pitch wavers a little; its mean is one."""
    window, lags = _hann(length), np.arange(length)
    overlap = np.correlate(window, window, "full")[length - 1 :] / (window @ window)
    covariances = np.empty((len(grid), length))
    for row, f0 in zip(covariances, grid, strict=True):
        angles = np.outer(np.arange(f0, RATE / 2, f0) * 2 * np.pi / RATE, lags)
        row[:] = 2 * f0 / RATE * (np.cos(angles) * np.exp(-((0.008 * angles) ** 2) / 2)).sum(0)
    spectra = 2 * np.fft.rfft(covariances * overlap, _transform_size(length)).real
    return np.maximum(spectra - covariances[:, :1], 0)


def _build(grid: np.ndarray, length: int) -> Comb:
    edges = _band_edges(length)
    spectra = comb_spectra(grid, length).T
    inverse, log_determinant = [], []
    for first, last in itertools.pairwise(edges):
        variances = np.stack([1 - share + share * spectra[first:last] for share in SHARES], 1)
        inverse.append(1 / variances.reshape(last - first, -1))
        log_determinant.append(np.log(variances).sum(0))
    frequencies = np.arange(edges[0], edges[-1]) * RATE / _transform_size(length)
    bumps = np.exp(-(((frequencies[:, None] - np.linspace(0, BANDS[-1], 16)) / 170) ** 2) / 2)
    contrast = np.sqrt(spectra[edges[0] : edges[-1]])
    weights = 1 / (1 + (frequencies[:, None] / 1000) ** 2)
    contrast = weights * (contrast - (weights * contrast).sum(0) / weights.sum())
    contrast /= np.linalg.norm(contrast, axis=0)
    envelope = bumps / bumps.sum(0), bumps.T / bumps.sum(1)
    return Comb(_hann(length), *envelope, inverse, log_determinant, contrast)  # type: ignore[arg-type]


@functools.lru_cache(8)
def combs(lowest: float, highest: float) -> tuple[Comb, Comb]:
    """A window long enough for the lowest pitch, and a short one that follows quick changes."""
    grid, long = pitch_grid(lowest, highest), max(448, 2 * int(1.5 * RATE / lowest))
    both = _build(grid, long), _build(grid, 224)
    return jax.tree.map(lambda array: jax.device_put(np.asarray(array, np.float32)), both)


def _periodogram(frames: Array, window: Array) -> Float[Array, "frames bins"]:
    start = (frames.shape[1] - len(window)) // 2
    frames = frames[:, start : start + len(window)]
    centred = frames - matmul(frames, window / window.sum())[:, None]
    spectrum = jnp.fft.rfft(centred * window[None], _transform_size(len(window)))
    return (spectrum.real**2 + spectrum.imag**2) / (window**2).sum() + FLOOR


def log_bayes_factors(
    whitened: Float[Array, "frames bins"], inverse: Array, log_determinant: Array
) -> Float[Array, "frames shares pitches"]:
    """Each comb against flat noise, for independent bins whose scale s has the prior 1/s."""
    ratios = matmul(whitened / whitened.sum(1, keepdims=True), inverse)
    logs = jnp.log(ratios).reshape(len(whitened), *log_determinant.shape)
    return -log_determinant[None] - whitened.shape[1] * logs


def _window_evidence(frames: Array, comb: Comb) -> list[Float[Array, "frames pitches"]]:
    length = len(comb.window)
    edges = _band_edges(length)
    power = _periodogram(frames, comb.window)[:, edges[0] : edges[-1]]
    whitened = power / matmul(matmul(power, comb.to_envelope), comb.from_envelope)
    # Neighbouring bins of a tapered, padded transform are not independent.
    discount = length / (1.94 * _transform_size(length))
    kinds = []
    for band, prior in enumerate(_SHARE_PRIOR):
        bins = whitened[:, edges[band] - edges[0] : edges[band + 1] - edges[0]]
        factors = discount * log_bayes_factors(bins, comb.inverse[band], comb.log_determinant[band])
        # A share of at most 0.93 bounds the factors, so the cap only guards the exponential.
        terms = (p * jnp.exp(jnp.minimum(factors[:, i], 80)) for i, p in enumerate(prior))
        kinds.append(jnp.log(sum(terms) + 1 - sum(prior)))
    return [*kinds, matmul(jnp.sqrt(whitened), comb.contrast)]


def evidence(frames: Array, windows: tuple[Comb, ...]) -> list[Float[Array, "frames pitches"]]:
    return [kind for comb in windows for kind in _window_evidence(frames, comb)]


def band_levels(frames: Float[np.ndarray, "frames samples"]) -> Float[np.ndarray, "frames bands"]:
    """Power in a few bands over 16 ms, which places onsets better than a comb can."""
    from scipy.fft import rfft

    window = _hann(LEVEL_WINDOW).astype(np.float32)
    band = np.digitize(np.fft.rfftfreq(LEVEL_WINDOW, 1 / RATE), _LEVEL_EDGES)
    members = np.float32((band[:, None] == np.arange(1, len(_LEVEL_EDGES))) / len(band))
    spectrum = rfft((frames - (frames @ window / window.sum())[:, None]) * window)
    return ((spectrum.real**2 + spectrum.imag**2) / (window @ window) + FLOOR) @ members
