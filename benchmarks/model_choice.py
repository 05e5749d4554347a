"""Does `compare` put the family that made the data first? 20 seeds for each family."""

import warnings
from collections import Counter

import numpy as np
from common import header, row

import sonorant
from sonorant.models import LDS, GaussianHMM, SwitchingLDS

MODELS = {"HMM": GaussianHMM(2), "LDS": LDS(2), "switching LDS": SwitchingLDS(2, 2)}


def simulate(family, seed, sequences=10, frames=60):
    """Four channels read two numbers, which jump, turn steadily, or turn at one of two speeds."""
    rng = np.random.default_rng(seed)
    regimes = (
        rng.integers(2, size=(sequences, 1)) + (rng.random((sequences, frames)) < 0.05).cumsum(1)
    ) % 2
    states = rng.normal(size=(sequences, frames)) + 1j * rng.normal(size=(sequences, frames))
    if family == "HMM":
        states = 0.5 * states + np.exp(2j * np.pi * rng.random()) * (2 * regimes - 1)
    else:
        turns = 0.95 * np.exp(1j * np.array([1, -1]) * rng.uniform(0.1, 0.6, 2))
        for t in range(1, frames):
            now = turns[regimes[:, t] * (family != "LDS")]
            states[:, t] = now * states[:, t - 1] + 0.3 * states[:, t]
    return rng.normal(np.stack([states.real, states.imag], -1) @ rng.normal(size=(2, 4)), 0.3)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    header("made by", *(f"{name} first" for name in MODELS))
    for family in MODELS:
        winners = Counter()
        for seed in range(20):
            data = simulate(family, seed)
            fits = {name: sonorant.fit(model, data, seed=seed) for name, model in MODELS.items()}
            winners[sonorant.compare(fits)[0].run] += 1
        row(family, *(winners[name] for name in MODELS))
