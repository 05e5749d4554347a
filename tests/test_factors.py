"""Probabilistic PCA, mixtures of factor analysers and the lattice HMM."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import enumerate_paths, log
from scipy import stats
from scipy.special import logsumexp

import sonorant
from sonorant.distributions import Regression
from sonorant.distributions.isotropic_regression import IsotropicRegression
from sonorant.models import (
    FactorDensity,
    Lattice,
    LatticeHMM,
    MixtureOfFactorAnalyzers,
    ProbabilisticPCA,
)

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning"),
]


def dense(density, frame):
    """Each component's log p(frame, component), conditional mean and variances."""
    seen = ~np.isnan(frame)
    for weight, center, loadings, noise in zip(*density, strict=True):
        covariance = loadings @ loadings.T + np.diag(noise)
        own = covariance[np.ix_(seen, seen)]
        gain = covariance[:, seen] @ np.linalg.inv(own)
        score = stats.multivariate_normal.logpdf(frame[seen], center[seen], own) if own.size else 0
        mean = center + gain @ (frame - center)[seen]
        yield np.log(weight) + score, mean, np.diag(covariance - gain @ covariance[seen])


@pytest.fixture(scope="module")
def mixture():
    """Two crossing lines in unequal units, with a fifth of the values missing."""
    rng = np.random.default_rng(0)
    states = rng.integers(2, size=300)
    lines = np.array([[1, 1, 1], [1, -1, 2]])[states] * rng.normal(size=(300, 1))
    frames = (lines + 4 * states[:, None] + 0.25 * rng.normal(size=lines.shape)) * [1, 10, 100]
    gappy = np.where(rng.random(frames.shape) < 0.2, np.nan, frames)
    gappy[5] = np.nan
    model = MixtureOfFactorAnalyzers(2, 1)
    return sonorant.fit(model, gappy, restarts=1, max_iterations=200), frames, gappy, states


def test_a_mixture_learns_through_missing_values(mixture):
    fit, frames, gappy, states = mixture
    assert np.diff(fit.trace[0]).min() > -1e-7
    density, single = FactorDensity.of(fit), np.isnan(gappy).sum(1) == 1
    found = density.condition(frames).responsibilities.argmax(1)
    assert abs(np.corrcoef(found, states)[0, 1]) > 0.98
    mean, sd = density.fill(gappy[single])
    surprises = abs(mean - frames[single])[sd > 0] / sd[sd > 0]
    assert 0.8 < np.mean(surprises < 1.645) < 0.98
    assert np.median((sd / frames.std(0))[sd > 0]) < 0.3


def test_scores_and_fill_in_match_dense_conditioning(mixture):
    fit, _, gappy, _ = mixture
    density, frames = FactorDensity.of(fit), gappy[:40]
    parts = [list(map(np.array, zip(*dense(density, frame), strict=True))) for frame in frames]
    joint, means, variances = map(np.array, zip(*parts, strict=True))
    total = logsumexp(joint, 1)
    shares = np.exp(joint - total[:, None])
    assert_allclose(fit.log_predictive()[0][:40], total, atol=1e-7)
    for found, expected in zip(
        density.condition(frames), (total, shares, means, variances), strict=True
    ):
        assert_allclose(found, expected, atol=1e-7)
    mean, square = (np.einsum("nc,ncf->nf", shares, v) for v in (means, variances + means**2))
    assert_allclose(density.fill(frames).mean, mean, atol=1e-7)
    assert_allclose(density.fill(frames).sd ** 2, square - mean**2, atol=1e-6)


def test_the_force_is_the_gradient_of_the_log_density(mixture):
    density, frames = FactorDensity.of(mixture[0]), mixture[2][:20]
    score = density.log_density
    slopes = [(score(frames + step) - score(frames - step)) / 2e-5 for step in 1e-5 * np.eye(3)]
    assert_allclose(density.force(frames), np.transpose(slopes), atol=1e-5)


def test_pca_reaches_the_closed_form():
    rng = np.random.default_rng(1)
    frames = 7 + rng.normal(size=(4000, 2)) @ rng.normal(size=(2, 5)) * [1, 1, 2, 2, 3]
    frames += rng.normal(size=frames.shape) * [0.6, 0.8, 1, 1.2, 1.4]
    fit = sonorant.fit(ProbabilisticPCA(2), frames, "em", tolerance=1e-9, restarts=1)
    density = FactorDensity.of(fit)
    (axes,), (variances,) = density.principal_axes()
    eigenvalues, vectors = (part[..., ::-1] for part in np.linalg.eigh(np.cov(frames.T)))
    assert_allclose(density.noise, eigenvalues[2:].mean(), rtol=0.01)
    assert_allclose(variances, eigenvalues[:2], rtol=0.01)
    assert_allclose(abs(axes.T @ vectors[:, :2]), np.eye(2), atol=1e-3)


