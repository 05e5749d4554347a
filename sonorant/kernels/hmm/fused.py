"""A pass over all frames as one Pallas kernel, where a scan launches several for each frame.

Each of a block's threads holds one state of one row. Its terms come from the message shifted by
every number of states in turn, which is a plain slice of shared memory that holds it twice.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from sonorant.kernels.forms import MOST_FUSED_STATES as THREADS

# Frames are fetched together, since waiting for memory takes longer than a frame's arithmetic.
_FRAMES_PER_FETCH = 16

# A frame's message, from the last one under each shift, the matrix's matching entries, the frame's
# own weights, and whether it is linked to the last.
type Step = Callable[[list[Array], list[Array], Array, Array], Array]


def sweep(
    step: Step,
    matrix: Float[Array, "states states"],
    weights: Float[Array, "frames rows states"],
    linked: Bool[Array, "frames rows 1"],
) -> Float[Array, "frames rows states"]:
    """Every frame's message. No row may be linked at its first frame."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    frames, rows, states = weights.shape
    together = THREADS // states
    blocks, fetches, used = -(-rows // together), -(-frames // _FRAMES_PER_FETCH), together * states

    def by_thread(values: Array) -> Float[Array, "blocks frames threads"]:
        room = (0, -frames % _FRAMES_PER_FETCH), (0, -rows % together), (0, 0)
        values = jnp.pad(jnp.broadcast_to(values, weights.shape).astype(weights.dtype), room)
        values = values.reshape(-1, blocks, together, states).transpose(1, 0, 3, 2)
        return jnp.pad(values.reshape(blocks, -1, used), ((0, 0), (0, 0), (0, THREADS - used)))

    def kernel(diagonals: Any, weights: Any, links: Any, out: Any, *shared: Any) -> None:
        (last, own_weights, own_links), block = shared, lax.axis_index("block")
        entries = [diagonals[shift] for shift in range(states)]

        @pl.loop(jnp.int32(0), jnp.int32(fetches))
        def _(fetch: Array) -> None:
            first = fetch * _FRAMES_PER_FETCH
            own_weights[...] = weights[block, pl.ds(first, _FRAMES_PER_FETCH)]
            own_links[...] = links[block, pl.ds(first, _FRAMES_PER_FETCH)]

            @pl.loop(jnp.int32(0), jnp.int32(_FRAMES_PER_FETCH))
            def _(frame: Array) -> None:
                shifted = [last[pl.ds(shift * together, THREADS)] for shift in range(states)]
                message = step(shifted, entries, own_weights[frame], own_links[frame] > 0)
                out[block, first + frame] = message
                last[pl.ds(0, THREADS)] = message
                last[pl.ds(used, THREADS)] = message

    target = np.minimum(np.arange(THREADS) // together, states - 1)
    diagonals = matrix[(target + np.arange(states)[:, None]) % states, target]
    inputs, fetched = (by_thread(weights), by_thread(linked)), (_FRAMES_PER_FETCH, THREADS)
    messages = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(inputs[0].shape, weights.dtype),
        scratch_types=[plgpu.SMEM(s, weights.dtype) for s in ((2 * THREADS,), fetched, fetched)],
        grid=(blocks,),
        grid_names=("block",),
    )(diagonals, *inputs)
    messages = messages[:, :frames, :used].reshape(blocks, frames, states, together)
    return messages.transpose(1, 0, 3, 2).reshape(frames, -1, states)[:, :rows]


def fold(operation: Callable[[Array, Array], Array], terms: list[Array]) -> Array:
    """Reduce by halves, so that few operations wait for each other."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return operation(fold(operation, terms[:half]), fold(operation, terms[half:]))
