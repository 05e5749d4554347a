"""The switching LDS as a process: two chains, each tractable given the other."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from sonorant.data.batch import Batch
from sonorant.distributions.chain import AbstractChain
from sonorant.distributions.dynamics import Belief, LinearDynamics, expected_evidence, informative
from sonorant.distributions.emissions import Scores, States, pick
from sonorant.distributions.markov import MarkovChain
from sonorant.distributions.prior import map_leading
from sonorant.distributions.process import (
    AbstractCoupledProcess,
    Assignment,
    StatePosterior,
    blank,
    mask_of,
)
from sonorant.distributions.readout import Latent
from sonorant.kernels.kalman.collapsed import collapsed_sweep
from sonorant.kernels.kalman.switching import Quadratic, switching_filter
from sonorant.kernels.numerics import LOG_2PI
from sonorant.kernels.ragged import FrameMask

_DECODING_SWEEPS = 12


class SwitchingProcess(AbstractCoupledProcess):
    """Its memory is a belief about the continuous state, which does not depend on state labels.

    Given the `latent_path`, as it is inside a NumPyro program, `log_prob` is exact.
    """

    chain: AbstractChain
    dynamics: LinearDynamics
    emission: Any
    latent_path: Latent | None = None

    @property
    def num_states(self) -> int:
        return self.chain.num_states

    @property
    def state_dim(self) -> int:
        return self.dynamics.size

    def _chain_given(self, belief: Belief, mask: FrameMask) -> AbstractChain:
        return self.chain

    def _evidence(self, batch: Batch, belief: Belief) -> Quadratic:
        return self.emission.evidence(batch)

    def _scores(self, batch: Batch, belief: Belief) -> Scores:
        return self.dynamics.scores(informative(batch), belief, self._evidence(batch, belief))

    def _belief_given(self, batch: Batch, marginals: Scores) -> Belief:
        return self.dynamics.infer(informative(batch), marginals, self.emission.evidence(batch))[1]

    def _draw_latent(
        self, key: PRNGKeyArray, batch: Batch, states: States, memory: Belief
    ) -> tuple[States, Latent, Array]:
        regime_key, path_key = jax.random.split(key)
        if isinstance(self.chain, MarkovChain) and self.num_states > 1:
            mask, dynamics = mask_of(batch), self.dynamics
            system = self.chain.moves, dynamics.opening, dynamics.steps, self._allowed(batch)
            states = collapsed_sweep(regime_key, *system, mask, states)
        return states, *self.dynamics.draw(path_key, batch, states, self.emission.evidence(batch))

    def _run_on(
        self, key: PRNGKeyArray, batch: Batch, states: States, latent: Latent, keep: Array
    ) -> tuple[States, Latent]:
        return self.dynamics.run_on(key, batch, states, latent, keep)

    def bound(self, batch: Batch, memory: Belief | None) -> tuple[Array, Belief | None]:
        """One sweep of structured mean field: q(regimes) given q(state), then the reverse."""
        if memory is None:
            return self.log_prob(batch).sum(), None
        mask, evidence = informative(batch), self.emission.evidence(batch)
        scores = jax.lax.stop_gradient(self.dynamics.scores(mask, memory, evidence))
        total, marginals = self.chain.infer(batch, scores)
        value, belief = self.dynamics.infer(mask, marginals, evidence)
        return total - (marginals * scores).sum() + value.sum(), belief

    def draw(self, key: PRNGKeyArray, batch: Batch, memory: Belief) -> tuple[Assignment, Array]:
        regime_key, path_key, gap_key = jax.random.split(key, 3)
        chain = self._chain_given(memory, informative(batch))
        path, _ = chain.draw(regime_key, batch, self._scores(batch, memory))
        states, latent, value = self._draw_latent(path_key, batch, path.states, memory)
        filled = self.emission.fill_gaps(gap_key, batch, states, latent)
        return path._replace(states=states, filled=filled, memory={"latent": latent}), value

    def score(self, batch: Batch, assignment: Assignment) -> Array:
        scores = self._scores(assignment.filled or batch, assignment.memory)
        chain = self._chain_given(assignment.memory, informative(batch))
        return pick(scores, assignment.states).sum() + chain.score(batch, assignment)

    def _allowed(self, batch: Batch) -> Quadratic:
        """The evidence, with any known labels enforced."""
        evidence = self.emission.evidence(batch)
        constant = jnp.broadcast_to(evidence.constant, (*batch.starts.shape, self.num_states))
        return evidence._replace(constant=self.chain.constrained(batch, constant))

    def _filter(self, batch: Batch) -> tuple[Array, Array]:
        evidence = self._allowed(batch)
        regimes = self.dynamics.regimes(evidence.constant.dtype)
        return switching_filter(self.chain.moves, regimes, evidence, informative(batch).linked)

    def log_predictive(self, batch: Batch) -> Array:
        return jnp.where(informative(batch).valid, self._filter(batch)[0], 0)

    def latent(self, batch: Batch) -> Belief:
        mask = mask_of(batch)
        evidence = self.emission.evidence(batch)
        return self.dynamics.infer(mask, self.decode(batch).marginals, evidence)[1]

    def _settle(self, batch: Batch) -> Belief:
        """Mean field from the filter's regimes, which start it near the right optimum."""
        belief = self._belief_given(batch, self._filter(batch)[1])
        return jax.lax.fori_loop(0, _DECODING_SWEEPS, lambda _, b: self.bound(batch, b)[1], belief)

    def decode(self, batch: Batch, memory: Belief | None = None) -> StatePosterior:
        belief = memory or self._settle(batch)
        chain = self._chain_given(belief, informative(batch))
        return chain.decode(batch, self._scores(batch, belief))._replace(memory=belief)

    def emit(self, key: PRNGKeyArray, batch: Batch, assignment: Assignment) -> Array:
        latent = assignment.memory["latent"]
        return self.emission.complete(key, batch, assignment.states, latent)

    def simulate(self, key: PRNGKeyArray, batch: Batch) -> Array:
        path_key, regime_key, value_key = jax.random.split(key, 3)
        latent = self.sample_path(path_key, batch) if self.latent_path is None else self.latent_path
        chain, scores = self._along(batch, latent, None)
        path, _ = chain.draw(regime_key, batch, scores)
        return self.emission.complete(value_key, blank(batch), path.states, latent)

    def sample_sites(self, batch: Batch) -> "SwitchingProcess":
        return replace(self, latent_path=numpyro.sample("latent", LatentPath(self, batch)))

    def sample_path(self, key: PRNGKeyArray, batch: Batch) -> Latent:
        regime_key, path_key = jax.random.split(key)
        shape, dtype = batch.starts.shape, batch.values.dtype
        path, _ = self.chain.draw(regime_key, batch, jnp.zeros((*shape, self.num_states), dtype))
        nothing = jnp.zeros((*shape, self.dynamics.size), dtype)
        return self._run_on(path_key, batch, path.states, nothing, jnp.zeros(shape, bool))[1]

    def _along(
        self, batch: Batch, latent: Latent, evidence: Quadratic | None
    ) -> tuple[AbstractChain, Scores]:
        """The regimes' chain and scores, given the state's path."""
        mask = mask_of(batch)
        path = {"latent": latent.astype(batch.values.dtype)}
        return self._chain_given(path, mask), self.dynamics.scores(mask, path, evidence)

    def path_log_prob(
        self, batch: Batch, latent: Latent, evidence: Quadratic | None = None
    ) -> Array:
        """log p(path), or with the frames' `evidence`, log p(path, frames); regimes summed out."""
        chain, scores = self._along(batch, latent, evidence)
        return chain.log_prob(batch, scores)

    def log_prob(self, batch: Batch) -> Array:
        if self.latent_path is None:
            return self.log_predictive(batch).sum(1)
        path = self.latent_path
        evidence = self._evidence(batch, {"latent": path})
        if evidence.constant.shape[-1] > 1:
            return self.path_log_prob(batch, path, evidence) - self.path_log_prob(batch, path)
        # A shared readout does not depend on the regimes.
        frames = expected_evidence(evidence, {"latent": path})[..., 0]
        return jnp.where(batch.valid, frames, 0).sum(1)


class LatentPath(Distribution):
    """Every row's continuous state, with the regimes summed out. Padding is standard normal."""

    pytree_data_fields = ("process", "template")
    support = constraints.independent(constraints.real, 3)

    def __init__(self, process: SwitchingProcess, template: Batch) -> None:
        self.process, self.template = process, template
        super().__init__(
            event_shape=(*template.starts.shape, process.dynamics.size), validate_args=False
        )

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        def draw(key: PRNGKeyArray) -> Array:
            path_key, padding_key = jax.random.split(key)
            path = self.process.sample_path(path_key, self.template)
            return jnp.where(
                self.template.valid[..., None], path, jax.random.normal(padding_key, path.shape)
            )

        return map_leading(draw, jax.random.split(key, sample_shape), len(sample_shape))

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        def density(path: Array) -> Array:
            padding = jnp.where(self.template.valid[..., None], 0, path**2 + LOG_2PI).sum() / 2
            return self.process.path_log_prob(self.template, path).sum() - padding

        return map_leading(density, value, value.ndim - 3)
