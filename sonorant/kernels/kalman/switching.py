"""The second-order generalised pseudo-Bayes filter (GPB2) for a switching linear system."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from sonorant.kernels.numerics import einsum, finite_or_zero, logsumexp, softmax
from sonorant.kernels.small import apply, invert, outer, product, rows_first, rows_last, transpose

_NEWTON_STEPS = 6


class Quadratic(NamedTuple):
    """The function constant + linear · x + x' square x, for each frame and regime."""

    constant: Float[Array, "rows frames #regimes"]
    linear: Float[Array, "rows frames #regimes state"]
    square: Float[Array, "#rows #frames #regimes state state"]


class Moves(NamedTuple):
    """How regimes follow each other.

    Given `hazards[k, a]`, the chance that a visit to k ends after a + 1 frames, `log_transition`
    says only where it leads. A visit that outlasts them all goes through them again. Given
    `slopes`, the last state adds its product with them to the log odds of each move.
    """

    log_initial: Float[Array, " regimes"]
    log_transition: Float[Array, "regimes regimes"]
    hazards: Float[Array, "regimes ages"] | None = None
    slopes: Float[Array, "regimes regimes state"] | None = None


class Regimes(NamedTuple):
    """x_t ~ N(steps[k] · (1, x_{t-1}), step_covariances[k]) in regime k = z_t."""

    initial_mean: Float[Array, " state"]
    initial_covariance: Float[Array, "state state"]
    steps: Float[Array, "regimes state state+1"]
    step_covariances: Float[Array, "regimes state state"]


