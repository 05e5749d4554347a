"""The supervector HMM against enumeration, dense Gaussians and quadrature."""

import itertools
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import Predictive
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import sonorant
from sonorant.data.batch import one_row_per_group
from sonorant.data.encoding import identity
from sonorant.distributions.diagonal_regression import DiagonalRegression, Terms
from sonorant.inference.problem import encode_parameters
from sonorant.inference.program.program import Program
from sonorant.models import GaussianHMM
from sonorant.models.supervector import SupervectorHMM
from sonorant.models.supervector_posterior import ivectors

pytestmark = [
    pytest.mark.usefixtures("x64", "quick_compile"),
    pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning"),
]


def tiny(states, components):
    """A process, its parameters, and one group of two sequences with values missing."""
    rng, shape = np.random.default_rng(0), (states, components, 2)
    parameters = {
        "initial": rng.dirichlet(np.ones(states)),
        "transition": rng.dirichlet(np.ones(states), states),
        "weights": rng.dirichlet(np.ones(components), states),
        "means": rng.normal(size=shape),
        "loadings": 0.5 * rng.normal(size=(*shape, 2)),
        "variances": rng.uniform(0.5, 1, shape),
    }
    model, frames = SupervectorHMM(states, 2, components), rng.normal(size=(4, 2))
    frames[1], frames[3, 0] = np.nan, np.nan
    batch = one_row_per_group(np.array([3, 1]), np.zeros(2, int)).batch(
        np.split(frames, [3]), float
    )
    program = Program.of(model, identity(2))
    return program.process(encode_parameters(program, parameters), batch), parameters, batch


def enumerate_group(parameters, frames):
    """The evidence and the vector's posterior moments: given a path, all is one Gaussian."""
    seen, terms = ~np.isnan(frames.ravel()), []
    for cells in itertools.product(np.ndindex(parameters["weights"].shape), repeat=len(frames)):
        z, c = map(list, zip(*cells, strict=True))
        prior = parameters["initial"][[z[0], z[3]]].prod() * parameters["weights"][z, c].prod()
        prior *= parameters["transition"][z[:2], z[1:3]].prod()
        loadings = parameters["loadings"][z, c].reshape(-1, 2)[seen]
        offset = (frames - parameters["means"][z, c]).ravel()[seen]
        covariance = np.diag(parameters["variances"][z, c].ravel()[seen]) + loadings @ loadings.T
        gain = loadings.T @ np.linalg.inv(covariance)
        second = np.eye(2) - gain @ loadings + np.outer(gain @ offset, gain @ offset)
        score = np.log(prior) + multivariate_normal.logpdf(offset, cov=covariance)
        terms.append((score, gain @ offset, second))
    scores, means, seconds = map(np.array, zip(*terms, strict=True))
    chances = np.exp(scores - logsumexp(scores))
    mean = chances @ means
    return logsumexp(scores), mean, np.tensordot(chances, seconds, 1) - np.outer(mean, mean)


@eqx.filter_jit
def settled(process, batch):
    return *process.bound(batch, process.belief(batch)), process.log_predictive(batch).sum()


def test_with_one_path_the_bound_and_belief_are_exact():
    process, parameters, batch = tiny(1, 1)
    evidence, mean, covariance = enumerate_group(parameters, batch.values[0])
    bound, belief, predictive = settled(process, batch)
    assert_allclose(bound, evidence)
    assert_allclose(belief["ivector"][0], mean)
    assert_allclose(belief["ivector_covariances"][0], covariance)
    assert_allclose(predictive, evidence, atol=0.05)


@pytest.mark.extended
def test_the_bound_the_predictive_the_program_and_gibbs_match_enumeration():
    process, parameters, batch = tiny(2, 2)
    evidence, mean, covariance = enumerate_group(parameters, batch.values[0])
    bound, _, predictive = settled(process, batch)
    assert evidence - 1 < bound < evidence
    assert_allclose(predictive, evidence, atol=0.1)

    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    grid = np.array(list(itertools.product(nodes, nodes)))[:, None]
    given = jax.jit(
        lambda: jax.lax.map(lambda w: replace(process, vectors=w).log_prob(batch), grid)
    )
    area = np.outer(weights, weights).ravel() / (2 * np.pi)
    assert_allclose(logsumexp(given()[:, 0], b=area), evidence, atol=1e-5)

    def sample(key):
        return process.sweeps(key, batch, 10, 20_000, lambda _, a: a.memory["ivector"][0])

    draws = np.asarray(jax.jit(sample)(jax.random.key(0)))
    assert_allclose(draws.mean(0), mean, atol=0.04)
    assert_allclose(np.cov(draws.T), covariance, atol=0.04)


