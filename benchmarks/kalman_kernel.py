"""The Kalman smoother and filter beside dynamax and statsmodels, in milliseconds."""

import jax
import jax.numpy as jnp
import numpy as np
from common import header, race, row
from dynamax.linear_gaussian_ssm import lgssm_filter, lgssm_smoother
from dynamax.linear_gaussian_ssm.inference import make_lgssm_params
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

from sonorant.kernels import LinearGaussian, kalman_filter, kalman_smoother

TARGET_SHAPES = [
    (1, 10000, 4, 10),
    (64, 300, 4, 13),
    (64, 300, 8, 39),
    (256, 100, 8, 13),
    (16, 500, 16, 39),
]
OTHER_SHAPES = [(1, 3000, 2, 1), (10, 1000, 6, 20), (100, 150, 3, 5), (4, 400, 24, 30)]


def dynamax_one(system, values):
    result = lgssm_smoother(make_lgssm_params(*system[:6]), values)
    return (
        result.marginal_loglik,
        result.smoothed_means,
        result.smoothed_covariances,
        result.smoothed_cross_covariances,
    )


def dynamax_filter(system, values):
    return lgssm_filter(make_lgssm_params(*system[:6]), values)[:3]


def statsmodels(system, values):
    """Returns a function that smooths every sequence; the models are set up beforehand."""
    smoothers = []
    for dynamics, frames in zip(system.dynamics, values, strict=True):
        size = len(system.initial_mean)
        model = KalmanSmoother(frames.shape[1], size)
        model.bind(frames.copy())
        model["transition"] = np.roll(dynamics, -1, 0).transpose(1, 2, 0).copy()
        model["design"], model["obs_cov"] = system.emission, system.emission_cov
        model["selection"], model["state_cov"] = np.eye(size), system.dynamics_cov
        model.initialize_known(system.initial_mean, system.initial_cov)
        model.set_smoother_output(
            0, smoother_state=True, smoother_state_cov=True, smoother_state_autocov=True
        )
        smoothers.append(model)
    return lambda: [model.smooth().llf for model in smoothers]


def measure(shape):
    sequences, frames, size, observed = shape
    rng = np.random.default_rng(0)
    rotation = 0.9 * np.linalg.qr(rng.normal(size=(size, size)))[0]
    mixing = rng.normal(size=(observed, 2 * observed)) / observed**0.5
    shared = LinearGaussian(
        np.zeros(size),
        np.eye(size),
        rotation,
        0.1 * np.eye(size),
        rng.normal(size=(observed, size)),
        mixing @ mixing.T,
    )
    varying = shared._replace(
        dynamics=rotation + 0.02 * rng.normal(size=(sequences, frames, size, size))
    )
    values = rng.normal(size=(sequences, frames, observed))
    one, many, observations = jax.tree.map(jnp.asarray, (shared, varying, values))
    # dynamax's matrix t leads out of frame t.
    shifted = many._replace(dynamics=jnp.roll(many.dynamics, -1, 1))
    per_frame = jax.jit(jax.vmap(dynamax_one, (LinearGaussian(None, None, 0, None, None, None), 0)))
    one_system, slow = jax.jit(jax.vmap(dynamax_one, (None, 0))), statsmodels(varying, values)
    np.testing.assert_allclose(
        kalman_smoother(many, observations).log_likelihood, slow(), rtol=1e-4
    )
    ours, *peers = race(
        lambda: kalman_smoother(many, observations), lambda: per_frame(shifted, observations), slow
    )
    ours_shared, peer = race(
        lambda: kalman_smoother(one, observations), lambda: one_system(one, observations), rounds=15
    )
    filter_many = jax.jit(
        jax.vmap(dynamax_filter, (LinearGaussian(None, None, 0, None, None, None), 0))
    )
    filter_one = jax.jit(jax.vmap(dynamax_filter, (None, 0)))
    filters = race(
        lambda: kalman_filter(many, observations),
        lambda: filter_many(shifted, observations),
        lambda: kalman_filter(one, observations),
        lambda: filter_one(one, observations),
    )
    row(
        ", ".join(map(str, shape)),
        ours,
        *peers,
        f"{min(peers) / ours:.1f}x",
        ours_shared,
        peer,
        f"{peer / ours_shared:.1f}x",
        f"{filters[1] / filters[0]:.1f}x, {filters[3] / filters[2]:.1f}x",
    )


if __name__ == "__main__":
    header(
        "sequences, frames, state, observed",
        *("per frame: sonorant", "dynamax", "statsmodels", "speed-up"),
        *("shared: sonorant", "dynamax", "speed-up"),
        "the filter's speed-ups",
    )
    for shape in TARGET_SHAPES + OTHER_SHAPES:
        measure(shape)
