"""Forward-backward in log space: exact on every input, and differentiable to any order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from sonorant.kernels.forms import hmm_form
from sonorant.kernels.hmm.tree import Reduction, Stretches, boundaries, follow_back, joined
from sonorant.kernels.numerics import finite_or_zero, logsumexp, rescaled, softmax
from sonorant.kernels.ragged import preceding

# A tree keeps a matrix for each leaf, so leaves of one frame would take much memory.
_FRAMES_PER_LEAF = 8


class Chains(NamedTuple):
    """The potentials of a batch."""

    log_initial: Float[Array, "#rows states"]
    log_transition: Float[Array, "#rows #frames states states"]
    log_emission: Float[Array, "rows frames states"]
    valid: Bool[Array, "rows frames"]
    linked: Bool[Array, "rows frames"]

    @property
    def one_matrix(self) -> bool:
        """Whether all rows and frames have the same transitions."""
        return self.log_transition.shape[:2] == (1, 1)

    @property
    def form(self) -> str:
        rows, frames, states = self.log_emission.shape
        return hmm_form(rows, frames, states, self.one_matrix)

    def scores(self) -> Float[Array, "rows frames states"]:
        """Emissions, plus the initial distribution where a sequence begins; zero on padding."""
        opening = jnp.where(self.linked[..., None], 0, self.log_initial[:, None])
        return jnp.where(self.valid[..., None], self.log_emission + opening, 0)


class Chain(NamedTuple):
    """One row of `Chains`. Its `scores` spare the first frames any other special treatment."""

    log_transition: Float[Array, "#frames states states"]
    scores: Float[Array, "frames states"]
    linked: Bool[Array, " frames"]

    def transition_into(self, frame: Array) -> Float[Array, "states states"]:
        """The potential of each step into `frame`."""
        shared = len(self.log_transition) == 1
        return jnp.where(self.linked[frame], self.log_transition[0 if shared else frame], 0)

    def transfer_into(self, frame: Array) -> Float[Array, "states states"]:
        """The same with the frame's scores, up to a constant. Past the last frame it is zero."""
        transfer = self.transition_into(frame) + rescaled(self.scores[frame])
        return jnp.where(frame < len(self.scores), transfer, 0)


def map_rows[T](function: Callable[..., T], chains: Chains, *others: Array) -> T:
    """Apply a function of one `Chain` to every row."""
    shared = len(chains.log_transition) == 1
    steps = chains.log_transition[0] if shared else chains.log_transition
    return jax.vmap(
        lambda steps, rest: function(Chain(steps, *rest[:2]), *rest[2:]), (None if shared else 0, 0)
    )(steps, (chains.scores(), chains.linked, *others))


class _Blocks(NamedTuple):
    """Frames that advance side by side, and the messages at each block's two ends.

    The last block may run past the end.
    """

    frames: Int[Array, "blocks size"]
    entering: Float[Array, "blocks states"]
    ending: Float[Array, "blocks states"]


