"""Residuals, the online filter, effects of covariates, and information criteria."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import special, stats

import sonorant
from sonorant import plots
from sonorant.models import HMM

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning"),
]
FRAMES = np.random.default_rng(0).normal(3 * np.repeat(np.arange(20) % 2, 10))
FRAMES[33] = np.nan


@pytest.fixture(scope="module")
def fit(quick_compile):
    return sonorant.fit(HMM(2, "diagonal"), FRAMES, "em")


@pytest.mark.extended
def test_residuals_are_the_normal_scores_of_each_forecast(fit):
    found = fit.parameters
    ahead = np.vstack([found["initial"], fit.filtered()[0][:-1] @ found["transition"]])
    below = stats.norm.cdf(FRAMES[:, None], found["means"].T, found["variances"].T ** 0.5)
    assert_allclose(stats.norm.cdf(fit.residuals()[0][:, 0]), (ahead * below).sum(1), atol=0.045)
    plots.residual_quantiles(axes := Figure().subplots(), fit)
    assert len(axes.lines[0].get_ydata()) == 199


def test_the_online_filter_follows_the_whole_one(fit):
    online = fit.online()
    with pytest.raises(ValueError, match="must have 1 values, not 2"):
        online.update([1, 2])
    assert_allclose([online.update(frame) for frame in FRAMES[:40]], fit.filtered()[0][:40])


def test_criteria_count_each_free_parameter(fit):
    criteria = fit.information_criteria()
    assert criteria["parameters"] == 1 + 2 + 4
    assert_allclose(criteria["bic"], 7 * np.log(199) - 2 * fit.score().sum())


@pytest.mark.extended
def test_an_effects_band_holds_the_true_curve():
    rng = np.random.default_rng(0)
    heat, states = rng.uniform(10, 30, 1000), [0]
    for own in heat[1:]:
        states.append(states[-1] ^ (rng.random() < special.expit(-2 + 0.2 * (own - 20))))
    table = pd.DataFrame({"level": rng.normal(8 * np.array(states) + 0.1 * heat), "heat": heat})
    model = HMM(2, emission_inputs="heat", transition_inputs="heat")
    fit = sonorant.fit(model, table, "gibbs", chains=1, warmup=50, draws=300, restarts=1)
    curves = dict(list(fit.effect("heat", 0.99).groupby("name")))
    low = fit.parameters["means"][:, 0].argmin()
    grid = curves["transition[0, 1]"].value.to_numpy()
    truths = {"transition[0, 1]": special.expit(0.2 * grid - 6), f"mean[{low}, level]": 0.1 * grid}
    for name, truth in truths.items():
        assert ((curves[name].low < truth) & (truth < curves[name].high)).mean() > 0.9
        assert (curves[name].high - curves[name].low).max() < 0.6
    plots.effect_curves(axes := Figure().subplots(), fit, "heat")
    assert len(axes.lines) == 2
