"""The Kalman filter and smoother by orthogonal transformations, for one row.

Write x_t = mean_t + root_t ξ_t, with ξ_t standard normal given the frames so far. One QR
factorisation per frame turns the independent noises into the innovation, ξ_t and a remainder, and
so also gives ξ_{t-1} in terms of those. The smoother runs on ξ and inverts no state covariance,
which may therefore be singular or very vague.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from sonorant.kernels.kalman.linear_gaussian import KalmanFiltered, KalmanSmoothed, Observed
from sonorant.kernels.numerics import LOG_2PI, diagonal, matmul
from sonorant.kernels.ragged import following


def covariance_root(
    covariance: Float[Array, "*batch size size"],
) -> Float[Array, "*batch size size"]:
    """A factor L with LL' = `covariance`, which may be singular; NaN if it is indefinite."""
    scale = jnp.sqrt(diagonal(covariance))
    safe = jnp.where(scale > 0, scale, 1)
    values, vectors = jnp.linalg.eigh(covariance / (safe[..., :, None] * safe[..., None, :]))
    rounding = 2 * values.shape[-1] * jnp.finfo(values.dtype).eps
    values = jnp.where((values < rounding) & (values > -1e-4), 0, values)
    return scale[..., None] * vectors * jnp.sqrt(values)[..., None, :]


class _Frames(NamedTuple):
    """ξ_{t-1} = shift[t] + gain[t] ξ_t + rest[t] η, with η standard normal."""

    log_predictive: Array
    means: Array
    roots: Array
    shift: Array
    gain: Array
    rest: Array


def _forward(data: Observed) -> _Frames:
    names = ("initial_cov", "dynamics_cov", "emission_cov")
    roots = {name: covariance_root(getattr(data.system, name)) for name in names}
    factored = data._replace(system=data.system._replace(**roots))
    size, observed = data.system.initial_mean.shape[-1], data.values.shape[-1]
    dtype = data.values.dtype

    def step(state: tuple[Array, Array], frame: Array) -> tuple[tuple[Array, Array], _Frames]:
        (mean, root), now, seen = state, factored.frame(frame), data.seen[frame]
        mean = matmul(now.dynamics, mean) + now.dynamics_bias
        spread = jnp.hstack([matmul(now.dynamics, root), now.dynamics_cov])
        sensed = jnp.hstack([matmul(now.emission, spread), now.emission_cov])
        # Rows are y_t, x_t and ξ_{t-1}; columns are independent noises. A missing channel is a
        # noise of its own, observed to be zero.
        by_noise = jnp.vstack(
            [
                jnp.hstack([jnp.where(seen[:, None], sensed, 0), jnp.diag(~seen).astype(dtype)]),
                jnp.pad(spread, ((0, 0), (0, 2 * observed))),
                jnp.eye(size, 2 * (size + observed), dtype=dtype),
            ]
        )
        # Householder's method keeps small entries accurate when the large ones come first.
        order = jnp.argsort(-abs(by_noise[:-size]).max(0))
        lower = jnp.linalg.qr(by_noise.T[order], mode="r").T
        innovation, state_rows, earlier = jnp.split(lower, [observed, observed + size])
        error = jnp.where(
            seen, data.values[frame] - matmul(now.emission, mean) - now.emission_bias, 0
        )
        white = lax.linalg.triangular_solve(
            innovation[:, :observed], error, left_side=True, lower=True
        )
        value = -jnp.log(abs(diagonal(innovation[:, :observed]))) - white**2 / 2
        mean, root = mean + matmul(state_rows[:, :observed], white), state_rows[:, observed:-size]
        shift, gain, rest = jnp.split(earlier, [observed, observed + size], 1)
        value = jnp.where(seen, value - LOG_2PI / 2, 0).sum()
        state = _hold(data.valid[frame], (mean, root))
        return state, _Frames(value, *state, matmul(shift, white), gain, rest)

    start = jnp.zeros(size, dtype), jnp.zeros((size, size), dtype)
    return lax.scan(step, start, jnp.arange(len(data.values)))[1]


def _hold(valid: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
    """Zero on padding, where an unstable system would otherwise overflow."""
    return jnp.where(valid, state[0], 0), jnp.where(valid, state[1], 0)


def _filtered(frames: _Frames) -> KalmanFiltered:
    steps = frames.log_predictive
    return KalmanFiltered(steps.sum(), frames.means, matmul(frames.roots, frames.roots.mT), steps)


def run_filter(data: Observed) -> KalmanFiltered:
    return _filtered(_forward(data))


def smooth(data: Observed, noise: Array | None = None) -> tuple[KalmanSmoothed, Array | None]:
    """The posterior, and the draw that standard normal `noise` maps to."""
    frames = _forward(data)
    size, dtype = frames.means.shape[-1], frames.means.dtype
    shift, gain = following(frames.shift), following(frames.gain)
    rest = following(frames.rest).at[-1].set(jnp.eye(size, dtype=dtype))

    def substitute(offsets: Array) -> Array:
        def step(later: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            return (inputs[0] + matmul(inputs[1], later),) * 2

        standard = lax.scan(step, jnp.zeros(size, dtype), (offsets, gain), reverse=True)[1]
        return frames.means + matmul(frames.roots, standard[..., None])[..., 0]

    def widen(later: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        stacked = jnp.hstack([matmul(inputs[0], later), inputs[1]])
        return (jnp.linalg.qr(stacked.T, mode="r").T,) * 2

    factors = lax.scan(widen, jnp.zeros((size, size), dtype), (gain, rest), reverse=True)[1]
    roots = matmul(frames.roots, factors)
    carried = matmul(frames.roots[:-1], matmul(gain[:-1], factors[1:]))
    result = KalmanSmoothed(
        frames.log_predictive.sum(),
        substitute(shift),
        matmul(roots, roots.mT),
        matmul(roots[1:], carried.mT),
    )
    if noise is None:
        return result, None
    return result, substitute(shift + matmul(rest, noise[..., None])[..., 0])
