"""Starting points for stage 3, whose posterior has many modes in the formants and the delay."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from sonorant.kernels.hmm.inference import hmm_viterbi
from sonorant.kernels.numerics import einsum, matmul
from sonorant.models.tube import laplace, spectrum
from sonorant.models.tube.harmonics import sine
from sonorant.models.tube.laplace import Evidence
from sonorant.models.tube.spectrum import DELAY, FORMANTS, GAIN, GLOTTIS, HAS_PRIOR, Parameters

CANDIDATES = 4
_TEMPLATES = 4096
_GRID = (700 * np.expm1(np.linspace(0.25, 2.05, 64))).astype(np.float32)
# Templates this close in log F1 to F3 lead to the same mode.
_SAME_MODE = np.float32([0.3, 0.15, 0.1])
# The lungs and nose add ripples that the model lacks, and a spare formant would be spent on them.
# So in choosing among modes, log magnitudes get this much more error, and the prior more weight.
_RIPPLE, _EXTRA_PRIOR = 0.25, 2.5
_GLOTTAL_GRID = np.float32([*itertools.product([-1.2, -0.4, 0.4, 1.3], [-1.1, 0, 1.1])])
_DELAYS, _DELAY_HARMONICS = 128, 24


@functools.cache
def templates() -> tuple[Float[Array, "templates size"], Float[Array, "templates grid"]]:
    """Tracts spread evenly over the prior, and their envelopes with the peaks broadened."""
    from scipy.stats import norm, qmc

    points = np.zeros((_TEMPLATES, spectrum.SIZE), np.float32)
    points[:, :5] = 1.1 * norm.ppf(qmc.Sobol(5, seed=0).random(_TEMPLATES))
    values = points @ spectrum.PRIOR_ROOT.T + spectrum.PRIOR_MEAN
    values[:, FORMANTS].sort(1)
    points = spectrum.whiten(values)
    values[:, spectrum.BANDWIDTHS] += 0.5
    pitch = np.full(_TEMPLATES, 160, np.float32)
    envelopes = np.asarray(jax.jit(spectrum.voice)(values, pitch, _GRID / pitch[:, None]).magnitude)
    return jax.device_put((points, envelopes - envelopes.mean()))


def _template_costs(evidence: Evidence, envelopes: Array) -> Float[Array, "frames templates"]:
    """Squared distances, less what a quadratic trend in frequency explains."""
    place = _GRID[None] / evidence.f0[:, None]
    read = jax.vmap(jnp.interp)
    level = read(place, evidence.orders, evidence.value.magnitude)
    weights = jnp.sqrt(read(place, evidence.orders, evidence.precision.magnitude)) + 1e-4
    weights *= jnp.where(place < 1, 0.01, 1)
    costs = matmul(weights, envelopes.T**2) - 2 * matmul(weights * level, envelopes.T)
    trends: list[Array] = []
    for power in range(3):
        trend = jnp.linspace(-1, 1, len(_GRID))[None] ** power
        for earlier in trends:
            trend -= earlier * (weights * trend * earlier).sum(1, keepdims=True)
        trends.append(trend / jnp.sqrt((weights * trend**2).sum(1, keepdims=True)))
        dual = weights * trends[-1]
        costs -= ((dual * level).sum(1, keepdims=True) - matmul(dual, envelopes.T)) ** 2
    return costs


@jax.jit
def _with_fitted_gain(point: Parameters, evidence: Evidence) -> Parameters:
    weights = evidence.precision.magnitude
    errors = laplace.residuals(point, evidence).magnitude
    return point.at[:, GAIN].add((weights * errors).sum(1) / (weights.sum(1) + 1e-9))


def _fit_magnitudes(start: Parameters, evidence: Evidence, steps: int) -> laplace.Expansion:
    return laplace.descend(_with_fitted_gain(start, evidence), evidence, steps, False)


def _length_cost(points: np.ndarray, f0: np.ndarray) -> np.ndarray:
    """Higher voices tend to have shorter tracts. The tails are heavy, as singers break the rule."""
    excess = points @ spectrum.PRIOR_ROOT[2:5].mean(0)
    expected = 0.22 * np.log(f0.clip(100, 280) / 155)
    return 6 * np.log1p(((excess - expected) / 0.12) ** 2)


@jax.jit
def _distinct_starts(evidence: Evidence, codebook: tuple[Array, Array]) -> tuple[list, Evidence]:
    """The best templates that lead to different modes, and the evidence that judges them."""
    points, envelopes = codebook
    precision = evidence.precision.magnitude
    loosened = evidence.precision._replace(magnitude=precision / (1 + precision * _RIPPLE**2))
    evidence = evidence._replace(precision=loosened)
    places = spectrum.natural(points)[:, :3].T / _SAME_MODE[:, None]

    def next_start(costs: Array, _: None) -> tuple[Array, Array]:
        best = costs.argmin(1)
        gaps = [abs(place[None] - place[best, None]) for place in places]
        return jnp.where(functools.reduce(jnp.maximum, gaps) < 1, jnp.inf, costs), points[best]

    costs = _template_costs(evidence, envelopes) + 2 * laplace.prior_cost(points)[None]
    return list(jax.lax.scan(next_start, costs, length=CANDIDATES)[1]), evidence


def candidates(evidence: Evidence, codebook: tuple[Array, Array]) -> tuple[np.ndarray, np.ndarray]:
    """Distinct modes of the magnitudes' posterior, and their costs: (frames, candidates, ...)."""
    starts, evidence = _distinct_starts(evidence, codebook)
    fits = [_fit_magnitudes(start, evidence, 6)[:2] for start in starts]
    modes, costs = (np.stack(parts, 1) for parts in zip(*fits, strict=True))
    priors = laplace.prior_cost(modes) + _length_cost(modes, np.asarray(evidence.f0)[:, None])
    return modes, costs + _EXTRA_PRIOR * priors


