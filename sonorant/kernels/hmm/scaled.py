"""Forward-backward on probabilities, with a proof that underflow did not change the answer.

Every message gets a floor far above the smallest float, so it bounds the true message from above.
The posterior mass that passed through the floor then bounds the error, and callers fall back on
log space when it is not negligible.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from sonorant.kernels import forms
from sonorant.kernels.hmm import blocks, fused, paths
from sonorant.kernels.hmm.blocks import Sum
from sonorant.kernels.hmm.layout import Layout
from sonorant.kernels.hmm.log_space import Chains
from sonorant.kernels.numerics import finite_or_zero
from sonorant.kernels.ragged import following, preceding

# With few lanes, counts over more states than this are cheaper as one product after the loop.
_MOST_STATES_IN_LOOP = 16


class Scaled(NamedTuple):
    """Chains as probabilities, each frame's divided by the exponential of its `log_scale`.

    `transition` is one matrix, or (#rows, #frames) of them as they were given. Then `leaving` has
    the one out of each frame, in the layout of the rest.
    """

    layout: Layout
    transition: Array
    leaving: Array | None
    emission: Array
    log_scale: Array
    linked: Array

    @property
    def floor(self) -> float:
        return 2.0**-960 if self.emission.dtype == jnp.float64 else 2.0**-100

    @property
    def tolerance(self) -> float:
        """The most posterior mass that may pass through the floor."""
        return 1e-14 if self.emission.dtype == jnp.float64 else 1e-6

    def move(self, messages: Array, leaving: Array | None, back: bool = False) -> Array:
        """Messages one frame on, or one `back`."""
        if leaving is not None:
            return self.layout.through(messages, leaving, back)
        return self.layout.propagate(messages, self.transition.T if back else self.transition)


def _exp(logs: Array) -> Array:
    if logs.shape[-1] % 8:
        # Fused with a short inner loop, the exponential is not vectorised.
        return jnp.exp(lax.optimization_barrier(logs.ravel())).reshape(logs.shape)
    return jnp.exp(logs)


def exponentiate(chains: Chains) -> Scaled:
    layout, logs = Layout.of(chains), chains.log_transition

    def by_frame(values: Array) -> Array:
        return jnp.broadcast_to(values, (*chains.valid.shape, values.shape[-1]))

    # A state that is hard to enter from anywhere has that cost moved into its emission, which is
    # rescaled frame by frame. Stick-breaking priors make many such states.
    if chains.one_matrix:
        entry, leaving = logs[0, 0].max(0)[None], None
        transition, entry = jnp.exp(logs[0, 0] - finite_or_zero(entry)), layout.by_lane(entry)[None]
    else:
        flat = logs.reshape(*logs.shape[:2], -1)
        entry = Layout(1, 1, layout.states**2).fold(jnp.maximum, flat)
        flat = _exp(flat - finite_or_zero(entry))
        transition, entry = flat.reshape(logs.shape), layout.inward(by_frame(entry))
        leaving = layout.inward(following(by_frame(flat), 1))
    scores, linked = layout.scores(chains, entry)
    peak = finite_or_zero(layout.fold(jnp.maximum, scores))
    return Scaled(layout, transition, leaving, _exp(scores - peak), peak, linked)


def _sweep(scaled: Scaled, floor: float, reverse: bool = False) -> tuple[Array, Array]:
    """Normalised messages that include their own frame's emission, and their normalisers."""
    layout, emission = scaled.layout, scaled.emission
    linked = layout.following(scaled.linked) if reverse else scaled.linked
    # Each message is normalised after it is moved, so the division overlaps the product. The
    # enlarged matrix keeps that product clear of underflow.
    small = scaled.floor
    # Only a shared matrix is swept in reverse. Turned inside the loop, it would be read by columns.
    enlarged = scaled._replace(
        transition=(scaled.transition.T if reverse else scaled.transition) / small
    )

    def step(carry: tuple, linked: Array, own: Array, leaving: Array | None) -> tuple:
        onward, share = carry
        joint = lax.optimization_barrier(
            jnp.where(linked, onward * (small * share), 1) * own + floor
        )
        total = layout.fold(jnp.add, joint)
        onward = enlarged.move(joint if leaving is None else joint * (1 / small), leaving)
        share = lax.optimization_barrier(1 / total)
        return (onward, share), (joint * share, total)

    def fused_step(last: list[Array], entries: list[Array], own: Array, linked: Array) -> Array:
        prior = fused.fold(jnp.add, list(map(jnp.multiply, last, entries)))
        return jnp.where(linked, prior * (small / fused.fold(jnp.add, last)), 1) * own + floor

    if layout.fused:
        matrix = enlarged.transition
        joint = blocks.fused_scan(layout, fused_step, matrix, emission, linked, reverse=reverse)
        total = layout.fold(jnp.add, joint)
        return joint / total, total
    start = jnp.ones_like(emission[0]), jnp.ones_like(scaled.log_scale[0])
    frames = linked, emission, scaled.leaving
    return blocks.scan(layout, step, start, *frames, reverse=reverse)


class Smoothed(NamedTuple):
    """`leaks` bounds the posterior mass that passed through either floor, in each lane."""

    marginals: Array
    counts: Array
    leaks: Array


def _backward(
    scaled: Scaled, later: Array, linked: Array, filtered: Array, leaving: Array | None
) -> tuple[Array, Array]:
    """A frame's backward message, and the scale that makes it a posterior, given `filtered`."""
    backward = lax.optimization_barrier(
        jnp.where(linked, scaled.move(later, leaving, back=True), 1)
    )
    overlap = scaled.layout.fold(jnp.add, filtered * backward)
    return backward, lax.optimization_barrier(1 / (overlap + scaled.floor))


def _smooth_in_loop(scaled: Scaled, filtered: Array, totals: Array, pooled: bool) -> Smoothed:
    """The backward pass that uses each message while it is in the cache."""
    layout, floor = scaled.layout, scaled.floor

    def step(
        later: Array, linked: Array, filtered: Array, total: Array, emission: Array
    ) -> tuple[Array, tuple]:
        backward, scale = _backward(scaled, later, linked, filtered, None)
        weights, onward = filtered * scale, backward * scale * emission + floor
        pairs = layout.pair(weights, jnp.where(linked, later, 0), pooled)
        return onward, (weights * backward, Sum(pairs), Sum(backward * scale * (floor / total)))

    frames = layout.following(scaled.linked), filtered, totals, scaled.emission
    marginals, pairs, leaks = blocks.scan(
        layout, step, jnp.ones_like(filtered[0]), *frames, reverse=True, in_place=True
    )
    counts = (layout.pairs_by_row(pairs.value, pooled) * scaled.transition[None])[:, None]
    return Smoothed(marginals, counts, 3 * layout.fold(jnp.add, leaks.value).ravel())


def _smooth_by_frame(scaled: Scaled, filtered: Array, totals: Array, pooled: bool) -> Smoothed:
    """The backward pass with a matrix for each row or frame, whose counts are by row and frame."""
    layout, floor = scaled.layout, scaled.floor

    def step(
        later: Array, linked: Array, filtered: Array, emission: Array, leaving: Array
    ) -> tuple[Array, tuple]:
        backward = jnp.multiply(*_backward(scaled, later, linked, filtered, leaving))
        return backward * emission, (backward,)

    frames = layout.following(scaled.linked), filtered, scaled.emission, scaled.leaving
    (backward,) = blocks.scan(layout, step, jnp.ones_like(filtered[0]), *frames, reverse=True)
    later = layout.outward(jnp.where(scaled.linked, backward * scaled.emission / totals, 0))
    earlier, later = lax.optimization_barrier((preceding(layout.outward(filtered), 1), later))
    counts = earlier[..., None] * (scaled.transition * later[..., None, :])
    # Padding may hold anything, which a sum over frames or rows must not see.
    counts = jnp.where(counts > 0, counts, 0)
    counts = counts.sum(1, keepdims=True) if scaled.transition.shape[1] == 1 else counts
    counts = counts.sum(0, keepdims=True) if pooled else counts
    leaks = (3 * floor / totals * layout.fold(jnp.add, backward)).sum(0)
    return Smoothed(filtered * backward, counts, leaks.ravel())


def _smooth_after_loop(scaled: Scaled, filtered: Array, totals: Array, pooled: bool) -> Smoothed:
    """The backward pass as a sweep that runs beside the forward one, with all else outside it."""
    layout, linked = scaled.layout, scaled.layout.following(scaled.linked)
    later = jnp.where(linked, layout.following(_sweep(scaled, scaled.floor, reverse=True)[0]), 0)
    joint = filtered * jnp.where(linked, scaled.move(later, None, back=True), 1)
    scale = 1 / (layout.fold(jnp.add, joint) + scaled.floor)
    pairs = layout.pairs_over_steps(filtered * scale, later, pooled)
    counts = (layout.pairs_by_row(pairs, pooled) * scaled.transition[None])[:, None]
    leaks = (2 * layout.states * scaled.floor * scale / totals).sum(0)
    return Smoothed(joint * scale, counts, leaks.ravel())


def _smoother(chains: Chains, pooled: bool) -> Callable[[Scaled, Array, Array, bool], Smoothed]:
    if not chains.one_matrix:
        return _smooth_by_frame
    layout = Layout.of(chains)
    cheap = layout.lanes >= forms.MANY_LANES or layout.states <= _MOST_STATES_IN_LOOP
    short = layout.steps <= forms.MOST_FRAMES_PER_BLOCK
    in_loop = layout.wide or (pooled and cheap and short and not layout.fused)
    return _smooth_in_loop if in_loop else _smooth_after_loop


def _log_normalizers(scaled: Scaled, totals: Array) -> Float[Array, "rows frames"]:
    return scaled.layout.outward(jnp.log(totals) + scaled.log_scale)[..., 0]


def _trusted(scaled: Scaled, totals: Array, check: Callable[[], Array]) -> Bool[Array, ""]:
    """`check` takes another pass. It is spared if every move is so likely that no mass at the
    floor could come to matter, and no frame is impossible.
    """
    least = (scaled.layout.frames * scaled.layout.states * scaled.floor / scaled.tolerance) ** 0.5
    certain = (scaled.transition.min() > least) & (totals > least).all()
    return lax.cond(certain, lambda: certain, check)


class ScaledPosterior(NamedTuple):
    normalizers: Float[Array, "rows frames"]
    marginals: Float[Array, "rows frames states"]
    counts: Float[Array, "#rows #frames states states"]
    trusted: Bool[Array, " rows"]


def posterior(chains: Chains, pooled: bool, part_of: Chains | None = None) -> ScaledPosterior:
    """Forward-backward. `pooled` sums the counts over rows, which are then no more trusted than
    the worst of them. Rows that are `part_of` a batch err just as they do there.
    """
    scaled, smooth = exponentiate(chains), _smoother(part_of or chains, pooled)
    layout, (filtered, totals) = scaled.layout, _sweep(scaled, scaled.floor)
    marginals, counts, leaks = smooth(scaled, filtered, totals, pooled)
    leaks = layout.by_row(leaks)
    trusted = leaks < scaled.tolerance
    # Whatever is smaller than the leak cannot be told from zero, which forbidden states must be.
    marginals = layout.outward(marginals)
    seen = (marginals > leaks[:, None, None]) & chains.valid[..., None]
    return ScaledPosterior(
        _log_normalizers(scaled, totals),
        jnp.where(seen, marginals, 0),
        jnp.where(counts > jnp.where(trusted, leaks, 0).sum(), counts, 0),
        trusted,
    )


def forward(chains: Chains) -> tuple[Array, Array, Bool[Array, ""]]:
    """Filtered probabilities, log normalisers, and whether to trust them.

    The passes with and without the floor enclose the truth, so it is enough that they agree.
    """
    scaled = exponentiate(chains)
    lower, totals = _sweep(scaled, 0.0)

    def agree() -> Array:
        upper, upper_totals = _sweep(scaled, scaled.floor)
        close = (abs(upper - lower) < scaled.tolerance).all()
        return close & (abs(upper_totals / totals - 1) < scaled.tolerance).all()

    filtered = jnp.where(chains.valid[..., None], scaled.layout.outward(lower), 0)
    return filtered, _log_normalizers(scaled, totals), _trusted(scaled, totals, agree)


def sample(chains: Chains, key: PRNGKeyArray) -> tuple[paths.Paths, Array, Bool[Array, ""]]:
    """For rows that share one matrix: paths, log normalisers, and whether to trust them."""
    scaled = exponentiate(chains)
    layout, (filtered, totals) = scaled.layout, _sweep(scaled, scaled.floor)

    def leaks_little() -> Array:
        leaks = _smoother(chains, True)(scaled, filtered, totals, True).leaks
        return (layout.by_row(leaks) < scaled.tolerance).all()

    drawn = paths.sample(layout, scaled.transition, filtered, scaled.linked, key)
    return drawn, _log_normalizers(scaled, totals), _trusted(scaled, totals, leaks_little)
