"""Forecasts, filled gaps and scores against closed forms."""

import json

import arviz
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import base_data
from scipy.linalg import solve_discrete_lyapunov, toeplitz
from scipy.signal import lfilter
from tones import run

import sonorant
from sonorant.inference.validation import standard_error, summed
from sonorant.kernels import LinearGaussian, hmm_posterior, kalman_log_likelihood, kalman_smoother
from sonorant.models import LDS, Autoregressive, GaussianHMM, GaussianMixture, ProbabilisticPCA

FRAMES = base_data()[0]
pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning"),
]


@pytest.mark.parametrize("emission", ["full", "diagonal", GaussianMixture(2)])
@pytest.mark.extended
def test_an_hmms_forecast_is_its_chain_run_on(emission):
    fit = sonorant.fit(GaussianHMM(3, emission), FRAMES, restarts=1)
    found = fit.parameters
    means = (
        (found["weights"][..., None] * found["means"]).sum(1)
        if "weights" in found
        else found["means"]
    )
    chances = [
        fit.marginals()[0][-1] @ np.linalg.matrix_power(found["transition"], n) for n in (1, 2, 3)
    ]
    assert_allclose(fit.forecast(steps=3)[0].mean, chances @ means, atol=1e-9)


@pytest.mark.extended
def test_a_switching_autoregressions_forecast_sums_over_paths():
    fit = sonorant.fit(GaussianHMM(2, Autoregressive(2)), FRAMES, "em", restarts=1)
    found = fit.parameters
    paths = [
        (chance, state, FRAMES[:-3:-1].ravel())
        for state, chance in enumerate(fit.marginals()[0][-1])
    ]
    for mean in fit.forecast(steps=3)[0].mean:
        paths = [
            (
                chance * found["transition"][before, k],
                k,
                np.r_[found["biases"][k] + found["coefficients"][k] @ past, past[:2]],
            )
            for chance, before, past in paths
            for k in range(2)
        ]
        assert_allclose(mean, sum(chance * past[:2] for chance, _, past in paths), atol=1e-9)


@pytest.mark.extended
def test_a_linear_systems_forecast_is_its_state_run_on():
    fit = sonorant.fit(LDS(1), FRAMES, "em", restarts=1, max_iterations=20)
    found, state = fit.parameters, fit.trajectories()[0].means[-1]
    for mean in fit.forecast(steps=3)[0].mean:
        state = found["dynamics"] @ state + found["dynamics_bias"]
        assert_allclose(mean, found["emission"] @ state + found["emission_bias"], atol=1e-8)


def conditioned(mean, covariance, values):
    lost = np.isnan(values)
    gain = np.linalg.solve(covariance[~lost][:, ~lost], covariance[~lost][:, lost]).T
    spread = covariance[lost][:, lost] - gain @ covariance[~lost][:, lost]
    return mean[lost] + gain @ (values - mean)[~lost], np.sqrt(spread.diagonal())


def test_factors_fill_a_frame_with_its_conditional_mean():
    fit = sonorant.fit(ProbabilisticPCA(1), FRAMES, "em", restarts=1)
    found, frame = fit.parameters, np.array([2.0, np.nan])
    covariance = found["emission"] @ found["emission"].T + np.diag(found["emission_variances"])
    expected, _ = conditioned(found["emission_bias"], covariance, frame)
    assert_allclose(fit.fill(frame[None])[0].mean[0, 1:], expected)


