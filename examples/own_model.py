"""Speech and silence with heavy tails: a NumPyro program on `HiddenMarkov`.

Usage: python own_model.py RECORDING
"""

import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import sonorant
from sonorant.distributions import HiddenMarkov

energy = sonorant.load(sys.argv[1], columns="energy")[0][:, 0]


def program() -> None:
    transition = numpyro.sample("transition", dist.Dirichlet(1 + 20 * np.eye(2)).to_event(1))
    levels = numpyro.sample("levels", dist.Normal(np.quantile(energy, [0.1, 0.7]), 1).to_event(1))
    scales = numpyro.sample("scales", dist.HalfNormal(np.full(2, 2.0)).to_event(1))
    chain = HiddenMarkov(np.ones(2) / 2, transition, dist.StudentT(4, levels, scales), len(energy))
    numpyro.sample("energy", chain, obs=energy)
    numpyro.deterministic("speech", chain.marginals(energy)[:, 1])


kernel = numpyro.infer.NUTS(program, init_strategy=numpyro.infer.init_to_median)
sampler = numpyro.infer.MCMC(kernel, num_warmup=200, num_samples=200, progress_bar=False)
sampler.run(jax.random.key(0))
speech = np.flatnonzero(sampler.get_samples()["speech"].mean(0) > 0.5)
print(f"Speech runs from {speech[0] / 100:.2f} s to {speech[-1] / 100:.2f} s")
