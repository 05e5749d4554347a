"""How often the stated number of states holds the truth, on simulated chains of 3 to 12 states.

Means are uniform in a plane, at least three deviations apart. There are 600 frames.
"""

import sys
import warnings

import numpy as np
from common import header, row

import sonorant
from sonorant.models import StickBreakingHMM, StickyHDPHMM

FRAMES = 600


def simulate(rng, count):
    means = np.zeros((1, 2))
    while len(means) < count:
        mean = rng.uniform(-1, 1, 2) * 3 * np.sqrt(count)
        if np.linalg.norm(means - mean, axis=1).min() > 3:
            means = np.vstack([means, mean])
    moves = 0.8 * np.eye(count) + 0.2 * rng.dirichlet(np.full(count, 2.0), count)
    states = [0]
    while len(states) < FRAMES:
        states.append(rng.choice(count, p=moves[states[-1]]))
    return rng.normal(means[states]), (np.bincount(states) > 0.01 * FRAMES).sum()


def main(runs):
    header(
        "model",
        "runs",
        "with a posterior",
        "of which hold the truth",
        "all that hold it",
        "mean width",
    )
    for model in StickBreakingHMM(), StickyHDPHMM():
        results = []
        for seed in range(runs):
            frames, truth = simulate(np.random.default_rng(seed), 3 + seed % 10)
            count = sonorant.fit(model, frames, "gibbs", seed, chains=2, draws=500).state_count
            print(f"{truth}: {count}", file=sys.stderr)
            results.append(
                (
                    bool(count.probabilities),
                    count.low <= truth <= count.high,
                    count.high - count.low + 1,
                )
            )
        agreed, holds, widths = np.array(results).T
        row(model.title, runs, agreed.sum(), (agreed & holds).sum(), holds.sum(), widths.mean())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
