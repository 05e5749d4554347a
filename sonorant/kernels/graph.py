"""Exact inference on sparse graphs, in log space, at a cost per frame of nodes plus arcs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from sonorant.kernels.numerics import finite_or_zero, logsumexp, softmax, weighted
from sonorant.kernels.precision import in_precision_of
from sonorant.kernels.ragged import check_lengths, following

type AnyArray = Array | np.ndarray


class Arcs(NamedTuple):
    """A list of weighted arcs, for the `entries` or `exits` of a `Graph`.

    Attributes:
        sources: The number of the junction or node that each arc leaves, of shape (arcs,).
        targets: That of the one that it reaches, likewise.
        log_weights: Each arc's log weight, likewise.
    """

    sources: Int[AnyArray, "*sequences arcs"]
    targets: Int[AnyArray, "*sequences arcs"]
    log_weights: Float[AnyArray, "*sequences arcs"]


class Graph(NamedTuple):
    """A sparse chain of states, such as a word's phones or a loop over words.

    A *node* emits one frame each time it is visited. A *junction* emits nothing, and joins any
    nodes to any others between two frames, so a loop over W words needs 2W arcs and not W². A path
    begins and ends at a junction. Weights need not be normalised, and may be minus infinity.

    Attributes:
        log_initial: The log weight of beginning at each junction, of shape (junctions,).
        log_final: That of ending at each, likewise.
        log_stay: That of staying at each node, of shape (nodes,).
        log_advance: That of going from each node to the next in number, likewise.
        entries: The arcs from junctions to nodes.
        exits: The arcs from nodes to junctions.

    Example:
        ```python
        import numpy as np

        from sonorant.kernels import Arcs, Graph, graph_viterbi

        # A loop over one word of two nodes.
        loop = Graph(
            log_initial=np.zeros(1),
            log_final=np.zeros(1),
            log_stay=np.log([0.5, 0.5]),
            log_advance=np.array([np.log(0.5), -np.inf]),
            entries=Arcs(np.array([0]), np.array([0]), np.zeros(1)),
            exits=Arcs(np.array([1]), np.array([0]), np.log([0.5])),
        )
        path = graph_viterbi(loop, np.log([[0.9, 0.1], [0.8, 0.2], [0.1, 0.9]]))
        assert path.nodes.tolist() == [0, 0, 1]
        ```
    """

    log_initial: Float[AnyArray, "*sequences junctions"]
    log_final: Float[AnyArray, "*sequences junctions"]
    log_stay: Float[AnyArray, "*sequences nodes"]
    log_advance: Float[AnyArray, "*sequences nodes"]
    entries: Arcs
    exits: Arcs


class GraphPosterior(NamedTuple):
    """The result of `graph_posterior`. For a single sequence there is no sequences axis.

    Attributes:
        log_likelihood: In nats, of shape (sequences,).
        marginals: Each node's probability, of shape (sequences, frames, nodes).
        counts: Each sequence's graph, with every weight replaced by the expected number of its
            uses.
    """

    log_likelihood: Float[Array, " *sequences"]
    marginals: Float[Array, "*sequences frames nodes"]
    counts: Graph


class GraphPath(NamedTuple):
    """The result of `graph_viterbi`. For a single sequence there is no sequences axis.

    Attributes:
        log_score: The path's log weight, of shape (sequences,).
        nodes: Shape (sequences, frames), with -1 on padding and if there is no path.
        entered: True at the frames that are reached from a junction, likewise.
    """

    log_score: Float[Array, " *sequences"]
    nodes: Int[Array, "*sequences frames"]
    entered: Bool[Array, "*sequences frames"]


def stack_graphs(graphs: Sequence[Graph]) -> Graph:
    """Make one batch of graphs of any sizes, so that each sequence can have its own.

    Args:
        graphs: One for each sequence, of NumPy arrays.

    Returns:
        A graph whose arrays have a leading sequences axis, padded with nodes and arcs that no path
        can use.

    Example:
        ```py
        paths = graph_viterbi(stack_graphs([first, second]), log_emission, lengths=[80, 120])
        ```
    """

    def stack(*parts: np.ndarray) -> np.ndarray:
        dtype = np.asarray(parts[0]).dtype
        filler = -np.inf if dtype.kind == "f" else 0
        stacked = np.full((len(parts), max(map(len, parts))), filler, dtype)
        for row, part in zip(stacked, parts, strict=True):
            row[: len(part)] = part
        return stacked

    def with_float_weights(graph: Graph) -> Graph:
        """Or else weights written as whole numbers would be stacked as arcs' ends are."""
        weights = map(np.asarray, _weights(graph))
        return _with_weights(graph, [w if w.dtype.kind == "f" else w * 1.0 for w in weights])

    return jax.tree.map(stack, *map(with_float_weights, graphs))


