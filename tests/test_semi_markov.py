"""The segment kernels, against enumeration and the Kalman filter."""

import itertools
from collections import Counter

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from sonorant import kernels
from sonorant.kernels import Arcs, Graph

pytestmark = pytest.mark.usefixtures("x64", "quick_compile")
COLUMNS, LENGTHS = np.array([0, 1, 0]), np.array([5, 3, 1, 0])


def random_case(seed):
    """Two junctions and three nodes, two of which share a column. Some weights forbid."""
    rng = np.random.default_rng(seed)

    def weights(*shape):
        return np.where(rng.random(shape) < 0.2, -np.inf, rng.normal(size=shape))

    junctions, nodes = np.indices((2, 3)).reshape(2, -1)
    arcs = Arcs(junctions, nodes, weights(6)), Arcs(nodes, junctions, weights(6))
    table = weights(len(LENGTHS), 5, 3, 2) * 10.0 ** (seed % 3)
    table[:, 0, 1:] = table[1, 3:] = np.nan
    return Graph(weights(2), weights(2), weights(3), weights(3), *arcs), table


def enumerate_paths(graph, table, length, combine):
    """The score of every sequence of (node, duration), with its ways between nodes combined."""
    entries, exits = (arcs.log_weights.reshape(2, 3) for arcs in graph[4:])
    direct = np.full((2, 3, 3), -np.inf)
    direct[0, [0, 1, 2], [0, 1, 2]] = graph.log_stay
    direct[1, [0, 1], [1, 2]] = graph.log_advance[:2]
    moves = combine(np.concatenate([direct, exits[:, :, None] + entries[:, None]]), 0)
    first = combine(graph.log_initial[:, None] + entries, 0)
    last = combine(graph.log_final[:, None] + exits, 0)
    scores = {} if length else {(): combine(graph.log_initial + graph.log_final, 0)}
    for count in range(1, length + 1):
        for sizes in filter(lambda s: sum(s) == length, itertools.product([1, 2, 3], repeat=count)):
            for path in map(np.array, itertools.product(range(3), repeat=count)):
                own = table[np.cumsum(sizes) - 1, np.subtract(sizes, 1), COLUMNS[path]].sum()
                between = first[path[0]] + moves[path[:-1], path[1:]].sum() + last[path[-1]]
                scores[tuple(zip(path.tolist(), sizes, strict=True))] = own + between
    return scores


def segments_of(nodes, onsets):
    starts = np.flatnonzero(onsets)
    sizes = np.diff(starts, append=(nodes >= 0).sum())
    return tuple(zip(nodes[starts].tolist(), sizes.tolist(), strict=True))


@pytest.mark.parametrize("seed", range(12))
def test_sums_marginals_and_best_paths_equal_enumeration(seed):
    graph, table = random_case(seed)
    found = jax.device_get(kernels.semi_markov_posterior(graph, table, LENGTHS, COLUMNS))
    best = jax.device_get(kernels.semi_markov_viterbi(graph, table, LENGTHS, COLUMNS))
    for row, length in enumerate(LENGTHS):
        scores = enumerate_paths(graph, table[row], length, logsumexp)
        total, marginals = logsumexp(list(scores.values())), np.zeros((5, 2))
        for path, score in scores.items():
            if path and score > -np.inf:
                states = COLUMNS[np.repeat(*np.transpose(path))]
                marginals[np.arange(length), states] += np.exp(score - total)
        assert_allclose(found.log_likelihood[row], total)
        assert_allclose(found.marginals[row], marginals, atol=1e-10)
        peaks = enumerate_paths(graph, table[row], length, np.max)
        assert_allclose(best.log_score[row], max(peaks.values()))
        path = segments_of(best.nodes[row], best.onsets[row])
        assert_allclose(peaks.get(path, -np.inf), best.log_score[row])


def test_drawn_paths_have_their_posterior_frequencies():
    (graph, table), count = random_case(0), 4000
    scores = enumerate_paths(graph, table[0], 3, logsumexp)
    tables = np.broadcast_to(table[0], (count, 5, 3, 2))
    drawn = kernels.semi_markov_sample(jax.random.key(0), graph, tables, 3, COLUMNS)
    seen = Counter(map(segments_of, np.asarray(drawn.nodes), np.asarray(drawn.onsets)))
    chances = np.exp(list(scores.values()) - logsumexp(list(scores.values())))
    assert chances.max() < 0.6
    errors = np.array([seen[path] / count for path in scores]) - chances
    assert (abs(errors) <= 4.5 * np.sqrt(chances / count)).all()


def test_shapes_that_do_not_fit_are_refused():
    graph, table = random_case(0)
    with pytest.raises(ValueError, match="3 nodes"):
        kernels.semi_markov_viterbi(graph, table)
    with pytest.raises(ValueError, match="column outside"):
        kernels.semi_markov_viterbi(graph, table, columns=[0, 1, 2])
    astray = graph._replace(exits=Arcs(np.array([3]), np.array([0]), np.zeros(1)))
    with pytest.raises(ValueError, match="exits has an end outside 0 to 2"):
        kernels.semi_markov_viterbi(astray, table, columns=COLUMNS)
