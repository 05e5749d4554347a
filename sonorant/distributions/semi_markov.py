"""The hidden semi-Markov chain as a process.

Each state has three nodes in the kernel's graph. Its segment may be *complete*, and lead to
another state; or the first part of a *longer* visit; or *cut off* by the end of its sequence, in
which case the chain starts again. Junction k begins a segment of state k, and the last a sequence.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant import kernels
from sonorant.data.batch import Batch
from sonorant.distributions.emissions import AbstractStateEmission, States
from sonorant.distributions.markov import MarkovChain
from sonorant.distributions.process import AbstractProcess, Assignment, StatePosterior
from sonorant.kernels import Arcs, Graph
from sonorant.kernels.numerics import logsumexp
from sonorant.kernels.ragged import FrameMask, following, frame_mask, preceding


def _ages(onsets: Array) -> Array:
    """The number of frames since the last onset."""
    frames = jnp.arange(onsets.shape[1])[None]
    return frames - jax.lax.cummax(jnp.where(onsets, frames, 0), 1)


def _mask(batch: Batch) -> FrameMask:
    return frame_mask(batch.starts.shape, batch.lengths, batch.starts)


class HiddenSegments(AbstractProcess):
    """The `chain` moves from visit to visit. The last of `log_durations` is for a longer visit."""

    chain: MarkovChain
    log_durations: Float[Array, "states longest+1"]
    emission: AbstractStateEmission

    @property
    def _count(self) -> int:
        return len(self.log_durations)

    @property
    def _longest(self) -> int:
        return self.log_durations.shape[1] - 1

    def _graph(self) -> Graph:
        count, nodes = self._count, np.arange(3 * self._count)
        start, own = np.full(len(nodes), count), nodes % count
        before, after = np.indices((count, count)).reshape(2, -1)
        entries = Arcs(
            np.r_[own, start],
            np.r_[nodes, nodes],
            jnp.concatenate([np.zeros(len(nodes)), self.chain.log_initial[own]]),
        )
        exits = Arcs(
            np.r_[before, nodes[count:]],
            np.r_[after, own[:count], start[:count]],
            jnp.concatenate([self.chain.log_transition.ravel(), np.zeros(2 * count)]),
        )
        ends, never = np.r_[np.full(count, -np.inf), 0], np.full(len(nodes), -np.inf)
        return Graph(ends, ends, never, never, entries, exits)

    def _log_survival(self) -> Float[Array, "longest states"]:
        """The probability of lasting d + 1 frames or more. It is the log normaliser of something
        affine, so its gradient counts the durations that a cut visit might have had.
        """
        later = np.triu(np.ones((self._longest, self._longest + 1), bool))
        return logsumexp(jnp.where(later[:, None], self.log_durations[None], -jnp.inf))

    def _sums(self, batch: Batch) -> Float[Array, "rows frames longest states"]:
        """The frames' scores in each segment that stays within its sequence."""
        scores = self.chain.potentials(batch, self.emission.scores(batch))["log_emission"]
        inside = np.arange(self._longest)[None, None] <= _ages(_mask(batch).first)[..., None]
        return jnp.where(inside[..., None], kernels.segment_sums(scores, self._longest), -jnp.inf)

    def _potentials(self, batch: Batch) -> tuple[Any, ...]:
        sums, (durations, longer) = self._sums(batch), jnp.split(self.log_durations.T, [-1])
        longer = jnp.full_like(durations, -jnp.inf).at[-1].set(longer[0])
        goes_on = following(_mask(batch).linked, 1)[..., None, None]
        kinds = (goes_on, durations), (goes_on, longer), (~goes_on, self._log_survival())
        table = [
            jnp.where(fits, sums + log.astype(sums.dtype)[None, None], -jnp.inf)
            for fits, log in kinds
        ]
        return self._graph(), jnp.concatenate(table, -1), batch.lengths

    def _draw_states(self, key: PRNGKeyArray, batch: Batch) -> tuple[States, Array]:
        path = kernels.semi_markov_sample(key, *self._potentials(batch))
        return jnp.maximum(path.nodes, 0) % self._count, path.log_score.sum()

    def _offsets(self, batch: Batch, states: States) -> tuple[Array, Array]:
        """Which frames continue a visit, and how far each is into its segment."""
        stays = _mask(batch).linked & (states == preceding(states, 1))
        return stays, _ages(~stays) % self._longest

    def log_prob(self, batch: Batch) -> Array:
        return kernels.semi_markov_log_likelihood(*self._potentials(batch))

    def bound(self, batch: Batch, memory: None) -> tuple[Array, None]:
        return self.log_prob(batch).astype(self.log_durations.dtype).sum(), None

    def draw(self, key: PRNGKeyArray, batch: Batch, memory: None) -> tuple[Assignment, Array]:
        """The `belief` holds, at each frame, the duration of its segment were it cut off there."""
        path_key, rest_key, duration_key = jax.random.split(key, 3)
        states, total = self._draw_states(path_key, batch)
        reached = self._offsets(batch, states)[1][..., None]
        possible = np.arange(self._longest + 1)[None, None] >= reached
        logs = jnp.where(possible, self.log_durations[states], -jnp.inf)
        belief = {"durations": jax.random.categorical(duration_key, logs)}
        return self.emission.augment(rest_key, batch, states)._replace(belief=belief), total

    def score(self, batch: Batch, assignment: Assignment) -> Array:
        mask, states = _mask(batch), assignment.states
        stays, offsets = self._offsets(batch, states)
        longer = following(stays, 1)
        cut = assignment.belief["durations"] if assignment.belief else offsets
        outcomes = jnp.where(following(mask.linked, 1), offsets + longer, cut)
        ends = mask.valid & (~longer | (offsets == self._longest - 1))
        moves = self.chain.log_transition[preceding(states, 1), states]
        terms = (
            (mask.valid, self.emission.assigned_scores(batch, assignment)),
            (mask.first, self.chain.log_initial[states]),
            (mask.linked & ~stays, moves),
            (ends, self.log_durations[states, outcomes]),
        )
        return jnp.stack([jnp.where(used, logs, 0).sum() for used, logs in terms]).sum()

    def log_predictive(self, batch: Batch) -> Array:
        onsets = kernels.semi_markov_forward(*self._potentials(batch))[..., : self._count]
        begun = np.maximum(np.arange(onsets.shape[1])[:, None] - np.arange(self._longest), 0)
        joint = onsets[:, begun] + self._sums(batch) + self._log_survival()[None, None]
        totals = logsumexp(joint, (2, 3))
        earlier = preceding(totals, 1)
        return jnp.where(batch.valid & (earlier > -jnp.inf), totals - earlier, 0)

    def decode(self, batch: Batch, memory: None = None) -> StatePosterior:
        potentials = self._potentials(batch)
        nodes = kernels.semi_markov_viterbi(*potentials).nodes
        marginals = kernels.semi_markov_posterior(*potentials).marginals
        states = jnp.where(nodes < 0, -1, nodes % self._count)
        return StatePosterior(states, marginals.reshape(*nodes.shape, 3, -1).sum(2))

    def complete(self, key: PRNGKeyArray, batch: Batch) -> Array:
        path_key, value_key = jax.random.split(key)
        return self.emission.complete(value_key, batch, self._draw_states(path_key, batch)[0])

    def expected(self, batch: Batch) -> Array | None:
        return self.emission.expected(batch, self.decode(batch).marginals, None)
