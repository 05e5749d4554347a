"""A graph for each sequence, in a few size classes so that little of the work is padding."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from sonorant.data.batch import GraphSlots, Packing
from sonorant.kernels.graph import Graph

_MOST_CLASSES = 5
# A class costs a compilation, which pays only if it saves this many frames times nodes.
_LEAST_SAVING = 20_000_000


class SequenceGraph(NamedTuple):
    """Each of the `classes` has its most frames, and then the most entries of each array here."""

    states: Int[np.ndarray, " nodes"]
    graph: Graph
    size_class: int
    classes: tuple[tuple[int, ...], ...]


def in_size_classes(
    states: Sequence[np.ndarray], graphs: Sequence[Graph], lengths: Sequence[int]
) -> tuple[SequenceGraph, ...]:
    arrays = [jax.tree.leaves(pair) for pair in zip(states, graphs, strict=True)]
    sizes = np.column_stack([lengths, [list(map(len, own)) for own in arrays]])
    members, numbers = _partition(sizes[:, :2]), np.zeros(len(sizes), int)
    for number, own in enumerate(members):
        numbers[own] = number
    classes = tuple(tuple(sizes[own].max(0).tolist()) for own in members)
    return tuple(SequenceGraph(*own, classes) for own in zip(states, graphs, numbers, strict=True))


def _partition(sizes: Int[np.ndarray, "sequences 2"]) -> list[np.ndarray]:
    """Split the sequences, by frames or by nodes, wherever that saves the most padding."""

    def best_split(members: np.ndarray) -> tuple[int, list[np.ndarray]]:
        options = []
        for column in sizes[members].T:
            order = members[np.argsort(column, kind="stable")]
            head, tail = (
                np.maximum.accumulate(sizes[part]).prod(1) * np.arange(1, len(part) + 1)
                for part in (order, order[::-1])
            )
            savings = head[-1] - head - np.r_[tail[-2::-1], 0][-len(head) :]
            options.append((savings.max(), np.split(order, [savings.argmax() + 1])))
        return max(options, key=lambda option: option[0])

    parts = [np.arange(len(sizes))]
    while len(parts) < _MOST_CLASSES:
        splits = [best_split(part) for part in parts]
        chosen = int(np.argmax([saving for saving, _ in splits]))
        if splits[chosen][0] < _LEAST_SAVING:
            break
        parts[chosen : chosen + 1] = splits[chosen][1]
    return parts


def pack_graphs(graphs: Sequence[SequenceGraph], packing: Packing) -> tuple[GraphSlots, ...]:
    """Graphs are padded with nodes and arcs that no path can use."""
    examples, tree = jax.tree.flatten(graphs[0][:2])
    packed = []
    for number, (frames, *sizes) in enumerate(graphs[0].classes):
        members = [index for index, own in enumerate(graphs) if own.size_class == number]
        most = int(np.bincount(packing.rows[members], minlength=1).max())
        shape = packing.shape[0], 1 << max(most - 1, 0).bit_length()
        places, lengths = np.zeros((*shape, frames), np.int32), np.zeros(shape, np.int32)
        arrays = [
            np.full((*shape, size), -np.inf, np.float32)
            if example.dtype.kind == "f"
            else np.zeros((*shape, size), np.int32)
            for example, size in zip(examples, sizes, strict=True)
        ]
        for index in members:
            row, length = packing.rows[index], packing.lengths[index]
            slot = np.count_nonzero(lengths[row])
            lengths[row, slot] = length
            places[row, slot, :length] = packing.offsets[index] + np.arange(length)
            for array, own in zip(arrays, jax.tree.leaves(graphs[index][:2]), strict=True):
                array[row, slot, : len(own)] = own
        packed.append(GraphSlots(places, lengths, *jax.tree.unflatten(tree, arrays)))
    return tuple(packed)
