"""Linear algebra on many small matrices, with the batch on the last axis.

There it fills the vector registers, whereas LAPACK would be called once per matrix. Matrices are
(..., rows, columns, batch) and vectors (..., size, batch); axes of size one broadcast.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from sonorant.kernels.numerics import einsum, invert_lower, matmul

# Past this size, libraries win.
_LARGEST_UNROLLED = 32
# Past this size, matrix products beat rank-one updates.
_LARGEST_SWEPT = 8


def transpose(matrix: Array) -> Array:
    return matrix.swapaxes(-3, -2)


def identity(size: int) -> np.ndarray:
    return np.eye(size, dtype=bool)[:, :, None]


def diagonal(matrix: Array) -> Array:
    size = matrix.shape[-2]
    flat = matrix.reshape(*matrix.shape[:-3], size * size, -1)
    return lax.slice_in_dim(flat, 0, None, size + 1, flat.ndim - 2)


def outer(left: Array, right: Array) -> Array:
    return left[..., :, None, :] * right[..., None, :, :]


def product(left: Array, right: Array) -> Array:
    inner = left.shape[-2]
    if inner > _LARGEST_UNROLLED:
        return einsum("...ikb,...kjb->...ijb", left, right)
    # Left to itself, XLA fuses the operands' own work into every term, and stops vectorising.
    if left.size > 16:
        left, right = lax.optimization_barrier((left, right))
    terms = map(jnp.multiply, jnp.split(left, inner, -2), jnp.split(right, inner, -3))
    return lax.optimization_barrier(functools.reduce(jnp.add, terms))


def apply(matrix: Array, vector: Array) -> Array:
    return product(matrix, vector[..., :, None, :])[..., 0, :]


def _pivot(matrix: Array, index: Array) -> tuple[Array, Array]:
    row = lax.dynamic_index_in_dim(matrix, index, matrix.ndim - 3, keepdims=False)
    return row, lax.dynamic_index_in_dim(row, index, row.ndim - 2)


def invert(matrix: Array) -> tuple[Array, Array]:
    """The inverse of a positive definite matrix, and its log determinant, which is NaN or
    infinite for any other matrix. It uses the sweep operator (Goodnight, 1979).
    """
    size = matrix.shape[-2]
    if size > _LARGEST_UNROLLED:
        root = invert_lower(jnp.linalg.cholesky(jnp.moveaxis(matrix, -1, -3)))
        inverse, root = (jnp.moveaxis(part, -3, -1) for part in (matmul(root.mT, root), root))
        return inverse, -2 * jnp.log(diagonal(root)).sum(-2)
    if size > _LARGEST_SWEPT:
        return _invert_by_halves(matrix)

    def sweep(matrix: Array, index: Array) -> tuple[Array, Array]:
        row, pivot = _pivot(matrix, index)
        here = (jnp.arange(size, dtype=index.dtype) == index)[:, None]
        row = jnp.where(here, -1, row)
        factors = row, row * (1 / pivot), jnp.where(here, 0, jnp.ones_like(row))
        row, scaled, keep = lax.optimization_barrier(factors)
        return matrix * outer(keep, keep) - outer(row, scaled), pivot[..., 0, :]

    negated, pivots = lax.scan(sweep, matrix, jnp.arange(size, dtype=jnp.uint32))
    return -negated, jnp.log(pivots).sum(0)


def _invert_by_halves(matrix: Array) -> tuple[Array, Array]:
    half = matrix.shape[-2] // 2
    below = matrix[..., half:, :half, :]
    first, first_log = invert(matrix[..., :half, :half, :])
    gain = product(below, first)
    second, second_log = invert(matrix[..., half:, half:, :] - product(gain, transpose(below)))
    corner = -product(second, gain)
    top = jnp.concatenate([first - product(transpose(gain), corner), transpose(corner)], -2)
    return jnp.concatenate([top, jnp.concatenate([corner, second], -2)], -3), first_log + second_log


def cholesky(matrix: Array) -> Array:
    size = matrix.shape[-2]
    if size > _LARGEST_UNROLLED:
        return jnp.moveaxis(jnp.linalg.cholesky(jnp.moveaxis(matrix, -1, -3)), -3, -1)

    def eliminate(matrix: Array, index: Array) -> tuple[Array, Array]:
        row, pivot = _pivot(matrix, index)
        below = (jnp.arange(size, dtype=index.dtype) >= index)[:, None]
        column = jnp.where(below, row * lax.rsqrt(pivot), 0)
        return matrix - outer(column, column), column

    return jnp.moveaxis(lax.scan(eliminate, matrix, jnp.arange(size, dtype=jnp.uint32))[1], 0, -2)


def rows_last(values: Array) -> Array:
    return jnp.moveaxis(values, 0, -1)


def rows_first(values: Array) -> Array:
    if values.ndim < 4 or values.shape[-1] == 1:
        return jnp.moveaxis(values, -1, 0)
    # Two passes that each stay in the cache beat one that does not.
    within_frames = jnp.moveaxis(values, -1, 1)
    return (
        lax.optimization_barrier(within_frames.ravel()).reshape(within_frames.shape).swapaxes(0, 1)
    )
