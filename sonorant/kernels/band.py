"""The best path through a long graph that runs one way, as a transcript's does.

Only a band of nodes around the best one is kept, so time and memory grow with the frames and not
with frames times nodes. A graph that fits in the band is searched exactly. It is written in NumPy:
every transcript has a shape of its own, and compiling would cost more than the search.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sonorant.kernels.graph import Graph

# The log emission of some frames at some nodes.
type Emission = Callable[[slice, slice], Float[np.ndarray, "frames nodes"]]

_BLOCK_FRAMES = 128


class BestPath(NamedTuple):
    """`nodes` is empty if there is no path. `entered` marks steps from a junction."""

    log_score: float
    nodes: Int[np.ndarray, " frames"]
    entered: Bool[np.ndarray, " frames"]


NO_PATH = BestPath(-np.inf, np.zeros(0, int), np.zeros(0, bool))


class _Jumps(NamedTuple):
    """The ways through a junction into each of the `targets`, which are in order."""

    targets: Int[np.ndarray, " targets"]
    sources: Int[np.ndarray, "ways targets"]
    log_weights: Float[np.ndarray, "ways targets"]


class _Block(NamedTuple):
    """`moved` has a bit for each node from `low` on, and `ways` a column for each jump."""

    low: int
    first_jump: int
    moved: Int[np.ndarray, "frames bytes"]
    ways: Int[np.ndarray, "frames jumps"]


def _jumps(graph: Graph) -> _Jumps:
    """The start of a path is one more source, numbered after the last node."""
    start = len(graph.log_stay)
    arrivals = [[(start, log)] if log > -np.inf else [] for log in graph.log_initial.tolist()]
    for node, junction, log in zip(*(own.tolist() for own in graph.exits), strict=True):
        arrivals[junction].append((node, log))
    ways: dict[int, list[tuple[int, float]]] = {}
    for junction, node, log in zip(*(own.tolist() for own in graph.entries), strict=True):
        ways.setdefault(node, []).extend((source, log + own) for source, own in arrivals[junction])
    targets, most = sorted(ways), max(map(len, ways.values()))
    table = np.array([ways[n] + [(start, -np.inf)] * (most - len(ways[n])) for n in targets]).T
    return _Jumps(np.array(targets), table[0].astype(int), table[1].astype(np.float32))


def _endings(graph: Graph) -> Float[np.ndarray, " nodes"]:
    endings, exits = np.full(len(graph.log_stay), -np.inf), graph.exits
    np.maximum.at(endings, exits.sources, exits.log_weights + graph.log_final[exits.targets])
    return endings


def _frames_to_end(graph: Graph, jumps: _Jumps) -> Float[np.ndarray, " nodes"]:
    """The fewest further frames that a path needs from each node."""
    needed = np.r_[np.where(_endings(graph) > -np.inf, 0, np.inf), np.inf].tolist()
    sources = dict(zip(jumps.targets.tolist(), jumps.sources.T.tolist(), strict=True))
    for node in reversed(range(len(graph.log_stay))):
        for source in sources.get(node, [node - 1]):
            needed[source] = min(needed[source], needed[node] + 1)
    return np.array(needed[:-1])


def band_viterbi(graph: Graph, emission: Emission, length: int, width: int) -> BestPath:
    """The best path that stays within about `width` nodes around the best so far.

    A node is entered either from junctions or from the node before it, and arcs lead to nearby
    nodes. Nodes too far from the end for the frames left are dropped.
    """
    size, jumps = len(graph.log_stay), _jumps(graph)
    needed = _frames_to_end(graph, jumps) if size > width else np.zeros(size)
    scores = np.full(size + 1, -np.inf, np.float32)
    scores[-1] = 0
    total, low, high, blocks = 0.0, 0, min(size, width), []
    # The band moves only between blocks, which must be too brief for a path to cross it.
    step = min(_BLOCK_FRAMES, max(width // 4, 1))
    for start in range(0, length, step):
        stop = min(start + step, length)
        log_emission = emission(slice(start, stop), slice(low, high))
        blocks.append(_advance(graph, jumps, scores, log_emission, low, high))
        band = scores[low:high]
        band[needed[low:high] > length - stop] = -np.inf
        if (peak := band.max()) == -np.inf:
            return NO_PATH
        total += float(peak)
        band -= peak
        moved = int(np.clip(low + band.argmax() - width // 2, low, max(size - width, 0)))
        scores[low:moved] = -np.inf
        low, high = moved, min(size, moved + width)
    ending = scores[:-1] + _endings(graph)
    if ending.max() == -np.inf:
        return NO_PATH
    return BestPath(total + float(ending.max()), *_trace(jumps, blocks, int(ending.argmax())))


def _advance(
    graph: Graph, jumps: _Jumps, scores: np.ndarray, log_emission: np.ndarray, low: int, high: int
) -> _Block:
    """Carry the `scores` through a block of frames, in place."""
    first, last = np.searchsorted(jumps.targets, [low, high])
    targets = jumps.targets[first:last] - low
    sources, weights = (np.ascontiguousarray(own[:, first:last]) for own in jumps[1:])
    band, stay, advance = scores[low:high], graph.log_stay[low:high], graph.log_advance[low:high]
    stayed, arrived = np.full((2, len(log_emission), high - low), -np.inf, np.float32)
    brought = np.empty((len(log_emission), *sources.shape), np.float32)
    earlier, onward = band[:-1], advance[:-1]
    for emitted, staying, arriving, ways in zip(
        log_emission, stayed, arrived, brought, strict=True
    ):
        np.add(band, stay, staying)
        np.add(earlier, onward, arriving[1:])
        np.add(scores[sources], weights, ways)
        arriving[targets] = np.maximum.reduce(ways)
        np.maximum(staying, arriving, out=band)
        band += emitted
        scores[-1] = -np.inf
    choices = brought.argmax(1).astype(np.min_scalar_type(len(sources)))
    return _Block(low, int(first), np.packbits(arrived > stayed, 1, "little"), choices)


def _trace(jumps: _Jumps, blocks: list[_Block], node: int) -> tuple[np.ndarray, np.ndarray]:
    columns = {target: column for column, target in enumerate(jumps.targets.tolist())}
    nodes, entered = [], []
    for block in reversed(blocks):
        for frame in reversed(range(len(block.moved))):
            byte, bit = divmod(node - block.low, 8)
            moved = bool(block.moved.item(frame, byte) >> bit & 1)
            nodes.append(node)
            entered.append(moved and node in columns)
            if entered[-1]:
                way = block.ways[frame, columns[node] - block.first_jump]
                node = int(jumps.sources[way, columns[node]])
            else:
                node -= moved
    return np.array(nodes[::-1]), np.array(entered[::-1])
