"""A diagonal `Regression` for outputs that are always observed together.

Such outputs share the scatter of their inputs, so it is stored and factorised once and not once
per output. Features and statistics are (inputs + outputs, inputs + 1): the rows of the inputs
hold the terms in uu', and each output's row holds those in ou and then o².
"""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax.scipy.special import digamma, gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.distributions.prior import AbstractConjugate
from sonorant.distributions.regression import Regression
from sonorant.kernels.numerics import LOG_2PI, cholesky, diagonal, invert_lower, matmul


class Terms(NamedTuple):
    """The coefficients, or the sums, of uu', ou and o². One design may stand for all outputs."""

    design: Float[Any, "*batch #outputs inputs inputs"]
    cross: Float[Any, "*batch outputs inputs"]
    square: Float[Any, "*batch outputs"]

    @classmethod
    def of_separate(cls, features: Float[Array, "*batch outputs size size"]) -> "Terms":
        """From the features of one `Regression` per output."""
        cross = features[..., -1, :-1] + features[..., :-1, -1]
        return cls(features[..., :-1, :-1], cross, features[..., -1, -1])

    @classmethod
    def of_shared(cls, packed: Any) -> "Terms":
        inputs = packed.shape[-1] - 1
        outputs = packed[..., inputs:, :]
        return cls(packed[..., None, :inputs, :-1], outputs[..., :-1], outputs[..., -1])

    def packed(self) -> Any:
        """The inverse of `of_shared`, for NumPy or JAX arrays."""
        xp, design = self.cross.__array_namespace__(), self.design.sum(-3)
        inputs = xp.concat([design, xp.zeros_like(design[..., :1])], axis=-1)
        return xp.concat(
            [inputs, xp.concat([self.cross, self.square[..., None]], axis=-1)], axis=-2
        )


class DiagonalRegression(AbstractConjugate):
    """Its points are those of the equivalent batch of `Regression`s."""

    scatter: Float[Array, "*batch rows columns"]
    degrees: Float[Array, " *batch"]

    def separate(self) -> Regression:
        design, cross, square = Terms.of_shared(self.scatter)
        design = jnp.broadcast_to(design, (*cross.shape, cross.shape[-1]))
        scatter = jnp.block(
            [[design, cross[..., None]], [cross[..., None, :], square[..., None, None]]]
        )
        return Regression(scatter, jnp.broadcast_to(self.degrees[..., None], square.shape), 1)

    def _solve(self) -> tuple[Array, Array, Array]:
        """The inverse root of the design, the mean weights, and the residual sums of squares."""
        design, cross, square = Terms.of_shared(self.scatter)
        inverse_root = invert_lower(cholesky(design[..., 0, :, :]))
        whitened = matmul(cross, inverse_root.mT)
        return inverse_root, matmul(whitened, inverse_root), square - (whitened**2).sum(-1)

    def moments(self) -> tuple[Float[Array, "*batch outputs inputs"], Array]:
        """The mean weights and variances."""
        _, weights, residual = self._solve()
        return weights, residual / (self.degrees[..., None] - 2)

    def update(self, statistics: Array) -> Self:
        design, cross, square = Terms.of_shared(statistics)
        scatter = self.scatter + Terms((design + design.mT) / 2, cross, square).packed()
        return type(self)(scatter, self.degrees + statistics[..., 0, 0])

    def expected_features(self) -> Array:
        inverse_root, weights, residual = self._solve()
        half = self.degrees[..., None] / 2
        precision = 2 * half / residual
        cross = precision[..., None] * weights
        doubt = residual.shape[-1] * matmul(inverse_root.mT, inverse_root)
        constant = (digamma(half) - jnp.log(residual / 2) - LOG_2PI).sum(-1) / 2
        design = (-(matmul(weights.mT, cross) + doubt) / 2).at[..., 0, 0].add(constant)
        return Terms(design[..., None, :, :], cross, -precision / 2).packed()

    def log_normalizer(self) -> Array:
        inverse_root, _, residual = self._solve()
        half = self.degrees / 2
        each = gammaln(half) + (jnp.log(diagonal(inverse_root)) + LOG_2PI / 2).sum(-1)
        return residual.shape[-1] * each - half * jnp.log(math.pi * residual).sum(-1)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return self.scatter.shape

    @property
    def point_shape(self) -> tuple[int, ...]:
        *batch, rows, columns = self.scatter.shape
        return *batch, rows - columns + 1, columns

    def features(self, point: Array) -> Array:
        return Terms.of_separate(self.separate().features(point)).packed()

    def log_prob(self, point: Array) -> Array:
        return self.separate().log_prob(point)

    def sample(self, key: PRNGKeyArray) -> Array:
        return self.separate().sample(key)

    def mean(self) -> Array:
        return self.separate().mean()
