"""The forms of the kernels that are meant for accelerators."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import forward_backward

from sonorant.kernels import forms, hmm_posterior, strategy
from sonorant.kernels.hmm import fused as hmm_fused
from sonorant.kernels.kalman import tridiagonal

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.mark.parametrize("form", ["fused", "parallel"])
def test_a_strategy_changes_the_program_but_not_the_posterior(form):
    rng = np.random.default_rng(0)
    chain = [rng.normal(size=shape).astype("f") for shape in (2, (2, 2), (130, 4, 2))]
    lengths = rng.integers(1, 5, 130)
    plain = str(jax.make_jaxpr(hmm_posterior)(*chain, lengths))
    with strategy(form):
        result = jax.device_get(hmm_posterior(*chain, lengths))
        assert str(jax.make_jaxpr(hmm_posterior)(*chain, lengths)) != plain
    for row, length in enumerate(lengths):
        total, marginals = forward_backward(*chain[:2], chain[2][row, :length])[:2]
        assert_allclose(result.log_likelihood[row], total, atol=1e-5)
        assert_allclose(result.marginals[row, :length], marginals, atol=1e-5)


def test_the_fused_kernel_needs_no_rescue_and_lowers_for_cuda():
    rng = np.random.default_rng(0)
    matrix, emission = rng.random((2, 2), "f"), rng.random((3, 2, 1), "f")
    linked = np.arange(3).reshape(3, 1, 1) < 2
    backward = partial(hmm_fused.sweep, floor=0.0, small=1.0, reverse=True)
    expected = emission[0] * (matrix.T @ (emission[1] * (matrix.T @ emission[2])))
    messages, totals = backward(matrix, emission, linked, interpret=True)
    assert_allclose(messages[0] * totals.prod(), expected, rtol=1e-5)

    traced = jax.jit(partial(backward, interpret=False)).trace(matrix, emission, linked)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_the_form_follows_the_shape_only_when_asked_on_an_accelerator(monkeypatch):
    shapes = [(1, 100_000, 8), (256, 500, 16), (64, 1000, 64)]

    def chosen():
        return [forms.hmm_form(*s, np.float32) for s in shapes], forms.kalman_in_parallel(500)

    with strategy("by-shape"):
        assert chosen() == (["scan"] * 3, False)
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        assert chosen() == (["parallel", "fused", "scan"], True)
    assert chosen() == (["scan"] * 3, False)


def test_the_models_chain_solver_follows_the_strategy():
    diagonal, coupling = np.full((5, 1, 1, 1), 3.0), np.r_[np.ones(4), 0].reshape(5, 1, 1, 1)
    chain = tridiagonal.Tridiagonal(diagonal, coupling, np.arange(5.0).reshape(5, 1, 1))
    with strategy("parallel"):
        means = jax.jit(tridiagonal.solve)(chain).means
    dense = 3 * np.eye(5) + np.eye(5, k=1) + np.eye(5, k=-1)
    assert_allclose(means.ravel(), np.linalg.solve(dense, np.arange(5.0)), atol=1e-6)
