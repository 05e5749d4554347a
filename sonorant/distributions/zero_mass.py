"""Positive measurements of which some are exactly zero, such as steps and rainfall."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution, constraints


class WithZeros(Distribution):
    """Zero with the probability `mass`, and otherwise `positive`."""

    pytree_data_fields = ("positive", "mass")
    support = constraints.nonnegative

    def __init__(self, positive: Distribution, mass: Array) -> None:
        self.positive, self.mass = positive, jnp.broadcast_to(mass, positive.batch_shape)
        super().__init__(positive.batch_shape, validate_args=False)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        zero_key, rest_key = jax.random.split(key)
        zero = jax.random.bernoulli(zero_key, jnp.broadcast_to(self.mass, self.shape(sample_shape)))
        return jnp.where(zero, 0, self.positive.sample(rest_key, sample_shape))

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        density = jnp.log1p(-self.mass) + self.positive.log_prob(jnp.where(value == 0, 1, value))
        return jnp.where(value == 0, jnp.log(self.mass), density)

    @property
    def mean(self) -> Array:
        return (1 - self.mass) * self.positive.mean
