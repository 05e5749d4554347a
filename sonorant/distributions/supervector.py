"""The supervector HMM as a process. Each row of the batch is a group, with its own vector."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant import kernels
from sonorant.data.batch import Batch
from sonorant.distributions.emissions import Scores, States
from sonorant.distributions.markov import MarkovChain
from sonorant.distributions.process import AbstractCoupledProcess, Assignment, StatePosterior, blank
from sonorant.distributions.supervector_mixture import (
    Belief,
    Joint,
    PerGaussian,
    SupervectorMixture,
    frame_basis,
    gaussian_counts,
    joint_scores,
    posterior_belief,
    second_moments,
)
from sonorant.kernels.hmm.inference import evidence_and_marginals
from sonorant.kernels.numerics import LOG_2PI, cholesky, diagonal, einsum, finite_or_zero, logsumexp

_DECODING_SWEEPS = 12
# The proposals for the predictive density: what share of the evidence each has, and its draws.
_TEMPERINGS = {1.0: 40, 0.5: 12, 0.1: 6, 0.0: 6}


def _basis(batch: Batch) -> Array:
    return frame_basis(jnp.asarray(batch.values), batch.gaps is not None)


def _absent(batch: Batch) -> Array:
    return jnp.isnan(batch.values).all(-1, keepdims=True)


def _state_scores(batch: Batch, joint: Joint) -> Scores:
    return jnp.where(_absent(batch), 0, logsumexp(joint, 2))


def _shifted(belief: Belief, noise: Float[Array, "*draws groups rank"]) -> Array:
    spread = einsum("grs,...gs->...gr", cholesky(belief["covariances"]), noise)
    return jnp.broadcast_to(belief["ivector"], spread.shape) + spread


class SupervectorProcess(AbstractCoupledProcess):
    """Its memory is a belief about the vectors.

    Given the `vectors`, as it is inside a NumPyro program, `log_prob` is exact.
    """

    chain: MarkovChain
    mixture: SupervectorMixture
    vectors: Float[Array, "rows rank"] | None = None

    def _joint(self, batch: Batch, belief: Belief) -> Joint:
        coefficients = self.mixture.coefficients(second_moments(belief), batch.gaps is not None)
        return joint_scores(_basis(batch), coefficients)

    def _potentials(self, batch: Batch, belief: Belief) -> dict[str, Any]:
        return self.chain.potentials(batch, _state_scores(batch, self._joint(batch, belief)))

    def _expected_counts(self, batch: Batch, joint: Joint) -> tuple[Array, PerGaussian]:
        potentials = self.chain.potentials(batch, _state_scores(batch, joint))
        total, marginals = evidence_and_marginals(**potentials)
        return total, gaussian_counts(_basis(batch), joint, marginals).astype(total.dtype)

    def _assigned_counts(self, batch: Batch, states: States, components: States) -> PerGaussian:
        num_states, num_components = self.mixture.log_weights.shape
        basis = _basis(batch) * batch.valid[..., None]
        cells = jax.vmap(jax.ops.segment_sum, (0, 0, None))(
            basis.astype(float), states * num_components + components, num_states * num_components
        )
        return cells.reshape(len(cells), num_states, num_components, -1)

    def bound(self, batch: Batch, memory: Belief | None) -> tuple[Array, Belief | None]:
        """One sweep of mean field: q(paths) given q(w), then the reverse."""
        if memory is None:
            return self.log_prob(batch).sum(), None
        fixed = jax.lax.stop_gradient(self)
        total, counts = self._expected_counts(batch, fixed._joint(batch, memory))
        value, belief = self.mixture.infer(counts)
        return total - fixed.mixture.expected_score(counts, second_moments(memory)) + value, belief

    def _draw_paths(self, key: PRNGKeyArray, batch: Batch, belief: Belief) -> tuple[Array, ...]:
        (state_key, component_key), joint = jax.random.split(key), self._joint(batch, belief)
        states, total = self.chain.draw(state_key, batch, _state_scores(batch, joint))
        own = jnp.take_along_axis(joint, states[..., None, None], -1)[..., 0]
        own = jnp.where(_absent(batch), self.mixture.log_weights[states], own)
        return states, jax.random.categorical(component_key, own).astype(states.dtype), total

    def draw(self, key: PRNGKeyArray, batch: Batch, memory: Belief) -> tuple[Assignment, Array]:
        path_key, vector_key = jax.random.split(key)
        states, components, total = self._draw_paths(path_key, batch, memory)
        _, belief = self.mixture.infer(self._assigned_counts(batch, states, components))
        vectors = _shifted(belief, jax.random.normal(vector_key, belief["ivector"].shape))
        return Assignment(states, components, memory={"ivector": vectors}), total

    def score(self, batch: Batch, assignment: Assignment) -> Array:
        states, components = assignment.states, assignment.components
        components = jnp.zeros_like(states) if components is None else components
        counts = self._assigned_counts(batch, states, components)
        frames = self.mixture.expected_score(counts, second_moments(assignment.memory))
        prior = -(assignment.memory["ivector"] ** 2 + LOG_2PI).sum() / 2
        return frames + self.chain.score(batch, states) + prior

    def _evidence(self, batch: Batch) -> Array:
        """What the frames say about the vectors, once mean field has settled.

        It starts from Gaussians widened by the prior, so a far-off group finds its states.
        """

        def sweep(_: Any, evidence: Array) -> Array:
            joint = self._joint(batch, posterior_belief(evidence)[0])
            return self.mixture.evidence(self._expected_counts(batch, joint)[1])

        widened = replace(self, mixture=self.mixture.widened())
        joint = widened._joint(batch, {"ivector": jnp.zeros((len(batch.lengths), 0))})
        first = self.mixture.evidence(self._expected_counts(batch, joint)[1])
        return jax.lax.fori_loop(0, _DECODING_SWEEPS, sweep, first)

    def belief(self, batch: Batch) -> Belief:
        return posterior_belief(self._evidence(batch))[0]

    def decode(self, batch: Batch, memory: Belief | None = None) -> StatePosterior:
        belief = memory or self.belief(batch)
        scores = _state_scores(batch, self._joint(batch, belief))
        return self.chain.decode(batch, scores)._replace(memory=belief)

    def log_predictive(self, batch: Batch) -> Array:
        """log p(frame | earlier frames of its group), by importance sampling with fixed draws.

        Most draws come from the variational posterior, which serves the whole group. The rest are
        wider, for its early frames and for what mean field misses.
        """
        evidence, sizes = self._evidence(batch), np.array([*_TEMPERINGS.values()])
        proposals = [posterior_belief(share * evidence)[0] for share in _TEMPERINGS]
        rng, (rows, rank) = np.random.default_rng(0), proposals[0]["ivector"].shape
        halves = [rng.normal(size=(size // 2, 1, rank)).repeat(rows, 1) for size in sizes]
        noises = [jnp.concatenate([half, -half]) for half in halves]
        draws = jnp.concatenate([_shifted(*pair) for pair in zip(proposals, noises, strict=True)])

        def log_ratio(proposal: Belief, share: float) -> Array:
            """The log of a proposal's density over the prior's, at every draw."""
            points = jnp.pad(draws, ((0, 0), (0, 0), (1, 0)), constant_values=1)
            tilt = share * evidence.at[:, 0, 0].set(0)
            normalizer = jnp.log(diagonal(cholesky(proposal["covariances"]))).sum(-1)
            normalizer += ((tilt[:, 0, 1:] + tilt[:, 1:, 0]) * proposal["ivector"]).sum(-1) / 2
            return einsum("kgp,gpq,kgq->kg", points, tilt, points) - normalizer[None]

        ratios = jnp.stack([log_ratio(*pair) for pair in zip(proposals, _TEMPERINGS, strict=True)])
        log_weights = -logsumexp(ratios + np.log(sizes)[:, None, None], 0)

        def add(totals: Array, draw: tuple[Array, Array]) -> tuple[Array, None]:
            steps = kernels.hmm_filter(**self._potentials(batch, {"ivector": draw[0]}))
            running = jnp.cumsum(steps.log_predictive.astype(totals.dtype), 1)
            return jnp.logaddexp(totals, draw[1][:, None] + running), None

        totals, _ = jax.lax.scan(add, jnp.full(batch.starts.shape, -jnp.inf), (draws, log_weights))
        earlier = jnp.pad(finite_or_zero(totals[:, :-1]), ((0, 0), (1, 0)))
        return jnp.where(batch.valid, totals - earlier, 0)

    def log_prob(self, batch: Batch) -> Array:
        if self.vectors is None:
            return self.log_predictive(batch).sum(1)
        return kernels.hmm_log_likelihood(**self._potentials(batch, {"ivector": self.vectors}))

    def latent(self, batch: Batch) -> dict[str, Array]:
        belief, frames = self.belief(batch), batch.starts.shape[1]
        names = {"latent": "ivector", "covariances": "covariances"}
        return {name: belief[own][:, None].repeat(frames, 1) for name, own in names.items()}

    def first_memory(self, key: PRNGKeyArray, batch: Batch) -> Belief:
        return {"ivector": self.belief(batch)["ivector"]}

    def emit(self, key: PRNGKeyArray, batch: Batch, assignment: Assignment) -> Array:
        weights, variances = self.mixture.moments()
        means = einsum("smdp,gp->gsmd", weights, second_moments(assignment.memory)[:, 0])
        cells = assignment.states, assignment.components
        means = means[np.arange(len(means))[:, None], *cells]
        draws = means + jnp.sqrt(variances[cells]) * jax.random.normal(key, means.shape)
        return jnp.where(jnp.isnan(batch.values), draws.astype(batch.values.dtype), batch.values)

    def simulate(self, key: PRNGKeyArray, batch: Batch) -> Array:
        (vector_key, path_key, value_key), empty = jax.random.split(key, 3), blank(batch)
        drawn = jax.random.normal(vector_key, (len(batch.lengths), self.mixture.rank))
        belief = {"ivector": drawn if self.vectors is None else self.vectors}
        states, components, _ = self._draw_paths(path_key, empty, belief)
        return self.emit(value_key, empty, Assignment(states, components, memory=belief))

    def sample_sites(self, batch: Batch) -> "SupervectorProcess":
        import numpyro
        from numpyro.distributions import Normal

        with numpyro.plate("sequences", len(batch.lengths)):
            vectors = numpyro.sample("ivector", Normal().expand([self.mixture.rank]).to_event(1))
        return replace(self, vectors=vectors)
