"""Searching over the order of states, on which a stick-breaking prior depends."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sonorant.distributions.prior import AbstractPrior
from sonorant.inference.model import Statistics


def swap_neighbours(
    priors: dict[str, AbstractPrior], statistics: Statistics, thresholds: Float[Array, " steps"]
) -> Int[Array, " states"]:
    """Visit neighbouring pairs in turn, and swap them if the log evidence of the counts gains more
    than that step's threshold. Zeros climb; logarithms of uniforms make Metropolis steps.
    """
    num_states = len(statistics["transition"])

    def evidence(order: Array) -> Array:
        counts = statistics["transition"][order][:, order]
        opening = priors["initial"].log_evidence(statistics["initial"][order])
        return opening.sum() + priors["transition"].log_evidence(counts).sum()

    def step(state: tuple[Array, Array], inputs: tuple[Array, Array]) -> tuple[tuple, None]:
        (order, value), (left, threshold) = state, inputs
        swapped = order.at[left].set(order[left + 1]).at[left + 1].set(order[left])
        proposed = evidence(swapped)
        accept = proposed - value > threshold
        return (jnp.where(accept, swapped, order), jnp.where(accept, proposed, value)), None

    order = jnp.arange(num_states)
    if num_states == 1:
        return order
    pairs = jnp.arange(len(thresholds)) % (num_states - 1)
    return jax.lax.scan(step, (order, evidence(order)), (pairs, thresholds))[0][0]
