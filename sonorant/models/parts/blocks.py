"""The two kinds of parameter block: probability vectors and Gaussian regressions."""

from collections.abc import Mapping
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sonorant.data.encoding import Encoding
from sonorant.distributions.regression import Regression, regression_features, regression_moments
from sonorant.inference.model import AbstractBlock, ProbabilityBlock
from sonorant.kernels.numerics import matmul

__all__ = ["Names", "ProbabilityBlock", "RegressionBlock", "Space"]


class Space(NamedTuple):
    """The vectors on one side of a regression: their axis, and the way back to the user's units."""

    axis: str
    center: Float[Array | np.ndarray, " size"]
    scale: Float[Array | np.ndarray, " size"]

    @classmethod
    def observed(cls, encoding: Encoding) -> "Space":
        return cls("feature", encoding.center, encoding.scale)

    @classmethod
    def latent(cls, size: int) -> "Space":
        return cls("latent", np.zeros(size), np.ones(size))


class Names(NamedTuple):
    """What a regression's parameters are called. A plain Gaussian has no `weights`."""

    bias: str
    noise: str
    weights: str | None = None


class RegressionBlock(AbstractBlock):
    """outputs ~ N(bias + weights · inputs, noise), once for each index of `axes`.

    If `diagonal`, the prior holds a separate regression for each output, and the noise is a
    vector of variances.
    """

    prior: Regression
    axes: tuple[str, ...]
    names: Names
    outputs: Space
    inputs: Space
    diagonal: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        names: Names,
        shape: dict[str, int],
        outputs: Space,
        noise: Float[Array | np.ndarray, " outputs"],
        inputs: Space | None = None,
        weights: Float[np.ndarray, "outputs inputs"] | None = None,
        *,
        diagonal: bool = False,
        bias_strength: float = 0.05,
        weight_strength: float = 0.5,
    ) -> "RegressionBlock":
        """A weak prior, in standard units, that expects this `noise` and these `weights`.

        Where the noise is as expected, a coefficient has prior variance 1 / its strength.
        """
        inputs, size = inputs or Space.latent(0), len(outputs.scale)
        weights = np.zeros((size, len(inputs.scale))) if weights is None else weights
        mean = jnp.hstack([np.zeros((size, 1)), weights])
        strength = jnp.where(np.arange(mean.shape[1]) == 0, bias_strength, weight_strength)
        if diagonal:
            mean, noise = mean[:, None], noise[:, None]
        precision = jnp.min(noise, -1)[..., None] * strength.reshape((1,) * diagonal + (-1,))
        prior = Regression.of(
            jnp.broadcast_to(mean, (*shape.values(), *mean.shape)), precision, noise
        )
        return cls(prior, tuple(shape), names, outputs, inputs, diagonal)

    @property
    def dims(self) -> dict[str, tuple[str, ...]]:
        vector = (*self.axes, self.outputs.axis)
        other = f"other_{self.outputs.axis}"
        dims = {self.names.bias: vector, self.names.noise: vector + (other,) * (not self.diagonal)}
        if self.names.weights:
            same = self.inputs.axis == self.outputs.axis
            dims[self.names.weights] = (*vector, other if same else self.inputs.axis)
        return dims

    def _scales(self) -> tuple[Array, Array]:
        """The factors that turn weights and noise into the user's units."""
        scale = jnp.asarray(self.outputs.scale)
        noise = scale**2 if self.diagonal else jnp.outer(scale, scale)
        return scale[:, None] / self.inputs.scale[None], noise

    def describe(self, features: Array) -> dict[str, Array]:
        standard, noise = regression_moments(features, self.prior.num_outputs)
        if self.diagonal:
            standard, noise = standard[..., 0, :], noise[..., 0, 0]
        weight_scale, noise_scale = self._scales()
        weights = standard[..., 1:] * weight_scale
        bias = self.outputs.center + self.outputs.scale * standard[..., 0]
        bias -= matmul(weights, jnp.asarray(self.inputs.center))
        values = zip(self.names, (bias, noise * noise_scale, weights), strict=True)
        return {name: value for name, value in values if name}

    def encode(self, parameters: Mapping[str, np.ndarray]) -> Array:
        bias, noise = parameters[self.names.bias], parameters[self.names.noise]
        weights = parameters.get(self.names.weights or "", np.zeros((*bias.shape, 0)))
        weight_scale, noise_scale = map(np.asarray, self._scales())
        bias = (bias + weights @ self.inputs.center - self.outputs.center) / self.outputs.scale
        standard = np.concatenate([bias[..., None], weights / weight_scale], -1)
        noise = noise / noise_scale
        if self.diagonal:
            standard, noise = standard[..., None, :], noise[..., None, None]
        if not np.allclose(noise, noise.mT) or np.linalg.eigvalsh(noise).min() <= 0:
            raise ValueError(f"{self.names.noise} must be symmetric and positive definite")
        return regression_features(jnp.asarray(standard), jnp.asarray(noise))
