"""The scaled HMM recursion as one Pallas kernel for Hopper and later GPUs.

A scan launches several kernels for every frame. Here each thread keeps one row's message in its
registers from the first frame to the last.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

# The threads of a warpgroup.
_ROWS_PER_BLOCK = 128


def sweep(
    matrix: Float[Array, "states states"],
    emission: Float[Array, "frames states rows"],
    linked: Bool[Array, "frames 1 rows"],
    floor: float,
    small: float,
    reverse: bool,
    interpret: bool,
) -> tuple[Float[Array, "frames states rows"], Float[Array, "frames 1 rows"]]:
    """Normalised messages and their normalisers. `matrix` is the transition's, over `small`."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    frames, states, rows = emission.shape
    room = (0, 0), (0, 0), (0, -rows % _ROWS_PER_BLOCK)
    emission, links = (jnp.pad(x.astype(emission.dtype), room) for x in (emission, linked))

    def kernel(matrix: Any, emission: Any, links: Any, messages: Any, totals: Any) -> None:
        block = pl.ds(lax.axis_index("block") * _ROWS_PER_BLOCK, _ROWS_PER_BLOCK)
        columns = [[matrix[i, j] for i in range(states)] for j in range(states)]

        def step(count: Array, carry: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
            frame, (joint, total) = frames - 1 - count if reverse else count, carry
            follows, scale = links[frame, 0, block] > 0, small / total
            priors = (_added(map(operator.mul, joint, column)) * scale for column in columns)
            joint = [
                jnp.where(follows, prior, 1) * emission[frame, state, block] + floor
                for state, prior in enumerate(priors)
            ]
            totals[frame, 0, block] = total = _added(joint)
            for state, value in enumerate(joint):
                messages[frame, state, block] = value / total
            return joint, total

        # No row follows anything at its first frame, so only the layout of this value matters.
        start = links[0, 0, block] + 1
        lax.fori_loop(jnp.int32(0), jnp.int32(frames), step, ([start] * states, start))

    results = plgpu.kernel(
        kernel,
        out_type=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (emission, links)),
        grid=(emission.shape[-1] // _ROWS_PER_BLOCK,),
        grid_names=("block",),
        interpret=_interpreter() if interpret else None,
    )(matrix, emission, links)
    return results[0][..., :rows], results[1][..., :rows]


def _added(terms: Any) -> Array:
    return functools.reduce(operator.add, terms)


def _interpreter() -> Any:
    # JAX has not yet made this class public.
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams()