def check_arcs(graph: Graph) -> None:
    """Raise if an arc has an end that does not exist, which JAX would quietly move."""
    junctions, nodes = np.shape(graph.log_initial)[-1], np.shape(graph.log_stay)[-1]
    for name, ends, size in (
        ("entries", graph.entries.sources, junctions),
        ("entries", graph.entries.targets, nodes),
        ("exits", graph.exits.sources, nodes),
        ("exits", graph.exits.targets, junctions),
    ):
        if isinstance(ends, np.ndarray) and ((ends < 0) | (ends >= size)).any():
            raise ValueError(f"one of the graph's {name} has an end outside 0 to {size - 1}")


def with_durations(graph: Graph, log_durations: Float[AnyArray, "nodes 2"]) -> Graph:
    """Weigh every arc out of a node by the probability of staying there, or of leaving."""
    stay, leave = log_durations.T
    exits = graph.exits._replace(log_weights=graph.exits.log_weights + leave[graph.exits.sources])
    advance = graph.log_advance + leave
    return graph._replace(log_stay=graph.log_stay + stay, log_advance=advance, exits=exits)


@in_precision_of("log_emission")
def graph_posterior(
    graph: Graph, log_emission: ArrayLike, lengths: ArrayLike | None = None
) -> GraphPosterior:
    """Forward-backward on a sparse graph, in log space, at a cost per frame of nodes plus arcs.

    A sequence with no path has the log-likelihood minus infinity and no posterior mass.

    Args:
        graph: One that all sequences share, or one for each from `stack_graphs`.
        log_emission: The log density of each frame at each node, of shape (frames, nodes) or
            (sequences, frames, nodes).
        lengths: The frames in each sequence, of shape (sequences,). The rest is padding.

    Returns:
        The `log_likelihood` of each sequence, `marginals` in the shape of `log_emission`, and the
        expected `counts` of the arcs, as a graph.

    Example:
        ```py
        stays = graph_posterior(graph, log_emission).counts.log_stay  # (nodes,)
        ```
    """
    return _call(_posterior, graph, log_emission, lengths)


@in_precision_of("log_emission")
def graph_log_likelihood(
    graph: Graph, log_emission: ArrayLike, lengths: ArrayLike | None = None
) -> Float[Array, " *sequences"]:
    """The log of the sum over all paths of a sparse graph. Its gradient is the posterior.

    Args:
        graph: One that all sequences share, or one for each from `stack_graphs`.
        log_emission: The log density of each frame at each node, of shape (frames, nodes) or
            (sequences, frames, nodes).
        lengths: The frames in each sequence, of shape (sequences,). The rest is padding.

    Returns:
        Shape (sequences,), or a number for one sequence.

    Example:
        ```py
        marginals = jax.grad(graph_log_likelihood, 1)(graph, log_emission)
        ```
    """
    return _call(_log_likelihood, graph, log_emission, lengths)


@in_precision_of("log_emission")
def graph_viterbi(
    graph: Graph, log_emission: ArrayLike, lengths: ArrayLike | None = None
) -> GraphPath:
    """The best path through a sparse graph. `Graph` has an example.

    Args:
        graph: One that all sequences share, or one for each from `stack_graphs`.
        log_emission: The log density of each frame at each node, of shape (frames, nodes) or
            (sequences, frames, nodes).
        lengths: The frames in each sequence, of shape (sequences,). The rest is padding.

    Returns:
        Its `log_score`, each frame's node in `nodes`, and which frames were `entered` from a
        junction.
    """
    return _call(_viterbi, graph, log_emission, lengths)


