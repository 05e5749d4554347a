"""Forward-backward in log space: exact on every input, and differentiable to any order."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from sonorant.kernels.numerics import finite_or_zero, logsumexp, softmax
from sonorant.kernels.ragged import following, preceding

type Reduction = Callable[[Array, int], Array]


class Chains(NamedTuple):
    """The potentials of a batch."""

    log_initial: Float[Array, "#rows states"]
    log_transition: Float[Array, "#rows #frames states states"]
    log_emission: Float[Array, "rows frames states"]
    valid: Bool[Array, "rows frames"]
    linked: Bool[Array, "rows frames"]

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

    def reversed(self) -> "Chain":
        """One row with time running backwards."""
        steps = self.log_transition
        steps = steps if len(steps) == 1 else following(steps)[::-1]
        return Chain(steps.mT, self.scores[::-1], following(self.linked)[::-1])


def map_rows[T](function: Callable[..., T], chains: Chains, *others: Array) -> T:
    """Apply a function of one `Chain` to every row."""
    shared = len(chains.log_transition) == 1
    steps = chains.log_transition[0] if shared else chains.log_transition
    return jax.vmap(
        lambda steps, rest: function(Chain(steps, *rest[:2]), *rest[2:]), (None if shared else 0, 0)
    )(steps, (chains.scores(), chains.linked, *others))


def _blocks(num_frames: int, parallel: bool) -> Array:
    """Frame numbers as (blocks, frames). The last block may run past the end."""
    size = math.isqrt(num_frames) if parallel else num_frames
    return jnp.arange(-(-num_frames // size) * size).reshape(-1, size)


def forward(
    chain: Chain, parallel: bool = False, reduce: Reduction = logsumexp
) -> tuple[Float[Array, "frames states"], Float[Array, " frames"]]:
    """Normalised forward messages of one row, and the logarithm of each normaliser.

    With `parallel`, blocks of frames advance side by side, from entry messages that an
    associative scan finds (Hassan, Särkkä & García-Fernández, 2021).
    """
    num_frames, num_states = chain.scores.shape

    def advance(message: Array, frame: Array) -> Array:
        step = chain.transition_into(frame)
        return reduce(message[..., None] + step, -2) + chain.scores[frame]

    def step(message: Array, frame: Array) -> tuple[Array, tuple[Array, Array]]:
        joint = advance(message, frame)
        normalizer = reduce(joint, -1)
        message = joint - finite_or_zero(normalizer)
        # After an impossible frame, a later sequence of the row must start afresh.
        carried = jnp.where(jnp.isneginf(normalizer), certain, message)
        return carried, (message, normalizer)

    def rescaled(matrix: Array) -> Array:
        return matrix - lax.stop_gradient(finite_or_zero(matrix.max((-2, -1), keepdims=True)))

    def transfer(frames: Array) -> Array:
        return lax.scan(lambda m, t: (rescaled(advance(m, t)), None), identity, frames)[0]

    def compose(early: Array, late: Array) -> Array:
        return rescaled(reduce(early[..., None] + late[..., None, :, :], -2))

    identity = jnp.log(jnp.eye(num_states, dtype=chain.scores.dtype))
    certain = identity[0]
    blocks = _blocks(num_frames, parallel)
    if len(blocks) == 1:
        return lax.scan(step, certain, blocks[0])[1]
    entries = lax.associative_scan(compose, jax.vmap(transfer)(blocks[:-1]))[:, 0]
    entries = entries - finite_or_zero(reduce(entries, -1))[:, None]
    entries = jnp.concatenate([certain[None], entries])
    messages, normalizers = jax.vmap(lambda m, t: lax.scan(step, m, t)[1])(entries, blocks)
    return messages.reshape(-1, num_states)[:num_frames], normalizers.ravel()[:num_frames]


def posterior(chain: Chain, parallel: bool = False) -> tuple[Array, Array, Array]:
    """One row's log normalisers per frame, marginals and transition counts.

    The counts have the shape of `chain.log_transition`, so they are summed over frames when the
    frames share one matrix.
    """
    num_frames, num_states = chain.scores.shape
    filtered, normalizers = forward(chain, parallel)
    before = preceding(filtered)
    after = forward(chain.reversed(), parallel)[0][::-1]
    shared = len(chain.log_transition) == 1
    possible = ~jnp.isneginf(normalizers).any()

    def step(carry: tuple[Array, Array], frame: Array) -> tuple[tuple[Array, Array], tuple]:
        pairs = before[frame][:, None] + chain.transition_into(frame) + after[frame]
        pairs = softmax(pairs, (0, 1)) * possible
        marginal = pairs.sum(0)
        pairs = pairs * (chain.linked[frame] & (frame < num_frames))
        # Compensated summation: a float32 total would stop growing on a long sequence.
        total, lost = carry
        grown = total + (pairs + lost)
        return (grown, (pairs + lost) - (grown - total)), (marginal, None if shared else pairs)

    zero = jnp.zeros((num_states, num_states), filtered.dtype)
    (totals, _), (marginals, pairs) = jax.vmap(lambda t: lax.scan(step, (zero, zero), t))(
        _blocks(num_frames, parallel)
    )
    counts = totals.sum(0)[None] if shared else pairs.reshape(-1, *zero.shape)[:num_frames]
    return normalizers, marginals.reshape(-1, num_states)[:num_frames], counts


def backtrack(chain: Chain, scores: Float[Array, "frames states"]) -> Array:
    """Walk one row backwards, taking the state that maximises its score plus the step out.

    Max-product messages as scores give the Viterbi path; filtered log probabilities with Gumbel
    noise give a draw from the posterior.
    """
    last = len(scores) - 1

    def step(state: Array, frame: Array) -> tuple[Array, Array]:
        leaving = jnp.where(frame < last, chain.transition_into(frame + 1)[:, state], 0)
        state = lax.argmax(scores[frame] + leaving, 0, jnp.int32)
        return state, state

    return lax.scan(step, jnp.int32(0), jnp.arange(last + 1), reverse=True)[1]
