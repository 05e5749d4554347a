"""The argument of a program, and the distribution through which it observes a process."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from sonorant.data.batch import Batch
from sonorant.data.encoding import Encoding
from sonorant.distributions.columns import observed_batch
from sonorant.distributions.prior import map_leading


class ProgramError(ValueError):
    """A program that the drivers cannot serve."""


class ProgramData(eqx.Module):
    """The argument of a program: the sequences, padded to one length.

    A program reads `values`, `lengths`, `num_frames`, `num_features`, `inputs`, `groups` and
    `num_groups`.

    Attributes:
        batch: The frames as the drivers hold them.
        encoding: The map from the data's units to those of the batch.
        num_groups: How many groups the training data has. Without groups, each sequence is its own.
    """

    batch: Batch
    encoding: Encoding
    num_groups: int = eqx.field(static=True, default=1)

    @property
    def units(self) -> tuple[Float[np.ndarray, "1 1 features"], Float[np.ndarray, "1 1 features"]]:
        """The centre and scale that lead from the batch to `values`."""
        if self.encoding.codebook is not None:
            return np.zeros((1, 1, 1)), np.ones((1, 1, 1))
        return self.encoding.center[None, None], self.encoding.scale[None, None]

    @property
    def values(self) -> Float[Array, "sequences frames features"]:
        """The frames in the data's own units, of shape (sequences, frames, features).

        NaN is missing or padding.
        """
        center, scale = self.units
        values = self.batch.values * scale + center
        # Known data stays in NumPy, so that it keeps its precision and its gaps can be found.
        where: Any = np.where if isinstance(values, np.ndarray) else jnp.where
        return where(self.batch.valid[..., None], values, np.nan)

    @property
    def lengths(self) -> Int[Array, " sequences"]:
        """The frames in each sequence, of shape (sequences,)."""
        return jnp.asarray(self.batch.lengths)

    @property
    def inputs(self) -> Float[Array, "sequences frames inputs"]:
        """The covariates, of shape (sequences, frames, inputs), with zeros as padding."""
        inputs = self.batch.inputs
        return jnp.asarray(self.batch.values[..., :0] if inputs is None else inputs)

    @property
    def groups(self) -> Int[Array, " sequences"]:
        """Each sequence's group, numbered as in the training data, of shape (sequences,)."""
        groups = self.batch.groups
        return jnp.zeros_like(self.lengths) if groups is None else jnp.asarray(groups)

    @property
    def num_frames(self) -> int:
        """The length to which the sequences are padded."""
        return self.batch.values.shape[1]

    @property
    def num_features(self) -> int:
        """The features in each frame."""
        return self.batch.values.shape[2]


class Sequences(Distribution):
    """The NumPyro distribution through which a program built from parts observes all its data.

    A value has the shape of `data.values`. `log_prob` is in the data's own units, for each
    sequence, or for each group if the process has a vector for each.

    Args:
        process: The latent variables and what they emit, such as a `HiddenChain`.
        data: The program's argument.

    Example:
        ```py
        def bursts(data):
            chain = DirichletTransitions().sample(2, Durations(max_duration=12))
            with numpyro.plate("state", 2):
                rates = numpyro.sample("rates", dist.Gamma(2, 0.2))
            process = HiddenChain(chain, dist.Poisson(rates))
            numpyro.sample("counts", Sequences(process, data), obs=data.values)
        ```
    """

    pytree_data_fields = ("process", "data")
    support = constraints.independent(constraints.real, 2)

    def __init__(self, process: Any, data: ProgramData) -> None:
        self.process, self.data = process, data
        shape = data.batch.values.shape
        super().__init__(shape[:1], shape[1:], validate_args=False)

    @property
    def template(self) -> Batch:
        return self.data.batch._replace(values=jnp.asarray(self.data.batch.values))

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        def draw(key: PRNGKeyArray) -> Array:
            drawn = self.template._replace(values=self.process.simulate(key, self.template))
            return ProgramData(drawn, self.data.encoding).values

        return map_leading(draw, jax.random.split(key, sample_shape), len(sample_shape))

    def log_prob(self, value: Any, intermediates: None = None) -> Array:
        (center, scale), template = self.data.units, self.data.batch

        def density(value: Any) -> Array:
            # A NumPy value is standardised by NumPy, in float64, before JAX rounds it.
            batch = observed_batch((value - center) / scale, template.lengths, template.starts)
            counted = ~jnp.isnan(batch.values) & batch.valid[..., None]
            jacobian = jnp.where(counted, jnp.log(scale), 0).sum((1, 2))
            return self.process.log_prob(batch._replace(inputs=template.inputs)) - jacobian

        return map_leading(density, value, value.ndim - 3)