def _call(kernel: Callable, graph: Graph, log_emission: ArrayLike, lengths: Any) -> Any:
    emission = jnp.asarray(log_emission)
    *rows, nodes = np.shape(graph.log_stay)
    if emission.ndim not in (2, 3) or emission.shape[-1] != nodes or not emission.shape[-2]:
        raise ValueError(f"log_emission is {emission.shape}, but the graph has {nodes} nodes")
    if tuple(rows) not in ((), emission.shape[:-2]):
        raise ValueError(f"there are {rows[0]} graphs, but log_emission is {emission.shape}")
    check_arcs(graph)
    lengths = check_lengths(emission.shape[:-1], lengths)
    return _run(kernel, graph, emission, emission.shape[-2] if lengths is None else lengths)


@partial(jax.jit, static_argnums=0)
def _run(kernel: Callable, graph: Graph, emission: Array, lengths: Array) -> Any:
    emission = emission.astype(jnp.promote_types(emission.dtype, jnp.float32))
    graph = _with_weights(graph, [weights.astype(emission.dtype) for weights in _weights(graph)])
    if emission.ndim == 2:
        return kernel(graph, emission, lengths)
    axes = 0 if graph.log_stay.ndim == 2 else None, 0, 0
    return jax.vmap(kernel, axes)(graph, emission, jnp.broadcast_to(lengths, len(emission)))


def _weights(graph: Graph) -> list[Any]:
    return [*graph[:4], graph.entries.log_weights, graph.exits.log_weights]


def _with_weights(graph: Graph, weights: Sequence[AnyArray]) -> Graph:
    initial, final, stay, advance, entries, exits = weights
    arcs = graph.entries._replace(log_weights=entries), graph.exits._replace(log_weights=exits)
    return Graph(initial, final, stay, advance, *arcs)


class _Message(NamedTuple):
    nodes: Array
    junctions: Array


def _merge(size: int, direct: list[Array], arcs: Arcs, origins: Array, best: bool) -> Array:
    """At each target, the maximum or log sum of the `direct` terms and of what the arcs bring."""
    brought = origins[arcs.sources] + arcs.log_weights
    peak = jnp.maximum(*direct) if direct else jnp.full(size, -jnp.inf, origins.dtype)
    peak = peak.at[arcs.targets].max(brought)
    if best:
        return peak
    peak = finite_or_zero(peak)
    total = sum((jnp.exp(term - peak) for term in direct), jnp.zeros_like(peak))
    return peak + jnp.log(total.at[arcs.targets].add(jnp.exp(brought - peak[arcs.targets])))


def _forward(
    graph: Graph, emission: Array, length: Array, best: bool
) -> tuple[Array, _Message, tuple[_Message, Array]]:
    """The total, the last message, and for each frame the message before it and its prediction."""
    nodes, junctions = len(graph.log_stay), len(graph.log_initial)

    def step(before: _Message, inputs: tuple[Array, Array]) -> tuple[_Message, tuple]:
        scores, valid = inputs
        advanced = jnp.pad((before.nodes + graph.log_advance)[:-1], (1, 0), constant_values=-np.inf)
        direct = [before.nodes + graph.log_stay, advanced]
        predicted = _merge(nodes, direct, graph.entries, before.junctions, best)
        joint = jnp.where(predicted > -jnp.inf, predicted + scores, -jnp.inf)
        shift = jnp.where(valid, finite_or_zero(joint.max()), 0)
        current = jnp.where(valid, joint - shift, before.nodes)
        joined = _merge(junctions, [], graph.exits, current, best)
        after = _Message(current, jnp.where(valid, joined, before.junctions))
        return after, (shift, (before, predicted))

    start = _Message(jnp.full(nodes, -jnp.inf, emission.dtype), jnp.asarray(graph.log_initial))
    last, (shifts, history) = lax.scan(step, start, (emission, jnp.arange(len(emission)) < length))
    ending = last.junctions + graph.log_final
    return shifts.sum() + (ending.max() if best else logsumexp(ending)), last, history


