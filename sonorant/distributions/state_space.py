"""The linear Gaussian state-space model as a distribution for anyone's own NumPyro program."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from sonorant import kernels
from sonorant.data.batch import Batch
from sonorant.distributions.columns import of_columns, with_columns
from sonorant.distributions.emissions import noise_of
from sonorant.distributions.prior import map_leading
from sonorant.distributions.process import (
    AbstractProcess,
    Assignment,
    StatePosterior,
    blank,
    one_state,
)
from sonorant.distributions.quadratic import agreeing_with
from sonorant.kernels.kalman.linear_gaussian import KalmanSmoothed, LinearGaussian, check_system
from sonorant.kernels.kalman.square_root import covariance_root
from sonorant.kernels.numerics import einsum
from sonorant.kernels.ragged import check_lengths


def _applied(matrices: Any, vectors: Array) -> Array:
    return einsum("...ij,...j->...i", jnp.asarray(matrices), vectors)


class LinearStateSpace(Distribution):
    """Observations of a linear Gaussian system, as a NumPyro distribution with the states
    integrated out.

    A value has the shape (num_frames, observed), or given `lengths`
    (sequences, num_frames, observed). NaN is missing.

    Args:
        system: The parameters, as a `sonorant.kernels.LinearGaussian`.
        num_frames: The frames in a value, padding included.
        lengths: The frames in each sequence, of shape (sequences,).

    Example:
        ```py
        def local_level(data):
            step = numpyro.sample("step", dist.HalfNormal(50))
            noise = numpyro.sample("noise", dist.HalfNormal(200))
            one = jnp.eye(1)
            steps, errors = step**2 * one, noise**2 * one
            system = LinearGaussian(jnp.zeros(1), 1e7 * one, one, steps, one, errors)
            chain = LinearStateSpace(system, data.num_frames, data.lengths)
            numpyro.sample("flow", chain, obs=data.values)


        fit = sonorant.fit(local_level, "nile.csv", "nuts")
        ```
    """

    pytree_data_fields = ("system", "lengths")
    support = constraints.independent(constraints.real, 2)

    def __init__(self, system: LinearGaussian, num_frames: int, lengths: Any = None) -> None:
        event_shape = num_frames, np.shape(system.emission_cov)[-1]
        check_system(system, np.shape(lengths) + event_shape)
        self.system = system
        self.lengths = check_lengths((*np.shape(lengths), num_frames), lengths)
        super().__init__(np.shape(lengths), event_shape, validate_args=False)

    def log_prob(self, value: Any, intermediates: None = None) -> Float[Array, " *sequences"]:
        """The log-likelihood of each sequence.

        Args:
            value: The observations, in this distribution's shape after any axes of samples.
            intermediates: Unused. NumPyro may pass it.

        Returns:
            A number, or given `lengths` the shape (sequences,), after those axes.
        """

        def density(one: Any) -> Array:
            return kernels.kalman_log_likelihood(self.system, one, self.lengths)

        return map_leading(density, value, value.ndim - len(self.shape()))

    def log_predictive(self, value: Any) -> Float[Array, "*sequences frames"]:
        """The log density of each frame given the frames before it.

        Args:
            value: The observations, in this distribution's shape.

        Returns:
            Shape (frames,) or (sequences, frames), with zero on padding.
        """
        return kernels.kalman_filter(self.system, value, self.lengths).log_predictive

    def smooth(self, value: Any) -> KalmanSmoothed:
        """The posterior of the states, given the whole sequence.

        Args:
            value: The observations, in this distribution's shape.

        Returns:
            The result of `sonorant.kernels.kalman_smoother`.
        """
        return kernels.kalman_smoother(self.system, value, self.lengths)

    def sample_states(
        self, key: PRNGKeyArray, value: Any
    ) -> Float[Array, "*sequences frames state"]:
        """Draw a path from the posterior.

        Args:
            key: A JAX random key.
            value: The observations, in this distribution's shape.

        Returns:
            States of shape (frames, state) or (sequences, frames, state), with zero on padding.
        """
        return kernels.kalman_sample(key, self.system, value, self.lengths)

    def sample_with_states(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        """Simulate observations together with the path that made them.

        Args:
            key: A JAX random key.

        Returns:
            A value, and states of shape (frames, state) or (sequences, frames, state).
        """
        path_key, noise_key = jax.random.split(key)
        states = self.sample_states(path_key, np.full(self.shape(), np.nan, np.float32))
        return self.emit(noise_key, states), states

    def emit(self, key: PRNGKeyArray | None, states: Array, known: Array | None = None) -> Array:
        """Observations of the `states`, or with no key their means, given any that are `known`."""
        noise, system = noise_of(key, self.shape(), states.dtype), self.system
        values = _applied(system.emission, states)
        values += _applied(covariance_root(jnp.asarray(system.emission_cov)), noise)
        values += 0 if system.emission_bias is None else system.emission_bias
        if known is None or known.shape[-1] == 1:
            return values
        return agreeing_with(values, jnp.asarray(system.emission_cov), known)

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


class StateSpaceProcess(AbstractProcess):
    """A `LinearStateSpace` of some `columns`, as the drivers need it."""

    system: LinearGaussian
    columns: tuple[int, ...] = eqx.field(static=True)

    @property
    def state_dim(self) -> int:
        return np.shape(self.system.dynamics)[-1]

    def _over(self, batch: Batch) -> tuple[LinearStateSpace, Array]:
        chain = LinearStateSpace(self.system, batch.starts.shape[1], jnp.asarray(batch.lengths))
        return chain, jnp.asarray(of_columns(batch, self.columns).values)

    def _filled(self, batch: Batch, estimates: Array) -> Array:
        whole = with_columns(batch.values, self.columns, estimates)
        return jnp.where(jnp.isnan(batch.values), whole, batch.values)

    def log_prob(self, batch: Batch) -> Array:
        chain, values = self._over(batch)
        return chain.log_prob(values)

    def bound(self, batch: Batch, memory: None) -> tuple[Array, None]:
        return self.log_prob(batch).sum(), None

    def draw(self, key: PRNGKeyArray, batch: Batch, memory: None) -> tuple[Assignment, Array]:
        """No site is conjugate, so none needs the state's path."""
        return Assignment(self.decode(batch).states), self.log_prob(batch).sum()

    def score(self, batch: Batch, assignment: Assignment) -> Array:
        return jnp.zeros(())

    def log_predictive(self, batch: Batch) -> Array:
        chain, values = self._over(batch)
        return chain.log_predictive(values)

    def decode(self, batch: Batch, memory: None = None) -> StatePosterior:
        return one_state(batch)

    def latent(self, batch: Batch) -> dict[str, Array]:
        chain, values = self._over(batch)
        posterior = chain.smooth(values)
        return {"latent": posterior.means, "covariances": posterior.covariances}

    def complete(self, key: PRNGKeyArray, batch: Batch) -> Array:
        (path_key, value_key), (chain, values) = jax.random.split(key), self._over(batch)
        states = chain.sample_states(path_key, values)
        return self._filled(batch, chain.emit(value_key, states, values))

    def expected(self, batch: Batch) -> Array:
        chain, values = self._over(batch)
        return self._filled(batch, chain.emit(None, chain.smooth(values).means, values))

    def simulate(self, key: PRNGKeyArray, batch: Batch) -> Array:
        return self._filled(blank(batch), self._over(batch)[0].sample(key))
