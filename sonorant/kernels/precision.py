"""Computing in float64 for a caller who passes it, whatever JAX's own setting."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def in_precision_of[F: Callable[..., Any]](argument: str) -> Callable[[F], F]:
    """Run a kernel in float64 if that `argument` is NumPy's float64, which JAX would round.

    Its results are then NumPy arrays, since JAX's would be rounded by their next operation.
    """

    def decorate(kernel: Any) -> Any:
        position = list(inspect.signature(kernel).parameters).index(argument)

        @functools.wraps(kernel)
        def run(*arguments: Any, **options: Any) -> Any:
            data = arguments[position] if position < len(arguments) else options.get(argument)
            if jax.config.jax_enable_x64 or not _is_wide(data) or _is_traced((arguments, options)):
                return kernel(*arguments, **options)
            with jax.enable_x64(True):
                return jax.device_get(kernel(*arguments, **options))

        return run

    return decorate


def _is_wide(data: Any) -> bool:
    return not isinstance(data, jax.Array | list) and np.asarray(data).dtype == np.float64


def _is_traced(arguments: Any) -> bool:
    """Under `jit`, even work on constants is traced, as placing a number on a device shows."""
    leaves = [*jax.tree.leaves(arguments), jax.device_put(0)]
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
