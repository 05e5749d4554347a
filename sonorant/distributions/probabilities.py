"""Probabilities as users give them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array


def safe_log(probabilities: ArrayLike) -> Array:
    """The logarithm, with a zero gradient, not NaN, at a structural zero."""
    zero = jnp.asarray(probabilities) == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, probabilities)))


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
