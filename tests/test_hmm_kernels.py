import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal
from oracles import LEFT_TO_RIGHT, enumerate_paths, enumerate_posterior, forward_backward, log
from scipy.special import logsumexp, softmax
from scipy.stats import chisquare, norm

from sonorant.kernels import hmm_filter, hmm_log_likelihood, hmm_posterior, hmm_sample, hmm_viterbi

pytestmark = pytest.mark.usefixtures("quick_compile")


def cast(dtype, *arrays):
    return [jnp.asarray(array, dtype) for array in arrays]


def left_to_right(means, observations):
    scores = norm.logpdf(np.array(observations)[:, None], means)
    return log([1.0, 0, 0]), log(LEFT_TO_RIGHT), scores


def random_chain(rng, shape, spread=2.0, sparsity=0.0, steps=()):
    states = shape[-1]
    transition = rng.normal(size=(*steps, states, states))
    forbidden = (rng.random(transition.shape) < sparsity) & ~np.eye(states, dtype=bool)
    initial = np.where(rng.random(states) < sparsity, -np.inf, rng.normal(size=states))
    initial[0] = 0
    return initial, np.where(forbidden, -np.inf, transition), spread * rng.normal(size=shape)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize(
    ("means", "observations", "expected", "path"),
    [
        ([0, 5, 50], [0, 50, 5, 5], -1018.689060, [0, 1, 1, 1]),
        ([0, 5, 20], [0, 20, 5, 5], -118.689060, [0, 1, 1, 1]),
        ([0, 5, 10], [0, 5] + [10] * 5 + [5] * 4, -64.713476, [0, 1] + [2] * 9),
    ],
)
def test_evidence_for_unreachable_states(dtype, parallel, means, observations, expected, path):
    chain = left_to_right(means, observations)
    potentials = cast(dtype, *chain)
    result = hmm_posterior(*potentials, parallel=parallel)
    assert result.marginals.dtype == dtype
    assert_allclose(result.log_likelihood, expected, rtol=1e-6)
    assert_allclose(result.marginals, forward_backward(*chain)[1], atol=1e-4)
    assert result.marginals[1, 2] == 0
    assert_allclose(hmm_filter(*potentials, parallel=parallel).log_likelihood, expected, rtol=1e-6)
    assert_array_equal(hmm_viterbi(*potentials, parallel=parallel), path)


def test_a_rare_transition_is_counted(dtype):
    scores = norm.logpdf(np.repeat([0, 10], 5)[:, None], [0, 10])
    transition = log([[1 - 1e-9, 1e-9], [1e-9, 1 - 1e-9]])
    result = hmm_posterior(*cast(dtype, log([0.5, 0.5]), transition, scores))
    assert_allclose(result.log_likelihood, -30.605798, rtol=1e-6)
    assert_allclose(result.transition_counts, [[4, 1], [0, 4]], atol=1e-5)


def test_gradients_with_structural_zeros(dtype):
    observations = [0, 0, 2, 2, 4, 4]
    initial, transition, scores = cast(dtype, *left_to_right([0, 2, 4], observations))

    def likelihood(means):
        frames = jnp.asarray(observations, dtype)[:, None]
        return hmm_log_likelihood(initial, transition, jax.scipy.stats.norm.logpdf(frames, means))

    value, gradient = jax.value_and_grad(likelihood)(jnp.asarray([0, 2, 4], dtype))
    assert_allclose(value, -9.745804, atol=1e-5)
    assert_allclose(gradient, [0.202847, 0.383958, -0.197294], atol=1e-5)
    value, gradients = jax.value_and_grad(
        lambda *chain: hmm_posterior(*chain).marginals[2, 1], (0, 1, 2)
    )(initial, transition, scores)
    assert_allclose([value, gradients[2][2, 1]], [0.899641, 0.090287], atol=1e-5)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.extended
