import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide, log_likelihood
from oracles import (
    BASE_MEANS,
    BASE_TRANSITION,
    LEFT_TO_RIGHT,
    base_data,
    dense_kalman,
    forward_backward,
    log,
)
from scipy import stats
from scipy.special import digamma

from sonorant.distributions import Dirichlet, HiddenMarkov, LinearStateSpace, Regression, Sticks
from sonorant.distributions.regression import regression_moments
from sonorant.kernels import LinearGaussian
from sonorant.models import GaussianHMM, SwitchingLDS

pytestmark = pytest.mark.usefixtures("quick_compile")

FRAMES, LABELS = base_data()
UNIFORM = np.ones(3) / 3
BASE_EMISSIONS = {
    "independent": lambda: dist.Normal(BASE_MEANS, 1).to_event(1),
    "multivariate": lambda: dist.MultivariateNormal(BASE_MEANS, np.eye(2)),
    "mixture": lambda: dist.MixtureSameFamily(
        dist.Categorical(np.full((3, 2), 0.5)),
        dist.MultivariateNormal(BASE_MEANS[:, None].repeat(2, 1), np.eye(2)),
    ),
}


@pytest.mark.parametrize("kind", BASE_EMISSIONS)
def test_missing_values_known_and_traced(dtype, kind):
    frames = FRAMES.astype(dtype)
    frames[100:110] = frames[::7, 1] = np.nan
    chain = HiddenMarkov(UNIFORM, BASE_TRANSITION, BASE_EMISSIONS[kind](), 300)
    known, traced = jax.jit(lambda: chain.log_prob(frames))(), jax.jit(chain.log_prob)(frames)
    assert_allclose([known, traced], -816.776019, rtol=1e-6)


def test_ragged_likelihoods_and_state_recovery():
    lengths, padded = np.array([1, 40, 259]), np.full((3, 259, 2), np.inf)
    for row, piece in zip(padded, np.split(FRAMES, [1, 41]), strict=True):
        row[: len(piece)] = piece
    chain = HiddenMarkov(UNIFORM, BASE_TRANSITION, BASE_EMISSIONS["independent"](), 259, lengths)
    expected = [-2.953119, -117.968796, -786.657264]
    assert_allclose(chain.log_prob(padded), expected, rtol=1e-6)
    assert_allclose(chain.log_predictive(padded).sum(1), expected, rtol=1e-6)
    assert_array_equal(chain.most_likely_states(padded)[2], LABELS[41:])
    assert_array_equal(chain.marginals(padded)[2].argmax(1), LABELS[41:])
    assert (chain.sample_states(jax.random.key(0), padded)[2] == LABELS[41:]).mean() > 0.99


@pytest.mark.extended
def test_discrete_emissions_and_sampling():
    rates = np.array([1.0, 5, 20])
    chain = HiddenMarkov(np.array([1.0, 0, 0]), LEFT_TO_RIGHT, dist.Poisson(rates), 6)
    draws = np.asarray(chain.sample(jax.random.key(0), (20000,)))
    assert_allclose(
        draws[:, 5].mean(), np.linalg.matrix_power(LEFT_TO_RIGHT, 5)[0] @ rates, rtol=0.03
    )
    scores = stats.poisson.logpmf(draws[1, :, None], rates)
    expected = forward_backward(log([1, 0, 0]), log(LEFT_TO_RIGHT), scores)[0]
    assert_allclose(chain.log_prob(draws[:2])[1], expected, rtol=1e-5)


def test_invalid_probabilities_are_refused():
    with pytest.raises(ValueError, match="transition must sum to 1"):
        HiddenMarkov(UNIFORM, 2 * BASE_TRANSITION, BASE_EMISSIONS["independent"](), 300)


@pytest.mark.extended
def test_nuts_runs_on_a_users_program_with_structural_zeros():
    values = np.repeat([0.0, 2, 4], 20) + 0.3 * np.random.default_rng(0).normal(size=60)

    def program():
        means = numpyro.sample("means", dist.Normal(np.array([0.0, 2, 4]), 1).to_event(1))
        chain = HiddenMarkov(np.array([1.0, 0, 0]), LEFT_TO_RIGHT, dist.Normal(means, 0.3), 60)
        numpyro.sample("values", chain, obs=values)

    start = numpyro.infer.init_to_median
    sampler = MCMC(
        NUTS(program, init_strategy=start), num_warmup=200, num_samples=200, progress_bar=False
    )
    sampler.run(jax.random.key(0))
    assert_allclose(
        sampler.get_samples()["means"].mean(0), values.reshape(3, 20).mean(1), atol=0.03
    )


