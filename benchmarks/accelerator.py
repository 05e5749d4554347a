"""Each kernel strategy beside dynamax on whichever backend is present, and whole fits beside the
CPU. Kernels are in warm milliseconds, and fits in warm seconds.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from common import header, race, row
from dynamax.hidden_markov_model import hmm_smoother
from dynamax.linear_gaussian_ssm import lgssm_smoother
from dynamax.linear_gaussian_ssm.inference import make_lgssm_params

import sonorant
from sonorant.kernels import LinearGaussian, hmm_posterior, kalman_smoother, strategy
from sonorant.models import LDS, GaussianHMM

# On a CPU the fused kernel is only interpreted.
STRATEGIES = ["scan", "parallel", *["fused", "by-shape"] * (jax.default_backend() != "cpu")]


def under(name, function):
    def call():
        with strategy(name):
            return function()

    return call


def contest(title, ours, peer):
    """Both return the log-likelihood first."""
    contenders = [under(name, ours) for name in STRATEGIES]
    for contender in contenders:
        np.testing.assert_allclose(contender()[0], peer()[0], rtol=2e-3)
    *times, theirs = race(*contenders, peer)
    row(title, *times, theirs, f"{theirs / min(times):.1f}x")


def hmm(shape, rng):
    transition = jnp.asarray(rng.dirichlet(np.ones(shape[2]), shape[2]))
    scores, logs = jnp.asarray(2 * rng.normal(size=shape)), jnp.log(transition)

    @jax.jit
    def peer(scores):
        result = jax.vmap(hmm_smoother, (None, None, 0))(transition[0], transition, scores)
        return result.marginal_loglik, result.smoothed_probs, result.trans_probs.sum(0)

    initial = logs[0]
    contest(f"HMM {shape}", lambda: hmm_posterior(initial, logs, scores), lambda: peer(scores))


def kalman(shape, rng):
    sequences, frames, size, observed = shape
    rotation = 0.9 * np.linalg.qr(rng.normal(size=(size, size)))[0]
    parts = np.zeros(size), np.eye(size), rotation, 0.1 * np.eye(size)
    system = LinearGaussian(*parts, rng.normal(size=(observed, size)), np.eye(observed))
    system, values = jax.tree.map(
        jnp.asarray, (system, rng.normal(size=(sequences, frames, observed)))
    )
    peer = jax.jit(jax.vmap(lambda y: tuple(lgssm_smoother(make_lgssm_params(*system[:6]), y))))
    contest(f"Kalman {shape}", lambda: kalman_smoother(system, values), lambda: peer(values))


def whole_fit(model, shape, rng):
    data = sonorant.load(rng.normal(size=shape).cumsum(1))

    def fit():
        return sonorant.fit(model, data, "em", max_iterations=20, tolerance=0, restarts=1).trace

    def on_cpu():
        with jax.default_device(jax.devices("cpu")[0]):
            return fit()

    times = race(*(under(name, fit) for name in STRATEGIES), on_cpu, rounds=3)
    row(f"{model.name} {shape}", *(value / 1000 for value in times))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    header("posterior", *STRATEGIES, "dynamax", "best speed-up")
    for shape in (1, 100_000, 8), (1024, 500, 16):
        hmm(shape, rng)
    for shape in (1, 10_000, 4, 10), (256, 300, 8, 13):
        kalman(shape, rng)
    header("20 iterations of em", *STRATEGIES, "scan on the CPU")
    whole_fit(GaussianHMM(16, "diagonal"), (256, 500, 39), rng)
    whole_fit(LDS(4), (1, 20_000, 10), rng)
