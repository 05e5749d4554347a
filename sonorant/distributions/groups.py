"""A vector for each group, coupled to any process that its emission belongs to.

    w_g ~ N(0, I);   the sequences of group g ~ process, with its emission shifted by w_g

The gradient of the process's bound in its own arrays is its statistics. Those arrays are linear in
the vectors' moments, so the chain rule gives what the frames say about the vectors, and one sweep
serves an HMM, a chain of segments, an LDS and a switching LDS.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.distributions.group_effects import (
    AbstractGroupEffect,
    Belief,
    GroupRegression,
    Moments,
    posterior_belief,
    second_moments,
    standard_belief,
)
from sonorant.distributions.process import (
    AbstractCoupledProcess,
    AbstractLikelihood,
    AbstractProcess,
    Assignment,
    Memory,
    StatePosterior,
)
from sonorant.kernels.numerics import (
    LOG_2PI,
    cholesky,
    diagonal,
    einsum,
    finite_or_zero,
    logsumexp,
    matmul,
    weighted,
)

_DECODING_SWEEPS, _NEAR_SWEEPS = 12, 2
# In the prior's standard deviations: the step over which a slope's change is taken.
_PROBE = 1e-3
# A group of fewer frames also starts from vectors this many deviations out, to either side.
_FEW_FRAMES, _REACHES = 100, (0.4, 1.2, 2.2)
# The proposals for the predictive density: what share of the evidence each has, and its draws.
_TEMPERINGS = {1.0: 40, 0.5: 12, 0.1: 6, 0.0: 6}


def _inner(memory: Memory) -> Memory:
    """What the process within remembers, if anything."""
    return {name: own for name, own in memory.items() if not name.startswith("ivector")} or None


def _shifted(belief: Belief, noise: Float[Array, "*draws groups rank"]) -> Array:
    spread = einsum("grs,...gs->...gr", cholesky(belief["ivector_covariances"]), noise)
    return jnp.broadcast_to(belief["ivector"], spread.shape) + spread


def linear_score(statistics: Any, process: AbstractLikelihood) -> Float[Array, ""]:
    """The statistics times the arrays of the process that they belong to."""
    arrays = eqx.filter(process, eqx.is_inexact_array)
    terms = jax.tree.leaves(jax.tree.map(weighted, statistics, arrays))
    return sum((own.sum() for own in terms), jnp.zeros(()))


class AbstractGrouped(AbstractLikelihood):
    """The `process` is incomplete until the `effect` gives it an emission for each row.

    The memory is a belief about the vectors, together with the process's own.
    """

    process: eqx.AbstractVar[Any]
    effect: eqx.AbstractVar[AbstractGroupEffect]

    @property
    def num_states(self) -> int | None:
        return self.process.num_states

    @property
    def state_dim(self) -> int:
        return self.process.state_dim

    def emitting(self, emission: Any) -> Any:
        return replace(self.process, emission=emission)

    def at_moments(self, moments: Moments) -> Any:
        return self.emitting(self.effect.given(moments))

    def given(self, belief: Belief) -> Any:
        return self.at_moments(second_moments(belief))

    @staticmethod
    def statistics(process: Any, batch: Batch, memory: Memory) -> tuple[Array, Any, Memory]:
        """A sweep of the process: its bound, the gradient of that, and what it remembers."""
        sweep = eqx.filter_value_and_grad(lambda own: own.bound(batch, memory), has_aux=True)
        (total, memory), statistics = sweep(process)
        return total, statistics, memory

    def evidence(self, statistics: Any, groups: int) -> Moments:
        """What the process's statistics say about the vectors."""
        moments = jnp.zeros((groups, 1 + self.effect.rank, 1 + self.effect.rank))
        return jax.grad(lambda own: linear_score(statistics, self.at_moments(own)))(moments)

    def bound(self, batch: Batch, memory: Memory) -> tuple[Array, Memory]:
        """One sweep of mean field: the process given q(w), and then the reverse."""
        arrays, rest = eqx.partition(self, eqx.is_array)
        fixed = eqx.combine(jax.lax.stop_gradient(arrays), rest)
        before = fixed.given(memory)
        total, statistics, inner = self.statistics(before, batch, _inner(memory))
        belief, divergence = posterior_belief(fixed.evidence(statistics, len(batch.lengths)))
        gain = linear_score(statistics, self.given(belief)) - linear_score(statistics, before)
        return total + gain - divergence.sum(), belief | (inner or {})


