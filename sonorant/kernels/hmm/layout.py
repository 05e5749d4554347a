"""How the messages of a batch lie in memory, and arithmetic that suits it."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from sonorant.kernels import forms
from sonorant.kernels.hmm.log_space import Chains
from sonorant.kernels.numerics import einsum, matmul, transposed

# Past these, turning the messages round costs more than it saves.
_MOST_WIDE_STATES, _MOST_WIDE_STATES_BY_FRAME = 48, 12
# Running totals for every lane must fit in the cache.
_MOST_PAIRS_BY_LANE = 2**14
_REDUCTIONS: dict[Callable, Callable] = {
    jnp.add: jnp.sum,
    jnp.maximum: jnp.max,
    jnp.minimum: jnp.min,
}


class Layout(NamedTuple):
    """Each row is cut into `blocks`, and each block is a lane of a scan.

    Messages are (steps, lanes, states), or if `wide`, (steps, states, lanes).
    """

    rows: int
    frames: int
    states: int
    blocks: int = 1
    wide: bool = False
    fused: bool = False

    @staticmethod
    def of(chains: Chains, cut: bool = True) -> "Layout":
        rows, frames, states = chains.log_emission.shape
        fused = chains.form == "fused"
        blocks = forms.blocks_per_row(rows, frames, states, fused) if cut else 1
        most = _MOST_WIDE_STATES if chains.one_matrix else _MOST_WIDE_STATES_BY_FRAME
        enough = rows * blocks >= min(max(states, forms.VECTOR_WIDTH), forms.MANY_LANES)
        wide = enough and states <= most and not fused
        return Layout(rows, frames, states, blocks, wide, fused)

    @property
    def steps(self) -> int:
        return -(-self.frames // self.blocks)

    @property
    def lanes(self) -> int:
        """Those that lie last are padded to fill whole vector registers."""
        used = self.rows * self.blocks
        return used + -used % forms.VECTOR_WIDTH if self.wide else used

    @property
    def axis(self) -> int:
        """The axis of the states."""
        return -2 if self.wide else -1

    @property
    def lane_axis(self) -> int:
        return -1 if self.wide else -2

    @property
    def unrolled(self) -> bool:
        """Whether sums over states are written out, so that they fuse into one loop."""
        return self.states <= (forms.MOST_UNROLLED_STATES if self.wide else 8)

    def inward(self, values: Float[Array, "rows frames states"]) -> Array:
        """Frames and lanes that are added hold zeros."""
        values = jnp.pad(values, ((0, 0), (0, self.blocks * self.steps - self.frames), (0, 0)))
        values = values.reshape(-1, self.steps, values.shape[-1])
        values = jnp.pad(values, ((0, self.lanes - len(values)), (0, 0), (0, 0)))
        return transposed(values, (1, 2, 0)) if self.wide else values.swapaxes(0, 1)

    def scores(self, chains: Chains, log_entry: Array | float = 0) -> tuple[Array, Array]:
        """`Chains.scores` with `log_entry` added where they are linked, and where that is."""
        arrays = chains.log_emission, chains.valid[..., None], chains.linked[..., None]
        scores, valid, linked = map(self.inward, arrays)
        scores += jnp.where(linked, log_entry, self.by_lane(chains.log_initial)[None])
        return lax.optimization_barrier(jnp.where(valid, scores, 0)), linked

    def outward(self, values: Array) -> Float[Array, "rows frames states"]:
        values = transposed(values, (2, 0, 1)) if self.wide else values.swapaxes(0, 1)
        values = values[: self.rows * self.blocks].reshape(self.rows, -1, values.shape[-1])
        return values[:, : self.frames]

    def by_lane(self, values: Float[Array, "#rows states"]) -> Array:
        """What holds throughout a row, laid out as every step's message."""
        if len(values) > 1:
            values = values.repeat(self.blocks, 0)
            values = jnp.pad(values, ((0, self.lanes - len(values)), (0, 0)))
        return values.T if self.wide else values

    def by_row(self, totals: Float[Array, "lanes *rest"]) -> Float[Array, "rows *rest"]:
        used = totals[: self.rows * self.blocks]
        return used.reshape(self.rows, self.blocks, *totals.shape[1:]).sum(1)

    def of_block(self, block: Array | int, values: Array) -> Array:
        """The lanes that hold this block of each row."""
        return values.take(jnp.arange(self.rows) * self.blocks + block, self.lane_axis, mode="clip")

    def of_blocks(self, messages: Array) -> Array:
        """One message for all lanes, from a stack of those `of_block`."""
        by_lane = jnp.moveaxis(messages, self.lane_axis, 0).reshape(self.rows * self.blocks, -1)
        by_lane = jnp.pad(by_lane, ((0, self.lanes - len(by_lane)), (0, 0)))
        return by_lane.T if self.wide else by_lane

    def following(self, values: Array) -> Array:
        """Each frame's successor. A row's last frame gets the first of another row."""
        return jnp.concatenate([values[1:], jnp.roll(values[:1], -1, self.lane_axis)])

    def split(self, values: Array) -> list[Array]:
        axis = self.axis % values.ndim
        return [lax.index_in_dim(values, state, axis) for state in range(self.states)]

    def fold(self, operation: Callable, values: Array) -> Array:
        """Reduce over states with `jnp.add`, `jnp.maximum` or `jnp.minimum`, keeping the axis."""
        if self.unrolled or self.wide:
            return functools.reduce(operation, self.split(values))
        return _REDUCTIONS[operation](values, self.axis, keepdims=True)

    def _terms(self, operation: Callable, messages: Array, matrix: Array) -> list[Array]:
        shape = (1,) * (messages.ndim - 2) + ((-1, 1) if self.wide else (1, -1))
        pairs = zip(self.split(messages), matrix, strict=True)
        return [operation(message, row.reshape(shape)) for message, row in pairs]

    def best_into(self, messages: Array, log_matrix: Float[Array, "states states"]) -> Array:
        """max_i messages[i] + log_matrix[i, j], for one frame."""
        if self.wide or self.unrolled:
            return functools.reduce(_larger, self._terms(jnp.add, messages, log_matrix))
        return (messages[:, :, None] + log_matrix[None]).max(1)

    def best_state(self, scores: Array) -> Array:
        """The first state with the highest score, for one frame."""
        if not self.wide:
            return self._first(scores == self.fold(jnp.maximum, scores))
        best, *others = self.split(scores)
        chosen = jnp.zeros_like(best, jnp.int32)
        for state, score in enumerate(others, 1):
            chosen, best = jnp.where(score > best, state, chosen), _larger(score, best)
        return chosen

    def quantile(self, weights: Array, share: Array) -> Array:
        """The first state by which one frame's weights add up to a positive `share` of them all."""
        if self.wide:
            *partial_sums, total = itertools.accumulate(self.split(weights))
            return sum(
                ((own < share * total).astype(jnp.int32) for own in partial_sums),
                jnp.zeros_like(share, jnp.int32),
            )
        # Sums by a matrix product may fall by rounding, or rise at a weight of zero.
        sums = self.propagate(weights, jnp.triu(jnp.ones((self.states,) * 2, weights.dtype)))
        sums = jnp.where(weights > 0, sums, 0)
        return self._first(sums >= share * self.fold(jnp.maximum, sums))

    def _first(self, flags: Array) -> Array:
        numbers = lax.broadcasted_iota(jnp.int32, flags.shape, 1)
        return self.fold(jnp.minimum, jnp.where(flags, numbers, self.states - 1))

    def columns(self, matrix: Float[Array, "states states"], states: Array) -> Array:
        """Each lane's column of the matrix, laid out as a message."""
        chosen = matrix.T.at[states.ravel()].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        return lax.optimization_barrier(chosen.T) if self.wide else chosen

    def through(self, messages: Array, matrices: Array, backwards: bool = False) -> Array:
        """`propagate` with a flattened matrix for each lane, or with `backwards` its transpose."""
        source, square = messages.ndim + self.axis, (self.states, self.states)
        matrices = matrices.reshape(
            *matrices.shape[:source], *square, *matrices.shape[source + 1 :]
        )
        summed, kept = (source + 1, source) if backwards else (source, source + 1)
        terms = matrices * jnp.expand_dims(messages, kept)
        if self.unrolled:
            return functools.reduce(jnp.add, jnp.unstack(terms, axis=summed))
        return terms.sum(summed)

    def propagate(self, messages: Array, matrix: Float[Array, "states states"]) -> Array:
        """Σ_i messages[i] matrix[i, j]. A library call only pays for itself on large operands."""
        if self.unrolled:
            return functools.reduce(jnp.add, self._terms(jnp.multiply, messages, matrix))
        if self.wide:
            return matmul(matrix.T, messages)
        small = messages.size * self.states <= 4096 or self.lanes == 1
        if small and messages.ndim == 2 and not forms.on_accelerator():
            return (messages[:, :, None] * matrix[None]).sum(1)
        return matmul(messages, matrix)

    def pair(self, early: Array, late: Array, pooled: bool) -> Array:
        """Outer products of one step's messages, by lane or in sum, for `pairs_by_row`."""
        if not pooled or self.states**2 * self.lanes <= _MOST_PAIRS_BY_LANE:
            return early[:, None] * late[None] if self.wide else early[..., None] * late[:, None]
        if self.wide:
            return einsum("ib,jb->ij", early, late)[..., None]
        return einsum("bi,bj->ij", early, late)[None]

    def pairs_over_steps(self, early: Array, late: Array, pooled: bool) -> Array:
        """The same for narrow messages, summed over all steps."""

        def product(early: Array, late: Array) -> Array:
            pairs = einsum("tbi,tbj->" + ("ij" if pooled else "bij"), early, late)
            return pairs.reshape(-1, self.states, self.states)

        # A matrix product keeps one running total, which drifts in float32 if it grows too long.
        size = max(1, 4096 // self.lanes) if pooled else 4096
        if len(early) <= 2 * size:
            return product(early, late)

        def add_block(index: Array, total: Array) -> Array:
            blocks = (lax.dynamic_slice_in_dim(x, index * size, size) for x in (early, late))
            return total + product(*blocks)

        whole = len(early) // size
        rest = product(early[whole * size :], late[whole * size :])
        return lax.fori_loop(0, whole, add_block, rest)

    def pairs_by_row(self, pairs: Array, pooled: bool) -> Float[Array, "#rows states states"]:
        pairs = pairs.transpose(2, 0, 1) if self.wide else pairs
        return pairs.sum(0, keepdims=True) if pooled else self.by_row(pairs)


def _larger(one: Array, other: Array) -> Array:
    """One instruction, where `jnp.maximum` takes several to pass NaN on."""
    return lax.select(one > other, one, other)
