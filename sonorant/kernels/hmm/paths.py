"""The best path and drawn paths, for rows that share one matrix."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from sonorant.kernels.hmm.layout import Layout
from sonorant.kernels.hmm.log_space import Chains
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
    return layout.outward(lax.scan(step, last, (following(linked), *frames), reverse=True)[1])[
        ..., 0
    ]


def viterbi(chains: Chains) -> tuple[Paths, Float[Array, "rows frames"]]:
    """The paths, and what the best score gains at each frame."""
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


def sample(
    layout: Layout,
    matrix: Array,
    filtered: Array,
    linked: Array,
    uniform: Float[Array, "rows frames"],
) -> Paths:
    """Invert each frame's distribution function. A column of `matrix` may have any scale."""

    def choose(later: Array, linked: Array, filtered: Array, uniform: Array) -> Array:
        weights = filtered * jnp.where(linked, layout.columns(matrix, later), 1)
        sums = layout.running_sum(weights)
        reached = sums >= uniform * layout.fold(jnp.maximum, jnp.where(weights > 0, sums, 0))
        return layout.first(reached & (weights > 0))

    return _walk_back(layout, choose, linked, filtered, layout.inward(uniform[..., None]))