def test_the_shared_design_prior_equals_separate_regressions():
    rng = np.random.default_rng(0)

    def scatter(count):
        inputs = np.column_stack([np.ones(count), rng.normal(size=(count, 2))])
        outputs = rng.normal(size=(count, 4))
        return Terms((inputs.T @ inputs)[None], outputs.T @ inputs, (outputs**2).sum(0)).packed()

    @jax.jit
    def both(first, statistics):
        prior = DiagonalRegression(first, jnp.array(5.0))
        each = DiagonalRegression(statistics, jnp.zeros(())).separate().scatter
        features, divergence = prior.separate().mean_field(each)
        return prior.mean_field(statistics), (Terms.of_separate(features).packed(), divergence)

    jax.tree.map(assert_allclose, *both(scatter(7), scatter(20)))


def subjects(seed, count=24):
    """Two states, whose means move in opposite directions from one subject to the next."""
    rng = np.random.default_rng(seed)
    vectors, states = rng.normal(size=count), (np.arange(16) // 4 + np.arange(2)[:, None]) % 2
    means = np.array([[0, 0], [8, 8]]) + vectors[:, None, None] * np.array([[1, 0], [-1, 1]])
    frames = means[:, states] + 0.5 * rng.normal(size=(count, 2, 16, 2))
    data = sonorant.load(100 + 10 * frames.reshape(-1, 16, 2), groups=np.arange(2 * count) // 2)
    return data, vectors, np.tile(states.ravel(), count)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("em", {"tolerance": 0, "max_iterations": 40}),
        ("vi", {"tolerance": 0, "max_iterations": 40}),
        ("svi", {"batch_frames": 256, "max_iterations": 10}),
        ("gibbs", {"chains": 1, "warmup": 20, "draws": 5}),
        ("nuts", {"chains": 1, "warmup": 20, "draws": 5, "max_tree_depth": 4}),
        ("guide", {"max_iterations": 100, "draws": 5}),
    ],
)
@pytest.mark.extended
def test_every_driver_finds_the_states_and_the_subjects(method, settings):
    fit = sonorant.fit(SupervectorHMM(2, 1), subjects(0)[0], method, restarts=1, **settings)
    unseen, vectors, states = subjects(1)
    assert np.mean(np.concatenate(fit.states(unseen)) == states) in (0, 1)
    assert abs(np.corrcoef(ivectors(fit, unseen).means[:, 0], vectors)[0, 1]) > 0.98
    assert_allclose(np.sqrt(fit.parameters["variances"]), 5, rtol=0.25)
    if method in ("em", "vi"):
        assert np.diff(fit.trace[0]).min() > -1e-7


@pytest.fixture(scope="module")
def fit():
    return sonorant.fit(SupervectorHMM(2, 1), subjects(0)[0], restarts=1)


@pytest.mark.extended
def test_a_saved_fit_predicts_new_subjects_better_than_a_plain_hmm(fit, tmp_path):
    fit.save(tmp_path / "run")
    unseen = subjects(1)[0]
    scores = sonorant.load_fit(tmp_path / "run").score(unseen)
    plain = sonorant.fit(GaussianHMM(2, "diagonal"), fit.data, restarts=1).score(unseen)
    assert_allclose(scores, fit.score(unseen))
    assert (scores - plain).sum() > 0.5 * unseen.num_frames
    # A subject's second sequence profits from the first.
    assert (scores[1::2] - fit.score(unseen[1::2])).mean() > 1


@pytest.mark.extended
def test_gaps_are_filled_from_the_subjects_own_means(fit):
    whole = subjects(1)[0]
    holed = replace(whole, sequences=tuple(np.where(np.eye(16, 2) > 0, np.nan, s) for s in whole))
    filled = np.array([prediction.mean for prediction in fit.fill(holed, draws=40)])
    assert (filled - np.array(whole.sequences))[:, [0, 1], [0, 1]].std() < 7


@pytest.mark.extended
def test_vi_gibbs_and_nuts_agree_on_the_vectors(fit, tmp_path):
    found = ivectors(fit)
    for method in ("gibbs", "nuts"):
        drawn = ivectors(fit, method=method, warmup=100, draws=300)
        assert_allclose(drawn.means, found.means, atol=0.4 * found.covariances.max() ** 0.5)
        assert_allclose(drawn.covariances.mean(), found.covariances.mean(), rtol=0.15)
    found.save(tmp_path / "vectors.csv")
    table = pd.read_csv(tmp_path / "vectors.csv")
    assert_allclose(table["w0_sd"] ** 2, found.covariances[:, 0, 0])
    with pytest.raises(FileExistsError):
        found.save(tmp_path / "vectors.csv")


@pytest.mark.extended
def test_the_model_is_a_numpyro_program():
    model, data = SupervectorHMM(2, 3, 2), subjects(0, 4)[0]
    drawn = jax.jit(lambda key: Predictive(model, num_samples=2)(key, data, observe=False))(
        jax.random.key(0)
    )
    assert drawn["ivector"].shape == (2, 4, 3)
    assert drawn["observations"].shape == (2, 4, 32, 2)
    assert np.isfinite(drawn["observations"]).all()
