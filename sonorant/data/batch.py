"""Sequences of any lengths as one rectangular array."""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import DTypeLike

type AnyArray = Array | np.ndarray

# Past this, one step of a scan no longer fits a CPU's cache.
MOST_ROWS_ON_A_CPU = 256


class Gaps(NamedTuple):
    """Where frames lack some features but not all.

    Each row lists such frames, and each frame its missing columns; unused slots hold -1.
    """

    frames: Int[AnyArray, "rows slots"]
    columns: Int[AnyArray, "rows slots most_missing"]


class GraphSlots(NamedTuple):
    """Each row's sequences of one size class, with the graph of each. Unused slots have no frames.

    `places` are the frames' positions in the row. Every node of a graph is a copy of a state.
    """

    places: Int[AnyArray, "rows slots frames"]
    lengths: Int[AnyArray, "rows slots"]
    states: Int[AnyArray, "rows slots nodes"]
    graph: Any


class Batch(NamedTuple):
    """Rows of frames. A row may hold several sequences end to end, which `starts` marks.

    `gaps` is None when no value at all is missing. `labels` holds known states, and -1 elsewhere.
    `groups` is for models that read them, whose rows hold one sequence each.
    """

    values: Float[AnyArray, "rows frames features"]
    lengths: Int[AnyArray, " rows"]
    starts: Bool[AnyArray, "rows frames"]
    gaps: Gaps | None = None
    labels: Int[AnyArray, "rows frames"] | None = None
    inputs: Float[AnyArray, "rows frames inputs"] | None = None
    groups: Int[AnyArray, " rows"] | None = None
    graphs: tuple[GraphSlots, ...] | None = None

    @property
    def valid(self) -> Bool[AnyArray, "rows frames"]:
        return self.lengths[:, None] > np.arange(self.starts.shape[1])


class Packing(NamedTuple):
    """Where each sequence lies in a batch."""

    shape: tuple[int, int]
    rows: Int[np.ndarray, " sequences"]
    offsets: Int[np.ndarray, " sequences"]
    lengths: Int[np.ndarray, " sequences"]

    def scatter(self, sequences: Sequence[np.ndarray], dtype: DTypeLike, fill: float) -> np.ndarray:
        packed = np.full(self.shape + sequences[0].shape[1:], fill, dtype)
        for row, offset, frames in zip(self.rows, self.offsets, sequences, strict=True):
            packed[row, offset : offset + len(frames)] = frames
        return packed

    def gather(self, packed: AnyArray) -> list[np.ndarray]:
        """Per-frame results as one array per sequence, in the original order."""
        packed = np.asarray(packed)
        places = zip(self.rows, self.offsets, self.lengths, strict=True)
        return [packed[row, offset : offset + length].copy() for row, offset, length in places]

    def batch(
        self,
        sequences: Sequence[np.ndarray],
        dtype: DTypeLike,
        labels: Sequence[np.ndarray] | None = None,
        *,
        inputs: Sequence[np.ndarray] | None = None,
        groups: Int[np.ndarray, " sequences"] | None = None,
    ) -> Batch:
        values = self.scatter(sequences, dtype, 0)
        starts = np.zeros(self.shape, bool)
        starts[self.rows, self.offsets] = True
        lengths = np.bincount(self.rows, self.lengths, self.shape[0]).astype(np.int32)
        known = None if labels is None else self.scatter(labels, np.int32, -1)
        covariates = None if inputs is None else self.scatter(inputs, dtype, 0)
        by_row = None
        if groups is not None:
            by_row = np.zeros(self.shape[0], np.int32)
            by_row[self.rows] = groups
        return Batch(values, lengths, starts, find_gaps(values), known, covariates, by_row)


def one_per_row(lengths: Int[np.ndarray, " sequences"]) -> Packing:
    rows = np.arange(len(lengths))
    return Packing((len(rows), int(lengths.max())), rows, np.zeros_like(rows), lengths)


def one_row_per_group(
    lengths: Int[np.ndarray, " sequences"], groups: Int[np.ndarray, " sequences"]
) -> Packing:
    """For models with a latent variable per group: row g holds the sequences of group g."""
    loads, offsets = np.zeros(groups.max() + 1, int), np.empty_like(lengths)
    for index, group in enumerate(groups):
        offsets[index] = loads[group]
        loads[group] += lengths[index]
    return Packing((len(loads), _round_up(int(loads.max()), 5)), groups, offsets, lengths)


