"""Forward-backward on probabilities, with a proof that underflow did not change the answer.

Every message gets a floor far above the smallest float, so it bounds the true message from above.
The posterior mass that passed through the floor then bounds the error, and callers fall back on
log space when it is not negligible.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from sonorant.kernels.hmm import blocks, fused, paths
from sonorant.kernels.hmm.layout import Layout
from sonorant.kernels.hmm.log_space import Chains
from sonorant.kernels.numerics import finite_or_zero
from sonorant.kernels.ragged import following, preceding


def _limits(dtype: jnp.dtype) -> tuple[float, float]:
    """The floor, and the most posterior mass that may pass through it."""
    return (2.0**-960, 1e-14) if dtype == jnp.float64 else (2.0**-100, 1e-6)


class Scaled(NamedTuple):
    """The `transition` is one matrix that all frames share, or else (#rows, #frames) of them."""

    layout: Layout
    transition: Array
    emission: Array
    linked: Array
    log_scale: Array

    def matrices_into(self, frame: Array) -> Float[Array, "#rows states states"]:
        """An index past the end takes the last."""
        return lax.dynamic_index_in_dim(
            self.transition, frame, 1, keepdims=False, allow_negative_indices=False
        )


def _exp(logs: Array) -> Array:
    if logs.shape[-1] % 16:
        # Fused with a short inner loop, the exponential is not vectorised.
        return jnp.exp(lax.optimization_barrier(logs.ravel())).reshape(logs.shape)
    return jnp.exp(logs)


def exponentiate(chains: Chains) -> Scaled:
    rows, _, states = chains.log_emission.shape
    layout = Layout(rows, states, chains.form == "fused", chains.one_matrix)
    # A state that is hard to enter from anywhere has that cost moved into its emission, which is
    # rescaled frame by frame. Stick-breaking priors make many such states.
    if chains.one_matrix:
        entry = chains.log_transition[0, 0].max(0)
        transition = jnp.exp(chains.log_transition[0, 0] - finite_or_zero(entry)[None])
        entry = layout.inward(entry[None, None])
    else:
        logs = chains.log_transition.reshape(*chains.log_transition.shape[:2], -1)
        entry = Layout(1, states**2).fold(jnp.maximum, logs)
        transition = _exp(logs - finite_or_zero(entry)).reshape(chains.log_transition.shape)
        entry = layout.inward(entry)
    arrays = chains.log_emission, chains.valid[..., None], chains.linked[..., None]
    scores, valid, linked = map(layout.inward, arrays)
    scores += jnp.where(linked, entry, layout.inward(chains.log_initial[:, None]))
    scores = jnp.where(valid, scores, 0)
    peak = finite_or_zero(layout.fold(jnp.maximum, scores))
    return Scaled(layout, transition, _exp(scores - peak), linked, peak)


def _sweep(scaled: Scaled, floor: float, reverse: bool = False) -> tuple[Array, Array]:
    """Messages that include their own frame's emission, and their normalisers.

    The body stays a short chain of operations, which XLA compiles into a single native loop.
    """
    layout, transition = scaled.layout, scaled.transition
    # Each message is normalised after it is propagated, so the division overlaps the product.
    # The enlarged matrix keeps that product clear of underflow.
    small = _limits(scaled.emission.dtype)[0]
    if layout.one_matrix:
        matrix = (transition.T if reverse else transition) / small

    def propagate(joint: Array, frame: Array | None) -> Array:
        if frame is None:
            return layout.propagate(joint, matrix)
        return layout.through(joint * (1 / small), scaled.matrices_into(frame))

    def step(carry: tuple[Array, Array], frame: tuple) -> tuple[tuple, tuple]:
        (joint, total), (emission, linked, number) = carry, frame
        prior = jnp.where(linked, propagate(joint, number) * (small / total), 1)
        joint = prior * emission + floor
        total = layout.fold(jnp.add, joint)
        return (joint, total), (joint * (1 / total), total)

    def fused_step(last: list[Array], entries: list[Array], own: Array, linked: Array) -> Array:
        prior = fused.fold(jnp.add, list(map(jnp.multiply, last, entries)))
        return jnp.where(linked, prior * (small / fused.fold(jnp.add, last)), 1) * own + floor

    start = jnp.ones_like(scaled.emission[0])
    frames = scaled.emission, following(scaled.linked) if reverse else scaled.linked
    if layout.fused:
        order = slice(None, None, -1 if reverse else 1)
        emission, linked = (own[order] for own in frames)
        joint = blocks.sweep(fused_step, matrix, emission, linked, in_logs=False)[order]
        total = layout.fold(jnp.add, joint)
        return joint / total, total
    numbers = None if layout.one_matrix else jnp.arange(len(scaled.emission), dtype=jnp.int32)
    first = start, layout.fold(jnp.add, start)
    return lax.scan(step, first, (*frames, numbers), reverse=reverse)[1]


def _smooth_in_loop(
    scaled: Scaled, filtered: Array, floor: float, pooled: bool
) -> tuple[Array, Array, Array]:
    """The backward pass for many rows. It uses each message while that is in the cache, and
    overwrites the filtered probabilities, since fresh memory costs as much as the arithmetic.
    """
    layout = scaled.layout

    def step(carry: tuple[Array, ...], inputs: tuple[Array, ...]) -> tuple[tuple, Array]:
        later, counts, marginals = carry
        frame, emission, linked = inputs
        here = lax.dynamic_index_in_dim(marginals, frame, keepdims=False)
        backward = jnp.where(linked, layout.propagate(later, scaled.transition.T), 1)
        scale = 1 / layout.fold(jnp.add, here * backward)
        counts += layout.pair(here[None], (later * (scale * linked))[None], pooled)
        marginals = lax.dynamic_update_index_in_dim(marginals, here * backward * scale, frame, 0)
        later = backward * emission + floor
        return (later * (1 / layout.fold(jnp.add, later)), counts, marginals), scale

    start = jnp.zeros_like(filtered[0]), jnp.zeros_like(scaled.transition)[None], filtered
    inputs = jnp.arange(len(filtered), dtype=jnp.uint32), scaled.emission, following(scaled.linked)
    (_, counts, marginals), scale = lax.scan(step, start, inputs, reverse=True)
    return marginals, scale, counts


def _smooth_after_loop(
    scaled: Scaled, filtered: Array, floor: float, pooled: bool
) -> tuple[Array, Array, Array]:
    """The backward pass for narrow or long batches, with all it can do outside the loop."""
    layout = scaled.layout
    later, linked = following(_sweep(scaled, floor, reverse=True)[0]), following(scaled.linked)
    joint = filtered * jnp.where(linked, layout.propagate(later, scaled.transition.T), 1)
    scale = 1 / layout.fold(jnp.add, joint)
    return joint * scale, scale, layout.pair(filtered * (scale * linked), later, pooled)


def _smooth_by_frame(scaled: Scaled, filtered: Array, totals: Array) -> tuple[Array, Array, Array]:
    """The backward pass with a matrix for each row or frame, whose counts are by row and frame."""
    layout, gains = scaled.layout, scaled.emission / totals

    def step(later: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        frame, gain, goes_on = inputs
        arrived = layout.through(later, scaled.matrices_into(frame + 1), backwards=True)
        backward = jnp.where(goes_on, arrived, 1)
        return backward * gain, backward

    inputs = jnp.arange(len(gains), dtype=jnp.int32), gains, following(scaled.linked)
    backward = lax.scan(step, jnp.zeros_like(gains[0]), inputs, reverse=True)[1]
    # Rounding lets the scale drift along a sequence.
    backward /= layout.fold(jnp.add, filtered * backward)
    ends = preceding(filtered), jnp.where(scaled.linked, backward * gains, 0)
    earlier, later = lax.optimization_barrier([layout.outward(own) for own in ends])
    # Padding may hold anything, which a sum over frames or rows must not see.
    counts = earlier[..., None] * (scaled.transition * later[..., None, :])
    counts = jnp.where(counts > 0, counts, 0)
    return filtered * backward, layout.fold(jnp.maximum, backward), counts


class ScaledPosterior(NamedTuple):
    """`draw` gives a path from the posterior, for rows that share one matrix."""

    normalizers: Float[Array, "rows frames"]
    draw: Callable[[PRNGKeyArray], paths.Paths]
    marginals: Float[Array, "rows frames states"]
    counts: Float[Array, "#rows #frames states states"]
    trusted: Bool[Array, " rows"]


def posterior(chains: Chains, pooled: bool) -> ScaledPosterior:
    """Forward-backward. `pooled` sums the counts over rows, which are then no more trusted than
    the worst of them.
    """
    floor, tolerance = _limits(chains.log_emission.dtype)
    scaled = exponentiate(chains)
    layout = scaled.layout
    filtered, totals = _sweep(scaled, floor)
    if layout.one_matrix:
        # A running float32 total of the counts loses digits over many thousands of steps.
        in_loop = pooled and layout.rows >= 24 and not layout.unrolled and len(totals) <= 8192
        smooth = _smooth_in_loop if in_loop and not layout.fused else _smooth_after_loop
        marginals, scale, counts = smooth(scaled, filtered, floor, pooled)
        counts = (counts[: layout.rows] * scaled.transition[None])[:, None]
    else:
        marginals, scale, counts = _smooth_by_frame(scaled, filtered, totals)
        counts = counts.sum(1, keepdims=True) if scaled.transition.shape[1] == 1 else counts
        counts = counts.sum(0, keepdims=True) if pooled else counts
    leaks = layout.outward(((2 * layout.states * floor) * scale / totals).sum(0, keepdims=True))
    trusted = leaks[:, 0, 0] < tolerance
    # Whatever is smaller than the leak cannot be told from zero, which forbidden states must be.
    marginals, least = layout.outward(marginals), jnp.where(trusted, leaks[:, 0, 0], 0).sum()
    return ScaledPosterior(
        layout.outward(jnp.log(totals) + scaled.log_scale)[..., 0],
        functools.partial(paths.sample, layout, scaled.transition, filtered, scaled.linked),
        jnp.where((marginals > leaks) & chains.valid[..., None], marginals, 0),
        jnp.where(counts > least, counts, 0),
        trusted,
    )


def forward(chains: Chains) -> tuple[Array, Array, Bool[Array, ""]]:
    """Filtered probabilities, log normalisers, and whether to trust them.

    The passes with and without the floor enclose the truth, so it is enough that they agree.
    """
    floor, tolerance = _limits(chains.log_emission.dtype)
    scaled = exponentiate(chains)
    lower, totals = _sweep(scaled, 0.0)
    upper, upper_totals = _sweep(scaled, floor)
    trusted = (abs(upper - lower) < tolerance).all()
    trusted &= (abs(upper_totals / totals - 1) < tolerance).all()
    outward = scaled.layout.outward
    return outward(lower), outward(jnp.log(totals) + scaled.log_scale)[..., 0], trusted
