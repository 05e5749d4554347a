"""A mixture of factor analysers as a process: frames are independent, and nothing is approximated.

z_t ~ weights;   x_t ~ N(0, I);   y_t ~ readout[z_t] given x_t
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.distributions import quadratic
from sonorant.distributions.dynamics import Belief, expected_evidence
from sonorant.distributions.emissions import (
    Scores,
    States,
    averaged_over_states,
    has_partial_frames,
    pick,
)
from sonorant.distributions.process import (
    AbstractProcess,
    Assignment,
    StatePosterior,
    with_labels_enforced,
)
from sonorant.distributions.readout import DiagonalReadout
from sonorant.kernels import small
from sonorant.kernels.kalman.switching import Quadratic
from sonorant.kernels.numerics import LOG_2PI, cholesky, einsum, logsumexp, matmul, softmax

_BLOCK_ELEMENTS = 2**19


@jax.custom_jvp
def _invert(matrices: Float[Array, "*batch size size"]) -> tuple[Array, Array]:
    """Inverses and log determinants."""
    flat = matrices.reshape(-1, *matrices.shape[-2:])
    inverses, log_determinants = small.invert(small.rows_last(flat))
    inverses = small.rows_first(inverses).reshape(matrices.shape)
    return inverses, log_determinants.reshape(matrices.shape[:-2])


@_invert.defjvp
def _invert_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (inverses, log_determinants), (change,) = _invert(*primals), tangents
    rates = -matmul(matmul(inverses, change), inverses), (inverses * change).sum((-2, -1))
    return (inverses, log_determinants), rates


def _integrate(evidence: Quadratic) -> tuple[Scores, Array, Array]:
    """Under each component: the frame's log density, and the factors' means and covariances."""
    unit = jnp.eye(evidence.linear.shape[-1], dtype=evidence.linear.dtype)[None, None, None]
    covariances, log_determinants = _invert(unit - evidence.square - evidence.square.mT)
    means = einsum("...ij,...j->...i", covariances, evidence.linear)
    peak = (means * evidence.linear).sum(-1)
    return evidence.constant + (peak - log_determinants) / 2, means, covariances


def _observed(batch: Batch) -> Bool[Array, "rows frames"]:
    """A wholly missing frame has no component, so it must not pay for expected log weights."""
    return jnp.asarray(batch.valid) & ~jnp.isnan(batch.values).all(-1)


class FactorMixture(AbstractProcess):
    log_weights: Float[Array, " states"]
    readout: DiagonalReadout

    @property
    def num_states(self) -> int:
        return len(self.log_weights)

    @property
    def state_dim(self) -> int:
        return self.readout.features.shape[-1] - 2

    def _each(self, function: Callable[..., Array], batch: Batch, *more: Array) -> Array:
        """`function` of the evidence and `more`, for a block of frames at a time."""
        states, _, size, _ = self.readout.features.shape

        def block(frames: Array, *parts: Array) -> Array:
            evidence = self.readout.evidence(batch._replace(values=frames[None]))
            return function(evidence, *(part[None] for part in parts))[0]

        flat = (jnp.reshape(part, (-1, *part.shape[2:])) for part in (batch.values, *more))
        elements = states * size ** (1 if batch.gaps is None else 2)
        result = quadratic.map_blocks(block, max(64, _BLOCK_ELEMENTS // elements), *flat)
        return result.reshape(*batch.values.shape[:2], *result.shape[1:])

    def _joint(self, batch: Batch) -> Scores:
        """log p(frame, component). Complete frames share their covariances, so only frames with
        gaps pay for their own.
        """

        def scores(frames: Batch) -> Scores:
            return self._each(lambda evidence: _integrate(evidence)[0], frames)

        joint = scores(batch._replace(gaps=None))
        if batch.gaps is not None and has_partial_frames(batch):
            own = scores(batch._replace(values=quadratic.at_gaps(batch.values, batch.gaps)[None]))
            change = own[0] - quadratic.at_gaps(joint, batch.gaps)
            used = jnp.reshape(batch.gaps.frames >= 0, (-1, 1))
            joint = quadratic.add_at_gaps(joint, batch.gaps, jnp.where(used, change, 0))
        log_weights = self.log_weights.astype(joint.dtype)[None, None]
        joint = jnp.where(_observed(batch)[..., None], joint, 0) + log_weights
        return with_labels_enforced(batch, joint)

    def _factors(self, batch: Batch, states: States) -> tuple[Array, Array]:
        """The factors' means and covariances, given each frame's component."""

        def moments(evidence: Quadratic, states: States) -> Array:
            own = jax.nn.one_hot(states, len(self.log_weights), dtype=evidence.linear.dtype)
            _, means, covariances = _integrate(evidence)
            chosen = einsum("...k,...kij->...ij", own, covariances)
            return jnp.concatenate([einsum("rtk,rtki->rti", own, means)[..., None], chosen], -1)

        both = self._each(moments, batch, states)
        return both[..., 0], both[..., 1:]

    def log_predictive(self, batch: Batch) -> Array:
        return jnp.where(_observed(batch), logsumexp(self._joint(batch)), 0)

    def log_prob(self, batch: Batch) -> Array:
        return self.log_predictive(batch).sum(1)

    def bound(self, batch: Batch, memory: None) -> tuple[Array, None]:
        return self.log_prob(batch).sum(), None

    def draw(self, key: PRNGKeyArray, batch: Batch, memory: None) -> tuple[Assignment, Array]:
        (state_key, factor_key), joint = jax.random.split(key), self._joint(batch)
        states = jax.random.categorical(state_key, joint).astype(jnp.int32)
        means, covariances = self._factors(batch, states)
        noise = jax.random.normal(factor_key, means.shape, means.dtype)
        latent = means + einsum("rtij,rtj->rti", cholesky(covariances), noise)
        total = jnp.where(_observed(batch), logsumexp(joint), 0).sum()
        return Assignment(states, belief={"latent": latent}), total

    def score(self, batch: Batch, assignment: Assignment) -> Array:
        def density(evidence: Quadratic, states: States, latent: Array) -> Array:
            scores = expected_evidence(evidence, {"latent": latent})
            scores += self.log_weights.astype(scores.dtype)[None, None]
            return pick(scores, states) - (latent**2 + LOG_2PI).sum(-1) / 2

        joint = self._each(density, batch, assignment.states, assignment.belief["latent"])
        return jnp.where(_observed(batch), joint, 0).sum()

    def decode(self, batch: Batch, memory: None = None) -> StatePosterior:
        marginals = softmax(self._joint(batch))
        states = jnp.where(batch.valid, marginals.argmax(-1), -1).astype(jnp.int32)
        return StatePosterior(states, marginals * batch.valid[..., None])

    def latent(self, batch: Batch) -> Belief:
        """Components have unrelated coordinates, so these are the most probable one's."""
        means, covariances = self._factors(batch, self._joint(batch).argmax(-1))
        return {"latent": means, "covariances": covariances}

    def complete(self, key: PRNGKeyArray, batch: Batch) -> Array:
        first, second = jax.random.split(key)
        drawn, _ = self.draw(first, batch, None)
        return self.readout.complete(second, batch, drawn.states, drawn.belief["latent"])

    def expected(self, batch: Batch) -> Array:
        def given(states: States) -> Array:
            return self.readout.complete(None, batch, states, self._factors(batch, states)[0])

        return averaged_over_states(batch, self.decode(batch).marginals, given)
