"""A pass over frames, with long rows cut into blocks that run side by side.

Most chains soon forget how they began. So each block starts from a guess, made by a blind run
through the end of its neighbour. If the neighbour's true ending differs by more than rounding, all
take another turn. Each makes one more block exact, so a chain that never forgets only takes longer.
On a CPU that would be far longer, so there one pass through the blocks in order soon takes over.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from sonorant.kernels import forms
from sonorant.kernels.hmm import fused
from sonorant.kernels.hmm.layout import Layout
from sonorant.kernels.rescue import redo_if

type Frames = Float[Array, "steps lanes states"]
type Links = Bool[Array, "steps lanes 1"]
type Matrix = Float[Array, "states states"]

# How many units in the last place two endings may differ by.
_ROUNDING = 32
_FEW_TURNS = 4


class Sum(NamedTuple):
    """An output that is added up over the steps, where others are stacked."""

    value: Array


def scan(
    layout: Layout,
    step: Callable[..., tuple[Any, tuple]],
    start: Any,
    linked: Array,
    *frames: Array | None,
    reverse: bool = False,
    in_logs: bool = False,
    in_place: bool = False,
) -> tuple:
    """The outputs of `step(carry, linked, *frames)`, which ignores its carry unless `linked`.

    If the step is a short chain of operations, XLA compiles the pass into a single native loop.
    Fresh memory costs as much as arithmetic, so with `in_place` the first output overwrites the
    first of `frames`, unless another turn might need it.
    """
    steps, traced_once = layout.steps, jax.jit(step, inline=True)
    in_place &= layout.blocks == 1

    def at(place: Array | int, frames: tuple) -> list[Array]:
        take = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
        return jax.tree.map(lambda own: take(own, place), [linked, *frames])

    def advance(count: Array, state: tuple[Any, tuple]) -> tuple[Any, tuple]:
        (carry, outputs), place = state, steps - 1 - count if reverse else count
        inputs = at(place, (outputs[0], *frames[1:]) if in_place else frames)
        carry, new = traced_once(carry, *inputs)
        return carry, tuple(map(partial(_recorded, place), outputs, new))

    def run(entering: Any, outputs: tuple) -> tuple[Any, tuple]:
        cleared = (_blank(own, steps) if isinstance(own, Sum) else own for own in outputs)
        return lax.fori_loop(0, steps, advance, (entering, tuple(cleared)))

    def through_block(carry: Any, block: Array) -> tuple[Any, Any]:
        own = jax.tree.map(partial(layout.of_block, block), (linked, *frames))
        carry = lax.scan(lambda c, x: (traced_once(c, *x)[0], None), carry, own, reverse=reverse)[0]
        return carry, carry

    def in_order() -> Any:
        first = jax.tree.map(partial(layout.of_block, 0), start)
        endings = lax.scan(through_block, first, jnp.arange(layout.blocks), reverse=reverse)[1]
        return jax.tree.map(layout.of_blocks, endings)

    outputs = tuple(_blank(own, steps) for own in traced_once.eval_shape(start, *at(0, frames))[1])
    if layout.blocks == 1:
        return run(start, (frames[0], *outputs[1:]) if in_place else outputs)[1]
    guess = lax.fori_loop(_first_blind_step(layout), steps, advance, (start, ()))[0]
    joined = linked[-1 if reverse else 0]
    costly = layout.blocks > _FEW_TURNS and not forms.on_accelerator()
    return _until_joined(
        layout, run, guess, outputs, joined, reverse, in_logs, in_order if costly else None
    )


def _blank(output: Any, steps: int) -> Any:
    if isinstance(output, Sum):
        return Sum(jnp.zeros_like(output.value))
    return jnp.zeros((steps, *output.shape), output.dtype)


def _recorded(place: Array, so_far: Any, output: Any) -> Any:
    if isinstance(output, Sum):
        return Sum(so_far.value + output.value)
    return lax.dynamic_update_index_in_dim(so_far, output, place, 0, allow_negative_indices=False)


def fused_scan(
    layout: Layout,
    step: fused.Step,
    matrix: Matrix,
    weights: Frames,
    linked: Links,
    reverse: bool = False,
    in_logs: bool = False,
) -> Frames:
    """Every frame's message, by one GPU kernel for each turn."""
    order = slice(None, None, -1 if reverse else 1)
    weights, linked = weights[order], linked[order]

    def advance(matrix: Matrix, last: Array, own: Array, linked: Array) -> Array:
        return step(jnp.split(last, len(matrix), -1), list(matrix[:, None]), own, linked)

    def plainly(matrix: Matrix, weights: Frames, linked: Links) -> Frames:
        frames = weights, linked
        return lax.scan(lambda last, own: (advance(matrix, last, *own),) * 2, weights[0], frames)[1]

    def in_turn(weights: Frames, linked: Links) -> Frames:
        arguments = matrix, weights, linked.at[0].set(False)
        if not forms.has_fused_kernel():
            return plainly(*arguments)
        return lax.platform_dependent(*arguments, cuda=partial(fused.sweep, step), default=plainly)

    def run(entering: Array, _: Frames) -> tuple[Array, Frames]:
        first = advance(matrix, entering, weights[0], linked[0])
        messages = in_turn(weights.at[0].set(first), linked)
        return messages[-1], messages

    if layout.blocks == 1:
        return in_turn(weights, linked)[order]
    guess = in_turn(*(own[_first_blind_step(layout) :] for own in (weights, linked)))[-1]
    return _until_joined(layout, run, guess, weights, linked[0], reverse, in_logs)[order]


def _first_blind_step(layout: Layout) -> int:
    return layout.steps - min(max(layout.steps // 4, 32), 128)


def _until_joined[T](
    layout: Layout,
    run: Callable[[Any, T], tuple[Any, T]],
    guess: Any,
    outputs: T,
    joined: Array,
    reverse: bool,
    in_logs: bool,
    true_endings: Callable[[], Any] | None = None,
) -> T:
    """Repeat `run`, which takes what enters the lanes and gives their endings and outputs."""
    # With few states, a turn is cheap beside a pass in order.
    tries = layout.blocks if true_endings is None else max(1, 12 // layout.states)

    def passed_on(endings: Any) -> Any:
        shift = -1 if reverse else 1
        return jax.tree.map(lambda own: jnp.roll(own, shift, layout.lane_axis), endings)

    def moved(old: Array, new: Array) -> Bool[Array, ""]:
        if old.dtype.kind != "f":
            return (joined & (old != new)).any()
        tolerance = _ROUNDING * jnp.finfo(old.dtype).eps
        return (joined & ~jnp.isclose(old, new, tolerance, tolerance * in_logs, True)).any()

    def turn(state: tuple[Array, Array, Any, T]) -> tuple[Array, Array, Any, T]:
        _, turns, entering, outputs = state
        endings, outputs = run(entering, outputs)
        next_entering = passed_on(endings)
        moves = jnp.array(jax.tree.leaves(jax.tree.map(moved, entering, next_entering)))
        again = moves.any() & (turns <= tries)
        if true_endings:
            next_entering = redo_if(
                again & (turns == tries), next_entering, lambda: passed_on(true_endings())
            )
        return again, turns + 1, next_entering, outputs

    state = jnp.asarray(True), jnp.int32(1), passed_on(guess), outputs
    return lax.while_loop(lambda state: state[0], turn, state)[3]