def switching_filter(
    moves: Moves,
    regimes: Regimes,
    evidence: Quadratic,
    linked: Bool[Array, "rows frames"],
    near: Callable[[Array, Array, Array], Quadratic] | None = None,
) -> tuple[Float[Array, "rows frames"], Float[Array, "rows frames regimes"]]:
    """log p(y_t | y_<t) and p(z_t | y_≤t), where `evidence` is each frame's log density.

    One Gaussian is kept per regime. Every one is advanced under every regime, and the results are
    collapsed by matching moments (Bar-Shalom & Li, 1993). It is exact for one regime, identical
    regimes or two frames, and is otherwise an approximation, not a bound. With hazards, each
    regime also keeps the distribution of its visit's age.

    `near(frame, means, covariances)` adds evidence that is not quadratic. It fits that to beliefs
    of shape (pairs of regimes, rows), and is asked again at each better one.
    """
    count, size = regimes.steps.shape[:2]
    rows, dtype = len(linked), evidence.linear.dtype

    log_initial, log_transition, hazards, slopes = jax.tree.map(
        lambda part: part.astype(dtype), moves
    )
    stays, newborn = jnp.eye(count, dtype=bool)[..., None], jnp.zeros((count, 0, rows), dtype)
    if hazards is not None:
        newborn = jnp.zeros((*hazards.shape, rows), dtype).at[:, 0].set(1)

    def by_age(ages: Array) -> tuple[Array, Array]:
        """Each row's log transitions, and the ages of the visits that go on."""
        if hazards is None:
            return log_transition[..., None], ages
        going_on = jnp.roll(ages * (1 - hazards[..., None]).clip(0), 1, 1)
        stay, leave = going_on.sum(1, keepdims=True), (ages * hazards[..., None]).sum(1)
        steps = jnp.where(stays, jnp.log(stay), log_transition[..., None] + jnp.log(leave)[:, None])
        return steps, going_on / jnp.where(stay > 0, stay, 1)

    def pairs(values: Array) -> Array:
        """From trailing axes (#from, #to, #rows) to one batch axis."""
        lead = values.shape[:-3]
        return jnp.broadcast_to(values, (*lead, count, count, rows)).reshape(*lead, -1)

    def by_destination(values: Array) -> Array:
        return pairs(jnp.moveaxis(values, 0, -1)[..., None, :, None])

    bias, dynamics = by_destination(regimes.steps[..., 0]), by_destination(regimes.steps[..., 1:])
    noise = by_destination(regimes.step_covariances)

    def step(state: tuple[Array, ...], frame: Array) -> tuple[tuple, tuple]:
        log_weights, means, covariances, ages = state

        def by_pair(part: Array) -> Array:
            now = part[:, frame if part.shape[1] > 1 else 0]
            return pairs(jnp.moveaxis(now, (0, 1), (-1, -2))[..., None, :, :])

        constant, linear, square = map(by_pair, evidence)
        follows = pairs(linked[None, None, :, frame])
        steps, older = by_age(ages)
        earlier = means[..., None, :]
        if slopes is not None:
            steps, earlier = _steered(log_transition, slopes, means, covariances)
        mean = apply(dynamics, pairs(earlier)) + bias
        spread = product(product(dynamics, pairs(covariances[..., None, :])), transpose(dynamics))
        mean = jnp.where(follows, mean, regimes.initial_mean[:, None])
        precision, before = invert(
            jnp.where(follows, spread + noise, regimes.initial_covariance[..., None])
        )

        def updated_by(constant: Array, linear: Array, square: Array) -> tuple[Array, Array, Array]:
            covariance, after = invert(precision - 2 * square)
            curve = apply(square, mean)
            slope = linear + 2 * curve
            shift = apply(covariance, slope)
            gain = ((linear + curve) * mean + slope * shift / 2).sum(0)
            return constant + gain - (before + after) / 2, shift, covariance

        def refitted(_: Array, last: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            assert near
            belief = (rows_first(own) for own in (mean + last[1], last[2]))
            fitted = near(frame, *(own.reshape(-1, rows, *own.shape[1:]) for own in belief))
            more = (rows_last(own.reshape(-1, *own.shape[3:])) for own in fitted)
            return updated_by(*map(jnp.add, (constant, linear, square), more))

        value, shift, covariance = updated_by(constant, linear, square)
        if near:
            certain = value, shift, jnp.zeros_like(covariance)
            value, shift, covariance = lax.fori_loop(0, _NEWTON_STEPS, refitted, certain)
        steps = jnp.where(linked[None, None, :, frame], steps, log_initial[None, :, None])
        joint = log_weights[:, None] + steps + value.reshape(count, count, rows)
        shares, arrived = softmax(joint, 0), logsumexp(joint, 0)
        total = logsumexp(arrived, 0)
        updated = (mean + shift).reshape(size, count, count, rows)
        means = (shares[None] * updated).sum(1)
        apart = (updated - means[:, None]).reshape(size, -1)
        second = (covariance + outer(apart, apart)).reshape(size, size, count, count, rows)
        log_weights = arrived - finite_or_zero(total)[None]
        stayed = jnp.where(stays & linked[None, None, :, frame], shares, 0).sum(0)[:, None]
        ages = stayed * older + (1 - stayed) * newborn
        state = log_weights, means, (shares[None, None] * second).sum(2), ages
        return state, (total, jnp.exp(log_weights))

    start = (
        jnp.full((count, rows), -jnp.log(count), dtype),
        jnp.zeros((size, count, rows), dtype),
        jnp.zeros((size, size, count, rows), dtype),
        newborn,
    )
    totals, filtered = lax.scan(jax.checkpoint(step), start, jnp.arange(linked.shape[1]))[1]
    return totals.T, filtered.transpose(2, 0, 1)


def _steered(
    log_transition: Array, slopes: Array, means: Array, covariances: Array
) -> tuple[Float[Array, "from to rows"], Float[Array, "state from to rows"]]:
    """The log chance of each move from an uncertain state, and that state's mean given the move.

    Doubt draws log odds towards zero (MacKay, 1992), though by no more than it can raise a rare
    event's. The mean moves along the log chance's gradient, by Stein's lemma.
    """
    spread = einsum("ihjr,jkh->ijkr", covariances, slopes)
    variance = einsum("ijkr,jki->jkr", spread, slopes)
    odds = log_transition - jnp.diag(log_transition)[:, None]
    odds = odds[..., None] + einsum("ijr,jki->jkr", means, slopes)
    tempering = lax.rsqrt(1 + jnp.pi * variance / 8)
    rare = abs(odds) - variance / 2 > tempering * abs(odds)
    steps = jax.nn.log_softmax(
        jnp.where(rare, odds - jnp.sign(odds) * variance / 2, tempering * odds), 1
    )
    pulls = spread * jnp.where(rare, 1, tempering)
    return steps, means[:, :, None] + pulls - (jnp.exp(steps) * pulls).sum(2, keepdims=True)
