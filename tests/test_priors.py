"""Default priors yield to data from outside them, and no Gaussian shrinks onto tied values."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import accuracy
from scipy.optimize import minimize_scalar
from scipy.signal import lfilter
from scipy.special import gammaln

import sonorant
from sonorant.distributions import HDPRows
from sonorant.distributions.sticky import StickyRows
from sonorant.inference.fitting import make_job
from sonorant.models import LDS, Autoregressive, GaussianHMM, StickBreakingHMM, StickyHDPHMM

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning"),
]


def autoregression(coefficients, frames, seed):
    noise = np.random.default_rng(seed).normal(size=frames + 200)
    return lfilter([1], [1, *-np.array(coefficients)], noise)[200:]


def intervals(model, data, level):
    draws = sonorant.fit(model, data, restarts=1).draws(400)["coefficients"][0, :, 0, 0]
    return np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], 0)


@pytest.mark.extended
def test_white_noise_has_no_autocorrelation():
    found = [intervals(GaussianHMM(1, "ar"), autoregression([0], 100, n), 0.95) for n in range(20)]
    assert sum(low.item() > 0 for low, _ in found) <= 2


@pytest.mark.parametrize("coefficients", [[-0.7], [0.5], [0.9], [1.9, -0.95], [-0.5, -0.8]])
@pytest.mark.extended
def test_intervals_cover_any_autoregression(coefficients):
    model = GaussianHMM(1, Autoregressive(len(coefficients)))
    found = (intervals(model, autoregression(coefficients, 150, seed), 0.9) for seed in range(60))
    assert np.mean([(low < coefficients) & (coefficients < high) for low, high in found]) > 0.8


def test_regimes_far_apart_lend_their_states_no_persistence():
    labels = np.arange(400) // 50 % 2
    fit = sonorant.fit(
        GaussianHMM(2, "ar"), 8 * labels + autoregression([-0.5], 400, 0), labels=labels
    )
    pairs = np.c_[fit.data[0][:-1], fit.data[0][1:]]
    slopes = [np.polyfit(*pairs[labels[1:] == state].T, 1)[0] for state in (0, 1)]
    assert_allclose(fit.parameters["coefficients"].ravel(), slopes, atol=0.05)


def test_a_linear_system_finds_negative_dynamics():
    fit = sonorant.fit(LDS(1), autoregression([-0.7], 300, 0))
    assert_allclose(fit.parameters["dynamics"], [[-0.7]], atol=0.1)


@pytest.mark.parametrize(
    ("model", "method"),
    [(StickyHDPHMM(6), "vi"), *((GaussianHMM(3, transitions="sticky"), m) for m in ("em", "vi"))],
    ids=["hdp", "sticky by em", "sticky by vi"],
)
@pytest.mark.parametrize("stay", [1, 40])
@pytest.mark.extended
def test_stickiness_is_learnt(model, method, stay):
    labels = np.arange(240) // stay % 3
    fit = sonorant.fit(model, np.random.default_rng(0).normal(6 * labels), method)
    used = np.unique(fit.states()[0])
    assert fit.converged and accuracy(fit.states(), labels) > 0.99
    assert_allclose(fit.parameters["transition"][used, used], 1 - 1 / stay, atol=0.04)


def test_the_best_stickiness_is_that_of_a_search(x64):
    counts = np.array([[900.0, 3, 0], [2, 400, 6], [0, 0, 0]])

    def loss(log):
        prior = 1 + np.exp(log) * np.eye(3)
        rows = gammaln(prior + counts).sum(1) - gammaln((prior + counts).sum(1))
        rows -= gammaln(prior).sum(1) - gammaln(prior.sum(1))
        return 0.02 * np.exp(log) - log - rows.sum()

    found = StickyRows(jax.numpy.ones((3, 3))).update(counts).shared
    assert_allclose(found, minimize_scalar(loss, (0, 5)).x, atol=1e-5)


def test_the_hdps_features_are_the_gradient_of_its_evidence(x64):
    counts = np.array([[90.0, 3, 1, 0], [2, 40, 6, 0], [3, 4, 20, 0], [0, 0, 0, 0]])
    features, _ = jax.jit(lambda n: HDPRows(4).mean_field(n))(counts)
    evidence, steps = (
        jax.jit(lambda n: HDPRows(4).log_evidence(n)),
        1e-4 * np.eye(16).reshape(4, 4, 4, 4),
    )
    gradient = [
        [(evidence(counts + s) - evidence(counts - s)) / 2e-4 for s in row[:3]] for row in steps[:3]
    ]
    assert_allclose(gradient, features[:3, :3], atol=1e-5)


@pytest.mark.extended
def test_a_rare_state_and_heavy_tails_leave_the_states_apart():
    rng, labels = np.random.default_rng(0), np.arange(600) // 30 % 2
    assert (
        accuracy(sonorant.fit(GaussianHMM(2), 6 * labels + rng.standard_t(3, 600)).states(), labels)
        > 0.97
    )
    labels[300:308] = 2
    assert accuracy(sonorant.fit(StickyHDPHMM(6), rng.normal(6 * labels)).states(), labels) > 0.99


@pytest.mark.extended
def test_the_geyser(corpora):
    waiting = sonorant.load(corpora / "series/geyser.csv", columns="waiting")
    assert_allclose(
        sonorant.fit(GaussianHMM(1, "ar"), waiting).parameters["coefficients"], -0.7, atol=0.02
    )
    # hmmlearn's best likelihoods are -1092.4 with two states, and -1050.3 with three.
    assert sonorant.fit(StickyHDPHMM(), waiting).score().item() > -1065


@pytest.mark.parametrize("model", [GaussianHMM(3), StickBreakingHMM(), GaussianHMM(2, "ar")])
def test_a_column_of_few_values_is_refused_with_a_family_that_fits(model):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"rt": rng.normal(size=200), "correct": rng.integers(2, size=200)})
    with pytest.raises(ValueError, match=r"correct takes only.*--columns rt.*categorical"):
        sonorant.fit(model, frame)


def test_a_state_on_one_value_is_refused_and_mere_rounding_is_not():
    rng, labels = np.random.default_rng(0), np.arange(600) // 30 % 2
    with pytest.raises(ValueError, match=r"is exactly 0 so often.*--missing 0"):
        sonorant.fit(GaussianHMM(2), labels * rng.gamma(2, size=600))
    assert (
        accuracy(sonorant.fit(GaussianHMM(2), rng.normal(10 * labels, 2).round()).states(), labels)
        > 0.99
    )


@pytest.mark.extended
def test_symbols_are_those_that_occur_in_each_column():
    rng, labels = np.random.default_rng(0), np.arange(300) // 30 % 2
    symbols = np.c_[1 + 2 * labels + rng.integers(2, size=300), 10 * rng.integers(2, size=300) - 5]
    single = sonorant.fit(GaussianHMM(2, "categorical"), symbols[:, 0])
    assert single.parameters["probabilities"].shape == (2, 4)
    fit = sonorant.fit(GaussianHMM(1, "categorical"), symbols, "em")
    shares = [np.unique(column, return_counts=True)[1] / 300 for column in symbols.T]
    assert_allclose(fit.parameters["probabilities"][0], [shares[0], [*shares[1], 0, 0]], atol=1e-3)
    assert_allclose(fit.score(), 300 * sum(own @ np.log(own) for own in shares), atol=0.01)
    assert_array_equal(np.unique(fit.simulate()), [-5, 1, 2, 3, 4, 5])
    with pytest.raises(
        ValueError, match="frame 1 is 0 in feature 0, but its symbols are 1, 2, 3, 4"
    ):
        single.score(np.array([1, 0]))


def test_many_copies_of_one_sequence_are_not_taken_for_a_few_values():
    copies = [np.random.default_rng(0).normal(size=(30, 1))] * 3000
    assert make_job(GaussianHMM(2), copies, "em", 0).data.num_frames == 90_000
