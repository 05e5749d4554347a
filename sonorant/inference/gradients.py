"""Updating the sites that are not conjugate, given the rest."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray

from sonorant.distributions.gradient_sites import (
    AbstractGradientSites,
    ByCell,
    Matrices,
    Vectors,
    apply,
    as_statistics,
    belief_of,
    identity_like,
)
from sonorant.kernels.numerics import einsum, invert_lower, matmul

type LogDensity = Callable[[Array], ByCell]

# Points this near the mean, in standard deviations, give the curvature at it.
_NEAR = 1e-3
# One step can widen a belief, and so lengthen the next step, at most tenfold.
_LEAST_CURVATURE = 0.01
# In units of the prior's spread: the widest that a belief may be.
_WIDEST = 100
_SHORTENINGS, _SHORTER = 12, 0.3
# In nats. A step that promises less is not worth shortening.
_LEAST_PROMISE = {True: 1e-3, False: 1e-9}
_STEPS_FROM_AFAR = 30
_LEAPFROG_STEPS, _LANGEVIN_STEPS = 8, 3


def log_joint_of(
    sites: AbstractGradientSites,
    log_likelihood: LogDensity,
    jacobian: bool = True,
    weight: ArrayLike = 1.0,
) -> LogDensity:
    """A function of the coordinates, from one of the features."""

    def log_joint(coordinates: Vectors) -> ByCell:
        features, log_prior, log_jacobian = sites.unpack(coordinates)
        return weight * log_likelihood(features) + log_prior + jacobian * log_jacobian

    return log_joint


def _with_slope(log_density: LogDensity, coordinates: Vectors) -> tuple[ByCell, Vectors]:
    values, backward = jax.vjp(log_density, coordinates)
    return values, backward(jnp.ones_like(values))[0]


def newton_step(log_joint: LogDensity, statistics: Array, variational: bool) -> Array:
    """Statistics whose mode, or if `variational` whose bound, is no lower in any cell.

    The gradients at the quadrature points give the mean gradient and, by Stein's lemma, the mean
    curvature. Near the mean that makes Newton's step, and over the whole belief a natural gradient
    step (Opper & Archambeau, 2009). So no second derivative of a kernel is needed.
    """

    def objective(statistics: Array) -> ByCell:
        belief = belief_of(statistics)
        if not variational:
            return log_joint(belief.mean)
        return jax.lax.map(log_joint, belief.points()).mean(0) + belief.entropy()

    belief, reach = belief_of(statistics), 1.0 if variational else _NEAR
    values, slopes = jax.lax.map(lambda x: _with_slope(log_joint, x), belief.points(reach))
    least = values.mean(0) + belief.entropy() if variational else log_joint(belief.mean)
    least = jnp.where(jnp.isnan(least), -jnp.inf, least)
    # In the belief's own units, where its precision is the identity.
    slopes, unit = einsum("p...i,...ij->p...j", slopes, belief.root), identity_like(belief.mean)
    curvature = -einsum("p...i,pj->...ij", slopes, belief.offsets) / (len(slopes) * reach)
    # A belief that reaches where the density is not finite can only shrink.
    usable = jnp.isfinite(slopes).all((0, -1))[..., None]
    slope = jnp.where(usable, slopes.mean(0), 0)
    sizes, axes = jnp.linalg.eigh(jnp.where(usable[..., None], curvature, unit / _LEAST_CURVATURE))
    sizes, along = jnp.maximum(abs(sizes), _LEAST_CURVATURE), apply(axes.mT, slope)
    shift = apply(belief.root, apply(axes, along / sizes))
    inverse_axes = matmul(invert_lower(belief.root.mT), axes)
    promise = (along**2 / sizes + variational * (sizes - 1 - jnp.log(sizes))).sum(-1) / 2

    def attempt(state: tuple) -> tuple:
        count, open_cells, best = state
        share = _SHORTER**count
        scaled = inverse_axes * (sizes**share if variational else sizes)[..., None, :]
        precision = matmul(scaled, inverse_axes.mT) + unit / _WIDEST**2
        trial = as_statistics(belief.mean + share * shift, precision)
        value = objective(trial)
        # While both are infinite, only shrinking further can help.
        gained = open_cells & jnp.where(jnp.isfinite(value), value >= least, ~usable[..., 0])
        hopeful = share * promise > _LEAST_PROMISE[variational]
        best = jnp.where(gained[..., None, None], trial, best)
        return count + 1, open_cells & ~gained & hopeful, best

    start = jnp.zeros(()), jnp.ones(least.shape, bool), statistics
    return jax.lax.while_loop(lambda s: s[1].any() & (s[0] < _SHORTENINGS), attempt, start)[2]


def belief_from_afar(log_joint: LogDensity, statistics: Array, variational: bool) -> Array:
    """The statistics of the normal at the mode, or of the best one, from a distant start."""
    return jax.lax.fori_loop(
        0, _STEPS_FROM_AFAR, lambda _, own: newton_step(log_joint, own, variational), statistics
    )


class _Local(NamedTuple):
    """A place, with the normal that Newton's method fits to the density there."""

    coordinates: Vectors
    value: ByCell
    shift: Vectors
    axes: Matrices
    sizes: Vectors


def langevin_steps(key: PRNGKeyArray, log_density: LogDensity, coordinates: Vectors) -> Vectors:
    """Metropolis-Hastings steps in all cells at once, which need no tuning.

    Each proposal goes a random share of the way to a fresh draw from the local normal (compare
    Gamerman, 1997), so it suits a state that holds thousands of frames, or none.
    """

    def local(coordinates: Vectors) -> _Local:
        (value, slope), along = jax.linearize(lambda x: _with_slope(log_density, x), coordinates)
        hessian = jax.vmap(lambda x: along(x)[1], -1, -1)(identity_like(coordinates))
        sizes, axes = jnp.linalg.eigh(jnp.nan_to_num(-hessian, posinf=0, neginf=0))
        sizes = abs(sizes) + 10 * _LEAST_CURVATURE
        return _Local(coordinates, value, apply(axes, apply(axes.mT, slope) / sizes), axes, sizes)

    def step(here: _Local, key: PRNGKeyArray) -> tuple[_Local, None]:
        noise_key, rest_key = jax.random.split(key)
        chance, threshold = jax.random.uniform(rest_key, (2, *here.value.shape))
        share = (0.01 ** (chance**2))[..., None]
        variance = share * (2 - share)

        def log_proposal(start: _Local, end: Vectors) -> ByCell:
            offset = apply(start.axes.mT, end - start.coordinates - share * start.shift)
            return (jnp.log(start.sizes) - start.sizes * offset**2 / variance).sum(-1) / 2

        noise = jax.random.normal(noise_key, coordinates.shape) * jnp.sqrt(variance / here.sizes)
        there = local(here.coordinates + share * here.shift + apply(here.axes, noise))
        gain = there.value + log_proposal(there, here.coordinates)
        accepted = jnp.log(threshold) < gain - here.value - log_proposal(here, there.coordinates)

        def chosen(new: Array, old: Array) -> Array:
            return jnp.where(jnp.expand_dims(accepted, range(accepted.ndim, new.ndim)), new, old)

        return jax.tree.map(chosen, there, here), None

    keys = jax.random.split(key, _LANGEVIN_STEPS)
    return jax.lax.scan(step, local(coordinates), keys)[0].coordinates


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
