"""The conjugate prior of a Gaussian regression, o ~ N(B u, Σ), whose first input is 1.

With z = (u, o), the log density is z'tz for one symmetric matrix t, the features. The statistics
are Σ zz', whose first entry is the count. A plain Gaussian is the case u = (1), and a diagonal
covariance is a batch of regressions with one output each.

A point lists B, then the logarithms of the diagonal of a lower triangle R with Σ⁻¹ = R'R, then
R's other entries, each divided by the diagonal of its row.
"""

import math
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma, gammaln
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from sonorant.distributions.gamma import log_gamma_draw
from sonorant.distributions.prior import AbstractConjugate
from sonorant.kernels.numerics import LOG_2PI, cholesky, diagonal, invert_lower, matmul


def _quadratic(whitener: Array, log_root_determinant: Array, num_outputs: int | Array) -> Array:
    corner = np.zeros(whitener.shape[-1:] * 2, bool)
    corner[0, 0] = True
    constant = (log_root_determinant - num_outputs * LOG_2PI / 2)[..., None, None]
    return jnp.where(corner, constant, 0) - matmul(whitener.mT, whitener) / 2


def _whitener(weights: Array, root: Array) -> Array:
    """The map from z to the standardised residual, for a precision of root' root."""
    return jnp.concatenate([-matmul(root, weights), root], -1)


def regression_features(
    weights: Float[Array, "*batch outputs inputs"],
    covariance: Float[Array, "*batch outputs outputs"],
) -> Float[Array, "*batch size size"]:
    root = invert_lower(cholesky(covariance))
    return _quadratic(_whitener(weights, root), jnp.log(diagonal(root)).sum(-1), root.shape[-1])


def regression_moments(
    features: Float[Array, "*batch size size"], num_outputs: int
) -> tuple[Float[Array, "*batch outputs inputs"], Float[Array, "*batch outputs outputs"]]:
    """The weights and covariance that have these features."""
    inverse_root = invert_lower(cholesky(-2 * features[..., -num_outputs:, -num_outputs:]))
    covariance = matmul(inverse_root.mT, inverse_root)
    return matmul(covariance, 2 * features[..., -num_outputs:, :-num_outputs]), covariance