class GroupedProcess(AbstractGrouped, AbstractCoupledProcess):
    """Given the `vectors`, as it is inside a NumPyro program, `log_prob` is exact."""

    process: AbstractProcess
    effect: GroupRegression
    vectors: Float[Array, "rows rank"] | None = None

    @classmethod
    def of(cls, process: Any, rank: int) -> "GroupedProcess":
        """For a process whose emission is a regression, with the vector as its first inputs."""
        effect = GroupRegression(process.emission, rank)
        return cls(replace(process, emission=None), effect)

    def bound(self, batch: Batch, memory: Memory) -> tuple[Array, Memory]:
        if memory is None:
            return self.log_prob(batch).sum(), None
        return super().bound(batch, memory)

    def draw(self, key: PRNGKeyArray, batch: Batch, memory: Belief) -> tuple[Assignment, Array]:
        (path_key, vector_key), before = jax.random.split(key), self.given(memory)
        drawn, total = before.draw(path_key, batch, _inner(memory))
        statistics = eqx.filter_grad(lambda own: own.score(batch, drawn))(before)
        belief, _ = posterior_belief(self.evidence(statistics, len(batch.lengths)))
        vectors = _shifted(belief, jax.random.normal(vector_key, belief["ivector"].shape))
        return drawn._replace(memory={"ivector": vectors} | (drawn.memory or {})), total

    def score(self, batch: Batch, assignment: Assignment) -> Array:
        own = assignment._replace(memory=_inner(assignment.memory))
        prior = -(assignment.memory["ivector"] ** 2 + LOG_2PI).sum() / 2
        return self.given(assignment.memory).score(batch, own) + prior

    def _settle(self, batch: Batch) -> tuple[Moments, Memory]:
        """What the frames say about the vectors once mean field has settled, and the process's
        memory. It starts from emissions widened by the prior, so a far-off group finds its states.
        """
        rows = len(batch.lengths)

        def swept(process: AbstractProcess, inner: Memory) -> tuple[Moments, Memory]:
            _, statistics, inner = self.statistics(process, batch, inner)
            return self.evidence(statistics, rows), inner

        def sweep(_: Any, state: tuple[Moments, Memory]) -> tuple[Moments, Memory]:
            belief, inner = posterior_belief(state[0])[0], state[1]
            if not self.state_dim:
                return swept(self.given(belief), inner)
            # A continuous state takes up much of any shift, which mean field cannot see. So the
            # curvature comes from how the slope changes with the vector, as the state follows it.
            center, rank = belief["ivector"], self.effect.rank

            def slope(step: Array) -> tuple[Array, Memory]:
                vectors = center + step[None]
                evidence, after = swept(self.given({"ivector": vectors}), inner)
                point = jnp.pad(vectors, ((0, 0), (1, 0)), constant_values=1)
                return einsum("gpq,gq->gp", (evidence + evidence.mT)[:, 1:], point), after

            slopes, memories = jax.lax.map(slope, _PROBE * jnp.eye(rank + 1, rank, -1))
            change = jnp.moveaxis(slopes[1:] - slopes[:1], 0, -1) / _PROBE
            sizes, axes = jnp.linalg.eigh(change)
            curvature = matmul(axes * sizes.clip(max=0)[:, None], axes.mT)
            linear = slopes[0] - einsum("gpq,gq->gp", curvature, center)
            evidence = jnp.pad(curvature / 2, ((0, 0), (1, 0), (1, 0))).at[:, 0, 1:].set(linear)
            return evidence, jax.tree.map(lambda own: own[0], memories)

        widened = self.emitting(self.effect.widened(rows))
        first = swept(widened, widened.decode(batch).memory)
        if not self.state_dim:
            short = (batch.lengths > 0) & (batch.lengths < _FEW_FRAMES)
            best = partial(self._best_start, batch, first[0], lambda own: sweep(0, (own, None))[0])
            found = jax.lax.cond(short.any(), best, lambda: first[0])
            first = jnp.where(short[:, None, None], found, first[0]), None
        return jax.lax.fori_loop(0, _DECODING_SWEEPS, sweep, first)

    def _best_start(
        self, batch: Batch, evidence: Moments, sweep: Callable[[Moments], Moments]
    ) -> Moments:
        """A few frames can be given to the states in several ways, each with its own vector."""
        points = np.random.default_rng(0).normal(size=(len(_REACHES), self.effect.rank))
        points *= np.array(_REACHES)[:, None] / np.sqrt((points**2).mean(1, keepdims=True))
        # Evidence that pins the vector to each point, and to its opposite.
        pinned = np.zeros((2 * len(points), *evidence.shape))
        pinned[..., 1:, 1:] = -np.eye(self.effect.rank) / (2 * _PROBE**2)
        pinned[..., 0, 1:] = np.vstack([points, -points])[:, None] / _PROBE**2

        def tried(start: Moments) -> tuple[Moments, Array]:
            evidence = jax.lax.fori_loop(0, _NEAR_SWEEPS, lambda _, own: sweep(own), start)
            belief, divergence = posterior_belief(evidence)
            return evidence, self.given(belief).log_prob(batch) - divergence

        starts = jnp.concatenate([evidence[None], pinned.astype(evidence.dtype)])
        found, bounds = jax.lax.map(tried, starts)
        return found[bounds.argmax(0), np.arange(len(evidence))]

    def belief(self, batch: Batch) -> Memory:
        evidence, inner = self._settle(batch)
        return posterior_belief(evidence)[0] | (inner or {})

    def decode(self, batch: Batch, memory: Memory = None) -> StatePosterior:
        memory = memory or self.belief(batch)
        return self.given(memory).decode(batch, _inner(memory))._replace(memory=memory)

    def log_predictive(self, batch: Batch) -> Array:
        """log p(frame | earlier frames of its group), by importance sampling with fixed draws.

        Most draws come from the variational posterior, which serves the whole group. The rest are
        wider, for its early frames and for what mean field misses.
        """
        evidence, sizes = self._settle(batch)[0], np.array([*_TEMPERINGS.values()])
        proposals = [posterior_belief(share * evidence)[0] for share in _TEMPERINGS]
        rng, (rows, rank) = np.random.default_rng(0), proposals[0]["ivector"].shape
        halves = [rng.normal(size=(size // 2, 1, rank)).repeat(rows, 1) for size in sizes]
        noises = [jnp.concatenate([half, -half]) for half in halves]
        draws = jnp.concatenate([_shifted(*pair) for pair in zip(proposals, noises, strict=True)])

        def log_ratio(proposal: Belief, share: float) -> Array:
            """The log of a proposal's density over the prior's, at every draw."""
            points = jnp.pad(draws, ((0, 0), (0, 0), (1, 0)), constant_values=1)
            tilt = share * evidence.at[:, 0, 0].set(0)
            normalizer = jnp.log(diagonal(cholesky(proposal["ivector_covariances"]))).sum(-1)
            normalizer += ((tilt[:, 0, 1:] + tilt[:, 1:, 0]) * proposal["ivector"]).sum(-1) / 2
            return einsum("kgp,gpq,kgq->kg", points, tilt, points) - normalizer[None]

        ratios = jnp.stack([log_ratio(*pair) for pair in zip(proposals, _TEMPERINGS, strict=True)])
        log_weights = -logsumexp(ratios + np.log(sizes)[:, None, None], 0)

        def add(totals: Array, draw: tuple[Array, Array]) -> tuple[Array, None]:
            steps = self.given({"ivector": draw[0]}).log_predictive(batch)
            running = jnp.cumsum(steps.astype(totals.dtype), 1)
            return jnp.logaddexp(totals, draw[1][:, None] + running), None

        totals, _ = jax.lax.scan(add, jnp.full(batch.starts.shape, -jnp.inf), (draws, log_weights))
        earlier = jnp.pad(finite_or_zero(totals[:, :-1]), ((0, 0), (1, 0)))
        return jnp.where(batch.valid, totals - earlier, 0)

    def log_prob(self, batch: Batch) -> Array:
        if self.vectors is None:
            return self.log_predictive(batch).sum(1)
        return self.given({"ivector": self.vectors}).log_prob(batch)

    def latent(self, batch: Batch) -> dict[str, Array]:
        """The continuous state, or if there is none the vector."""
        belief, frames = self.belief(batch), batch.starts.shape[1]
        if self.state_dim:
            return self.given(belief).latent(batch)
        names = {"latent": "ivector", "covariances": "ivector_covariances"}
        return {name: belief[own][:, None].repeat(frames, 1) for name, own in names.items()}

    def emit(self, key: PRNGKeyArray, batch: Batch, assignment: Assignment) -> Array:
        return self.given(assignment.memory).emit(key, batch, assignment)

    def simulate(self, key: PRNGKeyArray, batch: Batch) -> Array:
        vector_key, rest_key = jax.random.split(key)
        drawn = jax.random.normal(vector_key, (len(batch.lengths), self.effect.rank))
        vectors = drawn if self.vectors is None else self.vectors
        return self.given({"ivector": vectors}).simulate(rest_key, batch)

    def sample_sites(self, batch: Batch) -> "GroupedProcess":
        prior = dist.Normal().expand([len(batch.lengths), self.effect.rank]).to_event(2)
        vectors = numpyro.sample("ivector", prior)
        inner = self.given({"ivector": vectors}).sample_sites(batch)
        return replace(self, process=replace(inner, emission=None), vectors=vectors)


class NormalizedGroups(GroupedProcess):
    """For groups that were standardised one by one, so that each lies near the prior's mean."""

    def starting_memory(self, batch: Batch) -> Memory:
        return standard_belief(len(batch.lengths), self.effect.rank)

    def _settle(self, batch: Batch) -> tuple[Moments, Memory]:
        rows, size = len(batch.lengths), 1 + self.effect.rank

        def sweep(_: Any, evidence: Moments) -> Moments:
            process = self.given(posterior_belief(evidence)[0])
            return self.evidence(self.statistics(process, batch, None)[1], rows)

        return jax.lax.fori_loop(0, _NEAR_SWEEPS, sweep, jnp.zeros((rows, size, size))), None
