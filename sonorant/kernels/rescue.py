"""Falling back on a slow, exact method when a fast one cannot vouch for its result."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

# A rescue is seldom needed, yet is much of a kernel's compile time and slows the fast path. In this
# context it is left out, and floats that needed it are NaN, so the caller must try again outside.
WITHOUT_RESCUE = jax.make_user_context(False)
# The caller reads the first result, so marking the others would be a wasted pass over them.
_FIRST_IS_CHECKED = jax.make_user_context(False)
_RESCUED: set[tuple] = set()


def redo_unless[T](trusted: Bool[Array, ""], result: T, redo: Callable[[], T]) -> T:
    """`result` if it is trusted, and otherwise `redo()`."""
    if WITHOUT_RESCUE.value:
        parts, tree = jax.tree.flatten(result)
        floats = [place for place, part in enumerate(parts) if part.dtype.kind == "f"]
        for place in floats[:1] if _FIRST_IS_CHECKED.value else floats:
            parts[place] = jnp.where(trusted, parts[place], jnp.nan)
        return jax.tree.unflatten(tree, parts)
    return redo_if(~trusted, result, redo)


def redo_if[T](needed: Bool[Array, ""], result: T, redo: Callable[[], T]) -> T:
    """Under `vmap`, `cond` runs both branches every time. A loop of at most one turn runs `redo`
    only when some member of the batch needs it.
    """
    return lax.while_loop(
        lambda state: state[0],
        lambda _: (jnp.asarray(False), jax.tree.map(_in_plain_order, redo())),
        (needed, result),
    )[1]


def _in_plain_order(values: Array) -> Array:
    """Or else XLA copies the fast result into whatever order in memory suits the slow one."""
    return lax.optimization_barrier(values.ravel()).reshape(values.shape)


def rescued_on_demand[T](function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, whose first result turns NaN if it needed a rescue.

    Outside any trace it runs without its rescues first, unless such arguments have needed them.
    That means waiting for the result, which only on a CPU costs nothing.
    """
    leaves = jax.tree.leaves(arguments)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) or jax.default_backend() != "cpu":
        return function(*arguments)
    kind = function, *(getattr(leaf, "shape", leaf) for leaf in leaves)
    if kind not in _RESCUED:
        with WITHOUT_RESCUE(True), _FIRST_IS_CHECKED(True):
            result = function(*arguments)
        first = jax.tree.leaves(result)[0]
        if not isinstance(first, jax.core.Tracer) and not np.isnan(np.asarray(first)).any():
            return result
        _RESCUED.add(kind)
    return function(*arguments)
