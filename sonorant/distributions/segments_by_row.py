"""A chain with explicit durations whose parameters differ from row to row."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.distributions.emissions import Scores, States
from sonorant.distributions.process import Assignment, StatePosterior
from sonorant.distributions.semi_markov import SegmentChain
from sonorant.kernels.kalman.switching import Moves


def segment_chain(log_initial: Array, log_transition: Array, log_durations: Array) -> SegmentChain:
    """Any of them may have a leading axis of rows, and the matrices then one of a single frame."""
    if (log_initial.ndim, log_transition.ndim, log_durations.ndim) == (1, 2, 2):
        return SegmentChain(log_initial, log_transition, log_durations)
    matrices = (own.reshape(-1, *own.shape[-2:]) for own in (log_transition, log_durations))
    return _SegmentsByRow(jnp.atleast_2d(log_initial), *matrices)


class _SegmentsByRow(SegmentChain):
    """Every array has a first axis of rows, or of one that they share."""

    @property
    def num_states(self) -> int:
        return self.log_initial.shape[-1]

    @property
    def moves(self) -> Moves:
        logs = self._by_row(max(map(len, self._logs)))
        return jax.vmap(lambda *own: SegmentChain(*own).moves)(*logs)

    @property
    def _logs(self) -> tuple[Array, ...]:
        return self.log_initial, self.log_transition, self.log_durations

    def _by_row(self, rows: int) -> list[Array]:
        return [jnp.broadcast_to(own, (rows, *own.shape[1:])) for own in self._logs]

    def _each(self, method: Callable, batch: Batch, *by_row: Any) -> Any:
        """`method(chain, batch, *by_row)`, for each row as a batch of one."""

        def of_row(logs: list[Array], arguments: tuple) -> Any:
            chain = SegmentChain(*logs, tilt=self.tilt)
            result = method(chain, *jax.tree.map(lambda own: own[None], arguments))
            return jax.tree.map(lambda own: own[0] if own.ndim else own, result)

        return jax.vmap(of_row)(self._by_row(len(batch.lengths)), (batch, *by_row))

    def log_prob(self, batch: Batch, scores: Scores) -> Array:
        return self._each(SegmentChain.log_prob, batch, scores)

    def _marginals(self, batch: Batch, scores: Scores) -> Scores:
        return self._each(SegmentChain._marginals, batch, scores)

    def draw(self, key: PRNGKeyArray, batch: Batch, scores: Scores) -> tuple[Assignment, Array]:
        def draw(chain: SegmentChain, batch: Batch, scores: Scores, keys: PRNGKeyArray) -> Any:
            return chain.draw(keys[0], batch, scores)

        path, totals = self._each(draw, batch, scores, jax.random.split(key, len(scores)))
        return path, totals.sum()

    def path_score(self, batch: Batch, path: Assignment) -> Array:
        own = Assignment(path.states, visits=path.visits)
        return self._each(SegmentChain.path_score, batch, own).sum()

    def log_predictive(self, batch: Batch, scores: Scores) -> Array:
        return self._each(SegmentChain.log_predictive, batch, scores)

    def decode(self, batch: Batch, scores: Scores) -> StatePosterior:
        return self._each(SegmentChain.decode, batch, scores)

    def likeliest_states(self, batch: Batch, marginals: Scores) -> States:
        return self._each(SegmentChain.likeliest_states, batch, marginals)
