"""Whole EM iterations, ragged data, NUTS gradients and memory, beside the peers."""

import resource
import subprocess
import sys
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import corpus, header, race, row
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import initialize_model

import sonorant
from sonorant.distributions import HiddenMarkov
from sonorant.kernels import hmm_posterior
from sonorant.models import GaussianHMM


def sticky_data(sequences, frames, features, states):
    rng = np.random.default_rng(0)
    labels = rng.integers(states, size=(sequences, frames // 10)).repeat(10, 1)
    means = 0.6 * rng.normal(size=(states, features))
    return rng.normal(means[labels]).astype(np.float32)


def sonorant_em(model, data, iterations):
    settings = {"max_iterations": iterations, "tolerance": 0, "restarts": 1}
    return lambda: sonorant.fit(model, data, "em", **settings).objective


def em_iteration(shape, covariance):
    """Ours is the difference between two whole fits, so that starting up cancels."""
    from dynamax import hidden_markov_model as peer
    from hmmlearn import hmm

    sequences, frames, features, states = shape
    data, model = sticky_data(*shape), GaussianHMM(states, covariance)
    kind = peer.DiagonalGaussianHMM if covariance == "diagonal" else peer.GaussianHMM
    other = kind(states, features)
    parameters, properties = other.initialize(jax.random.key(0))
    memory, on_device = other.initialize_m_step_state(parameters, properties), jnp.asarray(data)

    @jax.jit
    def dynamax_step(parameters, data):
        statistics, values = jax.vmap(lambda one: other.e_step(parameters, one))(data)
        return other.m_step(parameters, properties, statistics, memory)[0], values

    flat, lengths = data.reshape(-1, features).astype(float), [frames] * sequences
    learner = hmm.GaussianHMM(states, covariance[:4], n_iter=1, implementation="scaling")
    learner.fit(flat, lengths).init_params = ""
    short, long, *peers = race(
        sonorant_em(model, data, 2),
        sonorant_em(model, data, 42),
        lambda: dynamax_step(parameters, on_device),
        lambda: learner.fit(flat, lengths).n_iter,
        budget=12,
    )
    ours = (long - short) / 40
    ratios = (f"{time / ours:.1f}x" for time in peers)
    row(", ".join(map(str, shape)), covariance, ours, *peers, *ratios)


def ragged():
    data = sonorant.load(corpus("fsdd") / "recordings")
    frames = np.concatenate(data.sequences)
    length = round(data.lengths.mean())
    equal = frames[: len(frames) // length * length].reshape(-1, length, data.num_features)
    model = GaussianHMM(32, "diagonal")
    times = race(*(sonorant_em(model, d, n) for d in (data, equal) for n in (2, 42)), budget=20)
    uneven, even = (times[1] - times[0]) / 40, (times[3] - times[2]) / 40
    row(uneven, even, f"{uneven / even:.2f}x")


def nuts_gradient(states, frames=2000):
    from numpyro.contrib.funsor import config_enumerate

    values = sticky_data(1, frames, 1, states)[0, :, 0]

    def parameters():
        transition = numpyro.sample("A", dist.Dirichlet(jnp.ones((states, states))).to_event(1))
        return transition, numpyro.sample("means", dist.Normal(jnp.zeros(states), 5).to_event(1))

    def ours():
        transition, means = parameters()
        chain = HiddenMarkov(transition[0], transition, dist.Normal(means, 1), frames)
        numpyro.sample("y", chain, obs=values)

    @config_enumerate
    def enumerated():
        transition, means = parameters()

        def step(state, value):
            state = numpyro.sample("z", dist.Categorical(transition[state]))
            numpyro.sample("y", dist.Normal(means[state], 1), obs=value)
            return state, None

        scan(step, 0, jnp.asarray(values))

    found = [initialize_model(jax.random.key(0), program) for program in (ours, enumerated)]
    point = found[0].param_info.z
    first, second = (jax.jit(jax.value_and_grad(info.potential_fn)) for info in found)
    np.testing.assert_allclose(first(point)[0], second(point)[0], rtol=1e-4)

    @partial(jax.jit, static_argnums=0)
    def descend(gradient, point):
        """Fifty gradients in one compiled loop, as in a NUTS trajectory."""

        def step(_, point):
            return jax.tree.map(lambda x, g: x - 1e-4 * g, point, gradient(point)[1])

        return jax.lax.fori_loop(0, 50, step, point)

    times = np.array(race(lambda: descend(first, point), lambda: descend(second, point))) / 50
    row(states, *times, f"{times[1] / times[0]:.1f}x")


def peak_memory(job):
    """Runs in a process of its own."""
    if job == "hmm_posterior":
        scores = jax.random.normal(jax.random.key(0), (1_000_000, 32))
        jax.block_until_ready(hmm_posterior(jnp.zeros(32), jnp.zeros((32, 32)), scores))
    else:
        sonorant_em(GaussianHMM(32, "diagonal"), sticky_data(1, 1_000_000, 8, 32), 2)()
    row(job, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if len(sys.argv) > 1:
        sys.exit(peak_memory(sys.argv[1]))
    header("a million frames, 32 states", "peak GB")
    for job in ("hmm_posterior", "fit"):
        subprocess.run([sys.executable, __file__, job], check=True)
    shape_names = "sequences, frames, features, states"
    header(shape_names, "emission", "sonorant", "dynamax", "hmmlearn", "vs dynamax", "vs hmmlearn")
    for shape in [(200, 300, 39, 32), (30, 2000, 12, 10)]:
        for covariance in ("diagonal", "full"):
            em_iteration(shape, covariance)
    header("states", "sonorant", "NumPyro scan", "speed-up")
    for states in (8, 20):
        nuts_gradient(states)
    header("ragged fsdd", "equal lengths", "ratio")
    ragged()
