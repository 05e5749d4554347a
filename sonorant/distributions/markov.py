"""The hidden Markov chain as a process."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant import kernels
from sonorant.data.batch import Batch
from sonorant.distributions.emissions import AbstractStateEmission, Scores, States
from sonorant.distributions.process import AbstractProcess, Assignment, StatePosterior, blank
from sonorant.kernels.hmm.inference import evidence_and_sample
from sonorant.kernels.ragged import frame_mask, preceding


class MarkovChain(eqx.Module):
    """A prior over paths, and the kernels applied to it."""

    log_initial: Float[Array, "*rows states"]
    log_transition: Float[Array, "*frames states states"]

    def potentials(self, batch: Batch, scores: Scores) -> dict[str, Any]:
        """The arguments of any HMM kernel, with known labels enforced."""
        if batch.labels is not None:
            labels = jnp.asarray(batch.labels)[..., None]
            allowed = (labels < 0) | (labels == jnp.arange(scores.shape[-1])[None, None])
            scores = jnp.where(allowed, scores, -jnp.inf)
        return {
            "log_initial": self.log_initial.astype(scores.dtype),
            "log_transition": self.log_transition.astype(scores.dtype),
            "log_emission": scores,
            "lengths": batch.lengths,
            "starts": batch.starts,
        }

    def draw(self, key: PRNGKeyArray, batch: Batch, scores: Scores) -> tuple[States, Array]:
        """A path with zeros on padding, and the log normaliser of the batch."""
        total, states = evidence_and_sample(key, **self.potentials(batch, scores))
        return jnp.maximum(states, 0), total

    def decode(self, batch: Batch, scores: Scores) -> StatePosterior:
        potentials = self.potentials(batch, scores)
        return StatePosterior(
            kernels.hmm_viterbi(**potentials), kernels.hmm_posterior(**potentials).marginals
        )

    def score(self, batch: Batch, states: States) -> Float[Array, ""]:
        mask = frame_mask(states.shape, batch.lengths, batch.starts)
        steps = jnp.where(mask.linked, self.log_transition[preceding(states, 1), states], 0)
        return steps.sum() + jnp.where(mask.first, self.log_initial[states], 0).sum()


class HiddenChain(AbstractProcess):
    """z_1 ~ initial; z_t ~ transition[z_{t-1}]; y_t ~ emission[z_t]."""

    chain: MarkovChain
    emission: AbstractStateEmission

    def potentials(self, batch: Batch) -> dict[str, Any]:
        return self.chain.potentials(batch, self.emission.scores(batch))

    def log_prob(self, batch: Batch) -> Array:
        return kernels.hmm_log_likelihood(**self.potentials(batch))

    def bound(self, batch: Batch, memory: None) -> tuple[Array, None]:
        return kernels.hmm_log_likelihood(**self.potentials(batch), pooled=True), None

    def draw(self, key: PRNGKeyArray, batch: Batch, memory: None) -> tuple[Assignment, Array]:
        path_key, rest_key = jax.random.split(key)
        states, total = self.chain.draw(path_key, batch, self.emission.scores(batch))
        return self.emission.augment(rest_key, batch, states), total

    def score(self, batch: Batch, assignment: Assignment) -> Array:
        frames = jnp.where(batch.valid, self.emission.assigned_scores(batch, assignment), 0)
        return frames.sum() + self.chain.score(batch, assignment.states)

    def log_predictive(self, batch: Batch) -> Array:
        return kernels.hmm_filter(**self.potentials(batch)).log_predictive

    def decode(self, batch: Batch, memory: None = None) -> StatePosterior:
        return self.chain.decode(batch, self.emission.scores(batch))

    def complete(self, key: PRNGKeyArray, batch: Batch) -> Array:
        path_key, value_key = jax.random.split(key)
        states, _ = self.chain.draw(path_key, batch, self.emission.scores(batch))
        return self.emission.complete(value_key, batch, states)

    def simulate(self, key: PRNGKeyArray, batch: Batch) -> Array:
        (path_key, value_key), empty = jax.random.split(key), blank(batch)
        states, _ = self.chain.draw(path_key, empty, self.emission.scores(empty))
        return self.emission.simulate(value_key, empty, states)

    def expected(self, batch: Batch) -> Array | None:
        marginals = kernels.hmm_posterior(**self.potentials(batch)).marginals
        steady = self.chain.log_transition.ndim == 2
        transition = jnp.exp(self.chain.log_transition) if steady else None
        return self.emission.expected(batch, marginals, transition)
