"""The weights w of a generalised linear model, whose predictor is ψ = w · (1, x).

Their features are zz' for z = (1, w), so a log density that is quadratic in ψ is affine in them.
Any other is replaced by the quadratic that fits it where ψ now lies. The optimisers' usual update
is then a Newton step, or under mean field a natural gradient step (Khan & Lin, 2017). `gibbs`
takes Langevin steps instead, which are exact.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.distributions.blocks import AbstractBlock
from sonorant.distributions.gradient_sites import Normals, apply, as_statistics, belief_of
from sonorant.distributions.prior import AbstractConjugate
from sonorant.distributions.quadratic import with_ones
from sonorant.kernels.kalman.switching import Quadratic
from sonorant.kernels.numerics import LOG_2PI, diagonal, einsum, matmul

type ByPredictor = Float[Array, "rows frames predictors"]


def _second_moments(means: Array, covariances: Array | None) -> Array:
    """E[zz'] for z = (1, a vector)."""
    vectors = with_ones(means)
    squares = vectors[..., :, None] * vectors[..., None, :]
    return squares if covariances is None else squares.at[..., 1:, 1:].add(covariances)


class NormalWeights(AbstractConjugate):
    """A normal whose log density is z' `terms` z, up to a constant."""

    terms: Float[Array, "*predictors size size"]

    @classmethod
    def of(cls, mean: Float[Array, "*predictors weights"], deviations: Array) -> Self:
        precision = jnp.broadcast_to(jnp.diag(deviations**-2.0), (*mean.shape, mean.shape[-1]))
        return cls(-as_statistics(-mean, precision) / 2)

    @property
    def _normals(self) -> Normals:
        mean, root = belief_of(-2 * self.terms)
        return Normals(-mean, root)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return self.terms.shape

    @property
    def point_shape(self) -> tuple[int, ...]:
        return *self.terms.shape[:-2], self.terms.shape[-1] - 1

    def features(self, point: Array) -> Array:
        return _second_moments(point, None)

    def point_of(self, features: Array) -> Array:
        return features[..., 1:, 0]

    def expected_features(self) -> Array:
        mean, root = self._normals
        return _second_moments(mean, matmul(root, root.mT))

    def mean(self) -> Array:
        return self._normals.mean

    def sample(self, key: PRNGKeyArray) -> Array:
        mean, root = self._normals
        return mean + apply(root, jax.random.normal(key, mean.shape))

    def update(self, statistics: Array) -> Self:
        return type(self)(self.terms + (statistics + statistics.mT) / 2)

    def log_kernels(self, point: Array) -> Float[Array, " *predictors"]:
        return (self.terms * self.features(point)).sum((-2, -1))

    def log_normalizer(self) -> Array:
        mean, root = self._normals
        return self.log_kernels(mean) + (jnp.log(diagonal(root)) + LOG_2PI / 2).sum(-1)

    def log_prob(self, point: Array) -> Array:
        return (self.log_kernels(point) - self.log_normalizer()).sum()

    def mode(self, statistics: Array) -> tuple[Array, Array]:
        point = self.update(statistics).mean()
        return point, self.log_prob(point)


class WeightsBlock(AbstractBlock):
    """A readout's bias and loadings, on the scale of its link."""

    prior: NormalWeights
    axes: tuple[str, ...] = ("feature",)

    @property
    def dims(self) -> dict[str, tuple[str, ...]]:
        return {"emission_bias": self.axes, "emission": (*self.axes, "latent")}

    def describe(self, features: Array) -> dict[str, Array]:
        weights = self.prior.point_of(features)
        return {"emission_bias": weights[..., 0], "emission": weights[..., 1:]}

    def encode(self, parameters: Mapping[str, np.ndarray]) -> Array:
        weights = np.c_[parameters["emission_bias"], parameters["emission"]]
        return self.prior.features(jnp.asarray(weights))


class Expansion(NamedTuple):
    """A quadratic in each predictor, by its mean value, slope and negated curvature over a belief
    that has this `center` and `variance`.
    """

    center: ByPredictor
    variance: ByPredictor
    value: ByPredictor
    slope: ByPredictor
    curvature: ByPredictor

    def _coefficients(self) -> tuple[ByPredictor, ByPredictor, ByPredictor]:
        center, variance, value, slope, curvature = jax.lax.stop_gradient(self)
        constant = value - slope * center + curvature * (variance - center**2) / 2
        return constant, slope + curvature * center, -curvature / 2

    def at(self, mean: ByPredictor, square: ByPredictor) -> ByPredictor:
        """Its expectation, given those of the predictors and of their squares."""
        constant, linear, quadratic = self._coefficients()
        return constant + linear * mean + quadratic * square

    def in_state(self, features: Float[Array, "predictors size size"]) -> Quadratic:
        """Its sum over the predictors, as a function of x that all regimes share."""
        constant, linear, quadratic = self._coefficients()
        first = einsum("...p,pi->...i", linear, _mean_weights(features))
        second = einsum("...p,pij->...ij", quadratic, features[:, 1:, 1:])
        return Quadratic(
            (constant.sum(-1) + first[..., 0] + second[..., 0, 0])[:, :, None],
            (first[..., 1:] + second[..., 0, 1:] + second[..., 1:, 0])[:, :, None],
            second[:, :, None, 1:, 1:],
        )


def _mean_weights(features: Array) -> Array:
    return (features[..., 1:, 0] + features[..., 0, 1:]) / 2


def predictors(
    features: Float[Array, "predictors size size"], belief: Mapping[str, Array]
) -> tuple[ByPredictor, ByPredictor]:
    """The mean of each predictor and of its square, for x and w that are independent."""
    inputs = _second_moments(belief["latent"], belief.get("covariances"))
    means = einsum("...i,pi->...p", inputs[..., 0], _mean_weights(features))
    return means, einsum("...ij,pij->...p", inputs, features[:, 1:, 1:])
