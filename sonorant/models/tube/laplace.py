"""The posterior mode and curvature of one frame's source and tract, given its harmonics."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sonorant.kernels.numerics import einsum, matmul
from sonorant.models.tube import spectrum
from sonorant.models.tube.harmonics import Harmonics, neighbourly
from sonorant.models.tube.spectrum import HAS_PRIOR, PRIOR_ROOT, SIZE, LogSpectrum, Parameters

# Degrees of freedom: of one harmonic's error, and of the scale that a frame's errors share.
# The latter lets a frame whose phase a room or microphone has spoilt fall back on magnitudes.
_TAILS, _SCALE_TAILS = 4.0, 4.0
# A low voice has harmonics to spare. So many are fitted, of which the first so many all count.
KEPT, CONSECUTIVE = 40, 20


class Anchor(NamedTuple):
    """What the numbering and the speaker say of the natural parameters, as normal observations.

    They are arrays of either kind, as they pass between the host and compiled blocks.
    """

    mean: Any
    precision: Any


class Evidence(NamedTuple):
    """Harmonics as noisy logs. One that is out of the band has no precision."""

    f0: Float[Array, " frames"]
    orders: Float[Array, "frames harmonics"]
    value: LogSpectrum
    precision: LogSpectrum
    anchor: Anchor

    def with_polarity(self, signs: Float[np.ndarray, " frames"]) -> "Evidence":
        turned = np.asarray(self.value.phase) + np.float32(np.pi) * (signs < 0)[:, None]
        return self._replace(value=self.value._replace(phase=jax.device_put(turned)))


class Expansion(NamedTuple):
    """The negative log posterior, and the gradient and curvature of the log-likelihood alone.

    `misfit` is the variance of the magnitudes' errors, over what is usual in real speech.
    """

    point: Parameters
    cost: Float[Array, " frames"]
    gradient: Parameters
    curvature: Float[Array, "frames size size"]
    misfit: Float[Array, " frames"]


def as_evidence(
    harmonics: Harmonics, f0: Array, band: Array, background: Array, anchor: Anchor
) -> Evidence:
    """`band` is each frame's lowest and highest usable frequency; `background` is a variance."""
    frequencies = f0[:, None] * spectrum.harmonic_orders(*harmonics.noise.shape)
    inside = (frequencies >= band[:, :1]) & (frequencies <= band[:, 1:])
    power, noise = abs(harmonics.amplitudes) ** 2 + 1e-20, neighbourly(harmonics.noise)
    background = jnp.minimum(background, 2 * noise)
    # Breath passes through the tract too, so it shows the formants where harmonics fade.
    total = power + harmonics.noise
    speech = jnp.maximum(total - 2 * background, background / 4)
    buried = (2 * background / neighbourly(total)).clip(0, 1) ** 2
    scatter = noise / (2 * power)
    magnitude = spectrum.magnitude_sd(frequencies) ** 2 + jnp.minimum(scatter, 0.1) + 2 * buried
    # A microphone's low cut may reach a low voice's fundamental, in magnitude and in phase.
    magnitude += (60 / frequencies) ** 8
    # A channel that cuts the lowest harmonics has also turned the phase of the rest.
    phased = inside & (scatter < 0.25) & (band[:, :1] == 0)
    value = LogSpectrum(jnp.log(speech) / 2, jnp.angle(harmonics.amplitudes))
    phase = spectrum.phase_sd(frequencies) ** 2 + scatter + (75 / frequencies) ** 6
    orders = _kept_orders(f0, power.shape[1])
    kept = jax.tree.map(
        lambda part: jnp.take_along_axis(part, orders.astype(int) - 1, 1),
        (value, LogSpectrum(inside / magnitude, phased / phase)),
    )
    return Evidence(f0, orders, kept[0], kept[1], anchor)


def _kept_orders(f0: Array, count: int) -> Float[Array, "frames kept"]:
    orders = spectrum.harmonic_orders(len(f0), min(count, KEPT))
    available = jnp.minimum(jnp.floor(spectrum.CEILING / f0), count)[:, None]
    stride = jnp.maximum(1, (available - CONSECUTIVE) / (KEPT - CONSECUTIVE))
    return jnp.maximum(orders, jnp.round(CONSECUTIVE + (orders - CONSECUTIVE) * stride))


def residuals(point: Parameters, evidence: Evidence) -> LogSpectrum:
    model = spectrum.voice(spectrum.natural(point), evidence.f0, evidence.orders)
    value = evidence.value
    return LogSpectrum(value.magnitude - model.magnitude, spectrum.wrap(value.phase - model.phase))


