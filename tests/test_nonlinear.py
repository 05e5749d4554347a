"""Counts from a continuous state, and moves that the state steers, against sums on a grid."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import sonorant
from sonorant.data.batch import one_per_row
from sonorant.inference.problem import encode_parameters, log_predictive
from sonorant.inference.program.program import Program
from sonorant.models import HMM, LDS, SwitchingLDS

pytestmark = [
    pytest.mark.usefixtures("x64", "quick_compile"),
    pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning"),
]
GRID = np.linspace(-5, 5, 401)
# The state rises in one regime and falls in the other, and each gives way once it has gone far.
SEESAW = {
    "initial": np.array([0.7, 0.3]),
    "transition": np.array([[0.95, 0.05], [0.05, 0.95]]),
    "transition_slopes": np.array([[[0.0], [2.5]], [[-2.5], [0]]]),
    "start_mean": np.zeros(1),
    "start_covariance": np.full((1, 1), 0.5),
    "dynamics": np.full((2, 1, 1), 0.9),
    "dynamics_bias": np.array([[0.3], [-0.3]]),
    "dynamics_covariance": np.full((2, 1, 1), 0.04),
    "emission": np.array([[1.0], [-0.8], [0.6], [-1.2]]),
    "emission_bias": np.array([1.0, 0.5, 0, 0.3]),
}
LAWS = {
    "poisson": lambda predictor: stats.poisson(np.exp(predictor)),
    "bernoulli": lambda predictor: stats.bernoulli(special.expit(predictor)),
}


def moves_at(states):
    logits = (
        np.log(SEESAW["transition"]) + SEESAW["transition_slopes"][..., 0] * states[..., None, None]
    )
    return special.softmax(logits, -1)


def seesaw(family, frames, seed=0):
    rng = np.random.default_rng(seed)
    regimes, states = [0], [np.zeros(())]
    for _ in range(frames - 1):
        regimes.append(rng.choice(2, p=moves_at(states[-1])[regimes[-1]]))
        states.append(np.array(rng.normal(0.9 * states[-1] + 0.3 - 0.6 * regimes[-1], 0.2)))
    predictors = np.outer(states, SEESAW["emission"]) + SEESAW["emission_bias"]
    return np.array(regimes), np.array(states), LAWS[family](predictors).rvs(random_state=rng) * 1.0


def on_a_grid(family, values):
    """The log-likelihood, and each frame's posterior over (regime, state)."""
    law = LAWS[family](np.outer(GRID, SEESAW["emission"]) + SEESAW["emission_bias"])
    scores = np.exp(np.nansum(law.logpmf(values[:, None]), -1))
    steps = stats.norm.pdf(GRID, 0.9 * GRID[:, None] + SEESAW["dynamics_bias"][..., None], 0.2)
    steps = np.einsum("ajk,kab->jakb", moves_at(GRID), steps).reshape(2 * len(GRID), -1) * 0.025
    prior = np.outer(SEESAW["initial"], stats.norm.pdf(GRID, 0, 0.5**0.5)).ravel() * 0.025
    filtered, total, scores = [], 0, np.tile(scores, 2)
    for own in scores:
        total += np.log(prior @ own)
        filtered.append(prior * own / (prior @ own))
        prior = filtered[-1] @ steps
    later = np.ones(len(steps))
    for frame in range(len(scores) - 1, 0, -1):
        later = steps @ (later * scores[frame])
        filtered[frame - 1] *= later / (later @ filtered[frame - 1])
    return total, np.reshape(filtered, (len(scores), 2, -1))


def bound(family, values):
    data = sonorant.load(values)
    program = Program.of(*SwitchingLDS(2, 1, family, transitions="recurrent").adapt(data))
    batch = program.batch(data, one_per_row(data.lengths), float)
    return program, encode_parameters(program, SEESAW), batch


