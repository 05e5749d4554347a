"""The hidden Markov model as a distribution for anyone's own NumPyro program."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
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
    that `sonorant.kernels` takes. `emission` is any NumPyro distribution whose batch shape is
    (states,), (frames, states) or (sequences, frames, states), where 1 stands for all. A value is
    (num_frames, ...) or, given `lengths`, (sequences, num_frames, ...), in which case `log_prob` is
    per sequence. NaN is missing: whole frames for any emission, and single features for independent
    ones, multivariate normals and mixtures of those.
    """

    pytree_data_fields = ("chain", "probabilities", "emission", "lengths")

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
        self.probabilities = None if log else (jnp.asarray(initial), jnp.asarray(transition))
        rows = (1, *np.shape(lengths))
        leading = [(), *((*r, t) for r in [(), *zip(rows, strict=True)] for t in (1, num_frames))]
        if emission.batch_shape not in [(*first, self.num_states) for first in leading]:
            raise ValueError(
                f"emission has batch shape {emission.batch_shape}, but needs one entry for each "
                f"of {self.num_states} states, after any axes for the sequences and their "
                f"{num_frames} frames; use to_event(1) for vectors"
            )
        self.emission = emission
        self.lengths = check_lengths((*np.shape(lengths), num_frames), lengths)
        super().__init__(
            np.shape(lengths), (num_frames, *emission.event_shape), validate_args=False
        )

    @property
    def num_states(self) -> int:
        return self.chain.log_initial.shape[-1]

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
        return self.chain.potentials(batch, _scores(self.emission, _padding_as_missing(batch)))

    def scores(self, batch: Batch) -> Float[Array, "rows frames states"]:
        """Each frame's log density under each state, for a batch of the observed features."""
        if batch.gaps is not None and batch.values.shape[-1] > 1:
            # The batch's own list of gaps may be of other features.
            batch = observed_batch(batch.values, batch.lengths)
        else:
            batch = batch._replace(gaps=None)
        return _scores(self.emission, _padding_as_missing(batch))

    def supports(self, values: Array) -> Bool[Array, "rows frames"]:
        """Whether some state can give each frame."""
        return self.emission.support(jnp.expand_dims(values, 2)).any(-1)

    def emit(self, key: PRNGKeyArray, states: Array, known: Batch | None = None) -> Array:
        """A value from each frame's state, given any of its features that are `known`."""
        emission = self.emission.expand((*states.shape, self.num_states))
        drawn = self._given(emission.sample(key), known)
        return drawn[*np.indices(states.shape), states]

    def means(self, marginals: Array, known: Batch) -> Array | None:
        """The mean of `emit` over the states, if the emission has one."""
        try:
            means = jnp.broadcast_to(
                self.emission.mean, marginals.shape + self.emission.event_shape
            )
        except NotImplementedError:
            return None
        weights = marginals.reshape(marginals.shape + (1,) * self.emission.event_dim)
        return (weights * self._given(means, known)).sum(2)

    def _given(self, candidates: Array, known: Batch | None) -> Array:
        """Each state's value for each frame, moved to agree with the frame's known features."""
        emission = self.emission
        independent = not emission.event_shape or isinstance(emission, dist.Independent)
        if known is None or independent or not has_partial_frames(known):
            return candidates
        if not isinstance(emission, dist.MultivariateNormal):
            raise ValueError(
                f"{type(emission).__name__} emissions cannot fill partly missing frames"
            )
        values = jnp.asarray(known.values)[:, :, None]
        return quadratic.agreeing_with(candidates, emission.covariance_matrix, values)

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
        silent = jnp.zeros((*shape, self.num_states))
        states = kernels.hmm_sample(
            path_key, self.chain.log_initial, self.chain.log_transition, silent, self.lengths
        )
        return self.emit(value_key, states), states

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        keys = jax.random.split(key, sample_shape)
        return map_leading(lambda one: self.sample_with_states(one)[0], keys, len(sample_shape))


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
