"""Calibration of the models for time-series studies, and how often a table's intervals cover.

Pass the number of replicates.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from common import header, row

import sonorant
from sonorant.inference import calibrate, calibrate_like
from sonorant.models import HMM, SwitchingLDS

BRIEF = {"chains": 1, "warmup": 100, "draws": 150, "restarts": 1}
MIXED = HMM(
    2,
    {"calls": "poisson", "seen": "bernoulli"},
    emission_inputs="heat",
    random_effects="calls.rates",
)


def design(rng, subjects=3, frames=10):
    size = subjects * frames
    columns = {"calls": rng.poisson(3, size), "seen": rng.integers(2, size=size)}
    others = {"heat": rng.normal(size=size), "subject": np.repeat(list("abc"), frames)}
    return pd.DataFrame(columns | others)


def report(title, result):
    coverage = ", ".join(f"{100 * share:.0f}" for share in result.coverage())
    row(title, f"{result.p_value:.2g}", coverage)


def table_coverage(replicates, frames=200):
    """Two states whose means are only two deviations apart, which mean field finds hardest."""
    rng, held = np.random.default_rng(0), []
    for _ in range(replicates):
        fit = sonorant.fit(
            HMM(2, "diagonal"), rng.normal(2 * (np.cumsum(rng.random(frames) < 0.1) % 2))
        )
        high, table = fit.parameters["means"].argmax(), fit.table().set_index("name")
        truths = {f"means[{high}, feature 0]": 2, f"variances[{high}, feature 0]": 1}
        truths[f"transition[{high}, {high}]"] = 0.9
        draws = fit.draws()
        own = (
            draws["means"][..., high, 0],
            draws["variances"][..., high, 0],
            draws["transition"][..., high, high],
        )
        plain = [np.quantile(values, [0.05, 0.95]) for values in own]
        shown = table.loc[list(truths), ["low", "high"]].to_numpy()
        held.append(
            [
                [low <= t <= up for (low, up), t in zip(ends, truths.values(), strict=True)]
                for ends in (shown, plain)
            ]
        )
    return 100 * np.mean(held, 0)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    replicates = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    header("90% intervals after vi cover, %", "a mean", "a variance", "a move")
    for title, shares in zip(("table", "mean field"), table_coverage(replicates), strict=True):
        row(title, *shares)
    header("model, by gibbs", "p of uniform ranks", "90% intervals cover, %")
    recurrent = SwitchingLDS(2, 1, transitions="recurrent")
    report(
        "recurrent SLDS", calibrate(recurrent, 2, [8, 8], "gibbs", replicates, limit=10, **BRIEF)
    )
    data = design(np.random.default_rng(0))
    report("mixed HMM", calibrate_like(MIXED, data, "gibbs", replicates, limit=200, **BRIEF))
