"""A diagonal `Regression` whose outputs share one noise variance.

Features and statistics are those of one `Regression` per output, so that each output may be missing
from different frames.
"""

import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.distributions.gamma import log_gamma_draw
from sonorant.distributions.prior import AbstractConjugate
from sonorant.distributions.regression import Regression, regression_moments
from sonorant.kernels.numerics import LOG_2PI, cholesky, diagonal, invert_lower, matmul


class IsotropicRegression(AbstractConjugate):
    """A point lists every output's weights, and then the logarithm of 1 / the noise's deviation."""

    scatter: Float[Array, "*batch outputs size size"]
    degrees: Float[Array, " *batch"]
    num_outputs: ClassVar[int] = 1

    @classmethod
    def tying(cls, separate: Regression) -> Self:
        """The pooled prior, which expects the mean of the noises that `separate` expects."""
        return cls(separate.scatter, (separate.degrees - 2).sum(-1) + 2)

    def _solve(self) -> tuple[Array, Array, Array]:
        """Each design's inverse root, the mean weights, and each residual sum of squares."""
        inverse = invert_lower(cholesky(self.scatter))
        last = inverse[..., -1, -1]
        return inverse[..., :-1, :-1], -inverse[..., -1, :-1] / last[..., None], last**-2

    def _marginals(self) -> Regression:
        """What is believed of each output alone."""
        residuals = self._solve()[2]
        others = residuals.sum(-1, keepdims=True) - residuals
        degrees = jnp.broadcast_to(self.degrees[..., None], residuals.shape)
        return Regression(self.scatter.at[..., -1, -1].add(others), degrees, 1)

    def _pack(self, weights: Array, precision: Array) -> Array:
        flat = weights.reshape(*precision.shape, -1)
        return jnp.concatenate([flat, jnp.log(precision)[..., None] / 2], -1)

    def _unpack(self, point: Array) -> Array:
        """The point of each output's own `Regression`."""
        weights = point[..., :-1].reshape(*self.scatter.shape[:-2], -1)
        shared = jnp.broadcast_to(point[..., None, -1:], (*weights.shape[:-1], 1))
        return jnp.concatenate([weights, shared], -1)

    def _power(self) -> Array:
        """The exponent of 1 / deviation in the density of the weights and precision."""
        return self.degrees - 2 + self.point_shape[-1] - 1

    def _log_kernel(self, point: Array) -> Array:
        each = self._unpack(point)
        residual = jnp.concatenate([-each[..., :-1], jnp.ones_like(each[..., -1:])], -1)
        spread = (residual[..., :, None] * self.scatter * residual[..., None, :]).sum((-3, -2, -1))
        return (self._power() * point[..., -1] - jnp.exp(2 * point[..., -1]) * spread / 2).sum()

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return self.scatter.shape

    @property
    def point_shape(self) -> tuple[int, ...]:
        *batch, outputs, size, _ = self.scatter.shape
        return *batch, outputs * (size - 1) + 1

    def features(self, point: Array) -> Array:
        return Regression(self.scatter, self.degrees, 1).features(self._unpack(point))

    def point_of(self, features: Array) -> Array:
        weights, variances = regression_moments(features, 1)
        return self._pack(weights, 1 / variances[..., 0, 0, 0])

    def expected_features(self) -> Array:
        return self._marginals().expected_features()

    def update(self, statistics: Array) -> Self:
        scatter = self.scatter + (statistics + statistics.mT) / 2
        return type(self)(scatter, self.degrees + statistics[..., 0, 0].sum(-1))

    def log_normalizer(self) -> Array:
        """Less (degrees / 2) log 2π, the constant that the features carry."""
        roots, _, residuals = self._solve()
        half, volume = self.degrees / 2, (jnp.log(diagonal(roots)) + LOG_2PI / 2).sum((-2, -1))
        return gammaln(half) + volume - half * jnp.log(math.pi * residuals.sum(-1))

    def log_prob(self, point: Array) -> Array:
        jacobian = 2 * point[..., -1] + math.log(2)
        normalizer = self.log_normalizer() + self.degrees * LOG_2PI / 2
        return self._log_kernel(point) + (jacobian - normalizer).sum()

    def sample(self, key: PRNGKeyArray) -> Array:
        (roots, weights, residuals), (first, second) = self._solve(), jax.random.split(key)
        precision = 2 * jnp.exp(log_gamma_draw(first, self.degrees / 2)) / residuals.sum(-1)
        noise = jax.random.normal(second, weights.shape, weights.dtype)
        doubt = matmul(noise[..., None, :], roots)[..., 0, :] / jnp.sqrt(precision)[..., None, None]
        return self._pack(weights + doubt, precision)

    def mean(self) -> Array:
        _, weights, residuals = self._solve()
        return self._pack(weights, (self.degrees - 2) / residuals.sum(-1))

    def mode(self, statistics: Array) -> tuple[Array, Array]:
        posterior = self.update(statistics)
        _, weights, residuals = posterior._solve()
        point = self._pack(weights, posterior._power() / residuals.sum(-1))
        return point, self._log_kernel(point)
