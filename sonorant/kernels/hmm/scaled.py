"""Forward-backward on probabilities, with a proof that underflow did not change the answer.

Every message gets a floor far above the smallest float, so it bounds the true message from above.
The posterior mass that passed through the floor then bounds the error, and callers fall back on
log space when it is not negligible.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from sonorant.kernels.forms import hmm_form
from sonorant.kernels.hmm import fused as hmm_fused
from sonorant.kernels.hmm import paths
from sonorant.kernels.hmm.layout import Layout
from sonorant.kernels.hmm.log_space import Chains
from sonorant.kernels.numerics import finite_or_zero
from sonorant.kernels.ragged import following


def _limits(dtype: jnp.dtype) -> tuple[float, float]:
    """The floor, and the most posterior mass that may pass through it."""
    return (2.0**-960, 1e-14) if dtype == jnp.float64 else (2.0**-100, 1e-6)


class Scaled(NamedTuple):
    layout: Layout
    transition: Float[Array, "states states"]
    emission: Array
    linked: Array
    log_scale: Array


def exponentiate(chains: Chains) -> Scaled:
    rows, frames, states = chains.log_emission.shape
    form = hmm_form(rows, frames, states, chains.log_emission.dtype)
    layout = Layout(rows, states, form == "fused")
    log_transition = chains.log_transition[0, 0]
    # A state that is hard to enter from anywhere has that cost moved into its emission, which is
    # rescaled frame by frame. Stick-breaking priors make many such states.
    entry = log_transition.max(0)
    arrays = chains.log_emission, chains.valid[..., None], chains.linked[..., None]
    scores, valid, linked = map(layout.inward, arrays)
    scores += jnp.where(
        linked, layout.inward(entry[None, None]), layout.inward(chains.log_initial[:, None])
    )
    scores = jnp.where(valid, scores, 0)
    peak = finite_or_zero(layout.fold(jnp.maximum, scores))
    transition = jnp.exp(log_transition - finite_or_zero(entry)[None])
    shifted = scores - peak
    if shifted.shape[-1] % 16:
        # Fused with a short inner loop, the exponential is not vectorised.
        shifted = lax.optimization_barrier(shifted.ravel())
    return Scaled(layout, transition, jnp.exp(shifted).reshape(scores.shape), linked, peak)


def _sweep(scaled: Scaled, floor: float, reverse: bool = False) -> tuple[Array, Array]:
    """Messages that include their own frame's emission, and their normalisers.

    The body stays a short chain of operations, which XLA compiles into a single native loop.
    """
    layout = scaled.layout
    # Each message is normalised after it is propagated, so the division overlaps the product.
    # The enlarged matrix keeps that product clear of underflow.
    small = _limits(scaled.emission.dtype)[0]
    matrix = (scaled.transition.T if reverse else scaled.transition) / small

    def step(carry: tuple[Array, Array], frame: tuple[Array, Array]) -> tuple[tuple, tuple]:
        (joint, total), (emission, linked) = carry, frame
        prior = jnp.where(linked, layout.propagate(joint, matrix) * (small / total), 1)
        joint = prior * emission + floor
        total = layout.fold(jnp.add, joint)
        return (joint, total), (joint * (1 / total), total)

    start = jnp.ones_like(scaled.emission[0])
    frames = scaled.emission, following(scaled.linked) if reverse else scaled.linked
    if layout.fused:
        return hmm_fused.sweep(
            matrix, *frames, floor, small, reverse, jax.default_backend() == "cpu"
        )
    return lax.scan(step, (start, layout.fold(jnp.add, start)), frames, reverse=reverse)[1]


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


class ScaledPosterior(NamedTuple):
    """`draw` maps uniform numbers to a path from the posterior."""

    normalizers: Float[Array, "rows frames"]
    draw: Callable[[Float[Array, "rows frames"]], paths.Paths]
    marginals: Float[Array, "rows frames states"]
    counts: Float[Array, "#rows 1 states states"]
    trusted: Bool[Array, ""]


def posterior(chains: Chains, pooled: bool) -> ScaledPosterior:
    """Forward-backward for rows that share one matrix; `pooled` sums the counts over rows."""
    floor, tolerance = _limits(chains.log_emission.dtype)
    scaled = exponentiate(chains)
    layout = scaled.layout
    filtered, totals = _sweep(scaled, floor)
    # A running float32 total of the counts loses digits over many thousands of steps.
    in_loop = pooled and layout.rows >= 24 and not layout.unrolled and len(totals) <= 8192
    smooth = _smooth_in_loop if in_loop and not layout.fused else _smooth_after_loop
    marginals, scale, counts = smooth(scaled, filtered, floor, pooled)
    leak = ((2 * layout.states * floor) * scale / totals).sum()
    # Whatever is smaller than the leak cannot be told from zero, which forbidden states must be.
    marginals = layout.outward(marginals)
    counts = counts[: layout.rows] * scaled.transition[None]
    return ScaledPosterior(
        layout.outward(jnp.log(totals) + scaled.log_scale)[..., 0],
        functools.partial(paths.sample, layout, scaled.transition, filtered, scaled.linked),
        jnp.where((marginals > leak) & chains.valid[..., None], marginals, 0),
        jnp.where(counts > leak, counts, 0)[:, None],
        leak < tolerance,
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
