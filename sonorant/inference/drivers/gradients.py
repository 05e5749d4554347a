"""Updating the sites that are not conjugate, given the rest and with the chain summed out."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from sonorant.distributions.gradient_sites import (
    GRADIENT_BLOCK,
    AbstractGradientSites,
    as_statistics,
    quadrature,
)
from sonorant.distributions.prior import AbstractPrior
from sonorant.kernels.numerics import invert_lower, matmul

type LogLikelihood = Callable[[Array], Array]

# Points this near the mean, in standard deviations, give the curvature at it.
_NEAR = 1e-3
# One step can widen a belief, and so lengthen the next step, at most tenfold.
_LEAST_CURVATURE = 0.01
_SHORTENINGS, _SHORTER = 12, 0.3
_LEAPFROG_STEPS = 8


def gradient_sites(priors: Mapping[str, AbstractPrior]) -> AbstractGradientSites | None:
    """The block of such sites, if there is one and it is not frozen."""
    sites = priors.get(GRADIENT_BLOCK)
    return sites if isinstance(sites, AbstractGradientSites) else None


def newton_step(
    sites: AbstractGradientSites,
    statistics: Array,
    log_likelihood: LogLikelihood,
    variational: bool,
    jacobian: bool,
) -> Array:
    """Statistics whose mode, or if `variational` whose bound, is no lower.

    The gradients at the quadrature points give the mean gradient and, by Stein's lemma, the mean
    curvature. Near the mean that makes Newton's step, and over the whole belief a natural gradient
    step (Opper & Archambeau, 2009). So no second derivative of a kernel is needed.
    """

    def log_joint(coordinates: Array) -> Array:
        features, log_prior, log_jacobian = sites.unpack(coordinates)
        return log_likelihood(features) + log_prior + jacobian * log_jacobian

    def objective(statistics: Array) -> Array:
        belief = sites.gaussian(statistics)
        if not variational:
            return log_joint(belief.mean)
        return jax.lax.map(log_joint, belief.points()).mean() + belief.entropy()

    belief, reach = sites.gaussian(statistics), 1.0 if variational else _NEAR
    # In the belief's own units, where its precision is the identity.
    slopes = matmul(jax.lax.map(jax.grad(log_joint), belief.points(reach)), belief.root)
    offsets = jnp.asarray(quadrature(len(belief.mean)))
    curvature = -matmul(slopes.T, offsets) / (len(offsets) * reach)
    # A belief that reaches where the density is not finite can only shrink.
    usable = jnp.isfinite(slopes).all()
    slope = jnp.where(usable, slopes.mean(0), 0)
    curvature = jnp.where(usable, curvature, jnp.eye(len(slope)) / _LEAST_CURVATURE)
    sizes, axes = jnp.linalg.eigh(curvature)
    sizes = jnp.maximum(abs(sizes), _LEAST_CURVATURE)
    shift = matmul(belief.root, matmul(axes, matmul(axes.T, slope) / sizes))
    inverse_axes = matmul(invert_lower(belief.root.T), axes)

    def attempt(state: tuple) -> tuple:
        # The first attempt is no step at all, which sets the value to beat.
        count, least, _, _ = state
        share = _SHORTER ** (count - 1.0)
        scaled = inverse_axes * (sizes**share if variational else sizes)[None]
        stepped = as_statistics(belief.mean + share * shift, matmul(scaled, inverse_axes.T))
        trial = jnp.where(count > 0, stepped, statistics)
        value = jnp.nan_to_num(objective(trial), nan=-jnp.inf, neginf=-jnp.inf)
        gained = (count > 0) & (value >= least) & jnp.isfinite(value)
        return count + 1, jnp.where(count > 0, least, value), gained, trial

    start = jnp.int32(0), jnp.zeros(()), jnp.asarray(False), statistics
    *_, gained, trial = jax.lax.while_loop(lambda s: ~s[2] & (s[0] <= _SHORTENINGS), attempt, start)
    return jnp.where(gained, trial, statistics)


def hamiltonian_step(
    key: PRNGKeyArray, log_density: Callable[[Array], Array], point: Array
) -> Array:
    """One step of Hamiltonian Monte Carlo, for a posterior of about unit scale.

    The step size is drawn afresh from a wide range, in place of a warm-up that would tune it.
    """
    momentum_key, rest_key = jax.random.split(key)
    size, threshold = jax.random.uniform(rest_key, (2,))
    size = 0.1**size / len(point) ** 0.25
    first_momentum = jax.random.normal(momentum_key, point.shape)

    def leapfrog(state: tuple[Array, Array], kick: Array) -> tuple[tuple, tuple]:
        position, momentum = state
        value, slope = jax.value_and_grad(log_density)(position)
        momentum += kick * size * slope
        return (position + size * momentum, momentum), (position, value)

    kicks = jnp.array([0.5, *[1.0] * (_LEAPFROG_STEPS - 1), 0.5])
    (_, momentum), (positions, values) = jax.lax.scan(leapfrog, (point, first_momentum), kicks)
    gain = values[-1] - values[0] - ((momentum**2).sum() - (first_momentum**2).sum()) / 2
    return jnp.where(jnp.log(threshold) < gain, positions[-1], point)
