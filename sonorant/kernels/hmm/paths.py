"""The best path and drawn paths, for rows that share one matrix."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sonorant.kernels import forms
from sonorant.kernels.hmm import blocks, fused
from sonorant.kernels.hmm.layout import Layout
from sonorant.kernels.hmm.log_space import Chains, backtrack, map_rows
from sonorant.kernels.hmm.tree import follow_back
from sonorant.kernels.numerics import finite_or_zero
from sonorant.kernels.ragged import following

type Paths = Int[Array, "rows frames"]


def _walk_back(
    layout: Layout, choose: Callable[..., Array], linked: Array, *frames: Array
) -> Paths:
    """`choose` gives a frame's states from the next frame's, whether they follow, and `frames`."""

    def step(*arguments: Array) -> tuple[Array, tuple]:
        states = choose(*arguments)
        return states, (states,)

    last = jnp.zeros(linked.shape[1:], jnp.int32)
    (states,) = blocks.scan(layout, step, last, layout.following(linked), *frames, reverse=True)
    return layout.outward(states)[..., 0]


def viterbi(chains: Chains) -> tuple[Paths, Float[Array, "rows frames"]]:
    """The paths, and what the best score gains at each frame."""
    # Scores have no floor, so a chain that cannot return to a state never forgets its start. On a
    # CPU, blocks would gain too little for that risk.
    layout = Layout.of(chains, cut=chains.form == "fused" or forms.on_accelerator())
    matrix = chains.log_transition[0, 0]
    scores, linked = layout.scores(chains)

    def fused_step(last: list[Array], entries: list[Array], own: Array, linked: Array) -> Array:
        best = fused.fold(jnp.maximum, list(map(jnp.add, last, entries)))
        peak = fused.fold(jnp.maximum, last)
        return jnp.where(linked, best - jnp.where(peak > -jnp.inf, peak, 0), 0) + own

    def step(carry: tuple[Array, Array], linked: Array, scores: Array) -> tuple[tuple, tuple]:
        best, peak = carry
        best = jnp.where(linked, layout.best_into(best, matrix) - finite_or_zero(peak), 0) + scores
        return ((best, layout.fold(jnp.maximum, best)),) * 2

    def choose(later: Array, linked: Array, best: Array) -> Array:
        return layout.best_state(best + jnp.where(linked, layout.columns(matrix, later), 0))

    if layout.fused:
        best = layout.outward(
            blocks.fused_scan(layout, fused_step, matrix, scores, linked, in_logs=True)
        )
        return map_rows(partial(backtrack, parallel=True), chains, best), best.max(-1)
    start = jnp.zeros_like(scores[0]), jnp.zeros(linked.shape[1:], scores.dtype)
    best, gains = blocks.scan(layout, step, start, linked, scores, in_logs=True, in_place=True)
    # `best_into` may drop a NaN, which must not pass for a forbidden move.
    gains = jnp.where(jnp.isnan(matrix).any(), jnp.nan, layout.outward(gains)[..., 0])
    return _walk_back(layout, choose, linked, best), gains


def sample(
    layout: Layout, matrix: Array, filtered: Array, linked: Array, key: PRNGKeyArray
) -> Paths:
    """Invert each frame's distribution function. A column of `matrix` may have any scale."""
    if layout.fused:
        # Every frame chooses at once, for each state that could follow it.
        filtered, linked = layout.outward(filtered), layout.outward(linked)
        scores = jnp.log(filtered) + jax.random.gumbel(key, filtered.shape, filtered.dtype)
        leaving = jnp.where(following(linked, 1)[..., None], jnp.log(matrix), 0)
        return jax.vmap(follow_back)(lax.argmax(scores[..., None] + leaving, 2, jnp.int32))

    def choose(later: Array, linked: Array, filtered: Array, uniform: Array) -> Array:
        weights = filtered * jnp.where(linked, layout.columns(matrix, later), 1)
        return layout.quantile(weights, uniform)

    # A share of zero would choose a forbidden state, which has the floor's weight.
    shape, dtype = (layout.rows, layout.frames), filtered.dtype
    uniform = jax.random.uniform(key, shape, dtype, minval=jnp.finfo(dtype).eps)
    return _walk_back(layout, choose, linked, filtered, layout.inward(uniform[..., None]))
