"""A start for the fit to the harmonics' phases, whose posterior has many modes in the delay."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sonorant.kernels.numerics import einsum, matmul
from sonorant.models.tube import laplace, spectrum
from sonorant.models.tube.harmonics import sine
from sonorant.models.tube.laplace import CONSECUTIVE, Evidence
from sonorant.models.tube.spectrum import DELAY, GAIN, GLOTTIS, HAS_PRIOR, Parameters

_GLOTTAL_GRID = np.array([*itertools.product([-1.2, -0.4, 0.4, 1.3], [-1.1, 0, 1.1])], np.float32)
_DELAYS = 128


@jax.jit
def _with_fitted_gain(point: Parameters, evidence: Evidence) -> Parameters:
    weights = evidence.precision.magnitude
    errors = laplace.residuals(point, evidence).magnitude
    return point.at[:, GAIN].add((weights * errors).sum(1) / (weights.sum(1) + 1e-9))


def align(start: Parameters, evidence: Evidence) -> tuple[Array, Float[Array, "frames 2"]]:
    """For positive and negative polarity, the best glottis and delay on a grid, and their score.

    The tract follows each trial glottis to first order, so that the magnitudes still fit.
    """
    return _align(laplace.descend(_with_fitted_gain(start, evidence), evidence, 2, False), evidence)


@jax.jit
def _align(here: laplace.Expansion, evidence: Evidence) -> tuple[Array, Array]:
    values, orders = spectrum.natural(here.point), evidence.orders
    errors = laplace.residuals(here.point, evidence)
    weights = laplace.robust(errors.magnitude, evidence.precision.magnitude)[1]
    free = np.ones(spectrum.SIZE, np.float32)
    free[GLOTTIS] = 0
    slopes = [
        einsum("pi,fph->fih", jnp.asarray(spectrum.PRIOR_ROOT * free), part)
        for part in spectrum.voice_slopes(values, evidence.f0, orders)
    ]
    shapes = jnp.asarray(_GLOTTAL_GRID * spectrum.PRIOR_SD[GLOTTIS])
    each = jnp.tile(shapes, (len(orders), 1)), jnp.repeat(orders, len(shapes), 0)
    trials = [part.reshape(len(orders), len(shapes), -1) for part in spectrum.open_phase(*each)]
    now = spectrum.open_phase(values[:, GLOTTIS], orders)
    magnitude, phase = ((errors[i] + now[i])[:, None] - trials[i] for i in range(2))
    pull = einsum("fph,fgh->fpg", slopes[0], weights[:, None] * magnitude)
    pull -= (here.point * (HAS_PRIOR * free)[None])[..., None]
    curvature = here.curvature * np.outer(free, free)[None]
    moves = laplace.solve(curvature, jnp.asarray(HAS_PRIOR[None] + 0.01), pull)
    points = here.point[:, None] + moves.mT
    points = points.at[..., GLOTTIS].set(_GLOTTAL_GRID[None])
    magnitude -= einsum("fpg,fph->fgh", moves, slopes[0])
    phase = (phase - einsum("fpg,fph->fgh", moves, slopes[1]))[..., :CONSECUTIVE]
    fit = -(weights[:, None] * magnitude**2).sum(-1) / 2 - laplace.prior_cost(points)
    precision = evidence.precision.phase[:, None, :CONSECUTIVE]
    turns, sharpness = phase / (2 * np.pi), precision / (1 + 0.09 * precision)
    delays = np.arange(_DELAYS, dtype=np.float32) * 2 * np.pi / _DELAYS
    angles = np.outer(np.arange(1, phase.shape[-1] + 1, dtype=np.float32), delays)
    agreement = matmul(sharpness * sine(turns + 0.25), jnp.asarray(np.cos(angles)))
    agreement -= matmul(sharpness * sine(turns), jnp.asarray(np.sin(angles)))
    scores = jnp.stack([fit[..., None] + agreement, fit[..., None] - agreement], 1)
    scores = scores.reshape(len(points), 2, -1)
    glottis, delay = jnp.divmod(scores.argmax(-1), _DELAYS)
    best = jnp.take_along_axis(points, glottis[..., None], 1)
    shift = jnp.asarray(delays)[delay] / spectrum.PRIOR_SD[DELAY]
    return best.at[..., DELAY].add(shift), scores.max(-1)