def test_a_million_frames_lose_no_digits(dtype, parallel, optimized):
    frames, transition = 1_000_000, np.array([[0.9, 0.1], [0.1, 0.9]])
    chain = cast(dtype, log([0.5, 0.5]), log(transition), np.full((frames, 2), -55.3))
    result = hmm_posterior(*chain, parallel=parallel)
    assert_allclose(result.log_likelihood, -55.3 * frames, rtol=3e-7)
    assert_allclose(result.marginals, 0.5, atol=1e-5)
    assert_allclose(result.transition_counts, transition * (frames - 1) / 2, rtol=1e-4)


@pytest.mark.parametrize("shape", [(1, 12, 3), (3, 12, 7), (9, 12, 4), (30, 12, 11), (25, 6, 40)])
@pytest.mark.extended
def test_ragged_sparse_chains_with_extreme_scores(dtype, shape, optimized):
    rng = np.random.default_rng(0)
    for spread in (1, 1, 5, 10, 20, 40, 100, 400):
        initial, transition, scores = random_chain(rng, shape, spread, rng.choice([0, 0.5, 0.9]))
        lengths = rng.integers(1, shape[1] + 1, shape[0])
        padding = np.arange(shape[1]) >= lengths[:, None]
        scores[padding] = np.nan
        result = hmm_posterior(*cast(dtype, initial, transition, scores), lengths)
        rows = [
            forward_backward(initial, transition, row[:length])
            for row, length in zip(scores, lengths, strict=True)
        ]
        totals, marginals, counts = zip(*rows, strict=True)
        tolerance = 30 * spread * np.finfo(dtype).eps
        found, marginals = np.asarray(result.marginals), np.concatenate(marginals)
        assert_allclose(result.log_likelihood, totals, rtol=tolerance, atol=tolerance)
        assert_allclose(found[~padding], marginals, atol=3 * tolerance)
        assert_allclose(result.transition_counts, sum(counts), atol=30 * tolerance)
        assert not found[padding].any()
        assert not found[~padding][marginals == 0].any()


@pytest.mark.parametrize("rows", [2, 9])
def test_a_sharp_ring_is_exact_over_its_arcs(rows):
    rng, unit = np.random.default_rng(rows), np.eye(24)
    steps = sum(np.roll(unit, jump, 1) * rng.random((24, 1)) for jump in (0, 1, 3))
    initial, transition, scores = log(unit[0]), log(steps), 60 * rng.normal(size=(rows, 14, 24))
    scores[0, 3] = -np.inf
    starts = np.arange(14) == 8
    found = hmm_posterior(*cast(np.float32, initial, transition, scores), 13, starts=starts)
    parts = [
        forward_backward(initial, transition, part)
        for row in scores[1:]
        for part in np.split(row[:13], [8])
    ]
    totals, marginals, counts = zip(*parts, strict=True)
    assert_allclose(found.log_likelihood, [-np.inf, *np.reshape(totals, (-1, 2)).sum(1)], atol=1e-3)
    assert_allclose(np.vstack(found.marginals[1:, :13]), np.vstack(marginals), atol=1e-4)
    assert_allclose(found.transition_counts, sum(counts), atol=1e-4)
    assert not found.marginals[0].any()


@pytest.mark.parametrize("states", [3, 6])
def test_sharp_sparse_matrices_by_frame_with_anything_as_padding(states):
    rng = np.random.default_rng(states)
    for spread in (1, 10, 30, 100):
        initial, transition, scores = random_chain(rng, (2, 5, states), spread, 0.5, (2, 5))
        transition += spread * rng.normal(size=(2, 5, 1, states))
        transition[1, 4] = scores[1, 4] = transition[:, 0] = np.nan
        found = hmm_posterior(*cast(np.float32, initial, transition, scores), [5, 4])
        totals, marginals, counts = zip(
            enumerate_posterior(initial, transition[0], scores[0]),
            enumerate_posterior(initial, transition[1, :4], scores[1, :4]),
            strict=True,
        )
        assert_allclose(found.log_likelihood, totals, atol=1e-3)
        assert_allclose(np.vstack(found.marginals)[:9], np.vstack(marginals), atol=1e-4)
        assert_allclose(found.transition_counts, sum(counts), atol=1e-4)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("steps", [(), (7,), (2, 7)])
