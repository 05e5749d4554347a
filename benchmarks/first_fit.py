"""The first fits of a session, as whole processes with an empty cache and then again."""

import sys

import numpy as np

SIZES = range(2, 9)


def frames(count=1000, features=2):
    rng = np.random.default_rng(0)
    means = 2 * rng.normal(size=(4, features))
    return means[np.repeat(rng.integers(4, size=count // 10), 10)] + rng.normal(
        size=(count, features)
    )


def hmmlearn():
    from hmmlearn.hmm import GaussianHMM

    data = frames()
    for size in SIZES:
        # It stops at the gain that ours does by default.
        fits = [
            GaussianHMM(size, "full", n_iter=1000, tol=0.01, random_state=seed) for seed in range(4)
        ]
        max(fit.fit(data).score(data) for fit in fits)


def ours(job):
    import sonorant
    from sonorant.models import LDS, GaussianHMM, SwitchingLDS

    if job in ("em", "vi"):
        for size in SIZES:
            sonorant.fit(GaussianHMM(size), frames(), job).score()
    elif job in ("gibbs", "nuts"):
        sonorant.fit(GaussianHMM(4), frames(), job, draws=250)
    else:
        sonorant.fit(LDS(2) if job == "lds" else SwitchingLDS(2, 2), frames(400, 4))


if __name__ == "__main__" and sys.argv[1:2] == ["--run"]:
    hmmlearn() if sys.argv[2] == "hmmlearn" else ours(sys.argv[2])
elif __name__ == "__main__":
    from common import cold_and_warm, header, row

    header("work", "empty cache, s", "warm cache, s")
    for job in sys.argv[1:] or ("hmmlearn", "em", "vi", "gibbs", "nuts", "lds", "slds"):
        row(job, *(usage.seconds for usage in cold_and_warm(__file__, "--run", job)))
