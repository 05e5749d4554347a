"""A six-state stick-breaking HMM on 100 frames: our samplers beside a plain NumPyro program.

Effective size is the least over the three real states' means. The plain program's labels are
aligned too, so it is not charged for switching them. Times include compiling.
"""

import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import header, row
from numpyro.contrib.control_flow import scan
from numpyro.contrib.funsor import config_enumerate
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from scipy.optimize import linear_sum_assignment

import sonorant
from sonorant.models import StickBreakingHMM

MEANS, STATES = np.array([[-4.0, 0], [0, 4], [4, 0]]), 6
FRAMES = np.random.default_rng(0).normal(MEANS[np.arange(100) // 25 % 3])


@config_enumerate
def plain():
    fractions = numpyro.sample("fractions", dist.Beta(jnp.ones(STATES - 1), 1).to_event(1))
    weights = jnp.append(fractions, 1) * jnp.append(1, jnp.cumprod(1 - fractions))
    rows = dist.Dirichlet(2 * weights + 10 * jnp.eye(STATES)).to_event(1)
    transition = jnp.vstack([numpyro.sample("transition", rows), weights])
    means = numpyro.sample("means", dist.Normal(jnp.zeros((STATES, 2)), 5).to_event(2))

    def step(state, frame):
        state = numpyro.sample("state", dist.Categorical(transition[state]))
        numpyro.sample("frame", dist.Normal(means[state], 1).to_event(1), obs=frame)
        return state, None

    scan(step, STATES, jnp.asarray(FRAMES))


def plain_draws():
    kernel = numpyro.infer.NUTS(plain, max_tree_depth=7)
    sampler = numpyro.infer.MCMC(
        kernel, num_warmup=150, num_samples=150, num_chains=2, progress_bar=False
    )
    sampler.run(jax.random.key(0))
    means = np.asarray(sampler.get_samples(group_by_chain=True)["means"])
    order = [
        linear_sum_assignment(((MEANS[:, None] - one) ** 2).sum(-1))[1]
        for one in means.reshape(-1, STATES, 2)
    ]
    return np.take_along_axis(means, np.reshape(order, (2, -1, 3, 1)), 2)


def our_draws(method, **settings):
    fit = sonorant.fit(StickBreakingHMM(STATES, "diagonal"), FRAMES, method, **settings)
    return fit.draws()["means"][:, :, np.argsort(-fit.occupancy)[:3]]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    samplers = {
        "plain NumPyro, 2 x 150 draws": plain_draws,
        "gibbs, 4 x 250": lambda: our_draws("gibbs", draws=250),
        "gibbs, 4 x 1000": lambda: our_draws("gibbs", draws=1000),
        "nuts, 4 x 250": lambda: our_draws("nuts", draws=250),
    }
    header("sampler", "largest R-hat", "effective draws", "seconds", "per second")
    for name, sample in samplers.items():
        jax.clear_caches()
        began = time.perf_counter()
        draws = sample()
        seconds, effective = time.perf_counter() - began, float(effective_sample_size(draws).min())
        row(name, float(split_gelman_rubin(draws).max()), effective, seconds, effective / seconds)
