"""The switching LDS on 10 sequences of 300 frames: 5 regimes, a state of 4, 12 channels."""

import time
import warnings

import numpy as np
from common import hamming, header, race, row

import sonorant
from sonorant.models import SwitchingLDS


def simulate(seed, sequences=10, frames=300, regimes=5, size=4, observed=12):
    """Regimes last 20 frames on average. Each turns the state its own way, about its own point."""
    rng = np.random.default_rng(seed)
    skew = rng.normal(size=(regimes, size, size)) * 0.1
    skew = skew - skew.mT
    dynamics = 0.95 * np.linalg.solve(np.eye(size) - skew, np.eye(size) + skew)
    biases, emission = 0.3 * rng.normal(size=(regimes, size)), rng.normal(size=(observed, size))
    switches = (rng.random((sequences, frames)) < 0.05) * rng.integers(
        1, regimes, (sequences, frames)
    )
    labels = (rng.integers(regimes, size=(sequences, 1)) + switches.cumsum(1)) % regimes
    states = rng.normal(size=(sequences, frames, size))
    for t, now in enumerate(labels.T[1:], 1):
        states[:, t] = np.matvec(dynamics[now], states[:, t - 1]) + biases[now] + 0.1 * states[:, t]
    return rng.normal(states @ emission.T, 0.1), labels


def fixed_run(model, data, iterations):
    settings = {"max_iterations": iterations, "tolerance": 0, "restarts": 1}
    return lambda: sonorant.fit(model, data, **settings).objective


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    model = SwitchingLDS(5, 4)
    header("seed", "frames right, %", "whole fit, s")
    for seed in range(10):
        data, labels = simulate(seed)
        began = time.perf_counter()
        fit = sonorant.fit(model, data, seed=seed)
        seconds = time.perf_counter() - began
        row(seed, f"{100 * (1 - hamming(fit.states(), labels)):.2f}", seconds)
    short, long = race(fixed_run(model, data, 10), fixed_run(model, data, 210))
    print(f"\nOne variational iteration: {(long - short) / 200:.2f} ms")
