"""Data too large for one batch, visited in parts of a few shapes."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from sonorant.data.batch import Packing, padded
from sonorant.data.dataset import Dataset
from sonorant.inference.model import Features, Statistics
from sonorant.inference.problem import Problem, expected_statistics
from sonorant.inference.program.program import Program
from sonorant.inference.resources import Resources, bytes_per_frame
from sonorant.runtime.devices import to_host
from sonorant.runtime.parallel import side_by_side
from sonorant.runtime.spool import Spool

# Shares of the frames that fit in memory. Small parts are reused from the processor's cache.
_PARTS_IN_MEMORY = 16
SAMPLES_IN_MEMORY = 4


def divide(program: Program, data: Dataset, most_frames: int) -> list[tuple[np.ndarray, Packing]]:
    """The sequences of each part, and their packing. Parts hold sequences of similar lengths, in
    a fixed random order, and share their shapes. A sequence is never cut, nor a model's group.
    """
    frames = max(1, most_frames // _PARTS_IN_MEMORY)
    owners = program.owners(data)
    lengths = np.bincount(owners, data.lengths)
    if program.structure.grouped:
        buckets = np.log2(lengths)
    else:
        # Short sequences lie end to end, so they need no buckets of their own.
        buckets = np.log2(np.maximum(lengths * 32 / frames, 1)) / 2
    buckets, parts = np.ceil(buckets), []
    for bucket in np.unique(buckets):
        members = np.random.default_rng(0).permutation(np.flatnonzero(buckets == bucket))
        count = min(len(members), math.ceil(lengths[members].sum() / frames))
        middles = lengths[members].cumsum() - lengths[members] / 2
        shares = (middles * count / lengths[members].sum()).astype(int)
        chosen = [np.flatnonzero(np.isin(owners, members[shares == n])) for n in np.unique(shares)]
        rows = program.pack(data[chosen[0]]).shape[0]
        packings = [program.pack(data[indices], rows) for indices in chosen]
        shape = tuple(map(max, zip(*(packing.shape for packing in packings), strict=True)))
        parts += [(i, p._replace(shape=shape)) for i, p in zip(chosen, packings, strict=True)]
    return parts


def in_parts(program: Program, data: Dataset) -> list[tuple[np.ndarray, Packing]]:
    """`divide` for the default memory, unless the data fits in it whole."""
    most_frames = int(Resources().bytes // bytes_per_frame(program.structure))
    packing = program.pack(data)
    # Queries work in float64, which doubles the room.
    if 2 * math.prod(packing.shape) <= most_frames:
        return [(np.arange(len(data)), packing)]
    return divide(program, data, most_frames)


class Stream:
    """A `Problem` whose standardised batches lie in a temporary file, as does its memory."""

    def __init__(
        self,
        template: Problem,
        data: Dataset,
        labels: list[np.ndarray] | None,
        dtype: DTypeLike,
        most_frames: int,
    ) -> None:
        self.without_frames, self.data, self.labels = template, data, labels
        self.program = template.program
        self.dtype, self.most_frames = np.dtype(dtype), most_frames
        self.num_frames = data.num_frames
        self.num_values = self.num_frames * data.num_features
        self.pinned = (
            bool(template.frozen) or labels is not None or not self.program.structure.exchangeable
        )
        self.batches = Spool()
        for indices, packing in divide(template.program, data, most_frames):
            known = labels and [labels[index] for index in indices]
            batch = self.program.batch(data[indices], packing, dtype, known)
            self.batches.append(padded(batch, packing.shape))

    def with_program(self, program: Program) -> "Stream":
        """The same batches under other priors."""
        other = copy.copy(self)
        other.program, other.without_frames = program, self.without_frames.with_program(program)
        return other

    def parts(
        self, memory: Spool | None, rng: np.random.Generator | None = None
    ) -> Iterator[tuple[Problem, Any]]:
        """Each part with its memory; in a random order, given `rng`."""
        count = len(self.batches)
        for index in rng.permutation(count).tolist() if rng else range(count):
            yield self._part(index), memory and memory[index]

    def _part(self, index: int) -> Problem:
        return self.without_frames.placing(self.batches[index])

    def added_up(self, work: Callable[[Problem, int], tuple[Any, Any]]) -> tuple[Any, Spool]:
        """`work(part, index)` on every part: the sum of its first results, and a list on disk of
        its second. Parts share the cores, but are added in order.
        """

        def task(index: int) -> tuple[Any, Any]:
            return to_host(work(self._part(index), index))

        total, rest = None, Spool()
        for some in batched(range(len(self.batches)), _PARTS_IN_MEMORY):
            for term, other in side_by_side([partial(task, index) for index in some]):
                total = term if total is None else jax.tree.map(np.add, total, term)
                rest.append(other)
        return total, rest

    def expected_statistics(
        self, features: Features, memory: Spool | None
    ) -> tuple[Any, Statistics, Spool | None]:
        def sweep(part: Problem, index: int) -> tuple[Any, Any]:
            *sums, after = expected_statistics(part, features, memory and memory[index])
            return sums, after

        (value, statistics), memories = self.added_up(sweep)
        return value, statistics, memory and memories

    def memory_for(self, statistics: Statistics) -> Spool:
        return self.added_up(lambda part, _: ((), part.memory_for(statistics)))[1]

    def sample(self, rng: np.random.Generator, frames: int | None) -> Problem:
        """About `frames` in random sequences. A very long one gives only a stretch."""
        frames = min(frames or self.most_frames, max(1, self.most_frames // SAMPLES_IN_MEMORY))
        order = rng.permutation(len(self.data))
        sizes = np.minimum(self.data.lengths[order], max(2048, frames // min(16, len(order))))
        order = order[: np.searchsorted(sizes.cumsum(), frames) + 1]
        sizes = sizes[: len(order)]
        firsts = rng.integers(self.data.lengths[order] - sizes + 1)
        cuts = list(zip(order.tolist(), map(slice, firsts, firsts + sizes), strict=True))
        sequences = tuple(self.data[index][cut] for index, cut in cuts)
        inputs = self.data.inputs and tuple(self.data.inputs[index][cut] for index, cut in cuts)
        sample = replace(self.data[order], sequences=sequences, times=None, inputs=inputs)
        labels = self.labels and [self.labels[index][cut] for index, cut in cuts]
        batch = self.program.batch(sample, self.program.pack(sample), self.dtype, labels)
        return self.without_frames.placing(batch)


def bind(
    template: Problem,
    data: Dataset,
    dtype: DTypeLike,
    resources: Resources,
    labels: list[np.ndarray] | None = None,
) -> Problem | Stream:
    """The problem on this data: in one batch if that fits in memory, and otherwise in parts."""
    program = template.program
    packing, most_frames = program.pack(data), resources.bytes // bytes_per_frame(program.structure)
    if program.streams and math.prod(packing.shape) > most_frames:
        return Stream(template, data, labels, dtype, max(1, int(most_frames)))
    return template.placing(program.batch(data, packing, dtype, labels))
