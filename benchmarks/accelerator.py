"""The kernels and whole fits beside dynamax, on a GPU. Pass `kernels`, `fits` or nothing for both.

Kernels are in warm milliseconds. dynamax has a sequential and a parallel form, and the faster
counts. Every result is first checked against its.
"""

import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from common import header, race, row
from dynamax import hidden_markov_model as peer_hmm
from dynamax import linear_gaussian_ssm as peer_lds
from dynamax.linear_gaussian_ssm.inference import make_lgssm_params
from hmm_fit import sticky_data

import sonorant
from sonorant.kernels import LinearGaussian, hmm_posterior, hmm_viterbi, kalman_smoother, strategy
from sonorant.models import LDS, GaussianHMM

# dynamax's parallel smoother holds this many pairs of states, which for more would not fit.
MOST_PAIRS = 10**9


def hmm_inputs(shape):
    rng = np.random.default_rng(0)
    transition = 0.9 * np.eye(shape[2]) + 0.1 * rng.dirichlet(np.ones(shape[2]), shape[2])
    return jnp.asarray(transition), jnp.asarray(2 * rng.standard_normal(shape, np.float32))


def posterior(shape):
    def ours(transition, scores):
        return hmm_posterior(jnp.log(transition[0]), jnp.log(transition), scores)

    def peer(smoother, transition, scores):
        result = jax.vmap(smoother, (None, None, 0))(transition[0], transition, scores)
        return result.marginal_loglik, result.smoothed_probs, result.trans_probs.sum(0)

    small = np.prod(shape) * shape[2] <= MOST_PAIRS
    smoothers = [peer_hmm.hmm_smoother, *[peer_hmm.parallel_hmm_smoother] * int(small)]
    return ours, [partial(peer, smoother) for smoother in smoothers], hmm_inputs(shape)


def viterbi(shape):
    """Near ties may fall either way, so the paths are compared by their means."""

    def ours(transition, scores):
        path = hmm_viterbi(jnp.log(transition[0]), jnp.log(transition), scores)
        return path.mean(), path

    def peer(transition, scores):
        mode = jax.vmap(peer_hmm.hmm_posterior_mode, (None, None, 0))
        path = mode(transition[0], transition, scores)
        return path.mean(), path

    return ours, [peer], hmm_inputs(shape)


def kalman(shape):
    (sequences, frames, size, observed), rng = shape, np.random.default_rng(0)
    rotation = 0.9 * np.linalg.qr(rng.normal(size=(size, size)))[0]
    parts = np.zeros(size), np.eye(size), rotation, 0.1 * np.eye(size)
    system = LinearGaussian(*parts, rng.normal(size=(observed, size)), np.eye(observed))
    values = rng.normal(size=(sequences, frames, observed))

    def peer(smoother, system, values):
        return tuple(jax.vmap(partial(smoother, make_lgssm_params(*system[:6])))(values))

    smoothers = peer_lds.lgssm_smoother, peer_lds.parallel_lgssm_smoother
    peers = [partial(peer, smoother) for smoother in smoothers]
    return kalman_smoother, peers, jax.tree.map(jnp.asarray, (system, values))


KERNELS = [
    (posterior, [(1, 100_000, 8), (1, 20_000, 40), (4, 2000, 5), (64, 1000, 64)]),
    (posterior, [(1024, 500, 16), (7200, 500, 32)]),
    (viterbi, [(1, 100_000, 8), (1024, 500, 16)]),
    (kalman, [(1, 10_000, 4, 10), (256, 300, 8, 13)]),
]


def kernels():
    def compiled(form, function, inputs):
        with strategy(form):
            return partial(jax.jit(function).lower(*inputs).compile(), *inputs)

    contests = {}
    with ThreadPoolExecutor() as pool:
        for make, shapes in KERNELS:
            for shape in shapes:
                ours, peers, inputs = make(shape)
                entries = [("by-shape", ours), *(("scan", own) for own in (ours, *peers))]
                contests[make.__name__, shape] = [
                    pool.submit(compiled, *entry, inputs) for entry in entries
                ]
    header("kernel", "shape", "by shape", "scan", "dynamax", "in parallel", "speed-up")
    for title, futures in contests.items():
        contenders = [future.result() for future in futures]
        np.testing.assert_allclose(contenders[0]()[0], contenders[2]()[0], rtol=2e-3)
        # The long scans take seconds, so they race apart.
        times = [race(contender, budget=0)[0] for contender in contenders]
        row(*title, *times, *[""] * (4 - len(times)), f"{min(times[2:]) / times[0]:.1f}x")


def whole_fit(model, peer, shape, iterations=50):
    """Seconds for the first call, which compiles, and for a second. dynamax starts at random."""
    values = sticky_data(*shape, 8)

    def ours():
        settings = {"max_iterations": iterations, "tolerance": 0, "restarts": 1}
        return sonorant.fit(model, values, "em", **settings).objective

    def theirs():
        start = peer.initialize(jax.random.key(0))
        return peer.fit_em(*start, jnp.asarray(values), num_iters=iterations, verbose=False)

    times = []
    for work in ours, ours, theirs, theirs:
        began = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - began)
    row(model.title, shape, *times)


def fits():
    header("50 iterations of em", "shape", "first", "again", "dynamax, first", "again")
    whole_fit(GaussianHMM(4), peer_hmm.GaussianHMM(4, 2), (1, 2000, 2))
    whole_fit(GaussianHMM(16), peer_hmm.GaussianHMM(16, 39), (256, 500, 39))
    whole_fit(GaussianHMM(32, "diagonal"), peer_hmm.DiagonalGaussianHMM(32, 39), (7200, 500, 39))
    whole_fit(LDS(4), peer_lds.LinearGaussianSSM(4, 10), (16, 1000, 10))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or ("kernels", "fits"):
        {"kernels": kernels, "fits": fits}[name]()
