"""The hidden Markov model as a distribution for anyone's own NumPyro program."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from sonorant import kernels
from sonorant.distributions.columns import observed_batch
from sonorant.distributions.families import DistributionEmission
from sonorant.distributions.markov import MarkovChain
from sonorant.distributions.prior import map_leading
from sonorant.distributions.probabilities import check_probabilities, safe_log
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
        logs = (jnp.asarray(initial), jnp.asarray(transition))
        self.chain = MarkovChain(*(logs if log else map(safe_log, logs)))
        shapes: list[tuple[int, ...]] = [(self.num_states,)]
        for rows in ((), (1,), np.shape(lengths)):
            shapes += [(*rows, frames, self.num_states) for frames in (1, num_frames)]
        if emission.batch_shape not in shapes:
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
        return self.chain.potentials(batch, DistributionEmission(self.emission).scores(batch))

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
        return DistributionEmission(self.emission).draws(value_key, states), states

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        keys = jax.random.split(key, sample_shape)
        return map_leading(lambda one: self.sample_with_states(one)[0], keys, len(sample_shape))