def test_every_kernel_matches_enumeration(x64, steps, parallel):
    initial, transition, scores = random_chain(np.random.default_rng(1), (2, 7, 3), 2, 0.3, steps)
    arguments = initial, transition, scores, np.array([7, 5])
    result = hmm_posterior(*arguments, parallel=parallel)
    filtered = hmm_filter(*arguments, parallel=parallel)
    paths = hmm_viterbi(*arguments, parallel=parallel)
    transition, counts = np.broadcast_to(transition, (2, 7, 3, 3)), 0
    for row, length in enumerate([7, 5]):
        for end in range(1, length + 1):
            chain = initial, transition[row, :end], scores[row, :end]
            total, marginals, row_counts = enumerate_posterior(*chain)
            assert_allclose(filtered.log_predictive[row, :end].sum(), total)
            assert_allclose(filtered.filtered[row, end - 1], marginals[-1], atol=1e-12)
        counts += row_counts
        assert_allclose(result.log_likelihood[row], total)
        assert_allclose(result.marginals[row, :length], marginals, atol=1e-12)
        candidates, weights = enumerate_paths(*chain)
        assert_array_equal(paths[row], [*candidates[weights.argmax()], *[-1] * (7 - length)])
    assert_allclose(result.transition_counts, counts, atol=1e-12)


def test_the_unused_first_matrix_may_be_left_out(x64):
    initial, transition, scores = random_chain(np.random.default_rng(2), (5, 3), steps=(5,))
    expected = enumerate_posterior(initial, transition, scores)[0]
    assert_allclose(hmm_log_likelihood(initial, transition[1:], scores), expected)


@pytest.mark.parametrize("parallel", [False, True])
def test_packed_sequences_equal_separate_ones(x64, parallel):
    initial, transition, scores = random_chain(np.random.default_rng(3), (10, 3))
    starts = np.isin(np.arange(10), [1, 6])
    packed = hmm_posterior(initial, transition, scores, 9, starts=starts, parallel=parallel)
    parts = [enumerate_posterior(initial, transition, s) for s in np.split(scores[:9], [1, 6])]
    totals, marginals, counts = zip(*parts, strict=True)
    assert_allclose(packed.log_likelihood, sum(totals))
    assert_allclose(packed.marginals[:9], np.concatenate(marginals))
    assert_allclose(packed.transition_counts, sum(counts))


@pytest.mark.parametrize(
    ("steps", "pooled"),
    [
        pytest.param((), False, marks=pytest.mark.extended),
        pytest.param((), True, marks=pytest.mark.exhaustive),
        ((2, 5), True),
    ],
)
def test_derivatives_match_finite_differences(x64, steps, pooled):
    chain = random_chain(np.random.default_rng(4), (2, 5, 3), steps=steps)
    lengths = np.array([5, 3])
    check_grads(lambda *c: hmm_log_likelihood(*c, lengths, pooled=pooled), chain, 2, eps=1e-5)


@pytest.mark.parametrize("spread", [1, 300])
def test_sampled_paths_follow_the_posterior(spread):
    initial, transition, scores = random_chain(np.random.default_rng(5), (4, 3), 0.5, 0.3)
    initial[2], scores[0, 2] = -np.inf, spread
    transition[:2, 2], scores[1, 2] = -np.inf, spread
    paths, weights = enumerate_paths(initial, transition, scores)
    draws = hmm_sample(jax.random.key(0), initial, transition, np.tile(scores, (20000, 1, 1)))
    counts = np.bincount(np.asarray(draws) @ 3 ** np.arange(3, -1, -1), minlength=len(paths))
    possible = np.isfinite(weights)
    assert not counts[~possible].any()
    assert chisquare(counts[possible], 20000 * softmax(weights)[possible]).pvalue > 1e-3


