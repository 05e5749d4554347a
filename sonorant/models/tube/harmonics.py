"""Stage 2: continuous pitch, its glide, and the harmonics' complex amplitudes.

Over a whole number of periods, three or more, a Hann window makes the harmonics orthogonal, and
so do two companions that measure each one's slope and curvature. Least squares then needs no
linear solve. What a common change of pitch and loudness leaves of those two measures is noise.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float

from sonorant.kernels.numerics import einsum
from sonorant.models.tube.timeline import take

CHIRP_SD = 2.0
SWELL_SD = 20.0
_WINDOW_SECONDS = 0.025
PITCH_HARMONICS = 12
# The integral of u² against the curvature window.
_CURVATURE = -3 / (8 * np.pi**2)
# Errors that the noise on the harmonics does not show, against laryngographs: a factor on that
# noise, the jitter of a period, the pitch's own change within a frame, and that at a voice's edge.
INFLATION, JITTER_SECONDS, GLIDE_SECONDS, EDGE_ERROR = 2.5, 5e-5, 0.0075, 0.06
_JITTER_LIMITS = 0.0005, 0.012

type Frames = Float[Array, " frames"]


class Glide(NamedTuple):
    """Pitch at each frame's centre, and the relative change per second of pitch and amplitude.

    They are arrays of either kind, as they pass between the host and compiled blocks.
    """

    f0: Any
    chirp: Any
    swell: Any


class Harmonics(NamedTuple):
    """`noise` is the variance of each complex amplitude."""

    amplitudes: Complex[Array, "frames harmonics"]
    noise: Float[Array, "frames harmonics"]


def periods[T: (Array, np.ndarray)](f0: T) -> T:
    return (_WINDOW_SECONDS * f0).round().clip(3)


def window_size(lowest: float, rate: int) -> int:
    return 16 * int(np.ceil(max(3 / lowest, 1.2 * _WINDOW_SECONDS) * rate / 16))


def sine(turns: Array) -> Array:
    """sin(2π turns) to 1e-6, as a polynomial, which XLA vectorises and its own sine does not."""
    x = turns - jnp.round(turns)
    x = 2 * np.pi * jnp.where(abs(x) > 0.25, jnp.sign(x) / 2 - x, x)
    square = x * x
    return x * (0.9999966 + square * (-0.16664824 + square * (0.00830629 - square * 0.00018363)))


def _project(frames: Array, glide: Glide, count: Frames, rate: int, harmonics: int) -> tuple:
    """Real and imaginary parts of each harmonic's amplitude, slope and curvature."""
    times = ((np.arange(frames.shape[1]) - frames.shape[1] // 2) / rate).astype(np.float32)[None]
    f0, chirp, swell, count = (part[:, None] for part in (*glide, count))
    cycles = f0 * times * (1 + chirp * times / 2)
    place = cycles / count
    weight = (abs(place) < 0.5) * (1 + chirp * times) * 2 * f0 / (count * rate)
    cos = sine(place + 0.25)
    windows = jnp.stack([1 + cos, sine(place), cos + 2 * cos**2 - 1], 1)
    weighted = windows * (frames * weight * jnp.exp(-swell * times))[:, None]
    orders = np.tile(np.arange(1, harmonics + 1, dtype=np.float32), 2)[None, :, None]
    offsets = np.repeat(np.array([0.25, 0.5], np.float32), harmonics)[None, :, None]
    cycles, weighted = jax.lax.optimization_barrier((cycles, weighted))
    parts = einsum("fwn,fhn->wfh", weighted, sine(orders * cycles[:, None] + offsets))
    return parts[..., :harmonics], parts[..., harmonics:]


def neighbourly(values: Array) -> Array:
    padded = jnp.concatenate([values[:, :1], values, values[:, -1:]], 1)
    return (padded[:, :-2] + 2 * values + padded[:, 2:]) / 4


def _regress(
    real: Array, imag: Array, inside: Bool[Array, "frames harmonics"], prior: Array
) -> tuple:
    """Regress slopes and curvatures on amplitudes, reweighting by the noise that is left.

    Real parts change alike in all harmonics (loudness), and imaginary parts in proportion to their
    order (pitch). Coefficients have axes (real or imaginary, slope or curvature, frames).
    """
    orders = jnp.arange(1.0, real.shape[-1] + 1)[None]
    power = real[0] ** 2 + imag[0] ** 2
    along = real[1:] * real[:1] + imag[1:] * imag[:1]
    across = imag[1:] * real[:1] - real[1:] * imag[:1]
    moments, design = jnp.stack([along, across]), jnp.stack([orders**0, orders])[:, None]
    # The windows' noise is these shares of the amplitude's.
    share = jnp.array([1 / 3, 2 / 3])[:, None, None]
    total = real[1:] ** 2 + imag[1:] ** 2
    floor = 1e-5 * power + 1e-8 * power.max(1, keepdims=True) + 1e-12
    left = (total / share).mean(0) + floor
    for _ in range(2):
        noise = (neighbourly(left) + left) / 2
        # Harmonics that are only noise would otherwise pose as information.
        trust = inside * jnp.maximum(0, 1 - 2.5 * noise / (power + 1e-20)) / noise
        weights = 2 * (trust[None] / share)[None] * design
        precision = (weights * design * power[None, None]).sum(-1) + prior
        coefficients = (weights * moments).sum(-1) / precision
        fitted = coefficients[..., None] * design
        misfit = total + (fitted * (fitted * power[None, None] - 2 * moments)).sum(0)
        left = jnp.maximum((misfit / share).mean(0), 0) + floor
    return coefficients, precision, left


def _step(
    frames: Array, glide: Glide, count: Frames, spread: Frames, rate: int, harmonics: int
) -> tuple[Glide, Frames, Harmonics]:
    """One Gauss-Newton step, the standard error of log pitch, and the harmonics before the step."""
    real, imag = _project(frames, glide, count, rate, harmonics)
    inside = glide.f0[:, None] * jnp.arange(1, harmonics + 1)[None] < 0.46 * rate
    seconds = count / glide.f0
    per_swell, per_chirp = seconds / (2 * np.pi), _CURVATURE * np.pi * count * seconds
    scales = [[per_swell * SWELL_SD, 0 * count + 0.05], [count * spread, per_chirp * CHIRP_SD]]
    change, precision, noise = _regress(real, imag, inside, jnp.array(scales) ** -2)
    better = Glide(
        glide.f0 * jnp.exp(jnp.clip(change[1, 0] / count, -0.04, 0.04)),
        jnp.clip(glide.chirp + change[1, 1] / per_chirp, -3 * CHIRP_SD, 3 * CHIRP_SD),
        jnp.clip(glide.swell + change[0, 0] / per_swell, -2 / seconds, 2 / seconds),
    )
    return (
        better,
        precision[1, 0] ** -0.5 / count,
        Harmonics(jax.lax.complex(real[0], imag[0]), noise),
    )


@partial(jax.jit, static_argnames="rate")
def refine(
    frames: Array, start: Glide, spread: Frames, rate: int
) -> tuple[Glide, Frames, Harmonics, Harmonics]:
    """The glide near `start`, the standard error of log pitch that the noise implies, and the first
    harmonics of that pitch and of half of it.
    """
    count, spread = periods(start.f0), jnp.hypot(spread, 0.01)

    # The third turn is at half the pitch, and shares the others' compiled code.
    def turn(glide: Glide, half: Array) -> tuple[Glide, tuple[Frames, Harmonics]]:
        own = glide._replace(f0=jnp.where(half, glide.f0 / 2, glide.f0))
        cycles = jnp.where(half, periods(own.f0), count)
        better, error, found = _step(frames, own, cycles, spread, rate, PITCH_HARMONICS)
        return jax.tree.map(partial(jnp.where, half), glide, better), (error, found)

    turns: tuple[Glide, tuple[Any, Any]] = jax.lax.scan(
        turn, start, jnp.array([False, False, True])
    )
    glide, (errors, found) = turns
    return glide, errors[1], take(found, 1), take(found, 2)


def pitch_sd(
    standard_error: np.ndarray, chirp: np.ndarray, f0: np.ndarray, inner: np.ndarray
) -> np.ndarray:
    """Of the log pitch. The `inner` frames have voiced ones on both sides."""
    # A tone that is steadier than any voice shows it in its standard error.
    jitter = np.clip(np.minimum(JITTER_SECONDS * f0, 12 * standard_error), *_JITTER_LIMITS)
    parts = INFLATION * standard_error, jitter, GLIDE_SECONDS * chirp, EDGE_ERROR * ~inner
    return np.linalg.norm(parts, axis=0)


@partial(jax.jit, static_argnames=("rate", "harmonics"))
def demodulate(frames: Array, glide: Glide, rate: int, harmonics: int) -> Harmonics:
    def few(block: tuple[Array, Glide]) -> Harmonics:
        samples, part = block
        return _step(samples, part, periods(part.f0), 0 * part.f0 + 0.002, rate, harmonics)[2]

    # Four frames' carriers fit in the cache.
    blocks = jax.tree.map(lambda part: part.reshape(-1, 4, *part.shape[1:]), (frames, glide))
    return jax.tree.map(lambda part: part.reshape(len(frames), -1), jax.lax.map(few, blocks))
