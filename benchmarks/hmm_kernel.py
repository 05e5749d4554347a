"""The HMM kernels beside dynamax and hmmlearn, in milliseconds."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from common import header, race, row
from dynamax import hidden_markov_model as peer
from hmmlearn import _hmmc

from sonorant.kernels import hmm_filter, hmm_posterior, hmm_sample, hmm_viterbi

TARGET_SHAPES = [(1, 100000, 8), (1, 100000, 32), (256, 500, 16), (64, 1000, 64)]
OTHER_SHAPES = [
    (1, 50000, 2),
    (500, 200, 2),
    (100, 700, 3),
    (7, 5000, 6),
    (40, 800, 12),
    (20, 1000, 40),
    (3, 2000, 128),
    (1, 500, 512),
    (8, 100, 512),
]


@jax.jit
def dynamax(initial, transition, log_emission):
    result = jax.vmap(peer.hmm_smoother, (None, None, 0))(initial, transition, log_emission)
    return result.marginal_loglik, result.smoothed_probs, result.trans_probs.sum(0)


def hmmlearn(initial, transition, emission):
    """Its faster, scaling mode, and given probabilities rather than their logarithms."""
    for frames in emission:
        _, forward, scale = _hmmc.forward_scaling(initial, transition, frames)
        backward = _hmmc.backward_scaling(initial, transition, frames, scale)
        marginals = forward * backward
        marginals /= marginals.sum(1, keepdims=True)
        _hmmc.compute_scaling_xi_sum(forward, transition, backward, frames)


def draw_chain(shape):
    rng = np.random.default_rng(0)
    transition = rng.dirichlet(np.ones(shape[2]), shape[2])
    scores = 2 * rng.normal(size=shape)
    plain = [jnp.asarray(array, jnp.float32) for array in (transition[0], transition, scores)]
    logs = jnp.log(plain[0]), jnp.log(plain[1]), plain[2]
    return transition, np.exp(scores), plain, logs


def measure(shape):
    transition, emission, plain, logs = draw_chain(shape)
    np.testing.assert_allclose(hmm_posterior(*logs).marginals, dynamax(*plain)[1], atol=1e-3)
    ours, *peers = race(
        lambda: hmm_posterior(*logs),
        lambda: dynamax(*plain),
        lambda: hmmlearn(transition[0], transition, emission),
        rounds=15,
    )
    row(", ".join(map(str, shape)), ours, *peers, f"{min(peers) / ours:.1f}x")


def measure_others(shape):
    (*_, plain, logs), key, cells = draw_chain(shape), jax.random.key(0), []
    for ours, theirs in (
        (hmm_filter, peer.hmm_filter),
        (hmm_viterbi, peer.hmm_posterior_mode),
        (partial(hmm_sample, key), partial(peer.hmm_posterior_sample, key)),
    ):
        theirs = jax.jit(jax.vmap(theirs, (None, None, 0)))
        cells += race(partial(ours, *logs), partial(theirs, *plain), rounds=15)
    row(", ".join(map(str, shape)), *cells)


if __name__ == "__main__":
    header("sequences, frames, states", "sonorant", "dynamax", "hmmlearn", "speed-up")
    for shape in TARGET_SHAPES + OTHER_SHAPES:
        measure(shape)
    header(
        "sequences, frames, states", "filter", "dynamax", "Viterbi", "dynamax", "sample", "dynamax"
    )
    for shape in TARGET_SHAPES + OTHER_SHAPES[2:5:2]:
        measure_others(shape)
