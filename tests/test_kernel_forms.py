"""The forms of the kernels that are meant for accelerators."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import enumerate_paths, forward_backward, log
from scipy.special import softmax
from scipy.stats import chisquare

from sonorant.kernels import forms, hmm_filter, hmm_posterior, hmm_sample, hmm_viterbi, strategy
from sonorant.kernels.hmm import fused
from sonorant.kernels.kalman import tridiagonal
from sonorant.kernels.rescue import WITHOUT_RESCUE

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.mark.parametrize("form", ["fused", "parallel"])
def test_a_strategy_changes_the_program_but_not_the_posterior(form):
    rng = np.random.default_rng(0)
    chain = [rng.normal(size=shape).astype("f") for shape in (3, (3, 3), (50, 20, 3))]
    lengths = rng.integers(1, 21, 50)
    with strategy("scan"):
        plain = str(jax.make_jaxpr(hmm_posterior)(*chain, lengths))
    with strategy(form):
        result = jax.device_get(hmm_posterior(*chain, lengths))
        assert str(jax.make_jaxpr(hmm_posterior)(*chain, lengths)) != plain
    for row, length in enumerate(lengths):
        total, marginals = forward_backward(*chain[:2], chain[2][row, :length])[:2]
        assert_allclose(result.log_likelihood[row], total, atol=1e-5)
        assert_allclose(result.marginals[row, :length], marginals, atol=1e-5)


@pytest.mark.parametrize(
    "transition",
    [[[0.8, 0.2], [0.3, 0.7]], [[0.999, 0.001], [0.002, 0.998]], [[1, 0], [0, 1]]],
    ids=["forgets", "forgets slowly", "never forgets"],
)
def test_blocks_of_a_long_row_are_exact_whatever_it_remembers(transition):
    scores = 0.1 * np.random.default_rng(1).normal(size=(2, 1100, 2))
    chain, lengths = (log([0.3, 0.7]), log(transition), scores), np.array([1100, 700])
    assert forms.blocks_per_row(*scores.shape, fused=True) > 10
    with strategy("scan"):
        best = hmm_viterbi(*chain, lengths)
    with strategy("fused"), WITHOUT_RESCUE(True):
        result = hmm_posterior(*chain, lengths)
        assert_array_equal(hmm_viterbi(*chain, lengths), best)
    for row, length in enumerate(lengths):
        total, marginals = forward_backward(*chain[:2], scores[row, :length])[:2]
        assert_allclose(result.log_likelihood[row], total, atol=1e-10)
        assert_allclose(result.marginals[row, :length], marginals, atol=1e-11)


@pytest.mark.parametrize("form", ["fused", "parallel"])
def test_paths_chosen_all_at_once_follow_the_posterior(form):
    rng = np.random.default_rng(2)
    initial, transition, scores = (0.5 * rng.normal(size=s) for s in (2, (2, 2), (5, 2)))
    paths, weights = enumerate_paths(initial, transition, scores)
    with strategy(form):
        draws = hmm_sample(jax.random.key(0), initial, transition, np.tile(scores, (9000, 1, 1)))
    counts = np.bincount(draws @ 2 ** np.arange(4, -1, -1), minlength=len(paths))
    assert chisquare(counts, 9000 * softmax(weights)).pvalue > 1e-3


def test_in_a_tree_an_impossible_sequence_leaves_later_ones_alone():
    rng = np.random.default_rng(3)
    initial, transition, scores = (rng.normal(size=s) for s in (2, (2, 2), (70, 2)))
    scores[11] = -np.inf
    found = hmm_filter(initial, transition, scores, starts=np.arange(70) == 21, parallel=True)
    total = forward_backward(initial, transition, scores[21:])[0]
    assert_allclose(found.log_predictive[21:].sum(), total)


def test_the_fused_kernel_follows_its_step_and_lowers_for_cuda():
    from jax.experimental.pallas import mosaic_gpu

    def step(last, entries, own, linked):
        return (
            jnp.where(linked, fused.fold(jnp.add, list(map(jnp.multiply, last, entries))), 1) * own
        )

    rng = np.random.default_rng(0)
    matrix, weights = rng.random((3, 3), "f"), rng.random((5, 2, 3), "f")
    linked = np.arange(10).reshape(5, 2, 1) % 7 > 1
    expected = weights.copy()
    for frame in range(1, 5):
        expected[frame] *= np.where(linked[frame], expected[frame - 1] @ matrix, 1)
    interpreter = None if forms.has_fused_kernel() else mosaic_gpu.InterpretGPUParams()
    with mosaic_gpu.force_gpu_interpret_mode(interpreter):
        assert_allclose(fused.sweep(step, matrix, weights, linked), expected, rtol=1e-5)
    traced = jax.jit(partial(fused.sweep, step)).trace(matrix, weights, linked)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_the_form_follows_the_shape_on_an_accelerator(monkeypatch):
    shapes = [(1, 100_000, 8, True), (1, 100_000, 8, False), (64, 1000, 200, True)]

    def chosen(backend):
        monkeypatch.setattr(jax, "default_backend", lambda: backend)
        return [forms.hmm_form(*shape) for shape in shapes], forms.kalman_in_parallel(500)

    with strategy("by-shape"):
        assert chosen("cpu") == (["scan"] * 3, False)
        assert chosen("gpu") == (["fused", "parallel", "scan"], True)
    with strategy("scan"):
        assert chosen("gpu") == (["scan"] * 3, False)


def test_the_models_chain_solver_follows_the_strategy():
    diagonal, coupling = np.full((5, 1, 1, 1), 3.0), np.r_[np.ones(4), 0].reshape(5, 1, 1, 1)
    chain = tridiagonal.Tridiagonal(diagonal, coupling, np.arange(5.0).reshape(5, 1, 1))
    with strategy("parallel"):
        means = jax.jit(tridiagonal.solve)(chain).means
    dense = 3 * np.eye(5) + np.eye(5, k=1) + np.eye(5, k=-1)
    assert_allclose(means.ravel(), np.linalg.solve(dense, np.arange(5.0)), atol=1e-6)
