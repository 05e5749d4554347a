"""The fast Kalman smoother: one block-tridiagonal solve, with a check of its conditioning.

It needs invertible noise, and loses digits as J_ii Var(x_i) grows, which bounds the condition
number of the scaled precision. Callers fall back on the square-root form when that is large.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from sonorant.kernels import small, tridiagonal
from sonorant.kernels.linear_gaussian import KalmanSmoothed, Observed
from sonorant.kernels.numerics import cholesky, diagonal, einsum, invert_lower, matmul
from sonorant.kernels.ragged import following, preceding
from sonorant.kernels.small import apply, product, rows_first, rows_last, transpose
from sonorant.kernels.tridiagonal import Moments, Tridiagonal

_LOG_2PI = math.log(2 * math.pi)


class Pattern(NamedTuple):
    """Shortcuts that the data allows, as Python Booleans if they are known before tracing.

    `shared`: all rows have one length and miss the same values. `whole`: frames are either
    complete or absent.
    """

    shared: bool | Bool[Array, ""]
    whole: bool | Bool[Array, ""]


def choose[T](flag: bool | Array, when_true: Callable[[], T], when_false: Callable[[], T]) -> T:
    if isinstance(flag, bool):
        return when_true() if flag else when_false()
    return lax.cond(flag, when_true, when_false)


class _Evidence(NamedTuple):
    """The observations' log density around some states: its value, gradient and curvature."""

    value: Float[Array, "rows frames"]
    gradient: Float[Array, "rows frames state"]
    precision: Float[Array, "#rows frames state state"]


def _times(matrix: Array, vectors: Array) -> Array:
    """A (#rows, #frames) matrix times each vector; one large product if the matrix is shared."""
    if matrix.shape[:2] == (1, 1):
        return matmul(vectors, matrix[0, 0].T)
    return (matrix * vectors[..., None, :]).sum(-1)


def _evidence(data: Observed, separable: bool | Array, states: Array | None) -> _Evidence:
    """`separable` says that whitening mixes no missing channel into a seen one. It is the Python
    value True only if frames are whole.
    """
    system, seen = data.system, data.seen
    residual = data.values - system.emission_bias
    if states is not None:
        residual -= _times(system.emission, states)
    residual = jnp.where(seen, residual, 0)

    def whiten() -> _Evidence:
        root = invert_lower(cholesky(system.emission_cov))
        loading, white = matmul(root, system.emission), _times(root, residual)
        weights = seen.astype(white.dtype)
        constants = (jnp.log(diagonal(root)) - _LOG_2PI / 2)[..., None, :]
        value = _times(constants, weights)[..., 0] - (white**2).sum(-1) / 2
        if separable is True:
            precision = weights[..., :1, None] * matmul(loading.mT, loading)
        else:
            precision = einsum("...p,...pi,...pj->...ij", weights, loading, loading)
        return _Evidence(value, _times(loading.mT, white), precision)

    return choose(separable, whiten, lambda: _masked_evidence(data, residual))


def _masked_evidence(data: Observed, residual: Array) -> _Evidence:
    """A factorisation for every frame, one time step at once to bound the memory."""

    def at(frame: Array) -> _Evidence:
        def now(array: Array) -> Array:
            return array[:, frame if array.shape[1] > 1 else 0]

        seen, unit = now(data.seen), jnp.eye(residual.shape[-1], dtype=residual.dtype)
        covariance = jnp.where(
            seen[:, :, None] & seen[:, None], now(data.system.emission_cov), unit
        )
        root = invert_lower(cholesky(covariance))
        loading = matmul(root, jnp.where(seen[..., None], now(data.system.emission), 0))
        white = (root * now(residual)[:, None]).sum(-1)
        value = jnp.log(diagonal(root)) - jnp.where(seen, _LOG_2PI + white**2, 0) / 2
        return _Evidence(
            value.sum(-1), (loading * white[..., None]).sum(1), matmul(loading.mT, loading)
        )

    by_frame = lax.map(jax.checkpoint(at), jnp.arange(residual.shape[1]))
    return _Evidence(*(part.swapaxes(0, 1) for part in by_frame))


class _Steps(NamedTuple):
    """The prior as x_t ~ N(dynamics x_{t-1} + bias, precision⁻¹), with rows last."""

    dynamics: Array
    bias: Array
    precision: Array
    log_determinant: Array