@pytest.mark.parametrize(("rows", "states"), [(1, 3), (2, 40), (9, 4), (19, 14)])
def test_paths_in_every_layout(x64, rows, states):
    rng = np.random.default_rng(states)
    initial, transition, scores = random_chain(rng, (rows, 1200 // rows * 4, states), 1, 0.5)
    # Each row repeats one short sequence, so its draws show the posterior.
    scores[:] = np.tile(scores[0, :4], (scores.shape[1] // 4, 1))
    starts = np.broadcast_to(np.arange(scores.shape[1]) % 4 == 0, scores.shape[:2])
    best = initial + scores[0, 0]
    for frame in scores[0, 1:4]:
        best = (best[:, None] + transition).max(0) + frame

    def weigh(paths):
        steps = transition[paths[:, :-1], paths[:, 1:]].sum(1)
        return initial[paths[:, 0]] + steps + scores[0, np.arange(4), paths].sum(1)

    paths = hmm_viterbi(initial, transition, scores, starts=starts)
    assert_allclose(weigh(np.reshape(paths, (-1, 4))), best.max())
    draws = hmm_sample(jax.random.key(1), initial, transition, scores, starts=starts)
    draws = np.reshape(draws, (-1, 4))
    assert np.isfinite(weigh(draws)).all()
    marginals = forward_backward(initial, transition, scores[0, :4])[1]
    errors = np.eye(states)[draws].mean(0) - marginals
    assert (abs(errors) <= 4.5 * np.sqrt((marginals + 1e-3) / len(draws))).all()


def test_a_nan_among_the_moves_gives_no_path():
    initial, transition, scores = random_chain(np.random.default_rng(6), (2, 4, 3))
    transition[0, 1] = np.nan
    assert_array_equal(hmm_viterbi(initial, transition, scores), -1)


def test_vmap_redoes_only_what_needs_it():
    easy, hard = (left_to_right([0, 5, 50], [0, frame, 5, 5]) for frame in (5, 50))
    stacked = jnp.stack([easy[2], hard[2]])
    gradient = jax.vmap(jax.value_and_grad(lambda s: hmm_log_likelihood(*easy[:2], s)))
    values, marginals = jax.jit(gradient)(stacked)
    assert_allclose(values, [logsumexp(enumerate_paths(*c)[1]) for c in (easy, hard)], rtol=1e-6)
    assert_allclose(marginals[1], enumerate_posterior(*hard)[1], atol=1e-5)


def test_an_impossible_sequence_leaves_the_others_alone():
    initial, transition, scores = random_chain(np.random.default_rng(6), (2, 4, 3))
    scores[0, 2] = -np.inf
    result = hmm_posterior(initial, transition, scores)
    total, _, counts = enumerate_posterior(initial, transition, scores[1])
    assert_allclose(result.log_likelihood, [-np.inf, total], rtol=1e-5)
    assert_allclose(result.transition_counts, counts, atol=1e-5)
    assert not result.marginals[0].any()
    assert_array_equal(hmm_viterbi(initial, transition, scores)[0], -1)


@pytest.mark.parametrize(
    ("shapes", "lengths", "message"),
    [
        ([(2,), (3, 3), (5, 3)], None, "log_initial"),
        ([(3,), (3, 2), (5, 3)], None, "log_transition"),
        ([(3,), (3, 3), (3,)], None, "log_emission"),
        ([(3,), (3, 3), (0, 3)], None, "no frames"),
        ([(3,), (3, 3), (2, 5, 3)], [5, 6], "from 0 to 5"),
        ([(3,), (3, 3), (2, 5, 3)], [5, 5, 5], "lengths has shape"),
    ],
)
def test_wrong_shapes_are_named(shapes, lengths, message):
    with pytest.raises(ValueError, match=message):
        hmm_posterior(*map(np.zeros, shapes), lengths)
