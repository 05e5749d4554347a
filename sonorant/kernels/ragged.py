"""Where sequences begin and end inside a padded batch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool


class FrameMask(NamedTuple):
    """`valid` marks frames that are not padding; `linked`, those that follow their neighbour."""

    valid: Bool[Array, "*rows frames"]
    linked: Bool[Array, "*rows frames"]

    @property
    def first(self) -> Bool[Array, "*rows frames"]:
        """Frames that begin a sequence."""
        return self.valid & ~self.linked


def frame_mask(
    shape: tuple[int, ...], lengths: ArrayLike | None, starts: ArrayLike | None = None
) -> FrameMask:
    """The mask of a batch of `shape` (*rows, frames).

    Frames from `lengths` on are padding. `starts` marks frames at which a row begins another
    sequence, so that short sequences can be packed end to end.
    """
    if shape[-1] == 0:
        raise ValueError("the sequences have no frames")
    time = jnp.broadcast_to(jnp.arange(shape[-1]), shape)
    valid = jnp.ones(shape, bool) if lengths is None else time < jnp.asarray(lengths)[..., None]
    linked = valid & (time > 0)
    if starts is not None:
        linked &= ~jnp.asarray(starts, bool)
    return FrameMask(valid, linked)


def check_lengths(shape: tuple[int, ...], lengths: Any) -> Array | np.ndarray | None:
    """Return `lengths` as an array, or raise if it does not describe a batch of `shape`."""
    if lengths is None:
        return None
    if not isinstance(lengths, jax.Array):
        lengths = np.asarray(lengths)
    if lengths.shape not in (shape[:-1], ()):
        raise ValueError(f"lengths has shape {lengths.shape}, but the batch has {shape[:-1]}")
    if not isinstance(lengths, jax.core.Tracer):
        known = np.asarray(lengths)
        if ((known < 0) | (known > shape[-1]) | (known % 1 != 0)).any():
            raise ValueError(f"lengths must be whole numbers from 0 to {shape[-1]}")
    return lengths


def following(values: Array, axis: int = 0) -> Array:
    """Each frame's successor along `axis`, with zero (or False) after the last."""
    padding = [(0, 0, 0)] * values.ndim
    padding[axis] = (-1, 1, 0)
    return jax.lax.pad(values, jnp.zeros((), values.dtype), padding)


def preceding(values: Array, axis: int = 0) -> Array:
    """Each frame's predecessor along `axis`, with zero (or False) before the first."""
    padding = [(0, 0, 0)] * values.ndim
    padding[axis] = (1, -1, 0)
    return jax.lax.pad(values, jnp.zeros((), values.dtype), padding)
