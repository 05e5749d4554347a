"""The LDS, the switching LDS, autoregression, forecasts and filled-in values."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import (
    BASE_MEANS,
    BASE_TRANSITION,
    accuracy,
    base_data,
    enumerate_paths,
    linear_score,
    model_log_likelihood,
    rotations,
)
from scipy.special import logsumexp, softmax
from scipy.stats import chisquare, norm

import sonorant
from sonorant.data.batch import one_per_row
from sonorant.distributions.regression import regression_features
from sonorant.inference.latent_guesses import path_by_regime
from sonorant.kernels import LinearGaussian, kalman_smoother
from sonorant.kernels.kalman.collapsed import collapsed_sweep
from sonorant.kernels.kalman.switching import Moves, Quadratic
from sonorant.kernels.ragged import frame_mask
from sonorant.models import LDS, Autoregressive, GaussianHMM, SwitchingLDS

pytestmark = pytest.mark.usefixtures("quick_compile")

(TRAIN, REGIMES), (TEST, _) = rotations(0), rotations(1)
SCALAR_SWITCHING = {
    "initial": [0.5, 0.5],
    "transition": [[0.9, 0.1], [0.2, 0.8]],
    "start_mean": [0.0],
    "start_covariance": [[1.0]],
    "dynamics": [[[0.95]], [[-0.5]]],
    "dynamics_bias": [[0.1], [0.0]],
    "dynamics_covariance": [[[0.05]], [[0.5]]],
    "emission": [[1.0]],
    "emission_bias": [0.0],
    "emission_variances": [0.2],
}


@pytest.fixture(scope="module")
def two_regimes():
    return sonorant.fit(SwitchingLDS(2, 2), TRAIN)


@pytest.mark.extended
def test_held_out_scores_put_two_regimes_above_one(two_regimes):
    assert accuracy(two_regimes.states(), REGIMES) > 0.99
    assert two_regimes.score(TEST) > sonorant.fit(LDS(2), TRAIN).score(TEST) + 300
    angles = abs(np.angle(np.linalg.eigvals(two_regimes.parameters["dynamics"]))).mean(1)
    assert_allclose(np.sort(angles), [0.15, 0.6], atol=0.03)


@pytest.mark.extended
@pytest.mark.exhaustive
def test_a_stick_breaking_switching_lds_finds_two_regimes():
    fit = sonorant.fit(SwitchingLDS(8, 2, transitions="stick-breaking"), TRAIN)
    assert fit.states_used == 2
    assert accuracy(fit.states(), REGIMES) > 0.99


@pytest.mark.extended
@pytest.mark.exhaustive
def test_stochastic_updates_carry_the_state_of_each_row():
    data = [rotations(seed)[0][25:125] for seed in range(24)]
    fit = sonorant.fit(
        SwitchingLDS(2, 2), data, "svi", batch_frames=400, start_frames=600, restarts=1
    )
    assert accuracy(fit.states(), [REGIMES[25:125]] * 24) > 0.98


@pytest.mark.extended
def test_switching_forecasts_and_fills_are_calibrated(two_regimes):
    hidden = np.random.default_rng(0).random(TEST.shape) < 0.25
    (filled,) = two_regimes.fill(np.where(hidden, np.nan, TEST))
    assert (filled.mean == TEST)[~hidden].all()
    assert 0.85 < ((filled.low <= TEST) & (filled.high >= TEST))[hidden].mean() < 0.95
    ends = np.arange(10, 397, 3)
    forecasts = two_regimes.forecast([TEST[end - 10 : end] for end in ends], 3)
    inside = [
        (f.low <= TEST[end : end + 3]) & (f.high >= TEST[end : end + 3])
        for f, end in zip(forecasts, ends, strict=True)
    ]
    assert 0.85 < np.mean(inside) < 0.96


def particle_filter(frames, rng, count=200_000):
    parameters = {name: np.squeeze(values) for name, values in SCALAR_SWITCHING.items()}
    regimes, states, total = rng.integers(2, size=count), rng.normal(size=count), 0.0
    for frame in frames:
        weights = norm.logpdf(frame, states, 0.2**0.5)
        total += logsumexp(weights) - np.log(count)
        chosen = np.searchsorted(
            np.cumsum(np.exp(weights - logsumexp(weights)))[:-1],
            (np.arange(count) + rng.random()) / count,
        )
        regimes = (rng.random(count) < parameters["transition"][regimes[chosen], 1]).astype(int)
        means = (
            parameters["dynamics"][regimes] * states[chosen] + parameters["dynamics_bias"][regimes]
        )
        states = rng.normal(means, parameters["dynamics_covariance"][regimes] ** 0.5)
    return total


@pytest.mark.extended
def test_gpb2_agrees_with_enumeration_and_a_particle_filter():
    rng = np.random.default_rng(0)
    frames = np.sin(np.arange(60) / 5) + 0.5 * rng.normal(size=60)
    fit = sonorant.fit(SwitchingLDS(2, 1), frames[:8], frozen=SCALAR_SWITCHING, restarts=1)
    exact = model_log_likelihood(
        {k: np.array(v) for k, v in SCALAR_SWITCHING.items()}, frames[:8, None]
    )
    assert_allclose(fit.score(), exact, atol=0.01)
    assert exact - 3 < fit.objective < exact
    assert_allclose(fit.score(frames), particle_filter(frames, rng), atol=0.15)


@pytest.mark.extended
def test_lds_results_equal_the_kalman_smoother():
    fit = sonorant.fit(LDS(2), TRAIN)
    values = fit.parameters
    names = "start_mean", "start_covariance", "dynamics", "dynamics_covariance", "emission"
    noise = np.diag(values["emission_variances"])
    system = LinearGaussian(
        *map(values.get, names), noise, values["dynamics_bias"], values["emission_bias"]
    )
    frames = TEST[:50].copy()
    frames[20:25] = frames[-3:] = np.nan
    with jax.enable_x64(True):
        expected = jax.device_get(kalman_smoother(system, frames))
    assert_allclose(fit.score(frames), expected.log_likelihood)
    assert_allclose(fit.trajectories(frames)[0].means, expected.means, atol=1e-8)
    (filled,) = fit.fill(frames, draws=4000)
    spread = np.sqrt(
        np.einsum("pi,tij,pj->tp", system.emission, expected.covariances, system.emission)
        + noise.diagonal()
    )
    missing = np.isnan(frames)
    assert_allclose(
        filled.mean[missing],
        (expected.means @ system.emission.T + system.emission_bias)[missing],
        atol=0.08,
    )
    assert_allclose((filled.high - filled.low)[missing], 3.29 * spread[missing], rtol=0.12)


@pytest.mark.extended
def test_hmm_fills_condition_on_the_other_channels():
    covariance = np.array([[1, 0.8], [0.8, 1]])
    frozen = {"means": BASE_MEANS, "covariances": [covariance] * 3, "transition": BASE_TRANSITION}
    fit = sonorant.fit(GaussianHMM(3), base_data()[0], "em", frozen=frozen)
    frames = np.array([[-4, 0], [-5, np.nan], [-4, 0]])
    (filled,), (ahead,) = fit.fill(frames, draws=5000), fit.forecast(frames, 2, draws=5000)
    assert_allclose(
        [part[1, 1] for part in filled], -0.8 + 0.6 * np.array([0, -1.645, 1.645]), atol=0.06
    )
    assert_allclose(ahead.mean[1], (BASE_TRANSITION @ BASE_TRANSITION)[0] @ BASE_MEANS, atol=0.1)


@pytest.mark.extended
@pytest.mark.exhaustive
def test_autoregression_with_two_lags():
    rng, frames = np.random.default_rng(0), [0.0, 0.0]
    for _ in range(3000):
        frames.append(10 + 1.5 * frames[-1] - 0.8 * frames[-2] + rng.normal())
    fit = sonorant.fit(GaussianHMM(1, Autoregressive(2)), np.array(frames[100:]))
    assert_allclose(fit.parameters["coefficients"].ravel(), [1.5, -0.8], atol=0.03)
    (ahead,) = fit.forecast(np.array([30.0, 36]), 2, draws=3000)
    assert_allclose(ahead.mean[:, 0], [40, 41.2], atol=0.3)
    assert_allclose((ahead.high - ahead.low)[:, 0], 3.29 * np.array([1, 3.25**0.5]), rtol=0.1)


@pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning")
@pytest.mark.parametrize("model", [LDS(3), SwitchingLDS(2, 3)], ids=["lds", "slds"])
@pytest.mark.parametrize("kind", ["one channel", "explosive", "constant", "one frame"])
@pytest.mark.extended
def test_awkward_data_gives_a_finite_fit(model, kind):
    frames = {
        "one channel": TRAIN[:, 0],
        "explosive": 1.2 ** np.arange(400) + TRAIN[:, 0],
        "constant": np.ones(400),
        "one frame": TRAIN[:1, 0],
    }[kind]
    fit = sonorant.fit(model, frames, restarts=1)
    assert np.isfinite([fit.objective, *fit.score()]).all()


@pytest.mark.extended
@pytest.mark.exhaustive
def test_an_lds_finds_a_trend_and_a_slow_cycle_beneath_noise(optimized):
    rng, weeks = np.random.default_rng(3), np.arange(1400)
    signal = 100 + 0.02 * weeks + 3 * np.sin(2 * np.pi * weeks / 47.5)
    values = rng.normal(signal, 0.5)[:-100]
    forecast = sonorant.fit(LDS(3), values).forecast(values, 100)[0].mean[:, 0]
    assert np.sqrt(np.mean((forecast - signal[-100:]) ** 2)) < 0.5


def test_regimes_own_views_are_joined_into_one_path():
    rng, regimes = np.random.default_rng(0), np.arange(900) // 30 % 3
    path = [np.ones(2)]
    for turn in np.array([0.1, -0.35, 0.6])[regimes[1:]]:
        rotation = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
        path.append(0.99 * rotation @ path[-1] + 0.1 * rng.normal(size=2))
    frames = np.einsum("tpi,ti->tp", rng.normal(size=(3, 6, 2))[regimes], path)
    found = path_by_regime(one_per_row(np.array([900])).batch([frames], float), 2, regimes)
    errors = np.linalg.lstsq(np.c_[found, np.ones(900)], path)[1]
    assert errors.sum() < 0.02 * np.square(path).sum()


def test_a_collapsed_sweep_draws_each_regime_given_the_others(x64):
    """Repeated, it must reach the posterior over all paths, which the dense Gaussian gives."""
    rng, rows = np.random.default_rng(0), 20_000
    parameters = {
        "initial": np.array([0.3, 0.7]),
        "transition": np.array([[0.8, 0.2], [0.4, 0.6]]),
        "start_mean": np.zeros(2),
        "start_covariance": np.eye(2),
        "dynamics": 0.5 * rng.normal(size=(2, 2, 2)),
        "dynamics_bias": 0.3 * rng.normal(size=(2, 2)),
        "dynamics_covariance": 1e-4 * np.stack([np.eye(2)] * 2),
        "emission": rng.normal(size=(1, 2)),
        "emission_bias": np.zeros(1),
        "emission_variances": np.ones(1),
    }
    frames = rng.normal(size=(3, 1))
    paths, weights = enumerate_paths(
        np.log(parameters["initial"]), np.log(parameters["transition"]), np.zeros((3, 2))
    )
    weights += [linear_score(parameters, path, frames) for path in paths]
    opening = regression_features(np.zeros((2, 1)), np.eye(2))
    maps = np.concatenate([parameters["dynamics_bias"][..., None], parameters["dynamics"]], -1)
    steps = regression_features(maps, parameters["dynamics_covariance"])
    readout = parameters["emission"]
    evidence = Quadratic(
        np.zeros((rows, 3, 2)),
        (frames @ readout)[None, :, None],
        -(readout.T @ readout)[None, None, None] / 2,
    )
    moves = Moves(np.log(parameters["initial"]), np.log(parameters["transition"]))
    given = jax.device_put((moves, opening, steps, evidence, frame_mask((rows, 3), None)))
    regimes, sweep = np.zeros((rows, 3), int), jax.jit(collapsed_sweep)
    for seed in range(15):
        regimes = sweep(jax.random.key(seed), *given, regimes)
    counts = np.bincount(np.asarray(regimes) @ [4, 2, 1], minlength=8)
    assert chisquare(counts, rows * softmax(weights)).pvalue > 1e-3
