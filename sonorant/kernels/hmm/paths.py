"""The best path and drawn paths, for rows that share one matrix."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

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

    def step(later: Array, frame: tuple[Array, ...]) -> tuple[Array, Array]:
        return (choose(later, *frame),) * 2

    last = jnp.zeros(linked.shape[1:], jnp.int32)
    _, states = lax.scan(step, last, (following(linked), *frames), reverse=True)
    return layout.outward(states)[..., 0]


def viterbi(chains: Chains) -> tuple[Paths, Float[Array, "rows frames"]]:
    """The paths, and what the best score gains at each frame."""
    if chains.form == "fused":
        best = _best_scores(chains)
        return map_rows(partial(backtrack, parallel=True), chains, best), best.max(-1)
    rows, _, states = chains.log_emission.shape
    layout, matrix = Layout(rows, states), chains.log_transition[0, 0]
    scores, linked = layout.inward(chains.scores()), layout.inward(chains.linked[..., None])

    def step(carry: tuple[Array, Array], frame: tuple[Array, Array]) -> tuple[tuple, tuple]:
        (best, peak), (scores, linked) = carry, frame
        best = jnp.where(linked, layout.best_into(best, matrix) - finite_or_zero(peak), 0) + scores
        return ((best, layout.fold(jnp.maximum, best)),) * 2

    def choose(later: Array, linked: Array, best: Array) -> Array:
        best += jnp.where(linked, layout.columns(matrix, later), 0)
        return layout.first(best == layout.fold(jnp.maximum, best))

    start = jnp.zeros_like(scores[0]), jnp.zeros(linked.shape[1:], scores.dtype)
    best, gains = lax.scan(step, start, (scores, linked))[1]
    return _walk_back(layout, choose, linked, best), layout.outward(gains)[..., 0]


def _best_scores(chains: Chains) -> Float[Array, "rows frames states"]:
    """The forward half of `viterbi`, for an accelerator."""

    def step(last: list[Array], entries: list[Array], own: Array, linked: Array) -> Array:
        best = fused.fold(jnp.maximum, list(map(jnp.add, last, entries)))
        peak = fused.fold(jnp.maximum, last)
        return jnp.where(linked, best - jnp.where(peak > -jnp.inf, peak, 0), 0) + own

    frames = chains.scores().swapaxes(0, 1), chains.linked.T[..., None]
    return blocks.sweep(step, chains.log_transition[0, 0], *frames, in_logs=True).swapaxes(0, 1)


def sample(
    layout: Layout, matrix: Array, filtered: Array, linked: Array, key: PRNGKeyArray
) -> Paths:
    """Invert each frame's distribution function. A column of `matrix` may have any scale."""
    if layout.fused:
        # Every frame chooses at once, for each state that could follow it.
        scores = jnp.log(filtered) + jax.random.gumbel(key, filtered.shape, filtered.dtype)
        leaving = jnp.where(following(linked)[..., None], jnp.log(matrix), 0)
        return jax.vmap(follow_back, 1)(lax.argmax(scores[..., None] + leaving, 2, jnp.int32))

    def choose(later: Array, linked: Array, filtered: Array, uniform: Array) -> Array:
        weights = filtered * jnp.where(linked, layout.columns(matrix, later), 1)
        sums = layout.running_sum(weights)
        reached = sums >= uniform * layout.fold(jnp.maximum, jnp.where(weights > 0, sums, 0))
        return layout.first(reached & (weights > 0))

    uniform = jax.random.uniform(key, (layout.rows, len(linked)), filtered.dtype)
    return _walk_back(layout, choose, linked, filtered, layout.inward(uniform[..., None]))
