"""Which inputs of a function reach which of its outputs, read from its operations.

Trying values could miss a dependence, such as a clip that acts only on small ones. This errs the
other way: an operation that it does not know mixes all that goes into it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from sonorant.distributions import probabilities

_REARRANGING = frozenset(
    {
        "broadcast_in_dim",
        "concatenate",
        "copy",
        "reshape",
        "rev",
        "slice",
        "squeeze",
        "stack",
        "tile",
        "transpose",
    }
)
# These rearrange their first argument, by indices that follow it.
_INDEXING = frozenset({"gather", "dynamic_slice"})


class Sources(NamedTuple):
    """The inputs whose entries arrive unchanged, as their logarithms, and in any other way."""

    copied: frozenset[str] = frozenset()
    logged: frozenset[str] = frozenset()
    mixed: frozenset[str] = frozenset()

    @property
    def all(self) -> frozenset[str]:
        return self.copied | self.logged | self.mixed


def sources_of(
    function: Callable[[dict[str, Any]], Any], inputs: dict[str, Any]
) -> tuple[Any, Any]:
    """The `Sources` of each output, in the outputs' own structure; and the operations."""
    operations, shapes = jax.make_jaxpr(function, return_shape=True)(inputs)
    found = _follow(operations.jaxpr, [Sources(frozenset([name])) for name in sorted(inputs)])
    return jax.tree.unflatten(jax.tree.structure(shapes), found), operations


def _is_safe_log(equation: Any) -> bool:
    where = equation.params["jaxpr"].jaxpr.debug_info
    return (where.func_name, where.func_filename) == ("safe_log", probabilities.__file__)


def _follow(jaxpr: Any, inputs: list[Sources]) -> list[Sources]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(variable: Any) -> Sources:
        return Sources() if isinstance(variable, Literal) else known.get(variable, Sources())

    for equation in jaxpr.eqns:
        name, arguments = equation.primitive.name, list(map(read, equation.invars))
        if name == "log" or (name == "jit" and _is_safe_log(equation)):
            (own,) = arguments
            results = [Sources(logged=own.copied, mixed=own.logged | own.mixed)]
        elif name == "jit":
            results = _follow(equation.params["jaxpr"].jaxpr, arguments)
        else:
            widens = name == "convert_element_type" and equation.params["new_dtype"] == np.float64
            # How many of the first arguments pass through with their entries unchanged.
            kept = 0
            if name in _REARRANGING or widens:
                kept = len(arguments)
            elif name in _INDEXING:
                kept = 1
            copied = frozenset().union(*(own.copied for own in arguments[:kept]))
            logged = frozenset().union(*(own.logged for own in arguments[:kept]))
            mixed = frozenset().union(
                *(own.mixed for own in arguments), *(own.all for own in arguments[kept:])
            )
            results = [Sources(copied, logged, mixed)] * len(equation.outvars)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))
