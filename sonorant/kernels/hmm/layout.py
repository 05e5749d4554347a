"""How the messages of a batch lie in memory, and arithmetic that suits it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from sonorant.kernels.numerics import einsum, matmul

# Rows that lie last are padded to fill whole vector registers, since leftovers are slow.
_VECTOR_WIDTH = 8
_REDUCTIONS: dict[Callable, Callable] = {
    jnp.add: jnp.sum,
    jnp.maximum: jnp.max,
    jnp.minimum: jnp.min,
}


class Layout(NamedTuple):
    """Messages are (frames, rows, states), or for a scan over many rows, rows last.

    Matrices that vary stay as they are given, since turning them costs more than the scan.
    """

    rows: int
    states: int
    fused: bool = False
    one_matrix: bool = True

    @property
    def wide(self) -> bool:
        many_rows = self.rows >= max(self.states, 8) and self.states <= 32
        return many_rows and self.one_matrix and not self.fused

    @property
    def axis(self) -> int:
        """The axis of the states."""
        return -2 if self.wide else -1

    @property
    def unrolled(self) -> bool:
        """Whether sums over states are written out, so that they fuse into one loop."""
        return self.states <= (12 if self.wide else 4)

    def inward(self, values: Float[Array, "rows frames states"]) -> Array:
        if not self.wide:
            return values.swapaxes(0, 1)
        spare = -self.rows % _VECTOR_WIDTH if len(values) == self.rows else 0
        return jnp.pad(values.transpose(1, 2, 0), ((0, 0), (0, 0), (0, spare)))

    def outward(self, values: Array) -> Float[Array, "rows frames states"]:
        return values[..., : self.rows].transpose(2, 0, 1) if self.wide else values.swapaxes(0, 1)

    def split(self, values: Array) -> list[Array]:
        axis = self.axis % values.ndim
        return [lax.index_in_dim(values, state, axis) for state in range(self.states)]

    def fold(self, operation: Callable, values: Array) -> Array:
        """Reduce over states with `jnp.add`, `jnp.maximum` or `jnp.minimum`, keeping the axis."""
        if self.unrolled:
            return functools.reduce(operation, self.split(values))
        return _REDUCTIONS[operation](values, self.axis, keepdims=True)

    def _terms(self, operation: Callable, messages: Array, matrix: Array) -> list[Array]:
        shape = (1,) * (messages.ndim - 2) + ((-1, 1) if self.wide else (1, -1))
        pairs = zip(self.split(messages), matrix, strict=True)
        return [operation(message, row.reshape(shape)) for message, row in pairs]

    def best_into(self, messages: Array, log_matrix: Float[Array, "states states"]) -> Array:
        """max_i messages[i] + log_matrix[i, j], for one frame."""
        if self.wide or self.unrolled:
            return functools.reduce(jnp.maximum, self._terms(jnp.add, messages, log_matrix))
        return (messages[:, :, None] + log_matrix[None]).max(1)

    def first(self, flags: Array) -> Array:
        """The first state that is flagged, or else the last."""
        numbers = lax.broadcasted_iota(jnp.int32, flags.shape, self.axis % flags.ndim)
        return self.fold(jnp.minimum, jnp.where(flags, numbers, self.states - 1))

    def running_sum(self, values: Array) -> Array:
        return self.propagate(values, jnp.triu(jnp.ones((self.states,) * 2, values.dtype)))

    def columns(self, matrix: Float[Array, "states states"], states: Array) -> Array:
        """Each row's column of the matrix, laid out as a message."""
        chosen = matrix.T.at[states.ravel()].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        return chosen.T if self.wide else chosen

    def through(self, messages: Array, matrices: Array, backwards: bool = False) -> Array:
        """`propagate` with a matrix for each row, or with `backwards` its transpose."""
        terms = matrices * jnp.expand_dims(messages, 1 if backwards else 2)
        axis = 2 if backwards else 1
        if self.unrolled:
            return functools.reduce(jnp.add, jnp.unstack(terms, axis=axis))
        return terms.sum(axis)

    def propagate(self, messages: Array, matrix: Float[Array, "states states"]) -> Array:
        """Σ_i messages[i] matrix[i, j]. A library call only pays for itself on large operands."""
        if self.unrolled:
            return functools.reduce(jnp.add, self._terms(jnp.multiply, messages, matrix))
        if self.wide:
            return matmul(matrix.T, messages)
        small = messages.size * self.states <= 4096 or self.rows == 1
        if small and messages.ndim == 2 and jax.default_backend() == "cpu":
            return (messages[:, :, None] * matrix[None]).sum(1)
        return matmul(messages, matrix)

    def pair(self, early: Array, late: Array, pooled: bool) -> Float[Array, "#rows states states"]:
        """Outer products summed over frames, and over rows if `pooled`."""
        if self.wide and self.unrolled:
            counts = (early[:, :, None] * late[:, None]).sum(0).transpose(2, 0, 1)
            return counts.sum(0, keepdims=True) if pooled else counts
        subscripts = ("tib,tjb->" if self.wide else "tbi,tbj->") + ("ij" if pooled else "bij")

        def product(early: Array, late: Array) -> Array:
            return einsum(subscripts, early, late).reshape(-1, self.states, self.states)

        # A matrix product keeps one running total, which drifts in float32 if it grows too long.
        size = max(1, 4096 // self.rows) if pooled else 4096
        if len(early) <= 2 * size:
            return product(early, late)

        def add_block(index: Array, total: Array) -> Array:
            blocks = (lax.dynamic_slice_in_dim(x, index * size, size) for x in (early, late))
            return total + product(*blocks)

        whole = len(early) // size
        rest = product(early[whole * size :], late[whole * size :])
        return lax.fori_loop(0, whole, add_block, rest)