class Regression(AbstractConjugate):
    """The conjugate matrix-normal inverse-Wishart prior of a Gaussian regression.

    The regression is outputs ~ N(B inputs, Σ), and its first input is the constant 1, so a plain
    Gaussian is the case with no other. The prior is kept as pseudo-observations of z =
    (inputs, outputs). `Regression.of` makes one from its moments.

    Attributes:
        scatter: The sum of their outer products, of shape (..., size, size), where size counts the
            inputs and the outputs.
        degrees: The inverse Wishart's degrees of freedom, with the shape of the leading axes.
        num_outputs: How many of the last entries of z are outputs.

    Example:
        ```py
        prior = Regression.of(np.zeros((1, 2)), input_precision=np.ones(2), noise=np.ones(1))
        z = np.column_stack([np.ones(len(x)), x, y])
        posterior = prior.update(z.T @ z)
        ```
    """

    scatter: Float[Array, "*batch size size"]
    degrees: Float[Array, " *batch"]
    num_outputs: int = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        mean: Float[Array | np.ndarray, "*batch outputs inputs"],
        input_precision: Float[Array | np.ndarray, "*#batch inputs"],
        noise: Float[Array | np.ndarray, "*#batch outputs"],
        noise_strength: float = 1.0,
    ) -> Self:
        """The prior with given moments.

        Args:
            mean: The mean of B, of shape (..., outputs, inputs).
            input_precision: Column j of B has the covariance Σ divided by entry j of this, of shape
                (..., inputs).
            noise: The mean of Σ is diagonal with these variances, of shape (..., outputs).
            noise_strength: As how many frames that belief about Σ counts.

        Returns:
            The prior.
        """
        *batch, outputs, inputs = mean.shape
        size = inputs + outputs
        basis = jnp.broadcast_to(jnp.eye(size), (*batch, size, size))
        basis = basis.at[..., inputs:, :inputs].set(mean)
        parts = ((input_precision, inputs), (noise_strength * noise, outputs))
        weights = jnp.concatenate([jnp.broadcast_to(part, (*batch, n)) for part, n in parts], -1)
        scatter = matmul(basis * weights[..., None, :], basis.mT)
        return cls(scatter, jnp.full(batch, outputs + 1.0 + noise_strength), outputs)

    @property
    def _num_inputs(self) -> int:
        return self.scatter.shape[-1] - self.num_outputs

    @property
    def _dimension(self) -> Any:
        """How many outputs have a density."""
        return self.num_outputs

    def _over_outputs(self, terms: Float[Array, "*batch outputs"]) -> Float[Array, " *batch"]:
        """The sum over those outputs."""
        return terms.sum(-1)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return self.scatter.shape

    @property
    def point_shape(self) -> tuple[int, ...]:
        outputs = self.num_outputs
        return *self.degrees.shape, outputs * self._num_inputs + outputs * (outputs + 1) // 2

    def _per_output(self, values: Array) -> Array:
        """Degrees of freedom of the χ² variables in Bartlett's decomposition."""
        offsets = np.arange(1, self.num_outputs + 1).reshape((1,) * values.ndim + (-1,))
        return (values - self._dimension)[..., None] + offsets

    def _unpack(self, point: Array) -> tuple[Array, Array]:
        outputs, inputs = self.num_outputs, self._num_inputs
        weights, log_diagonal, lower = jnp.split(
            point, [outputs * inputs, outputs * (inputs + 1)], -1
        )
        unit = jnp.broadcast_to(
            jnp.eye(outputs, dtype=point.dtype), (*point.shape[:-1], outputs, outputs)
        )
        root = (
            unit.at[..., *np.tril_indices(outputs, -1)].set(lower)
            * jnp.exp(log_diagonal)[..., None]
        )
        return _whitener(weights.reshape(*point.shape[:-1], outputs, inputs), root), log_diagonal

    def _pack(self, whitener: Array) -> Array:
        shifted, root = jnp.split(whitener, [self._num_inputs], -1)
        weights = -matmul(invert_lower(root), shifted).reshape(*root.shape[:-2], -1)
        lower = (root / diagonal(root)[..., None])[..., *np.tril_indices(self.num_outputs, -1)]
        return jnp.concatenate([weights, jnp.log(diagonal(root)), lower], -1)

    def _inverse_root(self) -> Array:
        return invert_lower(cholesky(self.scatter))

    def _point(self, divisor: Array) -> Array:
        """The mean of B, with Σ equal to the residual scatter over `divisor`."""
        residual = self._inverse_root()[..., self._num_inputs :, :]
        return self._pack(jnp.sqrt(divisor)[..., None, None] * residual)

    def _log_kernel(self, point: Array) -> Array:
        """The unnormalised log density of B and Σ⁻¹."""
        whitener, log_diagonal = self._unpack(point)
        power = self.degrees - self._dimension - 1 + self._num_inputs
        spread = (matmul(whitener, self.scatter) * whitener).sum(-1)
        return self._over_outputs(power[..., None] * log_diagonal - spread / 2).sum()

    def features(self, point: Array) -> Array:
        whitener, log_diagonal = self._unpack(point)
        return _quadratic(whitener, self._over_outputs(log_diagonal), self._dimension)

    def point_of(self, features: Array) -> Array:
        weights, covariance = regression_moments(features, self.num_outputs)
        return self._pack(_whitener(weights, invert_lower(cholesky(covariance))))

    def expected_features(self) -> Array:
        outputs, inputs = self._dimension, self._num_inputs
        by_input, by_output = jnp.split(self._inverse_root(), [inputs], -2)
        logs = jnp.log(diagonal(by_output[..., inputs:]))
        logs += (digamma(self._per_output(self.degrees) / 2) + math.log(2)) / 2
        weights = jnp.full_like(self.degrees, outputs), self.degrees
        pairs = zip(weights, (by_input, by_output), strict=True)
        scaled = [jnp.sqrt(weight)[..., None, None] * rows for weight, rows in pairs]
        return _quadratic(jnp.concatenate(scaled, -2), self._over_outputs(logs), outputs)

    def update(self, statistics: Array) -> Self:
        """The posterior after some frames.

        Args:
            statistics: The sum of the outer products of their z, of shape (..., size, size). Its
                first entry is their number.

        Returns:
            A prior of the same family.
        """
        scatter = self.scatter + (statistics + statistics.mT) / 2
        return replace(self, scatter=scatter, degrees=self.degrees + statistics[..., 0, 0])

    def log_normalizer(self) -> Array:
        # Less (degrees · outputs / 2) log 2π, the constant that the features carry.
        outputs, inputs = self._dimension, self._num_inputs
        logs = jnp.log(diagonal(cholesky(self.scatter)))
        return (
            self._over_outputs(gammaln(self._per_output(self.degrees) / 2))
            + outputs * ((outputs - 1) / 4 - self.degrees / 2) * math.log(math.pi)
            + outputs * (inputs * LOG_2PI / 2 - logs[..., :inputs].sum(-1))
            - self.degrees * self._over_outputs(logs[..., inputs:])
        )

    def log_prob(self, point: Array) -> Array:
        outputs = self.num_outputs
        log_diagonal = self._unpack(point)[1].reshape(-1, outputs)
        jacobian = (2 * np.arange(1, outputs + 1)[None] * log_diagonal + math.log(2)).sum()
        normalizer = (self.log_normalizer() + self.degrees * outputs * LOG_2PI / 2).sum()
        return self._log_kernel(point) + jacobian - normalizer

    def sample(self, key: PRNGKeyArray) -> Array:
        outputs, inputs = self.num_outputs, self._num_inputs
        normal_key, chi_key = jax.random.split(key)
        chi = jnp.exp(
            (log_gamma_draw(chi_key, self._per_output(self.degrees) / 2) + math.log(2)) / 2
        )
        noise = jax.random.normal(normal_key, (*chi.shape, inputs + outputs), chi.dtype)
        on_diagonal = np.eye(outputs, inputs + outputs, inputs, bool)
        bartlett = jnp.where(on_diagonal, chi[..., None], jnp.tril(noise, inputs))
        return self._pack(matmul(bartlett, self._inverse_root()))

    def mean(self) -> Array:
        return self._point(self.degrees - self._dimension - 1)

    def mode(self, statistics: Array) -> tuple[Array, Array]:
        posterior = self.update(statistics)
        point = posterior._point(posterior.degrees - self._dimension - 1 + self._num_inputs)
        return point, self._log_kernel(point)


class WithSpareOutputs(Regression):
    """A `Regression` of its `real` outputs, which come first, for the drivers that climb.

    The others must be zero in all data. They are then independent of the rest, and have no density.
    """

    real: Bool[Array, "*batch outputs"]

    @staticmethod
    def within(prior: Regression, real: Bool[Array, "*#batch outputs"]) -> "WithSpareOutputs":
        """The marginal of a prior that treats every output as real."""
        real = jnp.broadcast_to(real, (*prior.degrees.shape, prior.num_outputs))
        degrees = prior.degrees - (~real).sum(-1)
        return WithSpareOutputs(prior.scatter, degrees, prior.num_outputs, real)

    @property
    def _dimension(self) -> Array:
        return self.real.sum(-1, dtype=self.degrees.dtype)

    def _over_outputs(self, terms: Array) -> Array:
        return jnp.where(self.real, terms, 0).sum(-1)
