"""The Markov chain: z_1 ~ initial; z_t ~ transition[z_{t-1}]."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant import kernels
from sonorant.data.batch import Batch
from sonorant.distributions.chain import AbstractChain, sum_where
from sonorant.distributions.emissions import Scores, States
from sonorant.distributions.process import Assignment, StatePosterior, mask_of
from sonorant.kernels.hmm.inference import evidence_and_marginals, evidence_and_sample
from sonorant.kernels.kalman.switching import Moves
from sonorant.kernels.ragged import preceding


class MarkovChain(AbstractChain):
    """Its logarithms have any of the shapes that `sonorant.kernels` takes."""

    log_initial: Float[Array, "*rows states"]
    log_transition: Float[Array, "*frames states states"]

    @property
    def num_states(self) -> int:
        return self.log_initial.shape[-1]

    @property
    def moves(self) -> Moves:
        return Moves(self.log_initial, self.log_transition)

    def potentials(self, batch: Batch, scores: Scores) -> dict[str, Any]:
        """The arguments of any HMM kernel."""
        return {
            "log_initial": self.log_initial.astype(scores.dtype),
            "log_transition": self.log_transition.astype(scores.dtype),
            "log_emission": self.constrained(batch, scores),
            "lengths": batch.lengths,
            "starts": batch.starts,
        }

    def log_prob(self, batch: Batch, scores: Scores) -> Array:
        return kernels.hmm_log_likelihood(**self.potentials(batch, scores))

    def total(self, batch: Batch, scores: Scores) -> Array:
        return kernels.hmm_log_likelihood(**self.potentials(batch, scores), pooled=True)

    def infer(self, batch: Batch, scores: Scores) -> tuple[Array, Scores]:
        return evidence_and_marginals(**self.potentials(batch, scores))

    def draw(self, key: PRNGKeyArray, batch: Batch, scores: Scores) -> tuple[Assignment, Array]:
        total, states = evidence_and_sample(key, **self.potentials(batch, scores))
        return Assignment(jnp.maximum(states, 0)), total

    def path_score(self, batch: Batch, path: Assignment) -> Array:
        states, steps = jnp.asarray(path.states), self.log_transition
        mask = mask_of(batch)
        rows, frames = np.ogrid[: len(states), : states.shape[1]]
        places: tuple = preceding(states, 1), states
        if steps.ndim > 2:
            # Matrix t leads into frame t, and the first may have been left out.
            into = frames - (steps.shape[-3] == states.shape[1] - 1)
            places = into.clip(0, steps.shape[-3] - 1), *places
        if steps.ndim > 3:
            places = rows % len(steps), *places
        opening = (states,) if self.log_initial.ndim == 1 else (rows, states)
        return sum_where((mask.first, self.log_initial[opening]), (mask.linked, steps[places]))

    def log_predictive(self, batch: Batch, scores: Scores) -> Array:
        return kernels.hmm_filter(**self.potentials(batch, scores)).log_predictive

    def decode(self, batch: Batch, scores: Scores) -> StatePosterior:
        potentials = self.potentials(batch, scores)
        return StatePosterior(
            kernels.hmm_viterbi(**potentials), kernels.hmm_posterior(**potentials).marginals
        )

    def likeliest_states(self, batch: Batch, marginals: Scores) -> States:
        logs = self.log_initial, self.log_transition
        allowed = MarkovChain(*(jnp.where(jnp.isneginf(log), log, 0) for log in logs))
        return kernels.hmm_viterbi(**allowed.potentials(batch, jnp.log(marginals)))