def test_the_isotropic_prior_is_a_conjugate_normal_gamma(x64):
    rng = np.random.default_rng(2)
    mean, vectors = rng.normal(size=(2, 1, 2)), rng.normal(size=(2, 6, 3))
    vectors[..., 0], vectors[1, 4:] = 1, 0
    statistics, point = vectors.mT @ vectors, rng.normal(size=5)

    @jax.jit
    def run():
        separate = Regression.of(mean, np.array([[2.0, 3.0]]), np.array([[0.5], [1.5]]))
        prior = IsotropicRegression.tying(separate)
        posterior = prior.update(statistics)
        gain = (prior.features(point) * statistics).sum() - prior.log_evidence(statistics)
        draws = jax.vmap(posterior.sample)(jax.random.split(jax.random.key(0), 20_000))
        average = jax.vmap(prior.features)(draws).mean(0)
        densities = prior.log_prob(point), posterior.log_prob(jnp.asarray(point)) - gain
        return densities, average, posterior.expected_features()

    densities, average, expected = run()
    precision = np.exp(2 * point[-1])
    weights = stats.norm.logpdf(point[:4], mean.ravel(), (precision * np.tile([2, 3], 2)) ** -0.5)
    noise = stats.gamma.logpdf(precision, 2, scale=1) + np.log(2 * precision)
    assert_allclose(densities, weights.sum() + noise)
    assert_allclose(average, expected, atol=0.03)


@pytest.mark.parametrize(
    ("lattice", "degrees"),
    [
        (Lattice(3, stay=False), [3, 5, 3, 5, 8, 5, 3, 5, 3]),
        (Lattice(3, neighbours="faces"), [3, 4, 3, 4, 5, 4, 3, 4, 3]),
        (Lattice(4, 3, "faces", stay=False, wrap=True), [6] * 64),
        (Lattice(2, 1, wrap=True), [2, 2]),
    ],
)
def test_cells_have_their_neighbours(lattice, degrees):
    assert_array_equal(lattice.adjacent.sum(1), degrees)
    assert_array_equal(lattice.adjacent, lattice.adjacent.T)


@pytest.mark.extended
def test_a_lattice_of_gaussians_unrolls_a_curve():
    rng = np.random.default_rng(3)
    walk = abs(np.cumsum(rng.integers(-1, 2, size=400)) % 6 - 3)
    frames = np.column_stack([walk, np.sin(walk)]) * 10 + rng.normal(size=(400, 2))
    frames[1, 0] = np.nan
    fit = sonorant.fit(LatticeHMM(Lattice(4, 1)), [frames[:4], frames[4:]], restarts=1)
    positions = fit.model.positions(fit.marginals()[1])[:, 0]
    assert abs(np.corrcoef(positions, walk[4:])[0, 1]) > 0.99
    assert abs(np.diff(fit.states()[1])).max() == 1
    center, offsets, covariance = (fit.parameters[n] for n in ("center", "offsets", "covariance"))
    assert_allclose(covariance, np.eye(2), atol=0.25)
    roots = np.broadcast_to(np.linalg.cholesky(covariance), (4, 2, 2))
    cells = FactorDensity(np.ones(4), center + offsets.T, roots, np.zeros((4, 2)))
    scores = np.array([[part[0] for part in dense(cells, frame)] for frame in frames[:4]])
    moves = np.array([[3, 3, 0, 0], [2, 2, 2, 0], [0, 2, 2, 2], [0, 0, 3, 3]]) / 6
    weights = enumerate_paths(log(np.ones(4) / 4), log(moves), scores)[1]
    assert_allclose(fit.score()[0], logsumexp(weights))


def test_the_map_game_is_solved():
    game = runpy.run_path(str(Path(__file__).parent.parent / "examples/map_game.py"))
    grid, found = game["play"](0)
    assert game["solved"](grid, found)
    assert not game["solved"](grid, np.roll(found, 1, 0))


def test_a_lattice_takes_an_emission_for_each_column_that_it_names():
    model = LatticeHMM(Lattice(2), {"level": "gaussian", "count": "poisson"})
    table = pd.DataFrame(np.random.default_rng(0).poisson(9, (30, 3)))
    data = model.read(table.set_axis(["level", "other", "count"], axis=1))
    assert model.adapt(data)[0].emission.columns == data.columns == ("level", "count")
