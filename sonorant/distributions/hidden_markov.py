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
    """Sequences from a hidden Markov model, as a NumPyro distribution with the states summed out.

    A value has the shape (num_frames, ...), or given `lengths` (sequences, num_frames, ...), where
    the last axes are the emission's event shape. NaN is missing. Whole frames may be missing under
    any emission, and single features under independent ones, multivariate normals and mixtures of
    those.

    Args:
        initial: The first state's probabilities, of shape (states,) or (sequences, states).
        transition: Probabilities from row to column, of shape (states, states). There may be a
            leading frames axis, or sequences and frames axes, and matrix t leads into frame t.
        emission: Any NumPyro distribution with the batch shape (states,), (frames, states) or
            (sequences, frames, states), where a size of 1 stands for all frames or sequences. Use
            `to_event(1)` for vectors.
        num_frames: The frames in a value, padding included.
        lengths: The frames in each sequence, of shape (sequences,).
        log: Whether `initial` and `transition` are logarithms.

    Example:
        ```python
        import numpy as np
        import numpyro.distributions as dist

        from sonorant.distributions import HiddenMarkov

        transition = np.array([[0.9, 0.1], [0.1, 0.9]])
        emission = dist.Normal(np.array([0.0, 5.0]))
        chain = HiddenMarkov(np.full(2, 0.5), transition, emission, num_frames=4)
        states = chain.most_likely_states(np.array([0.2, -0.4, 5.3, 4.1]))
        assert states.tolist() == [0, 0, 1, 1]
        ```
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
        """The number of states."""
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
        """The log-likelihood of each sequence.

        Args:
            value: The observations, in this distribution's shape after any axes of samples.
            intermediates: Unused. NumPyro may pass it.

        Returns:
            A number, or given `lengths` the shape (sequences,), after those axes.
        """
        return map_leading(
            lambda one: self._apply(kernels.hmm_log_likelihood, one),
            value,
            value.ndim - len(self.shape()),
        )

    def log_predictive(self, value: Any) -> Float[Array, "*sequences frames"]:
        """The log density of each frame given the frames before it.

        Args:
            value: The observations, in this distribution's shape.

        Returns:
            Shape (frames,) or (sequences, frames), with zero on padding.
        """
        return self._apply(lambda **chain: kernels.hmm_filter(**chain).log_predictive, value)

    def marginals(self, value: Any) -> Float[Array, "*sequences frames states"]:
        """The probability of each state in each frame, given the whole sequence.

        Args:
            value: The observations, in this distribution's shape.

        Returns:
            Shape (frames, states) or (sequences, frames, states), with zero on padding.
        """
        return self._apply(lambda **chain: kernels.hmm_posterior(**chain).marginals, value)

    def most_likely_states(self, value: Any) -> Int[Array, "*sequences frames"]:
        """The Viterbi path.

        Args:
            value: The observations, in this distribution's shape.

        Returns:
            States of shape (frames,) or (sequences, frames), with -1 on padding.
        """
        return self._apply(kernels.hmm_viterbi, value)

    def sample_states(self, key: PRNGKeyArray, value: Any) -> Int[Array, "*sequences frames"]:
        """Draw a path from the posterior.

        Args:
            key: A JAX random key.
            value: The observations, in this distribution's shape.

        Returns:
            States of shape (frames,) or (sequences, frames), with -1 on padding.
        """
        return self._apply(lambda **chain: kernels.hmm_sample(key, **chain), value)

    def sample_with_states(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        """Simulate observations together with the path that made them.

        Args:
            key: A JAX random key.

        Returns:
            A value, and states of shape (frames,) or (sequences, frames) with -1 on padding.
        """
        path_key, value_key = jax.random.split(key)
        shape = (*self.batch_shape, self.event_shape[0])
        silent = jnp.zeros((*shape, self.num_states))
        states = kernels.hmm_sample(
            path_key, self.chain.log_initial, self.chain.log_transition, silent, self.lengths
        )
        return DistributionEmission(self.emission).draws(value_key, states), states

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        """Simulate observations.

        Args:
            key: A JAX random key.
            sample_shape: The leading axes of the draws.

        Returns:
            Values in this distribution's shape, after those axes.
        """
        keys = jax.random.split(key, sample_shape)
        return map_leading(lambda one: self.sample_with_states(one)[0], keys, len(sample_shape))
