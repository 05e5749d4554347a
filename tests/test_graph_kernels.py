"""The sparse-graph kernels against enumeration of every path."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

from sonorant.kernels.graph import (
    Arcs,
    Graph,
    graph_log_likelihood,
    graph_posterior,
    graph_viterbi,
    stack_graphs,
)

pytestmark = pytest.mark.usefixtures("quick_compile")


def random_graph(rng):
    nodes, junctions = rng.integers(1, 5), rng.integers(1, 4)

    def weights(size):
        return np.where(rng.random(size) < 0.25, -np.inf, rng.normal(size=size))

    def arcs(sources, targets):
        count = rng.integers(1, 4)
        return Arcs(
            rng.integers(sources, size=count), rng.integers(targets, size=count), weights(count)
        )

    return Graph(
        *map(weights, (junctions, junctions, nodes, nodes)),
        arcs(junctions, nodes),
        arcs(nodes, junctions),
    )


def all_paths(graph, emission):
    """Every path as (score, nodes, whether each was entered from a junction)."""

    def enter(junction, score, nodes, entered):
        if len(nodes) == len(emission):
            yield score + graph.log_final[junction], nodes, entered
            return
        for source, target, weight in zip(*graph.entries, strict=True):
            if source == junction:
                yield from visit(target, score + weight, nodes, (*entered, True))

    def visit(node, score, nodes, entered):
        score, nodes = score + emission[len(nodes), node], (*nodes, node)
        if score == -np.inf:
            return
        for source, target, weight in zip(*graph.exits, strict=True):
            if source == node:
                yield from enter(target, score + weight, nodes, entered)
        for step, weights in enumerate((graph.log_stay, graph.log_advance)):
            if len(nodes) < len(emission) and node + step < len(weights):
                yield from visit(node + step, score + weights[node], nodes, (*entered, False))

    starts = enumerate(graph.log_initial)
    return [p for j, score in starts for p in enter(j, score, (), ()) if p[0] > -np.inf]


@pytest.mark.parametrize("scale", [1, 300])
def test_a_batch_of_different_graphs_matches_enumeration(dtype, scale):
    rng = np.random.default_rng(scale)
    graphs, lengths = [random_graph(rng) for _ in range(150)], rng.integers(6, size=150)
    emission = (scale * rng.normal(size=(150, 5, 4))).astype(dtype)
    emission[rng.random(emission.shape) < 0.05] = -np.inf
    emission[np.arange(5) >= lengths[:, None]] = np.nan
    found, best = jax.device_get(
        [run(stack_graphs(graphs), emission, lengths) for run in (graph_posterior, graph_viterbi)]
    )
    assert found.marginals.dtype == dtype
    tolerance, possible = 20 * scale * np.finfo(dtype).eps, 0
    for row, (graph, length) in enumerate(zip(graphs, lengths, strict=True)):
        paths = all_paths(graph, emission[row, :length].astype(float))
        scores = np.array([-np.inf, *(path[0] for path in paths)])
        total, marginals, stays = logsumexp(scores), np.zeros((5, 4)), np.zeros(4)
        for score, nodes, entered in paths:
            chance = np.exp(score - total)
            marginals[np.arange(length), list(nodes)] += chance
            for t in range(1, length):
                stays[nodes[t]] += chance * (nodes[t] == nodes[t - 1] and not entered[t])
        assert_allclose(found.log_likelihood[row], total, atol=5 * tolerance)
        assert_allclose(found.marginals[row], marginals, atol=tolerance)
        assert_allclose(found.counts.log_stay[row], stays, atol=5 * tolerance)
        assert_allclose(best.log_score[row], scores.max(), atol=5 * tolerance)
        assert (best.nodes[row, length * bool(paths) :] == -1).all()
        taken = tuple(best.nodes[row, :length]), tuple(best.entered[row, :length])
        assert (
            not paths or max(p[0] for p in paths if p[1:] == taken) > scores.max() - 5 * tolerance
        )
        possible += bool(paths) and length > 2
    assert possible > 15


def loop():
    rng = np.random.default_rng(0)
    entries = Arcs(np.array([0, 0, 1]), np.array([0, 2, 2]), rng.normal(size=3))
    exits = Arcs(np.array([1, 2, 2]), np.array([0, 0, 1]), rng.normal(size=3))
    return Graph(*(rng.normal(size=size) for size in (2, 2, 3, 3)), entries, exits)


@pytest.mark.usefixtures("x64")
def test_the_gradient_in_every_weight_matches_finite_differences():
    graph, emission = loop(), np.random.default_rng(1).normal(size=(4, 3))

    def moved(step):
        arcs = [
            a._replace(log_weights=a.log_weights + s)
            for a, s in zip(graph[4:], (step[10:13], step[13:16]), strict=True)
        ]
        weights = (
            w + step[a:b] for w, a, b in zip(graph, (0, 2, 4, 7), (2, 4, 7, 10), strict=False)
        )
        return Graph(*weights, *arcs), emission + step[16:].reshape(4, 3)

    def exact(step):
        return logsumexp([path[0] for path in all_paths(*moved(step))])

    expected = [(exact(step) - exact(-step)) / 2e-5 for step in 1e-5 * np.eye(28)]
    gradient = jax.jit(jax.grad(lambda step: graph_log_likelihood(*moved(step))))(np.zeros(28))
    assert_allclose(gradient, expected, atol=1e-8)


def test_a_shared_graph_is_the_same_as_copies_and_float32_lasts():
    emission = 5 * np.random.default_rng(2).normal(size=(2, 5000, 3))
    shared = graph_posterior(loop(), emission.astype(np.float32), [5000, 70])
    with jax.enable_x64(True):
        copies = jax.device_get(graph_posterior(stack_graphs([loop()] * 2), emission, [5000, 70]))
    assert_allclose(shared.log_likelihood, copies.log_likelihood, rtol=1e-5)
    assert_allclose(shared.marginals, copies.marginals, atol=1e-4)
    assert_array_equal(shared.marginals[1, 70:], 0)


def test_bad_shapes_are_named():
    with pytest.raises(ValueError, match="has 3 nodes"):
        graph_viterbi(loop(), np.zeros((4, 2)))
    with pytest.raises(ValueError, match="2 graphs"):
        graph_viterbi(stack_graphs([loop()] * 2), np.zeros((3, 4, 3)))
    with pytest.raises(ValueError, match="exits has an end outside"):
        graph_viterbi(loop()._replace(exits=loop().entries), np.zeros((4, 3)))


def test_weights_that_are_whole_numbers_are_stacked_as_floats():
    whole = loop()._replace(log_initial=np.array([0]))
    other = loop()._replace(log_initial=np.array([-0.5, -1.5]))
    assert_array_equal(stack_graphs([whole, other]).log_initial, [[0, -np.inf], [-0.5, -1.5]])
