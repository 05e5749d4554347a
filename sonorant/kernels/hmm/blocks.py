"""A pass over frames on an accelerator, with long rows cut into blocks that run side by side.

Most chains soon forget how they began. So each block first starts blindly, and then from where its
neighbour ended, until no ending moves by more than rounding. That takes two turns as a rule. Each
turn makes at least one more block exact, so a chain that never forgets only takes longer.
"""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from sonorant.kernels import forms
from sonorant.kernels.hmm import fused
from sonorant.kernels.hmm.fused import Step
from sonorant.kernels.ragged import preceding

type Frames = Float[Array, "frames rows states"]
type Links = Bool[Array, "frames rows 1"]
type Matrix = Float[Array, "states states"]

# How many units in the last place two endings may differ by.
_ROUNDING = 32


def sweep(step: Step, matrix: Matrix, weights: Frames, linked: Links, in_logs: bool) -> Frames:
    """Every frame's message. No row may be linked at its first frame."""
    frames, rows, states = weights.shape
    size = forms.frames_per_block(rows, frames, states)
    if size >= frames:
        return _in_turn(step, matrix, weights, linked)

    def cut(values: Array) -> Array:
        values = jnp.pad(values, ((0, -frames % size), (0, 0), (0, 0)))
        blocks = values.reshape(-1, size, *values.shape[1:])
        return blocks.swapaxes(0, 1).reshape(size, -1, values.shape[-1])

    weights, linked, count = cut(weights), cut(linked), -(-frames // size)
    tolerance = _ROUNDING * jnp.finfo(weights.dtype).eps

    def entering(messages: Frames) -> Float[Array, "rows states"]:
        return preceding(messages[-1].reshape(count, rows, states)).reshape(-1, states)

    def turn(state: tuple[Array, Array, Frames]) -> tuple[Array, Array, Frames]:
        turns, _, old = state
        first = _advance(step, matrix, entering(old), weights[0], linked[0] & (turns > 0))
        new = _in_turn(step, matrix, weights.at[0].set(first), linked.at[0].set(False))
        steady = jnp.isclose(entering(old), entering(new), tolerance, tolerance * in_logs, True)
        settled = ((steady & (turns > 0)) | ~linked[0]).all()
        return turns + 1, settled | (turns + 1 == count), new

    start = jnp.int32(0), jnp.asarray(False), jnp.zeros_like(weights)
    messages = lax.while_loop(lambda state: ~state[1], turn, start)[2]
    whole = messages.reshape(size, count, rows, states).swapaxes(0, 1)
    return whole.reshape(-1, rows, states)[:frames]


def _advance(step: Step, matrix: Matrix, last: Array, own: Array, linked: Array) -> Array:
    return step(jnp.split(last, len(matrix), -1), list(matrix[:, None]), own, linked)


def _in_turn(step: Step, matrix: Matrix, weights: Frames, linked: Links) -> Frames:
    def scan(matrix: Matrix, weights: Frames, linked: Links) -> Frames:
        def advance(last: Array, frame: tuple[Array, Array]) -> tuple[Array, Array]:
            return (_advance(step, matrix, last, *frame),) * 2

        return lax.scan(advance, weights[0], (weights, linked))[1]

    if not forms.has_fused_kernel():
        return scan(matrix, weights, linked)
    kernel = partial(fused.sweep, step)
    return lax.platform_dependent(matrix, weights, linked, cuda=kernel, default=scan)
