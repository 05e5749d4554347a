"""Any NumPyro distribution as what the states of a chain emit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from numpyro.distributions import Distribution

from sonorant.data.batch import Batch
from sonorant.distributions import quadratic
from sonorant.distributions.emissions import (
    AbstractStateEmission,
    Scores,
    States,
    Values,
    has_partial_frames,
)
from sonorant.kernels.keys import standard_key
from sonorant.kernels.numerics import LOG_2PI, logsumexp, weighted


def unwrapped(distribution: Distribution) -> Distribution:
    """Without the layers that `plate`, `expand` and `to_event` add."""
    while isinstance(distribution, dist.Independent | dist.ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution


def as_state_emission(emission: Any) -> AbstractStateEmission:
    return DistributionEmission(emission) if isinstance(emission, Distribution) else emission


class DistributionEmission(AbstractStateEmission):
    """The batch shape ends with the states, after any axes for the sequences and frames."""

    distribution: Distribution

    def scores(self, batch: Batch) -> Scores:
        return _scores(self.distribution, _padding_as_missing(batch))

    def terms(self, batch: Batch) -> Array:
        if not isinstance(self.distribution, dist.Independent) or self.distribution.event_dim > 1:
            return super().terms(batch)
        values = jnp.asarray(_padding_as_missing(batch).values)[:, :, None]
        return _masked_log_prob(self.distribution.base_dist, values)

    def supports(self, values: Values) -> Bool[Array, "rows frames"]:
        """Whether some state can give each frame."""
        frames = values.reshape(*values.shape[:2], 1, *self.distribution.event_shape)
        return self.distribution.support(frames).any(-1)

    def draws(self, key: PRNGKeyArray, states: States, known: Batch | None = None) -> Array:
        """A value from each frame's state, given any of its features that are `known`."""
        expanded = self.distribution.expand((*states.shape, self.distribution.batch_shape[-1]))
        drawn = expanded.sample(standard_key(key))
        return self._given(drawn, known)[*np.indices(states.shape), states]

    def complete(self, key: PRNGKeyArray, batch: Batch, states: States) -> Values:
        return _filled(batch, self.draws(key, states, batch))

    def expected(self, batch: Batch, marginals: Scores, transition: Array | None) -> Values | None:
        event_shape = self.distribution.event_shape
        if unwrapped(self.distribution).support is dist.constraints.circular:
            return None
        try:
            means = jnp.broadcast_to(self.distribution.mean, marginals.shape + event_shape)
        except NotImplementedError:
            return None
        weights = marginals.reshape(marginals.shape + (1,) * len(event_shape))
        return _filled(batch, weighted(weights, self._given(means, batch)).sum(2))

    def _given(self, candidates: Array, known: Batch | None) -> Array:
        """Each state's value for each frame, moved to agree with the frame's known features."""
        emission = self.distribution
        independent = not emission.event_shape or isinstance(emission, dist.Independent)
        if known is None or independent or not has_partial_frames(known):
            return candidates
        if not isinstance(emission, dist.MultivariateNormal):
            raise ValueError(
                f"{type(emission).__name__} emissions cannot fill partly missing frames"
            )
        values = jnp.asarray(known.values)[:, :, None]
        return quadratic.agreeing_with(candidates, emission.covariance_matrix, values)


def _filled(batch: Batch, estimates: Array) -> Values:
    estimates = estimates.reshape(batch.values.shape).astype(batch.values.dtype)
    return jnp.where(jnp.isnan(batch.values), estimates, batch.values)


def _padding_as_missing(batch: Batch) -> Batch:
    """Zero may lie outside the emission's support."""
    return batch._replace(values=jnp.where(batch.valid[..., None], batch.values, jnp.nan))


def _scores(
    emission: Distribution, batch: Batch, own_axes: int = 1
) -> Float[Array, "rows frames *states"]:
    """Each frame's log density under every entry of the last `own_axes` of the batch shape."""
    if isinstance(emission, dist.ExpandedDistribution):
        scores = _scores(emission.base_dist, batch, own_axes)
        return jnp.broadcast_to(scores, scores.shape[:2] + emission.batch_shape[-own_axes:])
    if isinstance(emission, dist.MixtureSameFamily):
        weights = jax.nn.log_softmax(emission.mixing_distribution.logits)
        scores = _scores(emission.component_distribution, batch, own_axes + 1)
        return logsumexp(scores + jnp.expand_dims(weights, range(scores.ndim - weights.ndim)))
    ones = (1,) * own_axes
    values = jnp.reshape(batch.values, batch.values.shape[:2] + ones + emission.event_shape)
    if isinstance(emission, dist.Independent):
        axes = tuple(range(-emission.reinterpreted_batch_ndims, 0))
        return _masked_log_prob(emission.base_dist, values).sum(axes)
    scores = _masked_log_prob(emission, values)
    if batch.gaps is None or not has_partial_frames(batch):
        return scores
    partial = (batch.gaps.columns >= 0).any(-1).reshape(-1, *ones)
    if not isinstance(emission, dist.MultivariateNormal):
        if not isinstance(partial, jax.core.Tracer):
            raise ValueError(
                f"{type(emission).__name__} emissions cannot have partly missing frames"
            )
        return quadratic.add_at_gaps(scores, batch.gaps, jnp.where(partial, jnp.nan, 0))

    def marginal(frame: Array, place: Array) -> Array:
        def own(parameter: Array, event_dim: int) -> Array:
            parameter = jnp.expand_dims(parameter, range(2 + own_axes + event_dim - parameter.ndim))
            return parameter[place[0] % parameter.shape[0], place[1] % parameter.shape[1]]

        seen = ~jnp.isnan(frame)
        kept = seen[:, None] & seen[None]
        covariance = jnp.where(kept, own(emission.covariance_matrix, 2), jnp.eye(len(seen)))
        residual = jnp.where(seen, jnp.nan_to_num(frame) - own(emission.loc, 1), 0)
        density = dist.MultivariateNormal(0.0, covariance, validate_args=False).log_prob(residual)
        return density + (~seen).sum() * LOG_2PI / 2

    frames = quadratic.at_gaps(batch.values, batch.gaps)
    places = quadratic.at_gaps(np.moveaxis(np.indices(scores.shape[:2]), 0, -1), batch.gaps)
    marginals = jax.lax.cond(
        partial.any(),
        lambda: quadratic.map_blocks(jax.vmap(marginal), 256, frames, places).astype(scores.dtype),
        lambda: jnp.zeros((len(frames), *scores.shape[2:]), scores.dtype),
    )
    return quadratic.add_at_gaps(scores, batch.gaps, jnp.where(partial, marginals, 0))


def _masked_log_prob(emission: Distribution, values: Array) -> Array:
    """Zero for events with a NaN, which are first replaced so that gradients stay finite."""
    missing = jnp.isnan(values).any(tuple(range(-emission.event_dim, 0)), keepdims=True)
    filler = emission.support.feasible_like(jnp.zeros(emission.shape()))
    values = jnp.where(missing, jax.lax.stop_gradient(filler), values)
    scores = emission.log_prob(values.astype(int) if emission.is_discrete else values)
    return jnp.where(missing.reshape(missing.shape[: missing.ndim - emission.event_dim]), 0, scores)
