"""Exact inference in a loop of units, each a left-to-right chain of the same number of positions.

A graph holds such a loop too, but pays an exponential for each pair of units at every frame. Here
only the chains are in log space. The moves between units are one matrix product, which cannot
underflow, because every move counts as at least e^-57.

`scores` are (rows, frames, positions, units). A sequence begins at some unit's first position, and
may end anywhere. `cues` are added to the log weight of every move into a unit at that frame.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from sonorant.kernels.numerics import einsum, logsumexp, matmul, weighted
from sonorant.kernels.ragged import FrameMask, following

type Scores = Float[Array, "rows frames positions units"]
# Each frame's position, and its unit.
type Path = tuple[Int[Array, "rows frames"], Int[Array, "rows frames"]]


class Frames(NamedTuple):
    mask: FrameMask
    cues: Float[Array, "rows frames"]


_LEAST_LOG_MOVE = -57.0
# Stands for minus infinity, whose differences would be NaN.
_NEVER = -1e30


class Loop(NamedTuple):
    """Log weights, which need not be normalised. As a gradient, it holds expected counts."""

    initial: Float[Array, " units"]
    bigram: Float[Array, "units units"]
    stay: Float[Array, "positions units"]
    leave: Float[Array, "positions units"]


class _Forward(NamedTuple):
    """`before` is the message before each frame, whose largest entry is 0."""

    shifts: Float[Array, "frames rows"]
    before: Float[Array, "frames positions rows units"]
    entries: Float[Array, "frames rows units"]
    last: Float[Array, "positions rows units"]


def _finite(loop: Loop, dtype: jnp.dtype) -> Loop:
    loop = Loop(*(jnp.maximum(own, _NEVER).astype(dtype) for own in loop))
    return loop._replace(bigram=jnp.maximum(loop.bigram, _LEAST_LOG_MOVE))


def _exits(loop: Loop, message: Array) -> tuple[Array, Array]:
    """The weights of leaving each unit relative to the largest, and the logarithm of that."""
    logs = message[-1] + loop.leave[-1:]
    peak = lax.stop_gradient(logs.max(-1, keepdims=True))
    return jnp.exp(logs - peak), peak


def _arrivals(loop: Loop, message: Array, entries: Array) -> tuple[Array, Array]:
    """The log weights of being at each position by staying, and by coming."""
    advanced = (message + loop.leave[:, None])[:-1]
    return message + loop.stay[:, None], jnp.concatenate([entries[None], advanced])


def _log_add(first: Array, second: Array) -> Array:
    """Twice as fast as `logaddexp`, whose log1p XLA does not vectorise."""
    return jnp.maximum(first, second) + jnp.log(1 + jnp.exp(-abs(first - second)))


def _forward(loop: Loop, scores: Scores, frames: Frames, best: bool = False) -> _Forward:
    bigram, add = jnp.exp(loop.bigram), jnp.maximum if best else _log_add
    opening = jnp.full_like(loop.stay, _NEVER).at[0].set(loop.initial)

    def step(message: Array, frame: tuple[Array, Array, Array]) -> tuple[Array, tuple]:
        own, linked, cue = frame
        exits, peak = _exits(loop, message)
        mass = (exits[:, :, None] * bigram[None]).max(1) if best else matmul(exits, bigram)
        entries = jnp.log(mass) + peak
        predicted = add(*_arrivals(loop, message, entries + cue[:, None]))
        joint = jnp.where(linked[None, :, None], predicted, opening[:, None]) + own
        joint = jnp.maximum(joint, _NEVER)
        shift = lax.stop_gradient(joint.max(0).max(-1))
        return joint - shift[None, :, None], (shift, message, entries)

    inputs = scores.transpose(1, 2, 0, 3), frames.mask.linked.T, frames.cues.T
    last, (shifts, before, entries) = lax.scan(step, jnp.zeros_like(inputs[0][0]), inputs)
    return _Forward(shifts, before, entries, last)


def loop_log_predictive(loop: Loop, scores: Scores, frames: Frames) -> Float[Array, "rows frames"]:
    """log p(frame | earlier frames of its sequence), and zero on padding."""
    return _increments(_forward(_finite(loop, scores.dtype), scores, frames), frames.mask)


def _increments(forward: _Forward, mask: FrameMask) -> Float[Array, "rows frames"]:
    before = logsumexp(forward.before, (1, 3))
    after = jnp.concatenate([before[1:], logsumexp(forward.last, (0, 2))[None]])
    steps = (forward.shifts + after).T - jnp.where(mask.linked, before.T, 0)
    return jnp.where(mask.valid, jnp.where(steps > _NEVER / 2, steps, -jnp.inf), 0)


def _ends(mask: FrameMask) -> Bool[Array, "rows frames"]:
    return mask.valid & ~following(mask.linked, 1)


def loop_posterior(loop: Loop, scores: Scores, frames: Frames) -> tuple[Array, Scores, Loop]:
    """The log of the sum over paths in all rows, the marginals, and the expected counts.

    Posterior mass flows backwards, and divides as the forward mass arrived.
    """
    loop, mask = _finite(loop, scores.dtype), frames.mask
    forward, bigram = _forward(loop, scores, frames), jnp.exp(loop.bigram)

    def step(carry: tuple, frame: tuple) -> tuple[tuple, tuple]:
        (mass, after, steps), (before, entries, cue, end, linked) = carry, frame
        mass = jnp.where(end[None, :, None], jnp.exp(after), mass)
        size = mass.sum(0).sum(-1)
        marginals = mass * (1 / jnp.maximum(size, 1e-30))[None, :, None]
        flowing = jnp.where(linked[None, :, None], marginals, 0)
        staying, coming = _arrivals(loop, before, entries + cue[:, None])
        stayed = flowing / (1 + jnp.exp(jnp.minimum(coming - staying, 80)))
        came, (exits, peak) = flowing - stayed, _exits(loop, before)
        ratios = came[0] * jnp.exp(jnp.minimum(peak - entries, -_LEAST_LOG_MOVE))
        left = jnp.concatenate([came[1:], (exits * matmul(ratios, bigram.T))[None]])
        carry = stayed + left, before, (steps[0] + stayed, steps[1] + left)
        return carry, (marginals, exits, ratios, size)

    nothing, ends = jnp.zeros_like(forward.last), _ends(mask).T
    start = nothing, forward.last, (nothing, nothing)
    inputs = forward.before, forward.entries, frames.cues.T, ends, mask.linked.T
    (*_, steps), (marginals, exits, ratios, sizes) = lax.scan(step, start, inputs, reverse=True)
    terms = jnp.where(mask.valid.T, forward.shifts + jnp.log(jnp.where(ends, sizes, 1)), 0)
    total = jnp.where(terms > _NEVER / 2, terms, -jnp.inf).astype(float).sum()
    initial = einsum("tr,tru->u", mask.first.T.astype(marginals.dtype), marginals[:, 0])
    moves = einsum("tru,trv->uv", exits, ratios) * bigram
    return (
        total,
        marginals.transpose(2, 0, 1, 3),
        Loop(initial, moves, *(own.sum(1) for own in steps)),
    )


@jax.custom_jvp
def loop_log_likelihood(loop: Loop, scores: Scores, frames: Frames) -> Float[Array, ""]:
    """The log of the sum over paths in all rows. Its gradient is the posterior."""
    return loop_log_predictive(loop, scores, frames).astype(float).sum()


@loop_log_likelihood.defjvp
def _log_likelihood_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    total, marginals, counts = loop_posterior(*primals)
    pairs = zip([marginals, *counts], [tangents[1], *tangents[0]], strict=True)
    return total, sum((weighted(*pair).sum() for pair in pairs), jnp.zeros_like(total))


def loop_path(loop: Loop, scores: Scores, frames: Frames, key: PRNGKeyArray | None = None) -> Path:
    """The best path, or given a `key` a drawn one."""
    loop = _finite(loop, scores.dtype)
    return _trace_back(loop, _forward(loop, scores, frames, best=key is None), frames, key)


def loop_evidence_and_sample(
    loop: Loop, scores: Scores, frames: Frames, key: PRNGKeyArray
) -> tuple[Float[Array, ""], Path]:
    """`loop_log_likelihood`, and from the same pass a drawn `loop_path`."""
    loop = _finite(loop, scores.dtype)
    forward = _forward(loop, scores, frames)
    total = _increments(forward, frames.mask).astype(float).sum()
    return total, _trace_back(loop, forward, frames, key)


def _trace_back(loop: Loop, forward: _Forward, frames: Frames, key: PRNGKeyArray | None) -> Path:
    mask, (positions, units) = frames.mask, loop.stay.shape
    rows = jnp.arange(len(mask.valid))

    def choose(key: PRNGKeyArray | None, logits: Array) -> Array:
        chosen = logits.argmax(-1) if key is None else jax.random.categorical(key, logits)
        return chosen.astype(jnp.int32)

    def step(carry: tuple, frame: tuple) -> tuple[tuple, tuple[Array, Array]]:
        (cell, after), (before, entries, end, key) = carry, frame
        keys = (None,) * 3 if key is None else jax.random.split(key, 3)
        cell = jnp.where(end, choose(keys[0], after.swapaxes(0, 1).reshape(len(rows), -1)), cell)
        position, unit = jnp.divmod(cell, units)
        ways = [own[position, rows, unit] for own in _arrivals(loop, before, entries)]
        came = choose(keys[1], jnp.stack(ways, -1)) == 1
        source = choose(keys[2], before[-1] + loop.leave[-1:] + loop.bigram.T[unit])
        earlier = jnp.where(position > 0, cell - units, (positions - 1) * units + source)
        return (jnp.where(came, earlier, cell), before), (position, unit)

    keys = None if key is None else jax.random.split(key, len(forward.before))
    inputs = forward.before, forward.entries + frames.cues.T[..., None], _ends(mask).T, keys
    start = jnp.zeros(len(rows), jnp.int32), forward.last
    position, unit = lax.scan(step, start, inputs, reverse=True)[1]
    return jnp.where(mask.valid, position.T, 0), jnp.where(mask.valid, unit.T, 0)