def robust(residual: Array, precision: Array) -> tuple[Array, Array]:
    """The cost of Student errors with an unknown common scale, and their effective precisions."""
    squares = precision * residual**2
    total = _SCALE_TAILS + (_TAILS + 1) * jnp.log1p(squares / _TAILS).sum(1)
    count = _SCALE_TAILS + (precision > 0).sum(1)
    weights = (count / total)[:, None] * precision * (_TAILS + 1) / (_TAILS + squares)
    return count / 2 * jnp.log(total / count), weights


def prior_cost[T: (Array, np.ndarray)](point: T) -> T:
    return (point[..., : spectrum.GAIN] ** 2).sum(-1) / 2


def expand(point: Parameters, evidence: Evidence, phase: Array | bool) -> Expansion:
    """Without `phase`, only the magnitudes count."""

    def terms(part: int) -> tuple[Array, Array]:
        slopes = spectrum.voice_slopes(spectrum.natural(point), evidence.f0, evidence.orders)[part]
        errors = residuals(point, evidence)[part]
        cost, weights = robust(errors, evidence.precision[part])
        rows = jnp.concatenate([slopes, errors[:, None]], 1) * weights[:, None] ** 0.5
        return cost, einsum("fph,fqh->fpq", rows, rows)

    cost, moments = terms(0)
    misfit = jnp.exp(2 * cost / (_SCALE_TAILS + (evidence.precision.magnitude > 0).sum(1)))
    cost, moments = jax.lax.cond(
        phase, lambda *sums: tuple(map(jnp.add, sums, terms(1))), lambda *sums: sums, cost, moments
    )
    gap, pull = evidence.anchor.mean - spectrum.natural(point), evidence.anchor.precision
    cost += prior_cost(point) + (pull * gap**2).sum(1) / 2
    root, own = jnp.asarray(PRIOR_ROOT), pull[..., None] * np.eye(SIZE, dtype=np.float32)[None]
    curvature = einsum("pi,fpq,qj->fij", root, moments[:, :SIZE, :SIZE] + own, root)
    gradient = matmul(moments[:, SIZE, :SIZE] + pull * gap, root)
    return Expansion(point, cost, gradient, curvature, misfit)


def solve(
    curvature: Array, ridge: Array | np.ndarray, right: Float[Array, "frames size columns"]
) -> Array:
    """Gauss-Jordan elimination with the frames along the last axis, in a quarter of LAPACK's time.

    The matrices are positive definite, and so need no pivoting.
    """
    matrix = curvature + np.eye(SIZE, dtype=np.float32)[None] * ridge[:, :, None]

    def eliminate(index: int, rows: Array) -> Array:
        pivot = rows[index] / rows[index, index][None]
        is_pivot = (jnp.arange(SIZE) == index)[:, None, None]
        return jnp.where(is_pivot, pivot[None], rows - rows[:, index][:, None] * pivot[None])

    rows = jnp.concatenate([matrix, right], 2).transpose(1, 2, 0)
    return jax.lax.fori_loop(0, SIZE, eliminate, rows)[:, SIZE:].transpose(2, 0, 1)


@jax.jit
def descend(start: Parameters, evidence: Evidence, steps: int, phase: bool) -> Expansion:
    """Levenberg-Marquardt. A step that would raise a frame's cost is not taken.

    It is slow to compile, so stages call this one program, and do not trace it into their own.
    """

    def step(_: int, state: tuple[Expansion, Array]) -> tuple[Expansion, Array]:
        here, damping = state
        downhill = here.gradient - here.point * HAS_PRIOR[None]
        change = solve(here.curvature, HAS_PRIOR[None] + damping[:, None], downhill[..., None])
        there = expand(here.point + change[..., 0], evidence, phase)
        better = there.cost < here.cost
        chosen = jax.tree.map(jax.vmap(jnp.where), Expansion(*[better] * 5), there, here)
        return chosen, jnp.where(better, damping / 3, damping * 8 + 4)

    # The first turn takes a step of zero, which spares compiling `expand` twice.
    flat = jnp.zeros((len(start), SIZE, SIZE), start.dtype)
    endless = jnp.full_like(evidence.f0, jnp.inf)
    first = Expansion(start, endless, start * HAS_PRIOR[None], flat, endless)
    return jax.lax.fori_loop(0, steps + 1, step, (first, jnp.full_like(evidence.f0, 6)))[0]
