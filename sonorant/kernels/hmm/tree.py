"""Recursions over time as balanced trees, whose depth is logarithmic in the frames.

Neighbouring stretches of frames are joined into one transfer matrix, until one is left. Messages
then pass down to every boundary (Hassan, Särkkä & García-Fernández, 2021).
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sonorant.kernels.numerics import rescaled
from sonorant.kernels.ragged import following

type Reduction = Callable[[Array, int], Array]


class Stretches(NamedTuple):
    """The log weight of passing from the state before each stretch to the state at its end.

    A stretch is `fresh` if a sequence begins in it, so that its end does not depend on its start.
    """

    transfer: Float[Array, "stretches states states"]
    fresh: Bool[Array, " stretches"]


def joined(early: Stretches, late: Stretches, reduce: Reduction) -> Stretches:
    both = reduce(early.transfer[..., None] + late.transfer[:, None], -2)
    # An impossible sequence must not silence a later one of the row.
    restart = late.fresh & jnp.isneginf(both.max((1, 2)))
    both = jnp.where(restart[:, None, None], late.transfer, rescaled(both, (1, 2)))
    return Stretches(both, early.fresh | late.fresh)


def boundaries(
    stretches: Stretches, reduce: Reduction
) -> tuple[Float[Array, "stretches states"], Float[Array, "stretches states"]]:
    """The forward message that enters each stretch, and the backward one at its end."""
    count, states, _ = stretches.transfer.shape
    if count == 1:
        return (jnp.zeros((1, states), stretches.transfer.dtype),) * 2
    early, late = _halves(stretches)
    entering, ending = boundaries(joined(early, late, reduce), reduce)
    known = jnp.where(early.fresh[:, None], 0, entering)
    onward = rescaled(reduce(known[:, :, None] + early.transfer, -2))
    back = rescaled(reduce(late.transfer + ending[:, None], -1))
    return _woven(entering, onward)[:count], _woven(back, ending)[:count]


def follow_back(pointers: Int[Array, "frames states"]) -> Int[Array, " frames"]:
    """The path on which frame t has state `pointers[t, j]` if the next has state j.

    The last frame's pointers must be all alike.
    """
    if len(pointers) == 1:
        return pointers[:, 0]
    early, late = _halves(pointers)
    evens = follow_back(jnp.take_along_axis(early, late, 1, mode="promise_in_bounds"))
    odds = jnp.take_along_axis(late, following(evens)[:, None], 1, mode="promise_in_bounds")
    return _woven(evens, odds[:, 0])[: len(pointers)]


def _halves[T](arrays: T) -> tuple[T, T]:
    """The even and the odd entries, with zeros to make up their number."""

    def taken(first: int, values: Array) -> Array:
        values = jnp.concatenate([values, jnp.zeros_like(values[: len(values) % 2])])
        return values.reshape(-1, 2, *values.shape[1:])[:, first]

    return jax.tree.map(partial(taken, 0), arrays), jax.tree.map(partial(taken, 1), arrays)


def _woven(evens: Array, odds: Array) -> Array:
    return jnp.stack([evens, odds], 1).reshape(-1, *evens.shape[1:])
