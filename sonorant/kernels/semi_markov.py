"""Exact inference when each visit to a node of a `Graph` emits a whole segment of frames."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from sonorant.kernels.graph import Arcs, Graph, check_arcs
from sonorant.kernels.numerics import finite_or_zero, logsumexp
from sonorant.kernels.precision import in_precision_of
from sonorant.kernels.ragged import check_lengths


class SegmentPosterior(NamedTuple):
    """The result of `semi_markov_posterior`. For a single sequence there is no sequences axis.

    Attributes:
        log_likelihood: In nats, of shape (sequences,).
        marginals: The probability that a segment of each column covers a frame, of shape
            (sequences, frames, columns).
        segments: The probability of each entry of `log_segment`, in its shape.
    """

    log_likelihood: Float[Array, " *sequences"]
    marginals: Float[Array, "*sequences frames columns"]
    segments: Float[Array, "*sequences frames durations columns"]


class SegmentPath(NamedTuple):
    """A path of segments. For a single sequence there is no sequences axis.

    Attributes:
        log_score: The best path's log weight, or for a drawn path the log-likelihood, of shape
            (sequences,).
        nodes: Shape (sequences, frames), with -1 on padding and if there is no path.
        onsets: True at the first frame of each segment, likewise.
        entered: True at those of them that are reached from a junction.
    """

    log_score: Float[Array, " *sequences"]
    nodes: Int[Array, "*sequences frames"]
    onsets: Bool[Array, "*sequences frames"]
    entered: Bool[Array, "*sequences frames"]


@in_precision_of("log_emission")
def segment_sums(
    log_emission: Float[ArrayLike, "*sequences frames columns"], longest: int
) -> Float[Array, "*sequences frames durations columns"]:
    """Score every segment whose frames are independent. Add log durations to get `log_segment`.

    Args:
        log_emission: Each frame's log density, of shape (frames, columns) or
            (sequences, frames, columns).
        longest: The longest segment, in frames.

    Returns:
        Shape (frames, longest, columns), after any sequences axis. Entry `[t, d]` sums the d + 1
        frames that end at frame t, and has no meaning where d is over t.

    Example:
        ```python
        import numpy as np

        from sonorant.kernels import segment_sums

        sums = segment_sums(np.array([[1.0], [2.0], [4.0]]), longest=2)
        assert sums[2, :, 0].tolist() == [4, 6]
        ```
    """
    scores = jnp.asarray(log_emission)
    earlier = np.arange(scores.shape[-2])[:, None] - np.arange(longest)
    # A difference of running totals would lose digits, and turn minus infinity into NaN.
    return jnp.cumsum(scores[..., np.maximum(earlier, 0), :], -2)


@in_precision_of("log_segment")
def semi_markov_log_likelihood(
    graph: Graph,
    log_segment: ArrayLike,
    lengths: ArrayLike | None = None,
    columns: ArrayLike | None = None,
) -> Float[Array, " *sequences"]:
    """The log of the sum over all paths and segmentations. Its gradient is the posterior.

    The arguments are as for `semi_markov_posterior`.

    Args:
        graph: One that all sequences share, or one for each from `stack_graphs`.
        log_segment: Shape (frames, durations, columns), after any sequences axis.
        lengths: The frames in each sequence, of shape (sequences,). The rest is padding.
        columns: The column that each node reads, of shape (nodes,), after any sequences axis of the
            graph.

    Returns:
        Shape (sequences,), or a number for one sequence.
    """
    return _call(_log_likelihood, graph, log_segment, lengths, columns)


@in_precision_of("log_segment")
def semi_markov_posterior(
    graph: Graph,
    log_segment: ArrayLike,
    lengths: ArrayLike | None = None,
    columns: ArrayLike | None = None,
) -> SegmentPosterior:
    """Forward-backward on a graph in which each visit to a node emits a whole segment of frames.

    An arc is taken once for each segment, so `log_stay` leads to another segment of the same node.
    A frame costs durations times nodes, plus arcs. A sequence with no path has the log-likelihood
    minus infinity and no posterior mass.

    Args:
        graph: One that all sequences share, or one for each from `stack_graphs`.
        log_segment: Shape (frames, durations, columns), after any sequences axis. Entry `[t, d, k]`
            scores the d + 1 frames that *end* at frame t, their duration included, and is ignored
            where d is over t.
        lengths: The frames in each sequence, of shape (sequences,). The rest is padding.
        columns: The column that each node reads, of shape (nodes,), after any sequences axis of the
            graph. By default node n reads column n.

    Returns:
        The `log_likelihood` of each sequence, each frame's `marginals` by column, and the
        probability of all `segments`.

    Example:
        ```py
        log_segment = segment_sums(log_emission, 20) + log_durations  # (20, nodes)
        marginals = semi_markov_posterior(graph, log_segment).marginals
        ```
    """
    return _call(_posterior, graph, log_segment, lengths, columns)


@in_precision_of("log_segment")
def semi_markov_forward(
    graph: Graph,
    log_segment: ArrayLike,
    lengths: ArrayLike | None = None,
    columns: ArrayLike | None = None,
) -> Float[Array, "*sequences frames nodes"]:
    """The log weight of the frames before each frame, and of a segment of each node beginning
    there.

    The arguments are as for `semi_markov_posterior`.

    Args:
        graph: One that all sequences share, or one for each from `stack_graphs`.
        log_segment: Shape (frames, durations, columns), after any sequences axis.
        lengths: The frames in each sequence, of shape (sequences,). The rest is padding.
        columns: The column that each node reads, of shape (nodes,), after any sequences axis of the
            graph.

    Returns:
        Shape (frames, nodes), after any sequences axis, with minus infinity on padding.
    """
    return _call(_log_onsets, graph, log_segment, lengths, columns)


@in_precision_of("log_segment")
def semi_markov_viterbi(
    graph: Graph,
    log_segment: ArrayLike,
    lengths: ArrayLike | None = None,
    columns: ArrayLike | None = None,
) -> SegmentPath:
    """The best path and segmentation.

    The arguments are as for `semi_markov_posterior`.

    Args:
        graph: One that all sequences share, or one for each from `stack_graphs`.
        log_segment: Shape (frames, durations, columns), after any sequences axis.
        lengths: The frames in each sequence, of shape (sequences,). The rest is padding.
        columns: The column that each node reads, of shape (nodes,), after any sequences axis of the
            graph.

    Returns:
        Its `log_score`, each frame's node in `nodes`, the segments' `onsets`, and which of them
        were `entered` from a junction.

    Example:
        ```python
        import numpy as np

        from sonorant.kernels import Arcs, Graph, semi_markov_viterbi

        # Two nodes in order, from junction 0 to junction 1. Each prefers to last three frames.
        graph = Graph(
            log_initial=np.array([0, -np.inf]),
            log_final=np.array([-np.inf, 0]),
            log_stay=np.full(2, -np.inf),
            log_advance=np.zeros(2),
            entries=Arcs(np.array([0]), np.array([0]), np.zeros(1)),
            exits=Arcs(np.array([1]), np.array([1]), np.zeros(1)),
        )
        log_segment = np.zeros((6, 4, 2)) + np.log([0.1, 0.2, 0.6, 0.1])[:, None]
        assert semi_markov_viterbi(graph, log_segment).nodes.tolist() == [0, 0, 0, 1, 1, 1]
        ```
    """
    return _call(_path, graph, log_segment, lengths, columns)


@in_precision_of("log_segment")
def semi_markov_sample(
    key: PRNGKeyArray,
    graph: Graph,
    log_segment: ArrayLike,
    lengths: ArrayLike | None = None,
    columns: ArrayLike | None = None,
) -> SegmentPath:
    """Draw a path and its segmentation from the posterior.

    The arguments are as for `semi_markov_posterior`.

    Args:
        key: A JAX random key.
        graph: One that all sequences share, or one for each from `stack_graphs`.
        log_segment: Shape (frames, durations, columns), after any sequences axis.
        lengths: The frames in each sequence, of shape (sequences,). The rest is padding.
        columns: The column that each node reads, of shape (nodes,), after any sequences axis of the
            graph.

    Returns:
        The path as `semi_markov_viterbi` gives one, but its `log_score` is the log-likelihood.
    """
    return _call(_path, graph, log_segment, lengths, columns, key)


class _Search(NamedTuple):
    """One sequence. The sources of `arrivals` count the nodes, and then the junctions."""

    log_initial: Array
    log_final: Array
    arrivals: Arcs
    exits: Arcs
    columns: Array
    table: Array
    length: Array


def _call(
    kernel: Callable, graph: Graph, log_segment: ArrayLike, lengths: Any, columns: Any, *key: Array
) -> Any:
    table = jnp.asarray(log_segment)
    *rows, nodes = np.shape(graph.log_stay)
    if table.ndim not in (3, 4) or 0 in table.shape:
        raise ValueError(f"log_segment is {table.shape}, not (frames, durations, columns)")
    if tuple(rows) not in ((), table.shape[:-3]):
        raise ValueError(f"there are {rows[0]} graphs, but log_segment is {table.shape}")
    check_arcs(graph)
    if columns is None:
        columns = np.broadcast_to(np.arange(table.shape[-1]), (*rows, table.shape[-1]))
    columns = columns if isinstance(columns, jax.Array) else np.asarray(columns)
    if columns.shape != (*rows, nodes):
        raise ValueError(f"the graph has {nodes} nodes, but the columns are {columns.shape}")
    if isinstance(columns, np.ndarray) and ((columns < 0) | (columns >= table.shape[-1])).any():
        raise ValueError(f"a node reads a column outside 0 to {table.shape[-1] - 1}")
    lengths = check_lengths(table.shape[:-2], lengths)
    return _run(
        kernel, graph, columns, table, table.shape[-3] if lengths is None else lengths, *key
    )


@partial(jax.jit, static_argnums=0)
def _run(
    kernel: Callable, graph: Graph, columns: Array, table: Array, lengths: Array, *key: Array
) -> Any:
    dtype = jnp.promote_types(table.dtype, jnp.float32)
    table = table.astype(dtype)

    def one(graph: Graph, columns: Array, table: Array, length: Array, *key: Array) -> Any:
        nodes, entries = jnp.arange(len(columns)), graph.entries
        arrivals = Arcs(
            jnp.concatenate([nodes, nodes[:-1], len(nodes) + entries.sources]),
            jnp.concatenate([nodes, nodes[1:], entries.targets]),
            jnp.concatenate([graph.log_stay, graph.log_advance[:-1], entries.log_weights]),
        )
        weights = graph.log_initial, graph.log_final, arrivals, graph.exits, columns, table
        alike = jax.tree.map(lambda a: a.astype(dtype if a.dtype.kind == "f" else "int32"), weights)
        return kernel(_Search(*alike, length), *key)  # type: ignore[call-arg]

    if table.ndim == 3:
        return one(graph, columns, table, lengths, *key)
    own, keys = 0 if columns.ndim == 2 else None, [jax.random.split(k, len(table)) for k in key]
    return jax.vmap(one, (own, own, 0, 0, *[0] * len(keys)))(
        graph, columns, table, jnp.broadcast_to(lengths, len(table)), *keys
    )


def _collect(arcs: Arcs, origins: Array, size: int, best: bool) -> Array:
    """At each target, the maximum or log sum of what the arcs bring."""
    brought = origins[arcs.sources] + arcs.log_weights
    peak = jax.ops.segment_max(lax.stop_gradient(brought), arcs.targets, size)
    if best:
        return peak
    total = jax.ops.segment_sum(
        jnp.exp(brought - finite_or_zero(peak)[arcs.targets]), arcs.targets, size
    )
    return peak + jnp.log(jnp.where(total > 0, total, 1))


class _History(NamedTuple):
    """By frame: the weights of the nodes and junctions before it, and of a segment beginning there.

    They are relative to the sum of the `shifts` of earlier frames.
    """

    before: Array
    onsets: Array
    shifts: Array


def _candidates(onsets: Array, scores: Array, possible: Array) -> Array:
    return jnp.where(possible & (onsets > -jnp.inf), onsets + scores, -jnp.inf)


def _forward(search: _Search, best: bool) -> tuple[Array, Array, _History]:
    """The total, the weights after the last frame, and the history."""
    nodes, junctions = len(search.columns), len(search.log_initial)
    frames, longest, _ = search.table.shape

    def step(carry: tuple[Array, Array], frame: tuple[Array, Array]) -> tuple[tuple, _History]:
        (before, recent), (scores, valid) = carry, frame
        onsets = _collect(search.arrivals, before, nodes, best)
        recent = jnp.concatenate([onsets[None], recent[:-1]])
        joint = _candidates(recent, scores[:, search.columns], valid)
        ended = joint.max(0) if best else logsumexp(joint, 0)
        shift = lax.stop_gradient(finite_or_zero(ended.max()))
        after = jnp.concatenate([ended, _collect(search.exits, ended, junctions, best)]) - shift
        return (jnp.where(valid, after, before), recent - shift), _History(before, onsets, shift)

    nothing = jnp.full((longest, nodes), -jnp.inf, search.table.dtype)
    start = jnp.concatenate([nothing[0], search.log_initial]), nothing
    (last, _), history = lax.scan(step, start, (search.table, jnp.arange(frames) < search.length))
    ending = last[nodes:] + search.log_final
    return history.shifts.sum() + (ending.max() if best else logsumexp(ending)), last, history


def _log_likelihood(search: _Search) -> Array:
    return _forward(search, best=False)[0]


def _log_onsets(search: _Search) -> Array:
    _, onsets, shifts = _forward(search, best=False)[2]
    valid = jnp.arange(len(shifts)) < search.length
    return jnp.where(valid[:, None], onsets + (jnp.cumsum(shifts) - shifts)[:, None], -jnp.inf)


def _posterior(search: _Search) -> SegmentPosterior:
    total, segments = jax.value_and_grad(lambda t: _log_likelihood(search._replace(table=t)))(
        search.table
    )
    frames, longest, _ = segments.shape
    at_least = jnp.pad(lax.cumsum(segments, 1, reverse=True), ((0, longest), (0, 0), (0, 0)))
    ahead = np.arange(longest)
    marginals = at_least[np.arange(frames)[:, None] + ahead, ahead[None]].sum(1)
    return SegmentPosterior(total, marginals, segments)


def _path(search: _Search, key: PRNGKeyArray | None = None) -> SegmentPath:
    """Trace back, taking each best choice, or drawing it if there is a `key`."""
    search = lax.stop_gradient(search)
    total, last, history = _forward(search, best=key is None)
    nodes, (frames, longest, _) = len(search.columns), search.table.shape

    def choose(scores: Array, frame: Array | int, turn: int) -> Array:
        if key is not None:
            own = jax.random.fold_in(key, 3 * frame + turn)
            scores += jax.random.gumbel(own, scores.shape, scores.dtype)
        return lax.argmax(scores, 0, jnp.int32)

    def source(arcs: Arcs, target: Array, origins: Array, frame: Array, turn: int) -> Array:
        brought = origins[arcs.sources] + arcs.log_weights
        chosen = choose(jnp.where(arcs.targets == target, brought, -jnp.inf), frame, turn)
        return jnp.asarray(arcs.sources)[chosen]

    def step(carry: tuple, frame: Array) -> tuple[tuple, tuple]:
        """`left` counts the frames of the current segment that are still to be traced."""
        place, left, after = carry
        node = jnp.where(place < nodes, place, source(search.exits, place - nodes, after, frame, 0))
        starts = frame - jnp.arange(longest)
        shifts = jnp.cumsum(jnp.where(starts < frame, history.shifts[starts], 0))
        scores = search.table[frame, :, search.columns[node]]
        joint = _candidates(history.onsets[starts, node] - shifts, scores, starts >= 0)
        left = jnp.where(left > 0, left, choose(joint, frame, 1) + 1) - 1
        before, valid = history.before[frame], (frame < search.length) & (total > -jnp.inf)
        earlier = jnp.where(left > 0, node, source(search.arrivals, node, before, frame, 2))
        carry = jnp.where(valid, earlier, place), jnp.where(valid, left, 0), before
        onset = valid & (left == 0)
        return carry, (jnp.where(valid, node, -1), onset, onset & (earlier >= nodes))

    start = nodes + choose(last[nodes:] + search.log_final, frames, 0), jnp.int32(0), last
    return SegmentPath(total, *lax.scan(step, start, jnp.arange(frames), reverse=True)[1])
