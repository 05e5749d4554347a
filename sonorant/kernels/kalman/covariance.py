"""The textbook covariance recursions for one row, which supply derivatives.

Square roots of singular covariances have no derivatives, but these recursions do. They are
evaluated at accurate filtered moments, so their own rounding does not build up.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from sonorant.kernels.kalman.linear_gaussian import KalmanFiltered, KalmanSmoothed, Observed
from sonorant.kernels.numerics import LOG_2PI, cholesky, diagonal, invert_lower, matmul


def _sandwich(outer: Array, inner: Array) -> Array:
    return matmul(matmul(outer, inner), outer.mT)


def _forward(data: Observed, accurate: KalmanFiltered) -> tuple[KalmanFiltered, tuple[Array, ...]]:
    size, dtype = accurate.means.shape[-1], accurate.means.dtype

    def step(state: tuple[Array, Array], frame: Array) -> tuple[tuple, tuple]:
        now, seen = data.frame(frame), data.seen[frame]
        mean = matmul(now.dynamics, state[0]) + now.dynamics_bias
        predicted = _sandwich(now.dynamics, state[1]) + now.dynamics_cov
        emission = jnp.where(seen[:, None], now.emission, 0)
        noise = jnp.where(
            seen[:, None] & seen[None], now.emission_cov, jnp.eye(len(seen), dtype=dtype)
        )
        root = invert_lower(cholesky(_sandwich(emission, predicted) + noise))
        error = jnp.where(seen, data.values[frame] - matmul(emission, mean) - now.emission_bias, 0)
        white, loading = matmul(root, error), matmul(root, emission)
        gain = matmul(predicted, matmul(loading.T, root))
        keep = jnp.eye(size, dtype=dtype) - matmul(gain, emission)
        found = mean + matmul(gain, error), _sandwich(keep, predicted) + _sandwich(gain, noise)
        mean, covariance = (
            jnp.where(data.valid[frame], own + lax.stop_gradient(target[frame] - own), 0)
            for own, target in zip(found, accurate[1:3], strict=True)
        )
        value = jnp.log(diagonal(root)) - jnp.where(seen, white**2 + LOG_2PI, 0) / 2
        backward = (
            now.dynamics,
            keep,
            matmul(loading.T, white),
            matmul(loading.T, loading),
            predicted,
        )
        return (mean, covariance), ((mean, covariance, value.sum()), backward)

    start = jnp.zeros(size, dtype), jnp.zeros((size, size), dtype)
    filtered, backward = lax.scan(step, start, jnp.arange(len(data.values)))[1]
    return KalmanFiltered(filtered[2].sum(), *filtered), backward


def run_filter(data: Observed, accurate: KalmanFiltered) -> KalmanFiltered:
    return _forward(data, accurate)[0]


def smooth(data: Observed, accurate: KalmanFiltered) -> KalmanSmoothed:
    """Durbin & Koopman's (2012, section 4.4) smoother, which inverts no state covariance."""
    filtered, backward = _forward(data, accurate)

    def step(later: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[tuple, tuple]:
        dynamics, keep, gradient, precision, predicted = inputs
        gradient, precision = (
            gradient + matmul(keep.T, later[0]),
            precision + _sandwich(keep.T, later[1]),
        )
        onward = dynamics - matmul(predicted, matmul(precision, dynamics))
        return (matmul(dynamics.T, gradient), _sandwich(dynamics.T, precision)), (*later, onward)

    start = jnp.zeros_like(filtered.means[0]), jnp.zeros_like(filtered.covariances[0])
    gradients, precisions, onward = lax.scan(step, start, backward, reverse=True)[1]
    covariances = filtered.covariances
    return KalmanSmoothed(
        filtered.log_likelihood,
        filtered.means + matmul(covariances, gradients[..., None])[..., 0],
        covariances - _sandwich(covariances, precisions),
        jnp.where(data.valid[1:, None, None], matmul(onward[1:], covariances[:-1]), 0),
    )
