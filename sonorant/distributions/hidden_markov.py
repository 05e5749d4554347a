"""The hidden Markov model as a distribution for anyone's own NumPyro program."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from sonorant import kernels
from sonorant.data.batch import Batch
from sonorant.distributions import quadratic
from sonorant.distributions.emissions import has_partial_frames
from sonorant.distributions.markov import MarkovChain
from sonorant.distributions.prior import map_leading
from sonorant.distributions.probabilities import check_probabilities, safe_log
from sonorant.distributions.sequences import observed_batch
from sonorant.kernels.numerics import LOG_2PI, logsumexp
from sonorant.kernels.ragged import check_lengths


class HiddenMarkov(Distribution):
    """Sequences from a hidden Markov model, with the states summed out.

    `initial` and `transition` are probabilities, or their logarithms if `log` is set, in any shape
    that `sonorant.kernels` takes. `emission` is any NumPyro distribution with one batch entry per
    state. A value is (num_frames, ...) or, given `lengths`, (sequences, num_frames, ...), in which
    case `log_prob` is per sequence. NaN is missing: whole frames for any emission, and single
    features for independent ones, multivariate normals and mixtures of those.
    """

    pytree_data_fields = ("chain", "emission", "lengths")

    def __init__(
        self,
        initial: ArrayLike,
        transition: ArrayLike,
        emission: Distribution,
        num_frames: int,
        lengths: Any = None,
        *,
        log: bool = False,
    ) -> None:
        for name, values in (("initial", initial), ("transition", transition)):
            if not isinstance(values, jax.core.Tracer):
                check_probabilities(name, np.exp(values) if log else values)
        self.chain = MarkovChain(*map(jnp.asarray if log else safe_log, (initial, transition)))
        if emission.batch_shape != self.chain.log_initial.shape[-1:]:
            raise ValueError(
                f"emission has batch shape {emission.batch_shape}, but needs one entry for each "
                f"of {self.chain.log_initial.shape[-1]} states; use to_event(1) for vectors"
            )
        self.emission = emission
        self.lengths = check_lengths((*np.shape(lengths), num_frames), lengths)
        super().__init__(
            np.shape(lengths), (num_frames, *emission.event_shape), validate_args=False
        )

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return constraints.independent(self.emission.support, 1)

    def _potentials(self, value: Any) -> dict[str, Any]:
        """The kernels' arguments for a value of this distribution's own shape."""
        if value.shape != self.shape():
            raise ValueError(f"expected a value of shape {self.shape()}, not {value.shape}")
        rows, frames = math.prod(self.batch_shape), self.event_shape[0]
        lengths = np.full(rows, frames) if self.lengths is None else self.lengths.reshape(rows)
        # NumPy keeps known data out of any trace, so that its gaps can be found now.
        value = value if isinstance(value, jax.core.Tracer) else np.asarray(value)
        batch = observed_batch(value.reshape(rows, frames, -1), lengths)
        # Padding is marked missing, because zero may lie outside the emission's support.
        values = jnp.where(batch.valid[..., None], batch.values, jnp.nan)
        scores = _scores(self.emission, batch._replace(values=values))
        return self.chain.potentials(batch, scores)

    def _apply(self, kernel: Any, value: Any) -> Any:
        result = kernel(**self._potentials(value))
        return result.reshape(self.batch_shape + result.shape[1:])

    def log_prob(self, value: Any, intermediates: None = None) -> Float[Array, " *sequences"]:
        return map_leading(
            lambda one: self._apply(kernels.hmm_log_likelihood, one),
            value,
            value.ndim - len(self.shape()),
        )

    def log_predictive(self, value: Any) -> Float[Array, "*sequences frames"]:
        """log p(frame | earlier frames)."""
        return self._apply(lambda **chain: kernels.hmm_filter(**chain).log_predictive, value)

    def marginals(self, value: Any) -> Float[Array, "*sequences frames states"]:
        return self._apply(lambda **chain: kernels.hmm_posterior(**chain).marginals, value)

    def most_likely_states(self, value: Any) -> Int[Array, "*sequences frames"]:
        return self._apply(kernels.hmm_viterbi, value)

    def sample_states(self, key: PRNGKeyArray, value: Any) -> Int[Array, "*sequences frames"]:
        """A path from the posterior given `value`."""
        return self._apply(lambda **chain: kernels.hmm_sample(key, **chain), value)

    def sample_with_states(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        """A value and the path that made it, which is -1 on padding."""
        path_key, value_key = jax.random.split(key)
        shape = (*self.batch_shape, self.event_shape[0])
        silent = jnp.zeros(shape + self.emission.batch_shape)
        states = kernels.hmm_sample(
            path_key, self.chain.log_initial, self.chain.log_transition, silent, self.lengths
        )
        candidates = self.emission.sample(value_key, shape)
        return candidates[*np.indices(shape), states], states

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        keys = jax.random.split(key, sample_shape)
        return map_leading(lambda one: self.sample_with_states(one)[0], keys, len(sample_shape))


def _scores(emission: Distribution, batch: Batch) -> Float[Array, "rows frames *states"]:
    """Each frame's log density under every batch entry of `emission`."""
    if isinstance(emission, dist.MixtureSameFamily):
        weights = jax.nn.log_softmax(emission.mixing_distribution.logits)
        return logsumexp(_scores(emission.component_distribution, batch) + weights[None, None])
    ones = (1,) * len(emission.batch_shape)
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

    def marginal(frame: Array) -> Array:
        seen = ~jnp.isnan(frame)
        kept = seen[:, None] & seen[None]
        covariance = jnp.where(kept, emission.covariance_matrix, jnp.eye(len(seen)))
        residual = jnp.where(seen, jnp.nan_to_num(frame) - emission.loc, 0)
        density = dist.MultivariateNormal(0.0, covariance, validate_args=False).log_prob(residual)
        return density + (~seen).sum() * LOG_2PI / 2

    frames = quadratic.at_gaps(batch.values, batch.gaps)
    marginals = jax.lax.cond(
        partial.any(),
        lambda: quadratic.map_blocks(jax.vmap(marginal), 256, frames).astype(scores.dtype),
        lambda: jnp.zeros((len(frames), *emission.batch_shape), scores.dtype),
    )
    return quadratic.add_at_gaps(scores, batch.gaps, jnp.where(partial, marginals, 0))


def _masked_log_prob(emission: Distribution, values: Array) -> Array:
    """Zero for events with a NaN, which are first replaced so that gradients stay finite."""
    missing = jnp.isnan(values).any(tuple(range(-emission.event_dim, 0)), keepdims=True)
    filler = emission.support.feasible_like(jnp.zeros(emission.shape()))
    values = jnp.where(missing, jax.lax.stop_gradient(filler), values)
    scores = emission.log_prob(values.astype(int) if emission.is_discrete else values)
    return jnp.where(missing.reshape(missing.shape[: missing.ndim - emission.event_dim]), 0, scores)
