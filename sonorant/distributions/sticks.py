"""Priors over probability vectors, as independent Beta fractions of a stick.

Points are the fractions' logits and features are log probabilities, so that tiny weights never
underflow. The fractions are independent in the posterior too, which suits NUTS and autoguides.
"""

import abc
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma, gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.distributions.gamma import log_gamma_draw
from sonorant.distributions.prior import AbstractConjugate
from sonorant.kernels.numerics import finite_or_zero

# The usual mode lies on the boundary, or is undefined, when a concentration is 1 or less. EM
# therefore keeps this many pseudo-counts, so that what was never seen stays possible.
_LEAST_PSEUDO_COUNT = 0.01


def _tails(counts: Float[Array, "*batch size"]) -> Float[Array, "*batch size-1"]:
    return jax.lax.cumsum(counts[..., 1:], counts.ndim - 1, reverse=True)


def pseudo_counts(concentration: Array, least: float = _LEAST_PSEUDO_COUNT) -> Array:
    return jnp.where(concentration > 0, jnp.maximum(concentration - 1, least), 0)


class AbstractSticks(AbstractConjugate):
    """Item k takes a Beta(a_k, b_k) share of what is left: none if a_k is 0, and all if b_k is."""

    least_pseudo_count: ClassVar[float] = _LEAST_PSEUDO_COUNT

    @abc.abstractmethod
    def betas(self) -> tuple[Float[Array, "*batch size-1"], Float[Array, "*batch size-1"]]: ...

    @property
    def _free(self) -> Array:
        a, b = self.betas()
        return (a > 0) & (b > 0)

    def _free_betas(self) -> tuple[Array, Array]:
        """Fractions that structure settles are left uniform, and have no effect."""
        a, b = self.betas()
        return jnp.where(self._free, a, 1), jnp.where(self._free, b, 1)

    def _log_weights(self, log_taken: Array, log_left: Array) -> Array:
        a, b = self.betas()
        log_taken = jnp.where(a > 0, jnp.where(b > 0, log_taken, 0), -jnp.inf)
        log_left = jnp.where(a > 0, jnp.where(b > 0, log_left, -jnp.inf), 0)
        zero = jnp.zeros((*a.shape[:-1], 1), log_taken.dtype)
        before = jnp.concatenate([zero, jnp.cumsum(log_left, -1)], -1)
        return before + jnp.concatenate([log_taken, zero], -1)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return *self.point_shape[:-1], self.point_shape[-1] + 1

    @property
    def point_shape(self) -> tuple[int, ...]:
        return self.betas()[0].shape

    def features(self, point: Array) -> Array:
        return self._log_weights(jax.nn.log_sigmoid(point), jax.nn.log_sigmoid(-point))

    def point_of(self, features: Array) -> Array:
        tails = jax.lax.cumlogsumexp(features[..., 1:], features.ndim - 1, reverse=True)
        return jnp.where(self._free, finite_or_zero(features[..., :-1]) - finite_or_zero(tails), 0)

    def log_jacobian(self, point: Array) -> Array:
        """Of the probabilities. A settled fraction keeps its uniform density in this term."""
        taken, left = jax.nn.log_sigmoid(point), jax.nn.log_sigmoid(-point)
        share = jnp.where(self._free, self.features(point)[..., :-1], taken)
        return (share + left).sum()

    def expected_features(self) -> Array:
        a, b = self._free_betas()
        taken, left, both = digamma(jnp.stack([a, b, a + b]))
        return self._log_weights(taken - both, left - both)

    def log_normalizer(self) -> Array:
        a, b = self._free_betas()
        taken, left, both = gammaln(jnp.stack([a, b, a + b]))
        return (taken + left - both).sum(-1)

    def log_prob(self, point: Array) -> Array:
        a, b = self._free_betas()
        terms = a * jax.nn.log_sigmoid(point) + b * jax.nn.log_sigmoid(-point)
        return terms.sum() - self.log_normalizer().sum()

    def log_kernel(self, point: Array) -> Array:
        """The unnormalised log density of the fractions that are free."""
        a, b = self._free_betas()
        terms = a * jax.nn.log_sigmoid(point) + b * jax.nn.log_sigmoid(-point)
        return jnp.where(self._free, terms, 0).sum()

    def sample(self, key: PRNGKeyArray) -> Array:
        taken, left = log_gamma_draw(key, jnp.stack(self._free_betas()))
        return taken - left

    def mean(self) -> Array:
        a, b = self._free_betas()
        return jnp.log(a / b)

    def mode(self, statistics: Array) -> tuple[Array, Array]:
        pseudo = jax.tree.map(lambda own: pseudo_counts(own, self.least_pseudo_count), self)
        point = pseudo.update(statistics).mean()
        return point, pseudo.log_kernel(point)


