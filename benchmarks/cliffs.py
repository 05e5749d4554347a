"""Inputs that take the kernels off their usual path, in milliseconds."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from common import header, race, row
from dynamax import hidden_markov_model as peer
from hmm_kernel import draw_chain, dynamax

import sonorant
from sonorant.kernels import hmm_log_likelihood, hmm_posterior
from sonorant.models import GaussianHMM


def per_frame(rows, frames, states):
    """The likelihood's gradient in all of its inputs. Each side gets them in the form it takes."""
    rng = np.random.default_rng(0)
    matrices = jnp.asarray(rng.dirichlet(np.ones(states), (rows, frames, states)), jnp.float32)
    initial, scores = (
        jnp.full(states, 1 / states),
        jnp.asarray(2 * rng.normal(size=(rows, frames, states)), jnp.float32),
    )

    def theirs(matrices, scores):
        return jax.vmap(peer.hmm_filter, (None, 0, 0))(
            initial, matrices, scores
        ).marginal_loglik.sum()

    def ours(logs, scores):
        return hmm_log_likelihood(jnp.log(initial), logs, scores).sum()

    ours, theirs = (jax.jit(jax.value_and_grad(own, (0, 1))) for own in (ours, theirs))
    logs, leaving = jnp.log(matrices), matrices[:, 1:]
    np.testing.assert_allclose(ours(logs, scores)[1][1], theirs(leaving, scores)[1][1], atol=1e-3)
    times = race(lambda: ours(logs, scores), lambda: theirs(leaving, scores), rounds=15)
    row(
        f"a matrix per frame, with gradients: {rows}, {frames}, {states}",
        *times,
        times[1] / times[0],
    )


def sharp_rows(count, shape=(64, 300, 120)):
    """A left-to-right chain, with some rows' scores so sharp that they need log space."""
    _, _, (_, _, scores), _ = draw_chain(shape)
    unit = np.eye(shape[2], dtype=np.float32)
    transition = jnp.asarray((unit + np.roll(unit, 1, 1)) / 2)
    plain = transition[0], transition, scores.at[:count].multiply(40)
    logs = jnp.log(plain[0]), jnp.log(plain[1]), plain[2]
    times = race(lambda: hmm_posterior(*logs), lambda: dynamax(*plain))
    row(f"a sparse chain, {shape}, with {count} sharp rows", *times, times[1] / times[0])


def long_memory(shape):
    """A sticky chain whose frames say little, so that blocks of a long row do not soon agree."""
    _, _, (_, _, scores), _ = draw_chain(shape)
    transition = jnp.asarray(0.9999 * np.eye(shape[2]) + 1e-4 / shape[2], jnp.float32)
    plain = transition[0], transition, scores / 40
    logs = jnp.log(plain[0]), jnp.log(plain[1]), plain[2]
    times = race(lambda: hmm_posterior(*logs), lambda: dynamax(*plain))
    row(f"a long memory, {shape}", *times, times[1] / times[0])


def gaps():
    """Ten iterations with one channel missing in half of the frames, and then 30 more in 2%."""
    frames = np.random.default_rng(0).normal(size=(10_000, 39))
    frames[::2, 0] = np.nan
    wider = frames.copy()
    wider[::50, 1:31] = np.nan

    def fit(data):
        sonorant.fit(GaussianHMM(8), data, "em", max_iterations=10, tolerance=0, restarts=1)

    times = race(lambda: fit(frames), lambda: fit(wider), rounds=3)
    print(f"Narrow gaps take {times[0]:.0f} ms, and with a few wide ones {times[1]:.0f} ms")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    header("input", "sonorant", "dynamax", "speed-up")
    for shape in ((1, 20000, 3), (50, 1000, 4), (20, 1000, 10), (200, 200, 2), (4, 3000, 6)):
        per_frame(*shape)
    for count in (0, 1, 8):
        sharp_rows(count)
    for shape in (1, 50000, 4), (3, 2000, 64):
        long_memory(shape)
    gaps()
