"""A fit says that it has converged only if ArviZ would agree."""

import json

import arviz
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import base_data
from scipy.signal import lfilter

import sonorant
from sonorant import SonorantWarning
from sonorant.distributions.emissions import FullGaussian
from sonorant.inference.drivers.convergence import effective_draws, r_hat
from sonorant.models import LDS, Gaussian, GaussianHMM, StickBreakingHMM

FRAMES = base_data()[0]
PARAMETERS = ["initial", "transition", "means", "covariances"]
pytestmark = pytest.mark.usefixtures("quick_compile")


def overlapping(seed=0):
    """States so close that Gibbs needs more than its first draws."""
    return np.random.default_rng(seed).normal(1.3 * (np.arange(300) // 10 % 2))


@pytest.mark.extended
def test_chains_run_until_arviz_agrees():
    fit = sonorant.fit(GaussianHMM(2), overlapping(), "gibbs", thin=2)
    posterior = arviz.from_dict({"posterior": fit.draws()})
    assert fit.converged and fit.diagnostics["draws"] == fit.trace.shape[1] > 250
    for name in PARAMETERS:
        assert arviz.rhat(posterior)[name].max() <= fit.diagnostics["r_hat"] <= 1.01
        assert arviz.ess(posterior)[name].min() >= fit.diagnostics["effective_draws"] >= 400


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"draws": 30}, "in 30 draws"),
        ({"max_draws": 50}, "in 50 draws"),
        ({"chains": 1}, "one chain"),
    ],
)
@pytest.mark.extended
def test_too_little_sampling_is_not_convergence(settings, cause):
    with pytest.warns(SonorantWarning, match=f"gibbs did not converge.*{cause}"):
        fit = sonorant.fit(GaussianHMM(2), overlapping(), "gibbs", thin=2, **settings)
    assert not fit.converged
    json.dumps(fit.summary(), allow_nan=False)


@pytest.mark.extended
def test_modes_of_equal_mass_are_found_and_reported():
    # Two states for three levels may join the middle one to either side, as the data is symmetric.
    half = np.random.default_rng(0).normal(8.0 * (np.arange(150) // 25 % 3 - 1))
    with pytest.warns(SonorantWarning, match="2 modes of comparable mass"):
        fit = sonorant.fit(GaussianHMM(2), [half, -half], "gibbs", max_draws=250)
    assert not fit.converged and fit.diagnostics["r_hat"] > 1.5


@pytest.mark.extended
@pytest.mark.exhaustive
def test_a_start_at_a_worse_optimum_is_passed_over():
    # k-means often splits a common level here, and joins two rare ones.
    levels = np.repeat([0, 6, 12, 18, 24, 30, 36, 42], [100, 100, 100, 12, 12, 12, 12, 12])
    fit = sonorant.fit(GaussianHMM(8), np.random.default_rng(0).normal(levels), "gibbs", thin=1)
    assert fit.diagnostics["starts_passed_over"] > 0
    assert fit.converged and fit.states_used == 8


@pytest.mark.extended
@pytest.mark.exhaustive
def test_nuts_records_its_depth_limit():
    with pytest.warns(SonorantWarning) as notices:
        fit = sonorant.fit(
            GaussianHMM(2), overlapping(), "nuts", chains=1, warmup=20, draws=5, max_tree_depth=2
        )
    stats = fit.to_arviz().sample_stats
    assert not fit.converged and stats.tree_depth.max() == 2 and stats.reached_max_treedepth.any()
    assert any("reached max_tree_depth" in str(notice.message) for notice in notices)


def test_an_unfinished_search_is_not_convergence():
    with pytest.warns(SonorantWarning, match="the search for better states ran out"):
        assert not sonorant.fit(StickBreakingHMM(8), FRAMES, move_sweeps=1, restarts=1).converged


def test_an_objective_that_falls_is_reported(monkeypatch):
    def miscounted(self, batch, scores=FullGaussian.scores):
        # The values are right, but the gradient counts the squares twice.
        excess = (self.features - jax.lax.stop_gradient(self.features)) * np.diag(
            np.arange(self.features.shape[-1]) == 1
        )
        return scores(FullGaussian(self.features + excess), batch)

    monkeypatch.setattr(FullGaussian, "scores", miscounted)
    # No other test has this prior, so none shares the faulty compiled program.
    model = GaussianHMM(3, Gaussian("full", spread=0.201))
    with pytest.warns(SonorantWarning, match="the objective fell"):
        fit = sonorant.fit(model, overlapping(), "em", restarts=1)
    assert not fit.converged
    assert_allclose(fit.diagnostics["objective_fell"], -np.diff(fit.trace[0]).min())


@pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning")
@pytest.mark.extended
def test_what_a_linear_system_identifies_is_averaged():
    rng = np.random.default_rng(0)
    level = rng.normal(size=100).cumsum() + rng.normal(0, 2, 100)
    fit = sonorant.fit(LDS(1), level, "gibbs", draws=50, restarts=1)
    draws = fit.draws()
    for name in ("emission_variances", "dynamics"):
        assert_allclose(fit.parameters[name], draws[name].mean((0, 1)))
    assert fit.parameters["emission"] in draws["emission"]


@pytest.mark.parametrize("draws", [100, 251])
def test_diagnostics_are_those_of_arviz(draws):
    noise = np.random.default_rng(draws).normal(size=(4, draws))
    by_chain = np.arange(4)[:, None]
    kinds = {
        "sticky": lfilter([1], [1, -0.9], noise),
        "antithetic": lfilter([1], [1, 0.7], noise),
        "tied": lfilter([1], [1, -0.5], noise).round(),
        "shifted": noise + by_chain,
        "unequally wide": noise * 2**by_chain,
    }
    posterior = arviz.from_dict({"posterior": kinds})
    sizes = arviz.ess(posterior), arviz.ess(posterior, method="tail", prob=(0.05, 0.95))
    for name, values in kinds.items():
        least = min(values.size, *(float(own[name]) for own in sizes))
        assert effective_draws(values[..., None]) == pytest.approx(least, rel=0.03)
        expected = max(1, float(arviz.rhat(posterior)[name]))
        assert r_hat(values[..., None]) == pytest.approx(expected, rel=1e-6)
