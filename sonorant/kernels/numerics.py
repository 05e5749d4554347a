"""Numerical building blocks that the kernels share."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float

LOG_2PI = math.log(2 * math.pi)
# A normal 90% interval reaches this many standard deviations to either side.
INTERVAL_90 = 1.6449


def matmul(left: Array, right: Array) -> Array:
    """`left @ right` at full precision, which is not the default on NVIDIA GPUs."""
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def einsum(subscripts: str, *operands: Array) -> Array:
    """`jnp.einsum` at full precision."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


def transposed(values: Array, axes: tuple[int, ...]) -> Array:
    """A transpose that is a pass of its own. XLA tiles those, and not the ones that it fuses."""
    turned = lax.optimization_barrier(values).transpose(axes)
    in_order = Layout(major_to_minor=tuple(range(values.ndim)))
    return lax.optimization_barrier(with_layout_constraint(turned, in_order))


def finite_or_zero(values: Array) -> Array:
    """Make a log normaliser safe to subtract: minus infinity becomes zero."""
    return jnp.where(jnp.isneginf(values), 0, values)


def rescaled(logs: Array, axis: int | tuple[int, ...] = -1) -> Array:
    """Log weights shifted so that the largest is zero, by a constant that has no derivative."""
    return logs - lax.stop_gradient(finite_or_zero(logs.max(axis, keepdims=True)))


def logsumexp(values: Array, axis: int | tuple[int, ...] = -1) -> Array:
    """log Σ exp, whose derivatives are zero, not NaN, where every term is minus infinity."""
    peak = lax.stop_gradient(finite_or_zero(values.max(axis, keepdims=True)))
    total = jnp.exp(values - peak).sum(axis)
    empty = total == 0
    return jnp.where(empty, -jnp.inf, jnp.log(jnp.where(empty, 1, total)) + peak.squeeze(axis))


def softmax(values: Array, axis: int | tuple[int, ...] = -1) -> Array:
    """Normalised exponentials; all zero where every term is minus infinity."""
    weights = jnp.exp(rescaled(values, axis))
    total = weights.sum(axis, keepdims=True)
    return weights / jnp.where(total == 0, 1, total)


def weighted(weights: Array, values: Array) -> Array:
    """`weights * values`, where a weight of zero silences even an infinite value."""
    return weights * jnp.where(weights == 0, 0, values)


def with_derivative_of[T](smooth: Callable[..., T], fast: Callable[..., T]) -> Callable[..., T]:
    """A function with the values of `fast` and the derivatives of its equal, `smooth`."""
    function = jax.custom_jvp(fast)

    def rule(primals: Any, tangents: Any) -> tuple[T, T]:
        return function(*primals), jax.jvp(smooth, primals, tangents)[1]

    function.defjvp(rule)
    return function


def diagonal(matrices: Float[Array, "*batch size size"]) -> Float[Array, "*batch size"]:
    return jnp.where(np.eye(matrices.shape[-1], dtype=bool), matrices, 0).sum(-1)


def _lower_2x2(first: Array, below: Array, second: Array) -> Array:
    return jnp.stack([first, jnp.zeros_like(first), below, second], -1).reshape(*first.shape, 2, 2)


def cholesky(matrices: Float[Array, "*batch size size"]) -> Float[Array, "*batch size size"]:
    """Lower Cholesky factors. Diagonal Gaussians need thousands of tiny ones, and no LAPACK."""
    if matrices.shape[-1] > 2:
        return jnp.linalg.cholesky(matrices)
    if matrices.shape[-1] == 1:
        return jnp.sqrt(matrices)
    first = jnp.sqrt(matrices[..., 0, 0])
    below = (matrices[..., 1, 0] + matrices[..., 0, 1]) / (2 * first)
    return _lower_2x2(first, below, jnp.sqrt(matrices[..., 1, 1] - below**2))


def invert_lower(factors: Float[Array, "*batch size size"]) -> Float[Array, "*batch size size"]:
    if factors.shape[-1] > 2:
        identity = jnp.broadcast_to(jnp.eye(factors.shape[-1], dtype=factors.dtype), factors.shape)
        return lax.linalg.triangular_solve(factors, identity, left_side=True, lower=True)
    if factors.shape[-1] == 1:
        return 1 / factors
    first, second = 1 / factors[..., 0, 0], 1 / factors[..., 1, 1]
    return _lower_2x2(first, -first * factors[..., 1, 0] * second, second)
