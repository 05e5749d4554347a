"""What the drivers need of a prior over one block of parameters.

A *point* is a value of the block in unconstrained coordinates. Its *features* t are the terms in
which a chain's log potentials are affine, and *statistics* S are their coefficients: data
multiplies the prior by exp⟨t, S⟩.
"""

import abc
from collections.abc import Callable
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.kernels.numerics import weighted


class AbstractPosterior(eqx.Module):
    """A belief about one block."""

    @abc.abstractmethod
    def expected_features(self) -> Array:
        """The mean of the features, which for probabilities are their logarithms."""

    @abc.abstractmethod
    def mean(self) -> Array:
        """The point at the mean of the parameters as users know them."""

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray) -> Array:
        """Draw a point."""


class AbstractPrior(eqx.Module):
    """A prior that statistics can update."""

    # Of a prior on probabilities: whether it leaves outcomes unused, so that their number is only
    # a limit, and whether it prefers those with low numbers.
    nonparametric: ClassVar[bool] = False
    ordered: ClassVar[bool] = False
    has_mode: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def point_shape(self) -> tuple[int, ...]:
        """The shape of a point, which is a value in unconstrained coordinates."""

    @property
    @abc.abstractmethod
    def feature_shape(self) -> tuple[int, ...]:
        """The shape of the features, and of their statistics."""

    @abc.abstractmethod
    def features(self, point: Array) -> Array:
        """The terms at this point in which the log-likelihood is affine."""

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray) -> Array:
        """Draw a point."""

    @abc.abstractmethod
    def log_prob(self, point: Array) -> Float[Array, ""]:
        """The log density of a point, in its own coordinates."""

    @abc.abstractmethod
    def update(self, statistics: Array) -> AbstractPosterior:
        """The posterior, given the coefficients of the features in the log-likelihood."""

    @abc.abstractmethod
    def log_evidence(self, statistics: Array) -> Float[Array, " *independent"]:
        """log ∫ prior · exp⟨t, S⟩, for each of the block's independent parts."""

    def no_statistics(self) -> Array:
        """Those of no data."""
        return jnp.zeros(self.feature_shape)

    def mode(self, statistics: Array) -> tuple[Array, Float[Array, ""]]:
        """The point that maximises ⟨t, S⟩ plus a log prior, and that log prior."""
        raise NotImplementedError(f"{type(self).__name__} has no mode")

    def resample(self, key: PRNGKeyArray, statistics: Array, point: Array) -> Array:
        """A Gibbs step from `point`."""
        return self.update(statistics).sample(key)

    def given_settings(self, point: Array) -> "AbstractPrior":
        """The prior with any settings that it learns held as they are at `point`."""
        return self

    def mean_field(self, statistics: Array) -> tuple[Array, Float[Array, ""]]:
        """The posterior's expected features, and its KL divergence from the prior."""
        features = self.update(statistics).expected_features()
        fit = weighted(jnp.where(jnp.isneginf(features), 0, statistics), features).sum()
        return features, fit - self.log_evidence(statistics).sum()

    def point_of(self, features: Array) -> Array:
        """The inverse of `features`."""
        raise NotImplementedError(f"{type(self).__name__} has settings that its features lack")

    def log_jacobian(self, point: Array) -> Float[Array, ""]:
        """Of the map from a point to the value of its site, for a density over those values."""
        return jnp.zeros(())


class AbstractConjugate(AbstractPrior, AbstractPosterior):
    """A prior whose posterior is of its own family."""

    @abc.abstractmethod
    def update(self, statistics: Array) -> Self:
        """The prior of the same family with the statistics added."""

    @abc.abstractmethod
    def log_normalizer(self) -> Float[Array, " *independent"]:
        """The log of the normalising constant, for each of the block's independent parts."""

    def log_evidence(self, statistics: Array) -> Float[Array, " *independent"]:
        return self.update(statistics).log_normalizer() - self.log_normalizer()


class Fixed(AbstractPrior, AbstractPosterior):
    """A frozen block: all its mass is at the given features."""

    value: Array

    @property
    def point_shape(self) -> tuple[int, ...]:
        return (0,)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return self.value.shape

    def point_of(self, features: Array) -> Array:
        return jnp.zeros(0)

    def features(self, point: Array) -> Array:
        return self.value

    def expected_features(self) -> Array:
        return self.value

    def mean(self) -> Array:
        return jnp.zeros(0)

    def sample(self, key: PRNGKeyArray) -> Array:
        return self.mean()

    def log_prob(self, point: Array) -> Array:
        return jnp.zeros(())

    def update(self, statistics: Array) -> Self:
        return self

    def log_evidence(self, statistics: Array) -> Array:
        return weighted(statistics, self.value)

    def mode(self, statistics: Array) -> tuple[Array, Array]:
        return self.mean(), jnp.zeros(())

    def mean_field(self, statistics: Array) -> tuple[Array, Array]:
        return self.value, jnp.zeros(())


def map_leading(function: Callable[[Array], Array], values: Array, count: int) -> Array:
    """Map over the first `count` axes."""
    for _ in range(count):
        function = jax.vmap(function)
    return function(values)
