"""Linear algebra on many small matrices, with the batch on the last axis.

There it fills the vector registers, whereas LAPACK would be called once per matrix. Matrices are
(..., rows, columns, batch) and vectors (..., size, batch); axes of size one broadcast.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from sonorant.kernels.numerics import einsum

# Past this size, libraries win.
_LARGEST_UNROLLED = 32


def transpose(matrix: Array) -> Array:
    return matrix.swapaxes(-3, -2)


def identity(size: int) -> np.ndarray:
    return np.eye(size, dtype=bool)[:, :, None]


def diagonal(matrix: Array) -> Array:
    return jnp.stack([matrix[..., i, i, :] for i in range(matrix.shape[-2])], -2)


def outer(left: Array, right: Array) -> Array:
    return left[..., :, None, :] * right[..., None, :, :]


def product(left: Array, right: Array) -> Array:
    inner = left.shape[-2]
    if inner > _LARGEST_UNROLLED:
        return einsum("...ikb,...kjb->...ijb", left, right)
    terms = (outer(left[..., :, k, :], right[..., k, :, :]) for k in range(inner))
    return functools.reduce(jnp.add, terms)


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
        root = cholesky(matrix)
        inverse = jnp.moveaxis(jnp.linalg.inv(jnp.moveaxis(matrix, -1, -3)), -3, -1)
        return inverse, 2 * jnp.log(diagonal(root)).sum(-2)

    def sweep(matrix: Array, index: Array) -> tuple[Array, Array]:
        row, pivot = _pivot(matrix, index)
        here = (jnp.arange(size, dtype=index.dtype) == index)[:, None]
        row = jnp.where(here, -1, row)
        rest = jnp.where(here[:, None] | here[None], 0, matrix)
        return rest - outer(row, row * (1 / pivot)), pivot[..., 0, :]

    negated, pivots = lax.scan(sweep, matrix, np.arange(size, dtype=np.uint32))
    return -negated, jnp.log(pivots).sum(0)


def cholesky(matrix: Array) -> Array:
    size = matrix.shape[-2]
    if size > _LARGEST_UNROLLED:
        return jnp.moveaxis(jnp.linalg.cholesky(jnp.moveaxis(matrix, -1, -3)), -3, -1)

    def eliminate(matrix: Array, index: Array) -> tuple[Array, Array]:
        row, pivot = _pivot(matrix, index)
        below = (jnp.arange(size, dtype=index.dtype) >= index)[:, None]
        column = jnp.where(below, row * lax.rsqrt(pivot), 0)
        return matrix - outer(column, column), column

    return jnp.moveaxis(lax.scan(eliminate, matrix, np.arange(size, dtype=np.uint32))[1], 0, -2)


def rows_last(values: Array) -> Array:
    return jnp.moveaxis(values, 0, -1)


def rows_first(values: Array) -> Array:
    return jnp.moveaxis(values, -1, 0)