@pytest.mark.extended
@pytest.mark.parametrize(
    "family", ["poisson", pytest.param("bernoulli", marks=pytest.mark.exhaustive)]
)
def test_the_filter_and_gibbs_sweeps_agree_with_a_grid(family, optimized):
    values = seesaw(family, 60)[2]
    values[7] = values[20, 1] = values[-3:] = np.nan
    (program, features, batch), (total, posterior) = (
        bound(family, values),
        on_a_grid(family, values),
    )
    assert_allclose(log_predictive(program, features, batch).sum(), total, atol=0.01 * len(values))

    def kept(_, drawn):
        return jnp.stack([drawn.states[0], drawn.memory["latent"][0, :, 0]])

    def sweeps(key):
        return program.process(features, batch).sweeps(key, batch, 20, 12_000, kept)

    regimes, states = np.moveaxis(jax.jit(sweeps)(jax.random.key(0)), 1, 0)
    means = posterior.sum(1) @ GRID
    deviations = np.sqrt(posterior.sum(1) @ GRID**2 - means**2)
    assert_allclose(regimes.mean(0), posterior[:, 1].sum(-1), atol=0.1)
    assert_allclose((states.mean(0) - means) / deviations, 0, atol=0.25)
    assert_allclose(states.std(0) / deviations, 1, atol=0.15)


@pytest.mark.extended
@pytest.mark.exhaustive
def test_the_recurrent_slds_learns_the_seesaw(optimized, tmp_path):
    regimes, states, values = seesaw("poisson", 800)
    model = SwitchingLDS(2, 1, "poisson", transitions="recurrent")
    sonorant.fit(model, values).save(tmp_path / "run")
    fit, unseen = sonorant.load_fit(tmp_path / "run"), seesaw("poisson", 400, 1)[2]
    assert abs(np.corrcoef(fit.trajectories()[0].means[:, 0], states)[0, 1]) > 0.93
    assert abs((fit.states()[0] == regimes).mean() - 0.5) > 0.3
    assert fit.score(unseen)[0] > on_a_grid("poisson", unseen)[0] - 0.05 * len(unseen)


@pytest.mark.extended
@pytest.mark.exhaustive
def test_an_lds_of_counts_survives_a_burst_and_a_silent_channel():
    _, states, values = seesaw("poisson", 300)
    values = np.c_[values, np.zeros(300)]
    values[100, 0] = 400
    fit = sonorant.fit(LDS(1, "poisson"), values, restarts=1)
    assert fit.converged
    assert abs(stats.spearmanr(fit.trajectories()[0].means[:, 0], states).statistic) > 0.85
    with pytest.raises(ValueError, match=r"row 1 of .* must be a whole number"):
        fit.score(values + 0.5)


@pytest.mark.extended
def test_the_recurrent_autoregression_is_exact_and_turns_back_by_itself():
    states = seesaw("poisson", 600)[1]
    fit = sonorant.fit(HMM(2, "ar", "recurrent"), states, "em", restarts=2)
    found = fit.parameters
    rising, falling = np.argsort(-found["biases"][:, 0])
    slopes = found["transition_slopes"][..., 0]
    assert_allclose([slopes[rising, falling], slopes[falling, rising]], [2.5, -2.5], atol=1)
    logs = np.log(found["initial"])
    for last, value in itertools.pairwise(states):
        steps = special.log_softmax(
            np.log(found["transition"]) + slopes * (last - states.mean()), 1
        )
        means = found["biases"][:, 0] + found["coefficients"][:, 0, 0] * last
        scores = stats.norm.logpdf(value, means, found["covariances"].ravel() ** 0.5)
        logs = special.logsumexp(logs[:, None] + steps, 0) + scores
    assert_allclose(fit.log_predictive()[0][1:].sum(), special.logsumexp(logs), atol=1e-6)
    # Without the turns it would run on to ±3.
    reach = np.quantile(abs(seesaw("poisson", 5000, seed=1)[1]), [0.5, 0.99])
    assert_allclose(np.quantile(abs(fit.simulate(8)), [0.5, 0.99]), reach, rtol=0.1)