def _posterior(graph: Graph, emission: Array, length: Array) -> GraphPosterior:
    """Posterior mass flows backwards, and divides among arcs as the forward mass arrived."""
    total, last, history = _forward(graph, emission, length, best=False)
    entries, exits = graph.entries, graph.exits

    def flow(mass: Array, arrived: Array, whole: Array) -> Array:
        return jnp.where(mass > 0, mass * jnp.exp(arrived - whole), 0)

    def along(arcs: Arcs, mass: Array, origins: Array, whole: Array) -> Array:
        arrived = origins[arcs.sources] + arcs.log_weights
        return flow(mass[arcs.targets], arrived, whole[arcs.targets])

    def step(carry: tuple, inputs: tuple) -> tuple[tuple, Array]:
        (mass, after, counts), ((before, predicted), valid) = carry, inputs
        left = along(exits, mass.junctions, after.nodes, after.junctions) * valid
        marginal = mass.nodes.at[exits.sources].add(left)
        # Rounding would otherwise compound from frame to frame.
        marginal /= jnp.maximum(marginal.sum(), 1e-30)
        stayed = flow(marginal, before.nodes + graph.log_stay, predicted)
        advanced = flow(following(marginal), before.nodes + graph.log_advance, following(predicted))
        entered = along(entries, marginal, before.junctions, predicted)
        junctions = jnp.where(valid, 0, mass.junctions).at[entries.sources].add(entered)
        counts = jax.tree.map(jnp.add, counts, [stayed, advanced, entered, left])
        return (_Message(stayed + advanced, junctions), before, counts), marginal

    ending = softmax(last.junctions + graph.log_final)
    zeros = [jnp.zeros_like(weights) for weights in _weights(graph)[2:]]
    start = _Message(jnp.zeros_like(last.nodes), ending), last, zeros
    valid = jnp.arange(len(emission)) < length
    (mass, _, counts), marginals = lax.scan(step, start, (history, valid), reverse=True)
    return GraphPosterior(total, marginals, _with_weights(graph, [mass.junctions, ending, *counts]))


@jax.custom_jvp
def _log_likelihood(graph: Graph, emission: Array, length: Array) -> Array:
    return _forward(graph, emission, length, best=False)[0]


@_log_likelihood.defjvp
def _log_likelihood_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    total, marginals, counts = _posterior(*primals)
    pairs = zip([marginals, *_weights(counts)], [tangents[1], *_weights(tangents[0])], strict=True)
    return total, sum((weighted(*pair).sum() for pair in pairs), jnp.zeros_like(total))


def _viterbi(graph: Graph, emission: Array, length: Array) -> GraphPath:
    graph, emission = lax.stop_gradient((graph, emission))
    total, last, (history, _) = _forward(graph, emission, length, best=True)

    def best_into(arcs: Arcs, target: Array, origins: Array) -> tuple[Array, Array]:
        scores = jnp.where(
            arcs.targets == target, origins[arcs.sources] + arcs.log_weights, -jnp.inf
        )
        best = scores.argmax()
        return scores[best], jnp.asarray(arcs.sources[best], jnp.int32)

    def step(carry: tuple, inputs: tuple) -> tuple[tuple, tuple[Array, Array]]:
        (place, at_junction, after), (before, valid) = carry, inputs
        node = jnp.where(at_junction, best_into(graph.exits, place, after.nodes)[1], place)
        stay = before.nodes[node] + graph.log_stay[node]
        advance = jnp.where(
            node > 0, before.nodes[node - 1] + graph.log_advance[node - 1], -jnp.inf
        )
        entry, junction = best_into(graph.entries, node, before.junctions)
        entered = entry > jnp.maximum(stay, advance)
        earlier = jnp.where(entered, junction, node - (advance > stay))
        carry = jnp.where(valid, earlier, place), entered | ~valid, before
        return carry, (jnp.where(valid, node, -1), entered & valid)

    start = lax.argmax(last.junctions + graph.log_final, 0, jnp.int32), jnp.asarray(True), last
    valid = (jnp.arange(len(emission)) < length) & (total > -jnp.inf)
    return GraphPath(total, *lax.scan(step, start, (history, valid), reverse=True)[1])
