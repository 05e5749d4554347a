"""How often the default 90% interval holds an autoregression's coefficient, on 150 frames."""

import numpy as np
from common import header, row
from scipy.signal import lfilter

import sonorant
from sonorant.models import GaussianHMM

FRAMES, REPLICATES = 150, 1000


def covers(coefficient, rng):
    series = lfilter([1], [1, -coefficient], rng.normal(size=FRAMES + 200))[-FRAMES:]
    draws = sonorant.fit(GaussianHMM(1, "ar"), series).draws()["coefficients"]
    low, high = np.quantile(draws, [0.05, 0.95])
    return low < coefficient < high


if __name__ == "__main__":
    rng, values = np.random.default_rng(1), (-0.7, -0.3, 0, 0.5, 0.8, 0.9, 0.95)
    header("coefficient", *values)
    row("covered", *(f"{np.mean([covers(v, rng) for _ in range(REPLICATES)]):.1%}" for v in values))
