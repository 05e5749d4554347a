"""Conjugate priors as NumPyro distributions, for the sample sites of a program.

The drivers read a site's prior and update it by statistics. NumPyro's own samplers can use the same
site, and move its prior's unconstrained coordinates.
"""

import abc
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution, constraints, transforms

from sonorant.distributions.blocks import AbstractBlock, ProbabilityBlock
from sonorant.distributions.prior import AbstractPrior, map_leading
from sonorant.distributions.probabilities import safe_exp, safe_log

# Marks a site that the drivers update together with the probabilities whose prior it sets.
SETTING: Any = {"setting": True}


class AbstractHierarchical(AbstractPrior):
    """A prior on probabilities that has settings of its own to learn."""

    @abc.abstractmethod
    def sample_settings(self) -> AbstractPrior:
        """Sample them as sites of a program, and return the prior given them."""


class AbstractConjugateSite(Distribution):
    """`given` is the `prior` given any settings, and is otherwise the same."""

    pytree_data_fields: tuple[str, ...] = ("prior", "given")

    def __init__(self, prior: AbstractPrior) -> None:
        self.prior = prior
        self.given = prior.sample_settings() if isinstance(prior, AbstractHierarchical) else prior
        super().__init__(event_shape=self.given.feature_shape, validate_args=False)

    @abc.abstractmethod
    def block(self, name: str) -> AbstractBlock: ...

    def value_of(self, features: Array) -> Array:
        return features

    def features_of(self, value: Array) -> Array:
        return value

    @cached_property
    def _coordinates(self) -> "_Coordinates":
        return _Coordinates(self)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        return self._coordinates

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        def draw(key: PRNGKeyArray) -> Array:
            return self.value_of(self.given.features(self.given.sample(key)))

        return map_leading(draw, jax.random.split(key, sample_shape), len(sample_shape))

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        def density(point: Array) -> Array:
            return self.given.log_prob(point) - self.given.log_jacobian(point)

        point = _FromCoordinates(self._coordinates).inv(value)
        return map_leading(density, point, value.ndim - self.event_dim)


class Probabilities(AbstractConjugateSite):
    """A NumPyro distribution over probabilities that have one of the conjugate priors.

    A value sums to one along its last axis. The drivers update such a site by expected counts.

    Args:
        prior: A `Dirichlet`, `Sticks` or `HDPRows`.
        axes: A name for each axis of the value. Those called "state" and "next_state" are
            renumbered with the states.
        jumps: Whether a fit reports each row of a square matrix given that the state changes.

    Example:
        ```py
        rows = Sticks.of(1.0, (20, 20))
        transition = numpyro.sample("transition", Probabilities(rows, ("state", "next_state")))
        ```
    """

    pytree_aux_fields = ("axes", "jumps")

    def __init__(self, prior: AbstractPrior, axes: tuple[str, ...], jumps: bool = False) -> None:
        self.axes, self.jumps = axes, jumps
        super().__init__(prior)

    def block(self, name: str) -> AbstractBlock:
        return ProbabilityBlock(self.prior, self.axes, name, self.jumps)

    def value_of(self, features: Array) -> Array:
        return safe_exp(features)

    def features_of(self, value: Array) -> Array:
        return safe_log(value)


class Regressions(AbstractConjugateSite):
    """Gaussian regressions. The value is the matrix t in each one's log density, z'tz.

    A fit reports their weights and noise, under the names that the block gives them.
    """

    pytree_data_fields = ("own_block",)

    def __init__(self, block: AbstractBlock) -> None:
        self.own_block = block
        super().__init__(block.prior)

    def block(self, name: str) -> AbstractBlock:
        """Under NumPyro's `scope`, the parameters take the site's prefix."""
        prefix = name[: name.rfind(".") + 1]
        return self.own_block.prefixed(prefix) if prefix else self.own_block


class _Coordinates(constraints.Constraint):
    """The values that a site's points give.

    A tiny probability loses its logit to rounding, so the last value keeps its point in `last`.
    """

    def __init__(self, site: AbstractConjugateSite) -> None:
        self.site = site
        self.last: tuple[Array, Array] | None = None

    @property
    def event_dim(self) -> int:
        return self.site.event_dim

    def __call__(self, value: Array) -> Array:
        return jnp.isfinite(value).all(tuple(range(-self.event_dim, 0)))

    def feasible_like(self, prototype: Array) -> Array:
        origin = _FromCoordinates(self)(jnp.zeros(self.site.given.point_shape))
        return jnp.broadcast_to(origin, prototype.shape)

    def tree_flatten(self) -> tuple:
        return (self.site,), (("site",), {"last": None})


@transforms.biject_to.register(_Coordinates)
class _FromCoordinates(transforms.Transform):
    def __init__(self, support: _Coordinates) -> None:
        self.support = support

    @property
    def domain(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self._prior.point_shape))

    @property
    def codomain(self) -> constraints.Constraint:
        return self.support

    @property
    def _prior(self) -> AbstractPrior:
        return self.support.site.given

    def __call__(self, point: Any) -> Array:
        features = map_leading(self._prior.features, point, point.ndim - self.domain.event_dim)
        value = self.support.site.value_of(features)
        self.support.last = value, point
        return value

    def _inverse(self, value: Any) -> Array:
        if self.support.last and self.support.last[0] is value:
            return self.support.last[1]
        features = self.support.site.features_of(jnp.asarray(value))
        return map_leading(self._prior.point_of, features, value.ndim - self.support.event_dim)

    def log_abs_det_jacobian(self, point: Any, value: Any, intermediates: Any = None) -> Array:
        return map_leading(self._prior.log_jacobian, point, point.ndim - self.domain.event_dim)

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[: len(shape) - self.domain.event_dim] + self._prior.feature_shape

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[: len(shape) - self.support.event_dim] + self._prior.point_shape

    def tree_flatten(self) -> tuple:
        return (self.support,), (("support",), {})


class Points(Distribution):
    """A prior over its own unconstrained coordinates, in which `nuts` and `guide` move."""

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
