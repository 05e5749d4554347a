"""The switching LDS as a process: two chains, each tractable given the other."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from sonorant import kernels
from sonorant.data.batch import Batch
from sonorant.distributions.dynamics import Belief, LinearDynamics, informative
from sonorant.distributions.emissions import Scores, pick
from sonorant.distributions.markov import MarkovChain
from sonorant.distributions.process import AbstractCoupledProcess, Assignment, StatePosterior, blank
from sonorant.distributions.readout import Latent
from sonorant.kernels.hmm.inference import evidence_and_marginals
from sonorant.kernels.kalman.switching import Quadratic, switching_filter
from sonorant.kernels.ragged import frame_mask

_DECODING_SWEEPS = 12


class SwitchingProcess(AbstractCoupledProcess):
    """Its memory is a belief about the continuous state, which does not depend on state labels.

    Given the `latent_path`, as it is inside a NumPyro program, `log_prob` is exact.
    """

    chain: MarkovChain
    dynamics: LinearDynamics
    latent_path: Latent | None = None

    def _scores(self, batch: Batch, belief: Belief) -> Scores:
        return self.dynamics.scores(
            informative(batch), belief, self.dynamics.readout.evidence(batch)
        )

    def bound(self, batch: Batch, memory: Belief | None) -> tuple[Array, Belief | None]:
        """One sweep of structured mean field: q(regimes) given q(state), then the reverse."""
        if memory is None:
            return self.log_prob(batch).sum(), None
        mask, evidence = informative(batch), self.dynamics.readout.evidence(batch)
        scores = jax.lax.stop_gradient(self.dynamics.scores(mask, memory, evidence))
        total, marginals = evidence_and_marginals(**self.chain.potentials(batch, scores))
        value, belief = self.dynamics.infer(mask, marginals, evidence)
        return total - (marginals * scores).sum() + value.sum(), belief

    def draw(self, key: PRNGKeyArray, batch: Batch, memory: Belief) -> tuple[Assignment, Array]:
        (regime_key, path_key, gap_key), readout = jax.random.split(key, 3), self.dynamics.readout
        states, _ = self.chain.draw(regime_key, batch, self._scores(batch, memory))
        latent, value = self.dynamics.draw(path_key, batch, states, readout.evidence(batch))
        filled = readout.fill_gaps(gap_key, batch, states, latent)
        return Assignment(states, filled=filled, memory={"latent": latent}), value

    def score(self, batch: Batch, assignment: Assignment) -> Array:
        scores = self._scores(assignment.filled or batch, assignment.memory)
        return pick(scores, assignment.states).sum() + self.chain.score(batch, assignment.states)

    def _filter(self, batch: Batch) -> tuple[Array, Array]:
        evidence = self.dynamics.readout.evidence(batch)
        constant = jnp.broadcast_to(
            evidence.constant, (*batch.starts.shape, len(self.dynamics.steps))
        )
        evidence = evidence._replace(
            constant=self.chain.potentials(batch, constant)["log_emission"]
        )
        regimes = self.dynamics.regimes(
            self.chain.log_initial, self.chain.log_transition, constant.dtype
        )
        return switching_filter(regimes, evidence, informative(batch).linked)

    def log_predictive(self, batch: Batch) -> Array:
        return jnp.where(informative(batch).valid, self._filter(batch)[0], 0)

    def latent(self, batch: Batch) -> Belief:
        mask = frame_mask(batch.starts.shape, batch.lengths, batch.starts)
        evidence = self.dynamics.readout.evidence(batch)
        return self.dynamics.infer(mask, self.decode(batch).marginals, evidence)[1]

    def _settle(self, batch: Batch) -> Belief:
        """Mean field from the filter's regimes, which start it near the right optimum."""
        evidence = self.dynamics.readout.evidence(batch)
        _, belief = self.dynamics.infer(informative(batch), self._filter(batch)[1], evidence)
        return jax.lax.fori_loop(0, _DECODING_SWEEPS, lambda _, b: self.bound(batch, b)[1], belief)

    def decode(self, batch: Batch, memory: Belief | None = None) -> StatePosterior:
        belief = memory or self._settle(batch)
        return self.chain.decode(batch, self._scores(batch, belief))._replace(memory=belief)

    def first_memory(self, key: PRNGKeyArray, batch: Batch) -> Belief:
        return self.draw(key, batch, self._settle(batch))[0].memory

    def emit(self, key: PRNGKeyArray, batch: Batch, assignment: Assignment) -> Array:
        latent = assignment.memory["latent"]
        return self.dynamics.readout.complete(key, batch, assignment.states, latent)

    def simulate(self, key: PRNGKeyArray, batch: Batch) -> Array:
        path_key, regime_key, value_key = jax.random.split(key, 3)
        latent = self.sample_path(path_key, batch) if self.latent_path is None else self.latent_path
        states, _ = self.chain.draw(regime_key, batch, self._path_scores(batch, latent, None))
        return self.dynamics.readout.complete(value_key, blank(batch), states, latent)

    def sample_sites(self, batch: Batch) -> "SwitchingProcess":
        import numpyro

        from sonorant.distributions.sites import LatentPath

        return replace(self, latent_path=numpyro.sample("latent", LatentPath(self, batch)))

    def sample_path(self, key: PRNGKeyArray, batch: Batch) -> Latent:
        regime_key, path_key = jax.random.split(key)
        shape, dtype = batch.starts.shape, batch.values.dtype
        states, _ = self.chain.draw(
            regime_key, batch, jnp.zeros((*shape, len(self.dynamics.steps)), dtype)
        )
        nothing = jnp.zeros((*shape, self.dynamics.size), dtype)
        return self.dynamics.run_on(path_key, batch, states, nothing, jnp.zeros(shape, bool))

    def _path_scores(self, batch: Batch, latent: Latent, evidence: Quadratic | None) -> Scores:
        mask = frame_mask(batch.starts.shape, batch.lengths, batch.starts)
        return self.dynamics.scores(mask, {"latent": latent.astype(batch.values.dtype)}, evidence)

    def path_log_prob(
        self, batch: Batch, latent: Latent, evidence: Quadratic | None = None
    ) -> Array:
        """log p(path), or with the frames' `evidence`, log p(path, frames); regimes summed out."""
        scores = self._path_scores(batch, latent, evidence)
        return kernels.hmm_log_likelihood(**self.chain.potentials(batch, scores))

    def log_prob(self, batch: Batch) -> Array:
        if self.latent_path is None:
            return self.log_predictive(batch).sum(1)
        path, evidence = self.latent_path, self.dynamics.readout.evidence(batch)
        if evidence.constant.shape[-1] > 1:
            return self.path_log_prob(batch, path, evidence) - self.path_log_prob(batch, path)
        # A shared readout does not depend on the regimes.
        frames = self._path_scores(batch, path, evidence) - self._path_scores(batch, path, None)
        return frames[..., 0].sum(1)
