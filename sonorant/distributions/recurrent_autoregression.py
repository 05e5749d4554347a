"""The recurrent autoregressive HMM: each move depends on the frame before it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.distributions.autoregressive import Autoregression, lagged
from sonorant.distributions.dynamics import informative
from sonorant.distributions.hidden_chain import HiddenChain
from sonorant.distributions.process import AbstractProcess, Assignment, StatePosterior, mask_of
from sonorant.distributions.recurrence import MOVE_WEIGHTS, RecurrentChain
from sonorant.kernels.ragged import following


class RecurrentAutoregression(AbstractProcess):
    """Given the frames it is an HMM, so inference is exact. After a missing frame, a move is that
    at the data's mean.
    """

    chain: RecurrentChain
    emission: Autoregression

    @property
    def num_states(self) -> int:
        return self.chain.num_states

    def _history(self, batch: Batch) -> dict[str, Array]:
        """Each frame as the next one knows it."""
        previous, follows = lagged(batch, 1)
        return {"latent": following(jnp.where(follows[..., None], previous, 0), 1)}

    def _given(self, batch: Batch) -> HiddenChain:
        chain = self.chain.given(self._history(batch), jnp.asarray(batch.valid))
        return HiddenChain(chain, self.emission)

    def log_prob(self, batch: Batch) -> Array:
        return self._given(batch).log_prob(batch)

    def bound(self, batch: Batch, memory: None) -> tuple[Array, None]:
        return self._given(batch).bound(batch, memory)

    def draw(self, key: PRNGKeyArray, batch: Batch, memory: None) -> tuple[Assignment, Array]:
        return self._given(batch).draw(key, batch, memory)

    def score(self, batch: Batch, assignment: Assignment) -> Array:
        return self._given(batch).score(batch, assignment)

    def scores_by_cell(self, batch: Batch, assignment: Assignment) -> dict[str, Array]:
        linked = mask_of(batch).linked
        return {MOVE_WEIGHTS: self.chain.by_origin(self._history(batch), assignment.states, linked)}

    def log_predictive(self, batch: Batch) -> Array:
        return self._given(batch).log_predictive(batch)

    def decode(self, batch: Batch, memory: None = None) -> StatePosterior:
        return self._given(batch).decode(batch)

    def complete(self, key: PRNGKeyArray, batch: Batch) -> Array:
        """Past a sequence's last observation, states and frames are drawn in turn."""
        path_key, gap_key, rest_key = jax.random.split(key, 3)
        states, known = self.draw(path_key, batch, None)[0].states, informative(batch).valid
        values = jnp.where(
            known[..., None], self.emission.complete(gap_key, batch, states), jnp.nan
        )
        rest = batch._replace(values=values)
        return self.emission.run_on(rest_key, rest, states, known, self.chain.next_state)
