"""Long rows that are cut into blocks, which must give what one pass through them would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import forward_backward, log

from sonorant.kernels import forms, hmm_filter, hmm_log_likelihood, hmm_posterior, hmm_sample
from sonorant.kernels.rescue import WITHOUT_RESCUE

pytestmark = pytest.mark.usefixtures("quick_compile", "x64")

SHAPE = 3, 1001, 3
CHAINS = {
    "forgets": [[0.6, 0.3, 0.1], [0.2, 0.5, 0.3], [0.3, 0.3, 0.4]],
    "forgets slowly": 0.997 * np.eye(3) + 0.001,
    "never returns": [[0.99, 0.01, 0], [0, 0.99, 0.01], [0, 0, 1]],
    "never forgets": np.roll(np.eye(3), 1, 1),
}


@pytest.fixture(autouse=True)
def _cut_and_never_rescued(monkeypatch):
    monkeypatch.setattr(forms, "_LEAST_WORK_TO_CUT", {True: 0, False: np.inf})
    assert forms.blocks_per_row(*SHAPE, fused=False) > 10
    with WITHOUT_RESCUE(True):
        yield


def ragged(shape, seed=0):
    """Rows with their own first states, of which one is padded with NaN and one holds two."""
    rng = np.random.default_rng(seed)
    initial, scores = rng.normal(size=shape[::2]), 0.1 * rng.normal(size=shape)
    lengths, starts = np.full(shape[0], shape[1]), np.zeros(shape[:2], bool)
    lengths[1], starts[2, 400], scores[1, 530:] = 530, True, np.nan
    pieces = [(0, slice(None)), (1, slice(530)), (2, slice(400)), (2, slice(400, None))]
    return initial, scores, {"lengths": lengths, "starts": starts}, pieces


@pytest.mark.parametrize("kind", CHAINS)
def test_the_posterior_and_filter_are_exact_whatever_a_chain_remembers(kind):
    (initial, scores, ends, pieces), moves = ragged(SHAPE), log(CHAINS[kind])
    found = jax.device_get(hmm_posterior(initial, moves, scores, **ends))
    filtered = jax.device_get(hmm_filter(initial, moves, scores, **ends))
    exact = [forward_backward(initial[piece[0]], moves, scores[piece]) for piece in pieces]
    for piece, (total, marginals, _) in zip(pieces, exact, strict=True):
        assert_allclose(found.marginals[piece], marginals, atol=1e-11)
        assert_allclose(filtered.log_predictive[piece].sum(), total, atol=1e-10)
        assert_allclose(filtered.filtered[piece][-1], marginals[-1], atol=1e-11)
    assert_allclose(found.log_likelihood.sum(), sum(own[0] for own in exact), atol=1e-10)
    assert_allclose(found.transition_counts, sum(own[2] for own in exact), atol=1e-8)
    assert not found.marginals[1, 530:].any()


@pytest.mark.parametrize(
    ("states", "by_frame"),
    [
        (3, False),
        (3, True),
        *(
            pytest.param(*own, marks=pytest.mark.extended)
            for own in [(14, False), (14, True), (50, False)]
        ),
    ],
)
def test_each_row_has_its_own_gradient(states, by_frame):
    initial, scores, ends, pieces = ragged((*SHAPE[:2], states))
    moves = np.random.default_rng(1).normal(size=(states, states)) + 6 * np.eye(states)
    weights = np.array([1.0, 2.0, -3.0])

    def weighed(moves):
        given = jnp.broadcast_to(moves, (SHAPE[1], states, states)) if by_frame else moves
        return hmm_log_likelihood(initial, given, scores, **ends) @ weights

    exact = [
        weights[piece[0]] * forward_backward(initial[piece[0]], moves, scores[piece])[2]
        for piece in pieces
    ]
    assert_allclose(jax.jit(jax.grad(weighed))(moves), sum(exact), atol=1e-7)


def test_members_of_a_vmap_take_as_many_turns_as_they_need():
    scores, moves = ragged(SHAPE)[1][[0, 0, 2]], np.array([log(own) for own in CHAINS.values()])
    found = jax.vmap(lambda own: hmm_posterior(np.zeros(3), own, scores).marginals[0])(moves)
    exact = [forward_backward(np.zeros(3), own, scores[0])[1] for own in moves]
    assert_allclose(found, exact, atol=1e-11)


def test_a_drawn_path_is_the_one_that_uncut_rows_give():
    initial, scores, ends, _ = ragged(SHAPE)

    def draws():
        key = jax.random.key(0)
        return [hmm_sample(key, initial, log(own), scores, **ends) for own in CHAINS.values()]

    cut = draws()
    with forms.RUN_OFTEN(False):
        assert forms.blocks_per_row(*SHAPE, fused=False) == 1
        assert_array_equal(cut, draws())
