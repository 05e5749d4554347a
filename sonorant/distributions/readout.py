"""How frames are read from a continuous state: y_t ~ N(H_k x_t + v_k, C_k)."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.distributions import quadratic
from sonorant.distributions.emissions import (
    States,
    Values,
    complete_regression,
    fill_gaps,
    has_partial_frames,
    noise_of,
)
from sonorant.distributions.regression import regression_moments
from sonorant.kernels.kalman.switching import Quadratic
from sonorant.kernels.numerics import einsum

type Latent = Float[Array, "rows frames state"]


class AbstractReadout(eqx.Module):
    """The first axis of the features has size one if all regimes share them."""

    features: eqx.AbstractVar[Array]

    @abc.abstractmethod
    def evidence(self, batch: Batch) -> Quadratic:
        """Each frame's log density as a function of the state."""

    @abc.abstractmethod
    def complete(
        self, key: PRNGKeyArray | None, batch: Batch, states: States, latent: Latent
    ) -> Values: ...

    def fill_gaps(
        self, key: PRNGKeyArray, batch: Batch, states: States, latent: Latent
    ) -> Batch | None:
        """Draw missing values if the score is not affine without them."""
        return None

    def _own(self, states: States) -> States:
        return jnp.minimum(states, len(self.features) - 1)


class DiagonalReadout(AbstractReadout):
    features: Float[Array, "#regimes observed size size"]

    def evidence(self, batch: Batch) -> Quadratic:
        seen = ~jnp.isnan(batch.values)
        values = jnp.where(seen, batch.values, 0)
        weights = jnp.ones_like(values[:1, :1]) if batch.gaps is None else seen.astype(values.dtype)
        features = self.features.astype(values.dtype)
        both = features + features.mT
        inputs = einsum("rtp,kpij->rtkij", weights, features[..., :-1, :-1])
        mixed = einsum("rtp,kpi->rtki", values, both[..., -1, :-1])
        return Quadratic(
            inputs[..., 0, 0]
            + mixed[..., 0]
            + einsum("rtp,kp->rtk", values**2, features[..., -1, -1]),
            inputs[..., 0, 1:] + inputs[..., 1:, 0] + mixed[..., 1:],
            inputs[..., 1:, 1:],
        )

    def complete(
        self, key: PRNGKeyArray | None, batch: Batch, states: States, latent: Latent
    ) -> Values:
        weights, variances = regression_moments(self.features, 1)
        own = jax.nn.one_hot(self._own(states), len(weights))
        means = einsum("rtk,rti,kpi->rtp", own, quadratic.with_ones(latent), weights[:, :, 0])
        noise = jnp.sqrt(variances[..., 0, 0])[self._own(states)] * noise_of(key, means.shape)
        return jnp.where(jnp.isnan(batch.values), means + noise, batch.values).astype(latent.dtype)


class FullReadout(AbstractReadout):
    features: Float[Array, "#regimes size size"]

    def evidence(self, batch: Batch) -> Quadratic:
        known = quadratic.with_ones(jnp.asarray(batch.values))
        size = self.features.shape[-1] - known.shape[-1]
        features = self.features.astype(known.dtype)
        state, others = jnp.arange(1, size + 1), jnp.r_[0, size + 1 : features.shape[-1]]
        result = Quadratic(
            quadratic.quadratic_scores(known, features[:, others][:, :, others]),
            einsum("rtp,kpi->rtki", known, (features + features.mT)[:, others][:, :, state]),
            features[None, None, :, 1 : size + 1, 1 : size + 1],
        )
        if batch.gaps is None:
            return result
        present = ~jnp.isnan(batch.values).all(-1)
        result = Quadratic(
            *(part * present.reshape(present.shape + (1,) * (part.ndim - 2)) for part in result)
        )
        if not has_partial_frames(batch):
            return result
        # z = basis (1, x), with zeros for the missing values.
        basis = jnp.zeros((batch.gaps.frames.size, features.shape[-1], size + 1), known.dtype)
        basis = basis.at[:, state, state].set(1)
        basis = basis.at[:, others, 0].set(quadratic.at_gaps(known, batch.gaps))
        columns = jnp.reshape(batch.gaps.columns, (len(basis), -1))
        extra = quadratic.marginal_corrections(features, basis, columns, size + 1)
        changes = extra[..., 0, 0], 2 * extra[..., 0, 1:], extra[..., 1:, 1:]
        return Quadratic(
            *(quadratic.add_at_gaps(p, batch.gaps, c) for p, c in zip(result, changes, strict=True))
        )

    def complete(
        self, key: PRNGKeyArray | None, batch: Batch, states: States, latent: Latent
    ) -> Values:
        return complete_regression(
            key, self.features, quadratic.with_ones(latent), batch, self._own(states)
        )

    def fill_gaps(
        self, key: PRNGKeyArray, batch: Batch, states: States, latent: Latent
    ) -> Batch | None:
        return fill_gaps(key, self.features, quadratic.with_ones(latent), batch, self._own(states))