def in_stretches(
    lengths: Int[np.ndarray, " sequences"], groups: Int[np.ndarray, " sequences"], most_frames: int
) -> Int[np.ndarray, " sequences"]:
    """New groups, in which any of over about `most_frames` is cut into equal runs of sequences."""
    stretches, count = np.empty_like(groups), 0
    for group in range(groups.max() + 1):
        own = lengths[groups == group]
        middles = (own.cumsum() - own / 2) / own.sum()
        pieces = np.unique(
            (middles * -(-own.sum() // most_frames)).astype(int), return_inverse=True
        )
        stretches[groups == group], count = count + pieces[1], count + len(pieces[0])
    return stretches


def pack(
    lengths: Int[np.ndarray, " sequences"],
    rows: int | None = None,
    most_rows: int = MOST_ROWS_ON_A_CPU,
) -> Packing:
    """Lay sequences end to end, so that ragged data costs little more than its frames.

    Sizes are rounded up so that similar data sets share compiled programs: coarsely for small
    data, where compiling is most of the cost. `rows` fixes the number of rows.
    """
    total, longest = int(lengths.sum()), int(lengths.max())
    digits = 1 if total <= 2048 else 3 if total < 20_000 else 5

    def into(count: int) -> Packing:
        rows, offsets = _balance(lengths, count)
        shape = count, _round_up(int((offsets + lengths).max()), digits)
        return Packing(shape, rows, offsets, lengths)

    if rows:
        return into(rows)
    options = []
    least = max(longest, total // most_rows)
    for capacity in (least, 2 * least, 4 * least):
        options.append(into(_round_up(min(len(lengths), -(-total // capacity)), digits)))
        # More rows vectorise better, so longer ones are tried only to avoid waste.
        if np.prod(options[-1].shape) < 1.15 * total:
            break
    return min(options, key=lambda packing: np.prod(packing.shape))


def padded(batch: Batch, shape: tuple[int, int]) -> Batch:
    """The batch with empty rows and frames added, so that it can share a compiled program."""

    def grown(array: AnyArray, sizes: Sequence[int], fill: int = 0) -> np.ndarray:
        room = [(0, size - own) for size, own in zip(sizes, array.shape, strict=False)]
        if not np.any(room):
            return np.asarray(array)
        return np.pad(array, room + [(0, 0)] * (array.ndim - len(room)), constant_values=fill)

    gaps = batch.gaps
    if gaps is not None:
        slots = shape[0], _round_up(gaps.frames.shape[1], 2)
        gaps = Gaps(*(grown(places, slots, -1) for places in gaps))
    labels = None if batch.labels is None else grown(batch.labels, shape, -1)
    values, lengths, starts = (grown(array, shape) for array in batch[:3])
    inputs, groups = (
        None if own is None else grown(own, shape) for own in (batch.inputs, batch.groups)
    )
    graphs = batch.graphs
    if graphs is not None:
        # Reading data needs no JAX, and only a fit gets here.
        import jax

        graphs = jax.tree.map(lambda own: grown(own, shape[:1]), graphs)
    return Batch(values, lengths, starts, gaps, labels, inputs, groups, graphs)


def _balance(lengths: np.ndarray, num_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Put each sequence, longest first, in the emptiest row."""
    loads = [(0, row) for row in range(num_rows)]
    rows, offsets = np.empty_like(lengths), np.empty_like(lengths)
    for index in np.argsort(-lengths, kind="stable"):
        load, row = loads[0]
        offsets[index], rows[index] = load, row
        heapq.heapreplace(loads, (load + int(lengths[index]), row))
    return rows, offsets


def _round_up(size: int, binary_digits: int) -> int:
    step = 1 << max(0, size.bit_length() - binary_digits)
    return -(-size // step) * step


def find_gaps(values: Float[np.ndarray, "rows frames features"]) -> Gaps | None:
    missing = np.isnan(values)
    if not missing.any():
        return None
    counts = np.where(missing.all(-1), 0, missing.sum(-1))
    frames = np.argsort(counts == 0, axis=1, kind="stable")[:, : (counts > 0).sum(1).max()]
    counts = np.take_along_axis(counts, frames, 1)
    present = ~np.take_along_axis(missing, frames[..., None], 1)
    columns = np.argsort(present, axis=2, kind="stable")[..., : counts.max(initial=0)]
    columns = np.where(np.arange(columns.shape[2]) < counts[..., None], columns, -1)
    return Gaps(np.where(counts > 0, frames, -1).astype(np.int32), columns.astype(np.int32))


def runs(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first frame of each run of equal labels, and the frame after its last."""
    edges = np.flatnonzero(np.diff(labels)) + 1
    return np.r_[0, edges], np.r_[edges, len(labels)]
