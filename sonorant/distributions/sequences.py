"""A process as a NumPyro distribution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from sonorant.data.batch import Batch, Gaps, find_gaps
from sonorant.data.encoding import Encoding
from sonorant.distributions.prior import map_leading
from sonorant.distributions.process import AbstractProcess


def observed_batch(values: Any, lengths: Any, starts: Any = None) -> Batch:
    """The rows as a batch, with zeros on padding. NaN is missing."""
    rows, frames, features = values.shape
    starts = np.zeros((rows, frames), bool) if starts is None else starts
    if isinstance(values, jax.core.Tracer) or isinstance(lengths, jax.core.Tracer):
        # Where the gaps are is unknown until the program runs, so every frame gets a slot.
        values = jnp.where(Batch(values, lengths, starts).valid[..., None], values, 0)
        missing = jnp.isnan(values)
        partial = missing & ~missing.all(-1, keepdims=True)
        slots = frames if features > 1 else 0
        gaps = Gaps(
            np.broadcast_to(np.arange(slots), (rows, slots)),
            jnp.where(partial, jnp.arange(features)[None, None], -1)[:, :slots],
        )
        return Batch(values, lengths, starts, gaps)
    values, lengths = np.asarray(values), np.asarray(lengths)
    values = np.where(Batch(values, lengths, starts).valid[..., None], values, 0)
    return Batch(jnp.asarray(values), lengths, starts, find_gaps(values))


class Observations(Distribution):
    """A model's padded (sequences, frames, features) array, in the data's own units."""

    pytree_data_fields = ("process", "template", "encoding")
    support = constraints.independent(constraints.real, 2)

    def __init__(self, process: AbstractProcess, template: Batch, encoding: Encoding) -> None:
        self.process, self.template, self.encoding = process, template, encoding
        super().__init__(template.values.shape[:1], template.values.shape[1:], validate_args=False)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        def draw(key: PRNGKeyArray) -> Array:
            values = self.process.simulate(key, self.template)
            values = values * self.encoding.scale[None, None] + self.encoding.center[None, None]
            return jnp.where(self.template.valid[..., None], values, jnp.nan)

        return map_leading(draw, jax.random.split(key, sample_shape), len(sample_shape))

    def log_prob(self, value: Any, intermediates: None = None) -> Array:
        def density(value: Any) -> Array:
            # A NumPy value is standardised by NumPy, in float64, before JAX rounds it.
            standard = (value - self.encoding.center[None, None]) / self.encoding.scale[None, None]
            batch = observed_batch(standard, self.template.lengths, self.template.starts)
            counted = ~jnp.isnan(batch.values) & batch.valid[..., None]
            jacobian = jnp.where(counted, jnp.log(self.encoding.scale), 0).sum((1, 2))
            return self.process.log_prob(batch) - jacobian

        return map_leading(density, value, value.ndim - 3)
