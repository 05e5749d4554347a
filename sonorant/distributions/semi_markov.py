"""A chain whose visits to each state have explicit durations.

Each state has three nodes in the kernel's graph. Its segment may be *complete*, and lead to
another state; or the first part of a *longer* visit; or *cut off* by the end of its sequence, in
which case the chain starts again. Junction k begins a segment of state k, and the last a sequence.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sonorant import kernels
from sonorant.data.batch import Batch
from sonorant.distributions.chain import AbstractChain, sum_where
from sonorant.distributions.emissions import Scores, States
from sonorant.distributions.markov import MarkovChain
from sonorant.distributions.process import Assignment, StatePosterior, mask_of
from sonorant.kernels import Arcs, Graph
from sonorant.kernels.kalman.switching import Moves
from sonorant.kernels.numerics import diagonal, finite_or_zero, logsumexp, weighted
from sonorant.kernels.ragged import following, preceding

_MOST_HIDDEN_STAYS = 1e12


def _ages(onsets: Array) -> Array:
    """The number of frames since the last onset."""
    frames = jnp.arange(onsets.shape[1])[None]
    return frames - jax.lax.cummax(jnp.where(onsets, frames, 0), 1)


class Visits(NamedTuple):
    """At each frame: the duration of its segment were it cut off there, and the hidden stays
    before it were it the first of a visit.
    """

    durations: Int[Array, "rows frames"]
    stays: Float[Array, "rows frames"]


class SegmentChain(AbstractChain):
    """The last of `log_durations` is for a longer visit.

    When a visit ends, its state's row is drawn from until it gives another state. These *hidden
    stays* keep any prior on the rows conjugate (Johnson & Willsky, 2013).
    """

    log_initial: Float[Array, " states"]
    log_transition: Float[Array, "states states"]
    log_durations: Float[Array, "states longest+1"]

    @property
    def num_states(self) -> int:
        return len(self.log_durations)

    @property
    def _longest(self) -> int:
        return self.log_durations.shape[1] - 1

    @property
    def moves(self) -> Moves:
        ending = self.log_durations[:, :-1] - finite_or_zero(self._log_survival().T)
        return Moves(self.log_initial, self._log_jumps(), jnp.exp(ending))

    def _log_jumps(self) -> Float[Array, "states states"]:
        """With the hidden stays summed out."""
        stays = np.eye(self.num_states, dtype=bool)
        jumps = jnp.where(stays, -jnp.inf, self.log_transition)
        leaving = -jnp.expm1(diagonal(self.log_transition))
        # Where staying rounds to certainty, the jumps still show what is left.
        clear = leaving > 1e-6
        log_leaving = jnp.where(clear, jnp.log(jnp.where(clear, leaving, 1)), logsumexp(jumps))
        return jumps - finite_or_zero(log_leaving)[:, None]

    def _graph(self) -> Graph:
        count, nodes = self.num_states, np.arange(3 * self.num_states)
        start, own = np.full(len(nodes), count), nodes % count
        before, after = np.indices((count, count)).reshape(2, -1)
        entries = Arcs(
            np.r_[own, start],
            np.r_[nodes, nodes],
            jnp.concatenate([np.zeros(len(nodes)), self.log_initial[own]]),
        )
        exits = Arcs(
            np.r_[before, nodes[count:]],
            np.r_[after, own[:count], start[:count]],
            jnp.concatenate([self._log_jumps().ravel(), np.zeros(2 * count)]),
        )
        ends, never = np.r_[np.full(count, -np.inf), 0], np.full(len(nodes), -np.inf)
        return Graph(ends, ends, never, never, entries, exits)

    def _log_survival(self) -> Float[Array, "longest states"]:
        """The probability of lasting d + 1 frames or more. It is the log normaliser of something
        affine, so its gradient counts the durations that a cut visit might have had.
        """
        later = np.triu(np.ones((self._longest, self._longest + 1), bool))
        return logsumexp(jnp.where(later[:, None], self.log_durations[None], -jnp.inf))

    def _sums(self, batch: Batch, scores: Scores) -> Float[Array, "rows frames longest states"]:
        """The frames' scores in each segment that stays within its sequence."""
        scores = self.constrained(batch, scores)
        inside = np.arange(self._longest)[None, None] <= _ages(mask_of(batch).first)[..., None]
        return jnp.where(inside[..., None], kernels.segment_sums(scores, self._longest), -jnp.inf)

    def _potentials(self, batch: Batch, scores: Scores) -> tuple[Any, ...]:
        sums, (durations, longer) = self._sums(batch, scores), jnp.split(self.log_durations.T, [-1])
        longer = jnp.full_like(durations, -jnp.inf).at[-1].set(longer[0])
        goes_on = following(mask_of(batch).linked, 1)[..., None, None]
        kinds = (goes_on, durations), (goes_on, longer), (~goes_on, self._log_survival())
        table = [
            jnp.where(fits, sums + log.astype(sums.dtype)[None, None], -jnp.inf)
            for fits, log in kinds
        ]
        return self._graph(), jnp.concatenate(table, -1), batch.lengths

    def _offsets(self, batch: Batch, states: States) -> tuple[Array, Array]:
        """Which frames continue a visit, and how far each is into its segment."""
        stays = mask_of(batch).linked & (states == preceding(states, 1))
        return stays, _ages(~stays) % self._longest

    def log_prob(self, batch: Batch, scores: Scores) -> Array:
        return kernels.semi_markov_log_likelihood(*self._potentials(batch, scores))

    def _marginals(self, batch: Batch, scores: Scores) -> Scores:
        marginals = kernels.semi_markov_posterior(*self._potentials(batch, scores)).marginals
        return marginals.reshape(*scores.shape[:2], 3, -1).sum(2)

    def infer(self, batch: Batch, scores: Scores) -> tuple[Array, Scores]:
        fixed, fixed_scores = jax.lax.stop_gradient((self, scores))
        return self.total(batch, scores), fixed._marginals(batch, fixed_scores)

    def draw(self, key: PRNGKeyArray, batch: Batch, scores: Scores) -> tuple[Assignment, Array]:
        path_key, duration_key, stay_key = jax.random.split(key, 3)
        path = kernels.semi_markov_sample(path_key, *self._potentials(batch, scores))
        states = jnp.maximum(path.nodes, 0) % self.num_states
        reached = self._offsets(batch, states)[1][..., None]
        possible = np.arange(self._longest + 1)[None, None] >= reached
        logs = jnp.where(possible, self.log_durations[states], -jnp.inf)
        rates = -diagonal(self.log_transition)[preceding(states, 1)]
        stays = jax.random.exponential(stay_key, states.shape) / rates.clip(1 / _MOST_HIDDEN_STAYS)
        visits = Visits(jax.random.categorical(duration_key, logs), jnp.floor(stays))
        return Assignment(states, visits=visits), path.log_score.sum()

    def path_score(self, batch: Batch, path: Assignment) -> Array:
        mask, states = mask_of(batch), jnp.asarray(path.states)
        (stays, offsets), earlier = self._offsets(batch, states), preceding(states, 1)
        cut, hidden = path.visits or Visits(offsets, jnp.zeros(states.shape))
        longer = following(stays, 1)
        outcomes = jnp.where(following(mask.linked, 1), offsets + longer, cut)
        ends = mask.valid & (~longer | (offsets == self._longest - 1))
        return sum_where(
            (mask.first, self.log_initial[states]),
            (mask.linked & ~stays, self.log_transition[earlier, states]),
            (mask.linked & ~stays, weighted(hidden, diagonal(self.log_transition)[earlier])),
            (ends, self.log_durations[states, outcomes]),
        )

    def log_predictive(self, batch: Batch, scores: Scores) -> Array:
        onsets = kernels.semi_markov_forward(*self._potentials(batch, scores))
        begun = np.maximum(np.arange(onsets.shape[1])[:, None] - np.arange(self._longest), 0)
        joint = onsets[:, begun, : self.num_states] + self._sums(batch, scores)
        totals = logsumexp(joint + self._log_survival()[None, None], (2, 3))
        earlier = preceding(totals, 1)
        return jnp.where(batch.valid & (earlier > -jnp.inf), totals - earlier, 0)

    def decode(self, batch: Batch, scores: Scores) -> StatePosterior:
        nodes = kernels.semi_markov_viterbi(*self._potentials(batch, scores)).nodes
        states = jnp.where(nodes < 0, -1, nodes % self.num_states)
        return StatePosterior(states, self._marginals(batch, scores))

    def likeliest_states(self, batch: Batch, marginals: Scores) -> States:
        stays = np.eye(self.num_states, dtype=bool)
        frames = MarkovChain(self.log_initial, jnp.where(stays, 0, self.log_transition))
        return frames.likeliest_states(batch, marginals)