@pytest.mark.extended
def test_an_autoregression_fills_a_gap_from_both_sides():
    series = lfilter([1], [1, -1.2, 0.4], np.random.default_rng(0).normal(size=(300, 2)), axis=0)
    series = series @ [[1, 0.6], [0, 1]]
    fit = sonorant.fit(GaussianHMM(1, Autoregressive(2)), series, "em", restarts=1)
    weights, bias, noise = (fit.parameters[n][0] for n in ("coefficients", "biases", "covariances"))
    companion = np.vstack([weights, np.eye(2, 4)])
    steady = solve_discrete_lyapunov(companion, np.pad(noise, (0, 2)))
    lagged = np.array([(np.linalg.matrix_power(companion, n) @ steady)[:2, :2] for n in range(20)])
    blocks = lagged[toeplitz(np.arange(20))]
    blocks = np.where(np.tri(20, dtype=bool)[..., None, None], blocks, blocks.mT)
    mean = np.tile(np.linalg.solve(np.eye(2) - weights[:, :2] - weights[:, 2:], bias), 20)
    gapped = series[:20].copy()
    gapped[5:9] = gapped[10, 0] = gapped[14, 1] = gapped[18:] = np.nan
    expected, spread = conditioned(mean, blocks.swapaxes(1, 2).reshape(40, 40), gapped.ravel())
    filled, lost = fit.fill(gapped, draws=4000)[0], np.isnan(gapped)
    assert_allclose(filled.mean[lost], expected, atol=1e-8)
    assert_allclose((filled.high - filled.low)[lost], 2 * 1.645 * spread, rtol=0.06)


def test_a_score_is_per_observed_frame(tmp_path):
    sonorant.fit(GaussianHMM(3), FRAMES, restarts=1).save(tmp_path / "run")
    np.save(tmp_path / "half.npy", np.where(np.arange(300)[:, None] % 2, np.nan, FRAMES))
    report = json.loads(run("score", tmp_path / "run", tmp_path / "half.npy", "--json"))
    assert report["frames"] == 150
    assert_allclose(report["per_frame"], -3.1, atol=0.2)


def test_an_error_includes_the_spread_between_a_few_sequences():
    steps = [np.random.default_rng(0).normal(level, size=100) for level in (0, 1, 2, 9)]
    error = standard_error(summed(sonorant.load([s[:, None] for s in steps]), steps))
    assert_allclose(error, 2 * np.std([s.sum() for s in steps], ddof=1))


def test_fits_may_be_named_by_numbers():
    fits = {count: sonorant.fit(GaussianHMM(count), FRAMES[:150], restarts=1) for count in (2, 3)}
    assert str(sonorant.compare(fits, FRAMES[150:])).splitlines()[1].startswith("3 ")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.extended
@pytest.mark.exhaustive
def test_leave_one_out_checks_work_on_the_export():
    fit = sonorant.fit(GaussianHMM(3), np.split(FRAMES, 3), restarts=1)
    tree = fit.to_arviz(200, by_value=True)
    by_value = arviz.loo_pit(tree).observations
    totals = tree.log_likelihood.observations.sum(["frame", "feature"])
    assert_allclose(totals, tree.posterior.log_likelihood_total)
    whole = sonorant.fit(GaussianHMM(3), FRAMES, restarts=1).to_arviz(200)
    assert by_value.shape == arviz.loo_pit(whole).observations.squeeze().shape == (300, 2)
    assert_allclose([by_value.mean(), by_value.std()], [0.5, 12**-0.5], atol=0.05)


def test_numpys_float64_is_not_rounded():
    rng, one = np.random.default_rng(0), np.eye(1)
    steps = rng.normal(size=(50, 1)).cumsum(0) / 10
    near, far = (
        LinearGaussian(np.array([at]), one, one, one / 100, one, one / 25) for at in (0.0, 5e6)
    )
    assert_allclose(
        kalman_log_likelihood(far, 5e6 + steps), kalman_log_likelihood(near, steps), atol=1e-4
    )
    assert_allclose(
        kalman_smoother(far, 5e6 + steps).means[-1] - 5e6,
        kalman_smoother(near, steps).means[-1],
        atol=1e-5,
    )
    logs = rng.normal(size=(5, 2))
    for dtype in (np.float32, np.float64):
        assert (
            hmm_posterior(np.zeros(2), np.zeros((2, 2)), logs.astype(dtype)).marginals.dtype
            == dtype
        )
