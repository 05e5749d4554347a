"""Probabilities as users give them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

# In nats. A gradient divides counts by the least probability, and must not overflow.
_HEADROOM = 30


@jax.jit
def safe_log(probabilities: ArrayLike) -> Array:
    """The logarithm, with a zero gradient, not NaN, at a structural zero."""
    zero = jnp.asarray(probabilities) == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, probabilities)))


@jax.custom_jvp
def safe_exp(logs: Array) -> Array:
    """Probabilities of which only a structural zero is zero, so that `safe_log` undoes this."""
    least = np.log(jnp.finfo(logs.dtype).tiny) + _HEADROOM
    return jnp.where(jnp.isneginf(logs), 0, jnp.exp(jnp.maximum(logs, least)))


@safe_exp.defjvp
def _safe_exp_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    probabilities = safe_exp(*primals)
    return probabilities, probabilities * tangents[0]


def check_probabilities(name: str, probabilities: Any) -> None:
    """Raise unless the last axis holds probabilities. Values under a trace cannot be checked."""
    if isinstance(probabilities, jax.core.Tracer):
        return
    values = np.asarray(probabilities, float)
    if not (values >= 0).all():
        raise ValueError(f"{name} holds a probability that is negative or NaN")
    totals = values.sum(-1).ravel()
    if (abs(totals - 1) > 1e-4).any():
        worst = totals[abs(totals - 1).argmax()]
        raise ValueError(f"the probabilities of {name} must sum to 1, but some sum to {worst:g}")