def _steps(data: Observed) -> _Steps:
    """Padding is standard normal, and so integrates to one."""
    system = jax.tree.map(rows_last, data.system)
    valid = data.valid.T[:, None, None]
    linked = valid & (jnp.arange(len(valid)) > 0)[:, None, None, None]
    later, later_log = small.invert(system.dynamics_cov)
    first, first_log = small.invert(system.initial_cov)
    unit = small.identity(first.shape[1]).astype(first.dtype)
    return _Steps(
        jnp.where(linked, system.dynamics, 0),
        jnp.where(
            linked[:, 0], system.dynamics_bias, jnp.where(valid[:, 0], system.initial_mean, 0)
        ),
        jnp.where(linked, later, jnp.where(valid, first, unit)),
        jnp.where(linked[:, 0, 0], later_log, jnp.where(valid[:, 0, 0], first_log, 0)),
    )


def _chain(data: Observed, steps: _Steps, separable: bool | Array) -> Tridiagonal:
    evidence = _evidence(data, separable, None)
    pull, drift = product(steps.precision, steps.dynamics), apply(steps.precision, steps.bias)
    return Tridiagonal(
        rows_last(evidence.precision)
        + steps.precision
        + following(product(transpose(steps.dynamics), pull)),
        -pull,
        rows_last(evidence.gradient) + drift - following(apply(transpose(pull), steps.bias)),
    )


def _log_joint(data: Observed, steps: _Steps, separable: bool | Array, states: Array) -> Array:
    """Without the states' 2π. It is taken from residuals, so nothing large cancels."""
    jumps = states - apply(steps.dynamics, preceding(states)) - steps.bias
    prior = (jumps * apply(steps.precision, jumps)).sum(1) + steps.log_determinant
    return _evidence(data, separable, rows_first(states)).value.sum(1) - prior.sum(0) / 2


def smooth(
    data: Observed, pattern: Pattern, parallel: bool, noise: Array | None = None
) -> tuple[KalmanSmoothed, Array | None, Bool[Array, ""]]:
    """The posterior, the draw that `noise` maps to, and whether to trust them."""
    rows, separable = len(data.values), pattern.whole
    if separable is not True:
        covariance = data.system.emission_cov
        separable |= (covariance == 0).sum() == covariance.size - covariance[..., 0].size
        separable &= (diagonal(covariance) > 0).all()

    def solve(data: Observed) -> tuple[KalmanSmoothed, Array | None, Array]:
        steps = _steps(data)
        chain = _chain(data, steps, separable)
        moments = tridiagonal.solve(chain, None if noise is None else rows_last(noise), parallel)
        value = _log_joint(data, steps, separable, moments.means) - moments.log_determinant / 2
        inflation = (small.diagonal(chain.diagonal) * small.diagonal(moments.covariances)).max()
        limit = 1e6 if value.dtype == jnp.float64 else 300
        covariances = jnp.where(data.valid.T[:, None, None], moments.covariances, 0)
        symmetric = (covariances + transpose(covariances)) / 2
        arrays = map(rows_first, (moments.means, symmetric, moments.cross[1:]))
        result = KalmanSmoothed(value, *(jnp.broadcast_to(a, (rows, *a.shape[1:])) for a in arrays))
        draw = None if moments.draw is None else rows_first(moments.draw)
        return result, draw, (inflation < limit) & jnp.isfinite(value).all()

    if rows == 1:
        return solve(data)
    first = data._replace(seen=data.seen[:1], valid=data.valid[:1])
    return choose(pattern.shared, lambda: solve(first), lambda: solve(data))


def expected_log_joint(data: Observed, whole: bool | Array, posterior: KalmanSmoothed) -> Array:
    """Up to a constant. By Fisher's identity, it has the gradient of the log-likelihood."""
    steps, means = _steps(data), rows_last(posterior.means)
    cross = jnp.pad(rows_last(posterior.cross_covariances), [(1, 0)] + [(0, 0)] * 3)
    moments = Moments(means, rows_last(posterior.covariances), cross, jnp.zeros(1), None)
    spread = tridiagonal.spread_term(_chain(data, steps, whole), moments)
    return _log_joint(data, steps, whole, means) + spread