@jax.jit
def likeliest_path(formants: Array, costs: Array, starts: Bool[Array, " frames"]) -> Array:
    """One candidate per frame, so that the lower formants move little."""
    jumps = (formants[1:, None, :, :4] - formants[:-1, :, None, :4]) / 0.05
    transition = -2 * jnp.log1p(jumps**2 / 3).sum(-1)
    return hmm_viterbi(jnp.zeros(CANDIDATES), transition, -costs / 2, starts=starts)


def align(start: Parameters, evidence: Evidence) -> tuple[Array, Float[Array, "frames 2"]]:
    """For positive and negative polarity, the best glottis and delay on a grid, and their score.

    The tract follows each trial glottis to first order, so that the magnitudes still fit.
    """
    return _align(_fit_magnitudes(start, evidence, 3), evidence)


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
    trials = spectrum.open_phase(shapes, spectrum.harmonic_orders(len(shapes), orders.shape[1]))
    now = spectrum.open_phase(values[:, GLOTTIS], orders)
    magnitude, phase = ((errors[i] + now[i])[:, None] - trials[i][None] for i in range(2))
    pull = einsum("fph,fgh->fpg", slopes[0], weights[:, None] * magnitude)
    pull -= (here.point * (HAS_PRIOR * free)[None])[..., None]
    curvature = here.curvature * np.outer(free, free)[None]
    moves = laplace.solve(curvature, jnp.asarray(HAS_PRIOR[None] + 0.01), pull)
    points = here.point[:, None] + moves.mT
    points = points.at[..., GLOTTIS].set(_GLOTTAL_GRID[None])
    magnitude -= einsum("fpg,fph->fgh", moves, slopes[0])
    phase = (phase - einsum("fpg,fph->fgh", moves, slopes[1]))[..., :_DELAY_HARMONICS]
    fit = -(weights[:, None] * magnitude**2).sum(-1) / 2 - laplace.prior_cost(points)
    precision = evidence.precision.phase[:, None, :_DELAY_HARMONICS]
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