@pytest.mark.extended
def test_a_model_runs_under_numpyro_alone():
    model, data, key = (
        GaussianHMM(1, "diagonal"),
        [FRAMES[:25] + 100, FRAMES[75:95] + 100],
        jax.random.key(0),
    )
    sampler = MCMC(NUTS(model), num_warmup=150, num_samples=150, progress_bar=False)
    sampler.run(key, data)
    draws, mean = sampler.get_samples(), np.vstack(data).mean(0)
    assert_allclose(draws["means"].mean((0, 1)), mean, atol=0.06)
    assert log_likelihood(model, draws, data)["observations"].shape == (150, 2)
    simulated = Predictive(model, draws)(key, data, observe=False)["observations"]
    assert_allclose(np.nanmean(simulated, (0, 1, 2)), mean, atol=0.1)
    assert np.isnan(simulated[:, 1, 20:]).all()
    guide = autoguide.AutoNormal(model)
    result = SVI(model, guide, numpyro.optim.Adam(0.03), Trace_ELBO()).run(
        key, 600, data, progress_bar=False
    )
    assert_allclose(
        guide.sample_posterior(key, result.params, data, sample_shape=(50,))["means"].mean((0, 1)),
        mean,
        atol=0.2,
    )


@pytest.mark.extended
def test_the_switching_lds_has_a_prior_predictive():
    draws = jax.jit(
        lambda key: Predictive(SwitchingLDS(2, 1), num_samples=20)(key, [FRAMES[:9]], observe=False)
    )
    simulated = draws(jax.random.key(0))
    assert simulated["latent"].shape == (20, 1, 9, 1)
    assert np.isfinite(simulated["observations"]).all()


@pytest.mark.extended
def test_the_state_space_distribution():
    unit = np.eye(2)
    system = LinearGaussian(
        np.ones(2),
        unit,
        0.8 * unit,
        np.diag([1.0, 0]),
        np.ones((1, 2)),
        0.5 * np.eye(1),
        None,
        np.ones(1),
    )
    space = LinearStateSpace(system, 4)
    draws = np.asarray(jax.jit(lambda key: space.sample(key, (5000,)))(jax.random.key(0)))
    _, means, covariance = dense_kalman(system, np.full((4, 1), np.nan))
    assert_allclose(draws.mean(0)[:, 0], means.sum(1) + 1, atol=0.1)
    assert_allclose(np.cov(draws[..., 0].T), covariance.sum((1, 3)) + 0.5 * np.eye(4), atol=0.2)
    assert_allclose(space.log_prob(draws[0]), dense_kalman(system, draws[0])[0], rtol=1e-5)


def test_small_concentrations_do_not_underflow(dtype):
    def log_weights(prior):
        return np.asarray(
            jax.jit(lambda key: prior.features(prior.sample(key)))(jax.random.key(0)), float
        )

    sticks = log_weights(Sticks.of(0.1, (10_000, 20)))
    assert np.isfinite(sticks).all()
    assert_allclose(sticks[:, -1].mean() / 19, -10, rtol=0.01)
    weights = log_weights(Dirichlet(jnp.full((10_000, 20), 0.005)))
    assert_allclose(weights.mean(), digamma(0.005) - digamma(0.1), rtol=0.01)
    assert_allclose(weights.mean(), -190.15, rtol=0.01)


def test_the_dirichlet_has_its_moments_and_keeps_its_zeros(x64):
    concentration = np.array([0, 2.5, 0, 0.3, 4, 0])
    prior, kept = Dirichlet(jnp.asarray(concentration)), concentration > 0
    assert_allclose(np.exp(prior.features(prior.mean())), concentration / 6.8)
    assert_allclose(prior.expected_features()[kept], digamma(concentration[kept]) - digamma(6.8))
    assert prior.mean_field(jnp.zeros(6))[1] == 0


@pytest.mark.extended
def test_the_regression_prior_matches_scipy(x64):
    rng = np.random.default_rng(0)
    mean, strength, noise = rng.normal(size=(2, 3)), np.array([0.5, 1, 2]), np.array([0.3, 2])
    prior = Regression.of(mean, strength, noise)
    point = prior.sample(jax.random.key(0))

    def natural(point):
        weights, covariance = regression_moments(prior.features(point), 2)
        return jnp.concatenate([weights.ravel(), covariance[np.tril_indices(2)]])

    weights, covariance = map(np.asarray, regression_moments(prior.features(point), 2))
    density = stats.invwishart.logpdf(covariance, 4, np.diag(noise))
    density += stats.matrix_normal.logpdf(weights, mean, covariance, np.diag(1 / strength))
    assert_allclose(
        prior.log_prob(point), density + np.linalg.slogdet(jax.jit(jax.jacfwd(natural))(point))[1]
    )

    vectors = np.column_stack([np.ones(9), rng.normal(size=(9, 4))])
    statistics = vectors.T @ vectors
    posterior = prior.update(statistics)
    draws = jax.jit(jax.vmap(lambda key: posterior.features(posterior.sample(key))))(
        jax.random.split(jax.random.key(1), 40_000)
    )
    assert (abs(draws.mean(0) - posterior.expected_features()) < 5 * draws.std(0) / 200).all()
    likelihood = stats.multivariate_normal.logpdf(
        vectors[:, 3:] - vectors[:, :3] @ weights.T, cov=covariance
    ).sum()
    assert_allclose(
        prior.log_evidence(statistics),
        likelihood + prior.log_prob(point) - posterior.log_prob(point),
    )
