"""The fast Kalman smoother: one block-tridiagonal solve, with a check of its conditioning.

It needs invertible noise, and loses digits as J_ii Var(x_i) grows, which bounds the condition
number of the scaled precision. Callers fall back on the square-root form when that is large.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from sonorant.kernels import small
from sonorant.kernels.kalman import tridiagonal
from sonorant.kernels.kalman.linear_gaussian import (
    KalmanFiltered,
    KalmanSmoothed,
    LinearGaussian,
    Observed,
)
from sonorant.kernels.kalman.tridiagonal import Tridiagonal
from sonorant.kernels.numerics import LOG_2PI, cholesky, diagonal, einsum, invert_lower, matmul
from sonorant.kernels.ragged import following, preceding
from sonorant.kernels.small import apply, product, rows_first, rows_last, transpose

# In nats per frame.
_MOST_ROUNDING = 1e-4
_MOST_TERMS = 16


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


def _inner(left: Array, right: Array) -> Array:
    """Over the last axis. A reduction along a short one is several times slower than its terms."""
    products = left * right
    if products.shape[-1] > _MOST_TERMS:
        return products.sum(-1)
    return reduce(jnp.add, jnp.unstack(products, axis=-1))


def _times(matrix: Array, vectors: Array) -> Array:
    """A (#rows, #frames) matrix times each vector; one large product if the matrix is shared."""
    if matrix.shape[:2] == (1, 1):
        return matmul(vectors, matrix[0, 0].T)
    return _inner(matrix, vectors[..., None, :])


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
        constants = (jnp.log(diagonal(root)) - LOG_2PI / 2)[..., None, :]
        value = _times(constants, weights)[..., 0] - _inner(white, white) / 2
        if separable is True:
            precision = weights[..., :1, None] * matmul(loading.mT, loading)
        else:
            precision = einsum("...p,...pi,...pj->...ij", weights, loading, loading)
        return _Evidence(value, _times(matmul(loading.mT, root), residual), precision)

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
        value = jnp.log(diagonal(root)) - jnp.where(seen, LOG_2PI + white**2, 0) / 2
        return _Evidence(
            value.sum(-1), (loading * white[..., None]).sum(1), matmul(loading.mT, loading)
        )

    by_frame = lax.map(jax.checkpoint(at), jnp.arange(residual.shape[1]))
    return _Evidence(*(part.swapaxes(0, 1) for part in by_frame))


class _Prior(NamedTuple):
    """The precisions of the first state and of each step, and their log determinants."""

    first: Float[Array, "#rows 1 state state"]
    first_log: Float[Array, "#rows 1"]
    later: Float[Array, "#rows #frames state state"]
    later_log: Float[Array, "#rows #frames"]

    @classmethod
    def of(cls, system: LinearGaussian) -> "_Prior":
        inverses = (small.invert(rows_last(c)) for c in (system.initial_cov, system.dynamics_cov))
        return cls(*(rows_first(part) for inverse in inverses for part in inverse))


def _linked(data: Observed) -> Bool[Array, "#rows frames"]:
    return data.valid & (jnp.arange(data.valid.shape[1]) > 0)[None]


def _at(array: Array, frame: Array) -> Array:
    return rows_last(array[:, frame if array.shape[1] > 1 else 0])


def _blocks(data: Observed, prior: _Prior, curvature: Array, frame: Array) -> tuple[Array, Array]:
    """One frame's blocks of J, with rows last. Padding is standard normal: it integrates to one."""
    valid, continues = _at(data.valid, frame), _at(following(data.valid, 1), frame)
    dynamics = jnp.where(continues, _at(data.system.dynamics, frame + 1), 0)
    pull = product(_at(prior.later, frame + 1), dynamics)
    own = jnp.where(frame == 0, _at(prior.first, frame), _at(prior.later, frame))
    own = jnp.where(valid, own + _at(curvature, frame), small.identity(len(own)))
    return own + product(transpose(dynamics), pull), -pull


def _all_blocks(data: Observed, prior: _Prior, curvature: Array) -> tuple[Array, Array]:
    return jax.vmap(partial(_blocks, data, prior, curvature))(jnp.arange(data.valid.shape[1]))


def _linear(data: Observed, prior: _Prior, gradient: Array) -> Float[Array, "frames state rows"]:
    system = data.system
    opening = jnp.where(data.valid[:, :1, None], _times(prior.first, system.initial_mean), 0)
    drift = jnp.where(_linked(data)[..., None], _times(prior.later, system.dynamics_bias), 0)
    total = gradient + drift - following(_times(system.dynamics.mT, drift), 1)
    return rows_last(total + jnp.pad(opening, ((0, 0), (0, total.shape[1] - 1), (0, 0))))


def _log_joint(data: Observed, prior: _Prior, separable: bool | Array, states: Array) -> Array:
    """Without the states' 2π. It is taken from residuals, so nothing large cancels."""
    system = data.system
    jumps = states - _times(system.dynamics, preceding(states, 1)) - system.dynamics_bias
    opening = states[:, :1] - system.initial_mean
    later = _inner(jumps, _times(prior.later, jumps)) + prior.later_log
    first = (opening * _times(prior.first, opening)).sum(-1) + prior.first_log
    costs = jnp.where(_linked(data), later, jnp.where(data.valid, first, 0))
    return (_evidence(data, separable, states).value - costs / 2).sum(1)


def _separable(data: Observed, pattern: Pattern) -> bool | Array:
    if pattern.whole is True:
        return True
    sensor = data.system.emission_cov
    return pattern.whole | (jnp.where(np.eye(sensor.shape[-1], dtype=bool), 0, sensor) == 0).all()


def _trusted(inflation: Array, means: Array, covariances: Array, values: Array) -> Bool[Array, ""]:
    """The density is taken at the means, so their rounding must be small beside their spread."""
    sharpness = (means**2 / small.diagonal(covariances)).max()
    rounding = sharpness * (inflation * jnp.finfo(values.dtype).eps) ** 2
    limit = 1e6 if values.dtype == jnp.float64 else 300
    return (inflation < limit) & (rounding < _MOST_ROUNDING) & jnp.isfinite(values).all()


def _once_if_shared[T](solve: Callable[[Observed], T], data: Observed, pattern: Pattern) -> T:
    """Rows that miss the same values can share their covariances."""
    if len(data.seen) == 1:
        return solve(data)
    first = data._replace(seen=data.seen[:1], valid=data.valid[:1])
    return choose(pattern.shared, lambda: solve(first), lambda: solve(data))


def smooth(
    data: Observed, pattern: Pattern, parallel: bool, noise: Array | None = None
) -> tuple[KalmanSmoothed, Array | None, Bool[Array, ""]]:
    """The posterior, the draw that `noise` maps to, and whether to trust them."""
    rows, separable, prior = len(data.values), _separable(data, pattern), _Prior.of(data.system)
    noise = None if noise is None else rows_last(noise)

    def solve(data: Observed) -> tuple[KalmanSmoothed, Array | None, Array]:
        _, gradient, curvature = _evidence(data, separable, None)
        linear = _linear(data, prior, gradient)
        if parallel:
            chain = Tridiagonal(*_all_blocks(data, prior, curvature), linear)
            moments = tridiagonal.solve_in_parallel(chain, noise)
        else:
            moments = tridiagonal.eliminate(partial(_blocks, data, prior, curvature), linear, noise)
        means = rows_first(moments.means)
        value = _log_joint(data, prior, separable, means) - moments.log_determinant / 2
        covariances = jnp.where(data.valid[..., None, None], rows_first(moments.covariances), 0)
        spreads = covariances, rows_first(moments.cross)[:, :-1]
        result = KalmanSmoothed(
            value, means, *(jnp.broadcast_to(a, (rows, *a.shape[1:])) for a in spreads)
        )
        draw = None if moments.draw is None else rows_first(moments.draw)
        return result, draw, _trusted(moments.inflation, moments.means, moments.covariances, value)

    return _once_if_shared(solve, data, pattern)


def run_filter(data: Observed, pattern: Pattern) -> tuple[KalmanFiltered, Bool[Array, ""]]:
    """The filtered moments, and whether to trust them. It predicts covariances, and updates their
    inverses, so the work in the loop is of the state's size.
    """
    system, separable = data.system, _separable(data, pattern)
    frames = jnp.arange(data.values.shape[1], dtype=jnp.uint32)

    def solve(data: Observed) -> tuple[KalmanFiltered, Array]:
        _, gradient, curvature = _evidence(data, separable, None)

        def widen(covariance: Array, frame: Array) -> tuple[Array, tuple]:
            dynamics = _at(system.dynamics, frame)
            spread = product(product(dynamics, covariance), transpose(dynamics))
            spread = jnp.where(
                frame == 0, _at(system.initial_cov, frame), spread + _at(system.dynamics_cov, frame)
            )
            spread = jnp.where(_at(data.valid, frame), spread, small.identity(len(spread)))
            before, log_spread = small.invert(spread)
            after = before + _at(curvature, frame)
            covariance, log_precision = small.invert(after)
            inflation = small.diagonal(jnp.maximum(spread * before, after * covariance))
            return covariance, (covariance, before, log_spread + log_precision, inflation)

        def move(mean: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
            frame, covariance, gradient = inputs
            mean = apply(_at(system.dynamics, frame), mean) + _at(system.dynamics_bias, frame)
            mean = jnp.where(frame == 0, _at(system.initial_mean, frame), mean)
            shift = apply(covariance, gradient - apply(_at(curvature, frame), mean))
            mean = jnp.where(_at(data.valid, frame), mean + shift, 0)
            return mean, (mean, shift)

        size, pulls = gradient.shape[-1], rows_last(gradient)
        rows = max(map(len, (curvature, data.valid, system.initial_cov, *system[2:4])))
        zero = jnp.zeros((size, size, rows), gradient.dtype)
        covariances, befores, volumes, inflation = lax.scan(widen, zero, frames)[1]
        means, shifts = lax.scan(move, jnp.zeros_like(pulls[0]), (frames, covariances, pulls))[1]
        costs = (shifts * apply(befores, shifts)).sum(1) + volumes
        steps = _evidence(data, separable, rows_first(means)).value - costs.T / 2
        steps = jnp.where(data.valid, steps, 0)
        spreads = jnp.where(data.valid[..., None, None], rows_first(covariances), 0)
        spreads = jnp.broadcast_to(spreads, (*gradient.shape, size))
        result = KalmanFiltered(steps.sum(1), rows_first(means), spreads, steps)
        return result, _trusted(inflation.max(), means, covariances, steps)

    return _once_if_shared(solve, data, pattern)


def expected_log_joint(data: Observed, whole: bool | Array, posterior: KalmanSmoothed) -> Array:
    """Up to a constant. By Fisher's identity, it has the gradient of the log-likelihood."""
    prior = _Prior.of(data.system)
    blocks = _all_blocks(data, prior, _evidence(data, whole, None).precision)
    cross = jnp.pad(rows_last(posterior.cross_covariances), [(0, 1)] + [(0, 0)] * 3)
    spread = tridiagonal.spread_term(*blocks, rows_last(posterior.covariances), cross)
    return _log_joint(data, prior, whole, posterior.means) + spread
