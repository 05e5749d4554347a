"""The resonances in each frame, by linear prediction, before anything is known of their numbers.

How many poles a band needs depends on the tract's length, so each frame is fitted several times,
with the poles more or less closely spaced. None of this needs a pitch.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from sonorant.models.tube.spectrum import RATE
from sonorant.models.tube.timeline import Signal, in_blocks

# Hz of band for each pair of poles. A tract of 17.5 cm has a formant every 1,000 Hz.
SPACINGS: np.ndarray = np.array([780, 870, 970, 1080, 1200, 1340, 1500], np.float32)
PAIRS = 5
_ORDER = 2 * PAIRS
_WINDOW = np.hanning(433)[:-1].astype(np.float32)
_TRANSFORM = 512
FREQUENCIES = np.fft.rfftfreq(_TRANSFORM, 1 / RATE)
# A pole that is broader than this, or lower, shapes the spectrum's slope and is no resonance.
_WIDEST, _LOWEST = 1500, 120
_ROOT_STEPS = 12


class Resonances(NamedTuple):
    """In Hz, rising along the last axis. Where a fit has fewer, the last ones are infinite."""

    frequency: Float[np.ndarray, "frames spacings pairs"]
    bandwidth: Float[np.ndarray, "frames spacings pairs"]
    ceiling: Float[np.ndarray, "frames spacings"]


def _ceilings(top: np.ndarray | float) -> np.ndarray:
    return np.minimum(PAIRS * SPACINGS, np.asarray(top, np.float32)[..., None])


@functools.lru_cache(32)
def _to_correlations(top: float) -> Float[np.ndarray, "bins spacings*lags"]:
    """From a periodogram to the autocorrelations of its pre-emphasised part below each ceiling."""
    ceilings, frequencies = _ceilings(top), FREQUENCIES[:, None]
    inside = np.clip((ceilings - frequencies) / FREQUENCIES[1] + 0.5, 0, 1)
    emphasis = np.sin(np.pi / 2 * frequencies / ceilings) ** 2 + (np.pi * 25 / ceilings) ** 2
    waves = np.cos((np.pi * frequencies / ceilings)[..., None] * np.arange(_ORDER + 1))
    return ((inside * emphasis)[..., None] * waves).reshape(len(FREQUENCIES), -1)


def predictors(
    correlations: Float[np.ndarray, "lags *fits"], orders: np.ndarray | int
) -> Float[np.ndarray, "lags *fits"]:
    """Levinson's recursion. Coefficients past a fit's own order are zero."""
    found = np.zeros_like(correlations)
    found[0], error = 1, correlations[0] * (1 + 1e-9) + 1e-30
    for order in range(1, len(correlations)):
        reflection = -(found[:order] * correlations[order:0:-1]).sum(0) / error * (order <= orders)
        found[1 : order + 1] += reflection * found[order - 1 :: -1]
        error = error * (1 - reflection**2)
    return found


@jax.jit
def complex_roots(
    coefficients: Float[Array, "lags fits"], starts: Complex[Array, "pairs fits"]
) -> Complex[Array, "pairs fits"]:
    """One root of each conjugate pair, by Aberth's method. One that did not settle is zero.

    It takes a tenth of the time of a companion matrix's eigenvalues.
    """
    others = ~np.eye(len(starts), dtype=bool)[..., None]

    def improve(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        roots = state[0]
        value, slope = jnp.ones_like(roots), jnp.zeros_like(roots)
        for coefficient in coefficients[1:]:
            value, slope = value * roots + coefficient[None], slope * roots + value
        repulsion = jnp.zeros_like(roots)
        for index, root in enumerate(roots):
            repulsion += others[index] * _inverse(roots - root[None])
            repulsion += _inverse(roots - root[None].conj())
        step = value * _inverse(slope - value * repulsion)
        return roots - step, step

    roots, step = jax.lax.fori_loop(0, _ROOT_STEPS, improve, (starts, starts))
    return jnp.where(abs(step) < 3e-3, roots, 0)


def _inverse(values: Array) -> Array:
    scale = 1 / (values.real**2 + values.imag**2 + 1e-30)
    return jax.lax.complex(values.real * scale, -values.imag * scale)


def periodograms(signal: Signal, frames: np.ndarray) -> Float[np.ndarray, "frames bins"]:
    from scipy.fft import rfft

    spectra = rfft(signal.windows(frames, len(_WINDOW)) * _WINDOW, _TRANSFORM)
    return (spectra.real**2 + spectra.imag**2) / (_WINDOW @ _WINDOW)


def find_resonances(signal: Signal, frames: np.ndarray, tops: np.ndarray) -> Resonances:
    """`tops` has the highest frequency that each frame's recording passes."""

    def block(i: np.ndarray) -> Resonances:
        power, ceilings = periodograms(signal, frames[i]), _ceilings(tops[i])
        correlations = np.empty((len(i), len(SPACINGS) * (_ORDER + 1)))
        for top in np.unique(tops[i]):
            correlations[tops[i] == top] = power[tops[i] == top] @ _to_correlations(float(top))
        orders = np.rint(2 * ceilings / SPACINGS).ravel()
        found = predictors(np.ascontiguousarray(correlations.reshape(-1, _ORDER + 1).T), orders)
        # A lower order leaves roots at zero, and the spare starts begin near them.
        place = (2 * np.arange(PAIRS)[:, None] + 0.9) / orders
        starts = np.where(place < 0.95, 0.9 * np.exp(1j * np.pi * place), 0.05j * place)
        roots = np.asarray(complex_roots(np.float32(found), np.complex64(starts)))
        roots = roots.T.reshape(*ceilings.shape, PAIRS)
        unit = ceilings[..., None] / np.float32(np.pi)
        frequency, bandwidth = abs(np.angle(roots)) * unit, -2 * np.log(abs(roots) + 1e-9) * unit
        real = (frequency < _LOWEST) | (frequency > ceilings[..., None] - 50)
        frequency[real | (bandwidth > _WIDEST)] = np.inf
        order = frequency.argsort(-1)
        rising = (np.take_along_axis(part, order, -1) for part in (frequency, bandwidth.clip(10)))
        return Resonances._make([*rising, ceilings])

    return in_blocks(block, len(frames), 128)