def _blocks(chain: Chain, parallel: bool, reduce: Reduction) -> _Blocks:
    num_frames, num_states = chain.scores.shape
    size = min(_FRAMES_PER_LEAF, num_frames) if parallel else num_frames
    frames = jnp.arange(-(-num_frames // size) * size).reshape(-1, size)
    if len(frames) == 1:
        return _Blocks(frames, *[jnp.zeros((1, num_states), chain.scores.dtype)] * 2)

    def at(frames: Array) -> Stretches:
        return Stretches(jax.vmap(chain.transfer_into)(frames), ~chain.linked[frames])

    def extend(so_far: Stretches, frames: Array) -> tuple[Stretches, None]:
        return joined(so_far, at(frames), reduce), None

    return _Blocks(frames, *boundaries(lax.scan(extend, at(frames[:, 0]), frames.T[1:])[0], reduce))


def forward(
    chain: Chain, parallel: bool = False, reduce: Reduction = logsumexp
) -> tuple[Float[Array, "frames states"], Float[Array, " frames"]]:
    """Normalised forward messages of one row, and the logarithm of each normaliser."""
    return _forward(chain, _blocks(chain, parallel, reduce), reduce)


def _forward(chain: Chain, blocks: _Blocks, reduce: Reduction) -> tuple[Array, Array]:
    num_frames, num_states = chain.scores.shape
    certain = jnp.log(jnp.eye(num_states, dtype=chain.scores.dtype)[0])

    def normalized(joint: Array) -> tuple[Array, tuple[Array, Array]]:
        normalizer = reduce(joint, -1)
        message = joint - finite_or_zero(normalizer)
        # After an impossible frame, a later sequence of the row must start afresh.
        return jnp.where(jnp.isneginf(normalizer), certain, message), (message, normalizer)

    def step(message: Array, frame: Array) -> tuple[Array, tuple[Array, Array]]:
        prior = reduce(message[:, None] + chain.transition_into(frame), -2)
        return normalized(jnp.where(chain.linked[frame], prior, 0) + chain.scores[frame])

    def run(entering: Array, frames: Array) -> tuple[Array, Array]:
        return lax.scan(step, normalized(entering)[0], frames)[1]

    messages, normalizers = _each_block(run, blocks.entering, blocks.frames)
    return messages.reshape(-1, num_states)[:num_frames], normalizers.ravel()[:num_frames]


def _each_block(function: Callable, messages: Array, frames: Array) -> Any:
    """A lone block is not mapped, since its slices would turn into gathers."""
    if len(frames) > 1:
        return jax.vmap(function)(messages, frames)
    return jax.tree.map(lambda result: result[None], function(messages[0], frames[0]))


def posterior(chain: Chain, parallel: bool = False) -> tuple[Array, Array, Array]:
    """One row's log normalisers per frame, marginals and transition counts.

    The counts have the shape of `chain.log_transition`, so they are summed over frames when the
    frames share one matrix.
    """
    num_frames, num_states = chain.scores.shape
    blocks = _blocks(chain, parallel, logsumexp)
    filtered, normalizers = _forward(chain, blocks, logsumexp)
    before = preceding(filtered)
    shared = len(chain.log_transition) == 1
    possible = ~jnp.isneginf(normalizers).any()

    def step(carry: tuple[Array, ...], frame: Array) -> tuple[tuple[Array, ...], tuple]:
        after, total, lost = carry
        onward = chain.transfer_into(frame) + after
        pairs = softmax(before[frame][:, None] + onward, (0, 1)) * possible
        marginal = pairs.sum(0)
        pairs = pairs * (chain.linked[frame] & (frame < num_frames))
        # Compensated summation: a float32 total would stop growing on a long sequence.
        grown = total + (pairs + lost)
        carry = rescaled(logsumexp(onward)), grown, (pairs + lost) - (grown - total)
        return carry, (marginal, None if shared else pairs)

    zero = jnp.zeros((num_states, num_states), filtered.dtype)
    (_, totals, _), (marginals, pairs) = _each_block(
        lambda ending, frames: lax.scan(step, (ending, zero, zero), frames, reverse=True),
        blocks.ending,
        blocks.frames,
    )
    counts = totals.sum(0)[None] if shared else pairs.reshape(-1, *zero.shape)[:num_frames]
    return normalizers, marginals.reshape(-1, num_states)[:num_frames], counts


def backtrack(
    chain: Chain, scores: Float[Array, "frames states"], parallel: bool = False
) -> Int[Array, " frames"]:
    """Walk one row backwards, taking the state that maximises its score plus the step out.

    Max-product messages as scores give the Viterbi path; filtered log probabilities with Gumbel
    noise give a draw from the posterior.
    """
    last = len(scores) - 1

    def leaving(frame: Array) -> Array:
        return jnp.where(frame < last, chain.transition_into(frame + 1), 0)

    def step(state: Array, frame: Array) -> tuple[Array, Array]:
        return (lax.argmax(scores[frame] + leaving(frame)[:, state], 0, jnp.int32),) * 2

    frames = jnp.arange(last + 1)
    if parallel:
        return follow_back(lax.argmax(scores[..., None] + jax.vmap(leaving)(frames), 1, jnp.int32))
    return lax.scan(step, jnp.int32(0), frames, reverse=True)[1]
