"""Effective draws a second beside Stan's `hmm_marginal`. It needs CMDSTAN to name an installation.

Ours is a whole process, with its imports, compiling and search for a start. Stan's compiling is
left out, and it starts at the truth. Effective size is the least over means and transitions.
"""

import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from numpyro.diagnostics import effective_sample_size

import sonorant

CHAINS, WARMUP, DRAWS = 4, 300, 250


def simulated(frames, features, states):
    rng = np.random.default_rng(0)
    transition = 0.9 * np.eye(states) + 0.1 / states
    means, path = 1.5 * rng.normal(size=(states, features)), [0]
    for _ in range(frames - 1):
        path.append(rng.choice(states, p=transition[path[-1]]))
    return rng.normal(means[path]), {"means": means, "transition": transition}


def least_effective(draws):
    return min(float(effective_sample_size(draws[n]).min()) for n in ("means", "transition"))


def stan(program, shape):
    (frames, features, states), (values, truth) = shape, simulated(*shape)
    data = {"frames": frames, "features": features, "states": states, "values": values.T}
    start = truth | {"scales": np.ones((states, features)), "initial": np.ones(states) / states}
    settings = {"iter_warmup": WARMUP, "iter_sampling": DRAWS, "show_progress": False}
    began = time.perf_counter()
    fit = program.sample(
        data, chains=CHAINS, parallel_chains=os.cpu_count(), seed=1, inits=start, **settings
    )
    seconds = time.perf_counter() - began
    draws = {n: fit.stan_variable(n).reshape(CHAINS, DRAWS, -1) for n in truth}
    return least_effective(draws), seconds


def ours(method, result, *shape):
    frames, features, states = map(int, shape)
    values = simulated(frames, features, states)[0]
    model = sonorant.models.GaussianHMM(states, "diagonal")
    draws = sonorant.fit(model, values, method, chains=CHAINS, draws=DRAWS).draws()
    Path(result).write_text(str(least_effective(draws)))


def main(folder):
    from cmdstanpy import CmdStanModel
    from common import cold_and_warm, header, row

    source = folder / "hmm.stan"
    source.write_text(Path(__file__).with_name("hmm.stan").read_text())
    program = CmdStanModel(stan_file=source, stanc_options={"O1": True})
    header("frames, features, states", "sampler", "effective", "seconds", "a second", "warm cache")
    for shape in (2000, 4, 3), (5000, 2, 5):
        effective, seconds = stan(program, shape)
        row(shape, "Stan", effective, seconds, effective / seconds, "")
        for method in "nuts", "gibbs":
            cold, warm = cold_and_warm(__file__, method, folder / "result", *shape)
            effective = float((folder / "result").read_text())
            rates = effective / cold.seconds, effective / warm.seconds
            row(shape, method, effective, cold.seconds, *rates)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if len(sys.argv) > 1:
        ours(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
