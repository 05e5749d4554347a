"""The linear dynamical system as a process."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.distributions.dynamics import Belief, LinearDynamics, informative
from sonorant.distributions.process import (
    AbstractProcess,
    Assignment,
    StatePosterior,
    mask_of,
    one_state,
)
from sonorant.distributions.readout import AbstractReadout
from sonorant.kernels.kalman.switching import Moves, switching_filter
from sonorant.kernels.ragged import FrameMask


class LinearProcess(AbstractProcess):
    """One regime, with the state summed out exactly. If `static`, every frame starts afresh."""

    dynamics: LinearDynamics
    emission: AbstractReadout
    static: bool = eqx.field(static=True, default=False)

    @property
    def state_dim(self) -> int:
        return self.dynamics.size

    def _cut(self, batch: Batch) -> Batch:
        return batch._replace(starts=jnp.ones_like(batch.starts)) if self.static else batch

    def _infer(self, batch: Batch, mask: FrameMask) -> tuple[Array, Belief]:
        return self.dynamics.infer(mask, jnp.ones((1, 1, 1)), self.emission.evidence(batch))

    def log_prob(self, batch: Batch) -> Array:
        return self._infer(batch, informative(self._cut(batch)))[0]

    def bound(self, batch: Batch, memory: None) -> tuple[Array, None]:
        return self.log_prob(batch).sum(), None

    def draw(self, key: PRNGKeyArray, batch: Batch, memory: None) -> tuple[Assignment, Array]:
        (path_key, gap_key), readout = jax.random.split(key), self.emission
        states = jnp.zeros(batch.starts.shape, jnp.int32)
        latent, value = self.dynamics.draw(
            path_key, self._cut(batch), states, readout.evidence(batch)
        )
        filled = readout.fill_gaps(gap_key, batch, states, latent)
        return Assignment(states, filled=filled, belief={"latent": latent}), value

    def score(self, batch: Batch, assignment: Assignment) -> Array:
        evidence = self.emission.evidence(assignment.filled or batch)
        return self.dynamics.scores(
            informative(self._cut(batch)), assignment.belief, evidence
        ).sum()

    def log_predictive(self, batch: Batch) -> Array:
        mask = mask_of(self._cut(batch))
        regimes = self.dynamics.regimes(batch.values.dtype)
        stay = Moves(jnp.zeros(1), jnp.zeros((1, 1)))
        scores, _ = switching_filter(stay, regimes, self.emission.evidence(batch), mask.linked)
        return jnp.where(informative(batch).valid, scores, 0)

    def decode(self, batch: Batch, memory: None = None) -> StatePosterior:
        return one_state(batch)

    def latent(self, batch: Batch) -> Belief:
        mask = mask_of(self._cut(batch))
        return self._infer(batch, mask)[1]

    def complete(self, key: PRNGKeyArray, batch: Batch) -> Array:
        path_key, value_key = jax.random.split(key)
        drawn, _ = self.draw(path_key, batch, None)
        return self.emission.complete(value_key, batch, drawn.states, drawn.belief["latent"])

    def expected(self, batch: Batch) -> Array:
        states = jnp.zeros(batch.starts.shape, jnp.int32)
        return self.emission.complete(None, batch, states, self.latent(batch)["latent"])
