"""Priors by name, fixed and shared values, random effects, and an LDS's covariates."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats
from typer.testing import CliRunner

import sonorant
from sonorant.cli import app
from sonorant.inference.part import from_spec, to_spec
from sonorant.models import HMM, LDS

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning"),
]
STATES = np.repeat(np.arange(10) % 2, 15)


@pytest.mark.extended
def test_a_stated_prior_and_a_fixed_variance_give_the_textbook_mean(tmp_path):
    values = np.random.default_rng(0).normal(130, 10, 12)
    pd.DataFrame({"pulse": values}).to_csv(tmp_path / "pulse.csv", index=False)
    stated = ["--prior", "means=Normal(100, scale=4)", "--prior", "variances=100"]
    options = ["--states", "1", "--method", "em", "--restarts", "1", "--out", tmp_path / "run"]
    command = map(str, ["fit", "hmm", tmp_path / "pulse.csv", *stated, *options])
    assert not CliRunner().invoke(app, list(command)).exit_code
    fit = sonorant.load_fit(tmp_path / "run")
    mean = (100 / 16 + values.sum() / 100) / (1 / 16 + 12 / 100)
    assert_allclose(fit.parameters["means"], mean, rtol=1e-6)
    likelihood = stats.norm.logpdf(values, mean, 10).sum()
    assert_allclose(fit.information_criteria()["aic"], 2 - 2 * likelihood, rtol=1e-6)


@pytest.mark.parametrize(
    "prior",
    [
        dist.TruncatedNormal(1.0, 2.0, low=0.0),
        dist.MultivariateNormal(np.ones(2), precision_matrix=np.array([[2.0, 1], [1, 2]])),
        dist.Gamma(np.array([2.0, 3]), 0.5).to_event(1),
    ],
)
def test_a_prior_is_the_same_once_saved(prior):
    [(_, stated)] = from_spec(to_spec(HMM(2, priors={"means": prior}))).priors
    values = np.array([0.7, 2.1])
    assert_allclose(stated.built().log_prob(values).sum(), prior.log_prob(values).sum(), rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"priors": {"mean": 1}},
            "no parameter 'mean' to change; it has initial, transition, rates",
        ),
        ({"priors": {"rates": dist.Normal(5, 3)}}, "rates reaches beyond its range"),
        ({"priors": {"rates": [1, 2, 3]}}, r"rates has shape \(2, 1\)"),
        ({"priors": {"transition": [[0.5, 0.6], [0.5, 0.5]]}}, "transition reaches beyond"),
        ({"priors": ["rates=open('x')"]}, "is not like 'rates=Gamma"),
        ({"priors": ["rates=Gamma(-1, 1)"]}, "is not like 'rates=Gamma"),
        ({"priors": "rates=Normal(5, 3)"}, "rates reaches beyond its range"),
        ({"shared": "transition"}, "transition cannot be shared"),
    ],
)
def test_what_cannot_be_stated_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        sonorant.fit(HMM(2, "poisson", **settings), [np.arange(20.0), np.arange(30.0)])


@pytest.mark.extended
@pytest.mark.exhaustive
def test_a_shared_covariance_is_the_pooled_one():
    noise = np.random.default_rng(1).normal(size=(150, 2)) * (1 + STATES[:, None])
    frames = 30 * STATES[:, None] + noise @ [[1, 0.5], [0, 1]]
    fit = sonorant.fit(HMM(2, shared="covariances"), frames, "em", restarts=1)
    pooled = np.mean([np.cov(frames[state == STATES].T, bias=True) for state in (0, 1)], 0)
    assert_allclose(fit.parameters["covariances"], pooled, rtol=0.15)


@pytest.mark.extended
@pytest.mark.exhaustive
def test_subjects_get_their_own_rates_and_moves_and_a_new_one_their_spread(optimized):
    rng, leaving = np.random.default_rng(0), np.geomspace(0.03, 0.3, 8)
    rates = np.array([3, 25]) * np.exp(0.3 * rng.normal(size=(8, 2)))
    paths = [np.cumsum(rng.random(200) < chance) % 2 for chance in leaving]
    data = [rng.poisson(own[path]).astype(float) for own, path in zip(rates, paths, strict=True)]
    fit = sonorant.fit(
        HMM(2, "poisson", random_effects=["rates", "transition", "initial"]), data, restarts=1
    )
    found = fit.parameters
    order = found["rates"][:, 0].argsort()
    assert_allclose(found["rates_by_group"][order, 0, :8].T, rates, rtol=0.2)
    assert_allclose(found["rates_spread"][:, 0], 0.3, atol=0.15)
    moves = (found["transition_by_group"][0, 1] + found["transition_by_group"][1, 0])[:8] / 2
    assert_allclose(moves, leaving, atol=0.06)
    newcomer = fit.draws(400)["rates_by_group"][0, :, order[1], 0, 8]
    assert 0.2 < np.log(newcomer).std() < 0.55
    assert (fit.states(data[0] + 1)[0] == order[paths[0]]).mean() > 0.95


@pytest.mark.extended
def test_the_nile_is_a_local_level(corpora):
    level = {"dynamics": 1, "dynamics_bias": 0, "emission": 1, "emission_bias": 0}
    flows = pd.read_csv(corpora / "series/nile.csv").iloc[:, -1].to_numpy(float)
    found = sonorant.fit(LDS(1, priors=level), flows, "em", restarts=1).parameters
    assert_allclose(found["emission_variances"], 15_068, rtol=0.05)
    assert_allclose(found["dynamics_covariance"], 1485, rtol=0.15)


@pytest.mark.extended
def test_covariates_act_on_an_lds_in_their_own_row():
    rng, state = np.random.default_rng(2), np.zeros(300)
    dose, heat = rng.normal(size=(2, 300))
    for frame in range(1, 300):
        state[frame] = 0.8 * state[frame - 1] + dose[frame] + 0.3 * rng.normal()
    seen = rng.normal([state + 2 * heat, 5 - 2 * state], 0.3)
    table = pd.DataFrame({"a": seen[0], "b": seen[1], "dose": dose, "heat": heat})
    model = LDS(1, dynamics_inputs="dose", emission_inputs="heat")
    found = sonorant.fit(model, table, "em", restarts=2).parameters
    assert_allclose(found["dynamics"], 0.8, atol=0.03)
    assert_allclose(found["emission"] @ found["dynamics_slopes"], [[1], [-2]], atol=0.1)
    assert_allclose(found["emission_slopes"], [[2], [0]], atol=0.08)


@pytest.mark.extended
@pytest.mark.exhaustive
def test_subjects_get_their_own_symbols():
    rng, chances = np.random.default_rng(0), [[0.6, 0.3, 0.1], [0.3, 0.4, 0.3], [0.2, 0.2, 0.6]]
    data = [rng.choice(3, 400, p=own).astype(float) for own in chances]
    model = HMM(1, "categorical", random_effects="probabilities")
    found = sonorant.fit(model, data, "em", restarts=1).parameters["probabilities_by_group"]
    assert_allclose(found[0, :, :3].T, chances, atol=0.06)


@pytest.mark.extended
@pytest.mark.exhaustive
def test_subjects_get_their_own_dynamics():
    rng, memories = np.random.default_rng(0), np.array([0.2, 0.5, 0.7, 0.9])
    states = [signal.lfilter([1], [1, -own], rng.normal(size=400)) for own in memories]
    fixed = {"emission": 1, "emission_bias": 0, "dynamics_bias": 0, "emission_variances": 0.09}
    model = LDS(1, priors=fixed, random_effects="dynamics")
    fit = sonorant.fit(model, [rng.normal(own, 0.3) for own in states], "em", restarts=1)
    assert_allclose(fit.parameters["dynamics_by_group"][0, 0, :4], memories, atol=0.1)
    newcomer = signal.lfilter([1], [1, -0.85], rng.normal(size=400))
    newcomer[-1] = 5
    assert_allclose(fit.forecast(newcomer)[0].mean, 0.85 * 5, rtol=0.12)


@pytest.mark.extended
def test_one_columns_parameter_is_stated_and_the_others_keep_their_updates():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"calls": rng.poisson(2 + 9 * STATES), "level": rng.normal(5 * STATES)})
    model = HMM(2, {"calls": "poisson", "level": "gaussian"}, priors={"calls.rates": [2, 11]})
    fit = sonorant.fit(model, table, "em", restarts=4)
    assert {site.update for site in fit.program.structure.sites} == {"conjugate"}
    assert_allclose(fit.parameters["level.means"][:, 0], [0, 5], atol=0.3)
