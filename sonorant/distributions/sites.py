"""The NumPyro distributions of a model's latent sites.

They live apart, and are imported on use, so that the conjugate drivers start without NumPyro.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from sonorant.data.batch import Batch
from sonorant.distributions.prior import AbstractPrior, map_leading
from sonorant.distributions.switching import SwitchingProcess
from sonorant.kernels.numerics import LOG_2PI


class Site(Distribution):
    """A prior as a NumPyro distribution over its points."""

    pytree_data_fields = ("prior",)

    def __init__(self, prior: AbstractPrior) -> None:
        self.prior = prior
        super().__init__(event_shape=prior.point_shape)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        keys = jax.random.split(key, sample_shape)
        return map_leading(self.prior.sample, keys, len(sample_shape))

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        return map_leading(self.prior.log_prob, value, value.ndim - self.event_dim)


class LatentPath(Distribution):
    """Every row's continuous state, with the regimes summed out. Padding is standard normal."""

    pytree_data_fields = ("process", "template")
    support = constraints.independent(constraints.real, 3)

    def __init__(self, process: SwitchingProcess, template: Batch) -> None:
        self.process, self.template = process, template
        super().__init__(
            event_shape=(*template.starts.shape, process.dynamics.size), validate_args=False
        )

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        def draw(key: PRNGKeyArray) -> Array:
            path_key, padding_key = jax.random.split(key)
            path = self.process.sample_path(path_key, self.template)
            return jnp.where(
                self.template.valid[..., None], path, jax.random.normal(padding_key, path.shape)
            )

        return map_leading(draw, jax.random.split(key, sample_shape), len(sample_shape))

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        def density(path: Array) -> Array:
            padding = jnp.where(self.template.valid[..., None], 0, path**2 + LOG_2PI).sum() / 2
            return self.process.path_log_prob(self.template, path).sum() - padding

        return map_leading(density, value, value.ndim - 3)