class Dirichlet(AbstractSticks):
    """The conjugate Dirichlet prior on probabilities, for a `Probabilities` site.

    It works with logarithms, so tiny concentrations do not underflow.

    Attributes:
        concentration: Pseudo-counts of shape (..., size), with one Dirichlet along the last axis.
            Zero forbids its item exactly.

    Example:
        ```python
        import jax.numpy as jnp

        from sonorant.distributions import Dirichlet

        posterior = Dirichlet(jnp.array([1.0, 1.0, 0.0])).update(jnp.array([6.0, 2.0, 0.0]))
        assert posterior.concentration.tolist() == [7, 3, 0]
        ```
    """

    concentration: Float[Array, "*batch size"]

    def betas(self) -> tuple[Array, Array]:
        return self.concentration[..., :-1], _tails(self.concentration)

    def update(self, statistics: Array) -> Self:
        """The posterior after some counts.

        Args:
            statistics: How often each item occurred, of shape (..., size).

        Returns:
            A prior of the same family.
        """
        return type(self)(jnp.where(self.concentration > 0, self.concentration + statistics, 0))


class StatedDirichlet(Dirichlet):
    """A user's own prior, whose mode is wanted as it is. If it is flat, that is the maximum of the
    likelihood.
    """

    least_pseudo_count: ClassVar[float] = 1e-5


class Sticks(AbstractSticks):
    """The truncated stick-breaking prior on probabilities, for a `Probabilities` site.

    Each item takes a Beta share of what the earlier ones left, and the last takes the rest.
    `Sticks.of` makes the usual prior.

    Attributes:
        taken: The first parameter of each Beta, of shape (..., size - 1).
        left: The second, likewise.

    Example:
        ```python
        import jax.numpy as jnp

        from sonorant.distributions import Sticks

        posterior = Sticks.of(1.0, (3,)).update(jnp.array([6.0, 2.0, 0.0]))
        assert posterior.taken.tolist() == [7, 3] and posterior.left.tolist() == [3, 1]
        ```
    """

    nonparametric: ClassVar[bool] = True
    ordered: ClassVar[bool] = True

    taken: Float[Array, "*batch size-1"]
    left: Float[Array, "*batch size-1"]

    @classmethod
    def of(cls, concentration: float | Array, shape: tuple[int, ...]) -> Self:
        """The prior whose shares are all Beta(1, `concentration`).

        Args:
            concentration: More spreads the mass over more items.
            shape: That of the probabilities, which sum to one along the last axis.

        Returns:
            The prior.
        """
        ones = jnp.ones((*shape[:-1], shape[-1] - 1))
        return cls(ones, concentration * ones)

    def without_diagonal(self) -> Self:
        """Square rows in which row j gives item j nothing, unless there is no other."""
        rows, fractions = np.indices(self.taken.shape)
        is_last = (rows == fractions + 1) & (rows == len(rows) - 1)
        return type(self)(self.taken * (rows != fractions), self.left * ~is_last)

    def betas(self) -> tuple[Array, Array]:
        return self.taken, self.left

    def update(self, statistics: Array) -> Self:
        """The posterior after some counts.

        Args:
            statistics: How often each item occurred, of shape (..., size).

        Returns:
            A prior of the same family.
        """
        taken = jnp.where(self.taken > 0, self.taken + statistics[..., :-1], 0)
        return type(self)(taken, jnp.where(self.left > 0, self.left + _tails(statistics), 0))
