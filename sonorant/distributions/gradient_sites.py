"""The sites of a program that are not conjugate, as one block that gradients update.

Their belief is a Gaussian over unconstrained coordinates. Its "statistics" are one matrix: a weight
in the corner, the mean times that weight along the first row, and the precision in the rest. Scaled
to stand for more data, they keep their mean and gain precision, as conjugate statistics do.
"""

import abc
import functools
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.distributions.prior import AbstractPosterior, AbstractPrior
from sonorant.kernels.numerics import LOG_2PI, cholesky, diagonal, invert_lower, matmul

GRADIENT_BLOCK = "gradient_sites"
_LEAST_POINT_PAIRS = 8
# In units of the prior's spread: the widest that a belief may be, and how wide it starts.
_WIDEST, _FIRST_WIDTH = 100, 0.01

type Vector = Float[Array, " coordinates"]


@functools.cache
def quadrature(size: int) -> Float[np.ndarray, "points size"]:
    """Fixed points with the standard normal's first three moments.

    Expectations over them are deterministic, so a bound can be climbed with a line search.
    """
    pairs = max(size, _LEAST_POINT_PAIRS)
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(pairs, size)))[0]
    return np.sqrt(pairs) * np.vstack([axes, -axes])


class Gaussian(NamedTuple):
    """The distribution of mean + root · ε, for a triangular root and standard normal ε."""

    mean: Vector
    root: Float[Array, "coordinates coordinates"]

    def points(self, reach: float = 1.0) -> Float[Array, "points coordinates"]:
        return self.mean[None] + reach * matmul(
            jnp.asarray(quadrature(len(self.mean))), self.root.T
        )

    def entropy(self) -> Array:
        return jnp.log(diagonal(self.root)).sum() + len(self.mean) * (1 + LOG_2PI) / 2


def as_statistics(mean: Vector, precision: Float[Array, "coordinates coordinates"]) -> Array:
    return jnp.vstack([jnp.append(1, mean), jnp.pad(precision, ((0, 0), (1, 0)))])


class Unpacked(NamedTuple):
    """The sites' values end to end, their log prior, and the log Jacobian of the coordinates."""

    features: Float[Array, " values"]
    log_prior: Float[Array, ""]
    log_jacobian: Float[Array, ""]


class AbstractGradientSites(AbstractPrior):
    """`typical` holds the coordinates of some draws from the prior.

    A point is the coordinates themselves or, given a `basis`, their distance from that Gaussian's
    mean in its own units. Samplers then need no scales of their own, whatever the data's units.
    """

    typical: eqx.AbstractVar[Float[Array, "draws coordinates"]]
    basis: eqx.AbstractVar[Gaussian | None]

    @abc.abstractmethod
    def unpack(self, coordinates: Vector) -> Unpacked: ...

    @abc.abstractmethod
    def coordinates_of(self, features: Array) -> Vector: ...

    @abc.abstractmethod
    def draw_coordinates(self, key: PRNGKeyArray) -> Vector: ...

    def centered_on(self, statistics: Array) -> Self:
        basis = self.gaussian(statistics)
        return eqx.tree_at(lambda sites: sites.basis, self, basis, is_leaf=lambda x: x is None)

    @property
    def _spread(self) -> Vector:
        deviations = abs(self.typical - jnp.median(self.typical, 0, keepdims=True))
        return jnp.median(deviations, 0) + 1e-12

    def gaussian(self, statistics: Array) -> Gaussian:
        precision = statistics[1:, 1:] + jnp.diag((_WIDEST * self._spread) ** -2)
        return Gaussian(statistics[0, 1:] / statistics[0, 0], invert_lower(cholesky(precision)).T)

    def near(self, coordinates: Vector) -> Array:
        """The statistics of a narrow belief, from which to start."""
        return as_statistics(coordinates, jnp.diag((_FIRST_WIDTH * self._spread.clip(max=1)) ** -2))

    def no_statistics(self) -> Array:
        return self.near(jnp.median(self.typical, 0))

    def point_of(self, coordinates: Vector) -> Array:
        if self.basis is None:
            return coordinates
        return matmul(invert_lower(self.basis.root.T).T, coordinates - self.basis.mean)

    def _coordinates(self, point: Array) -> Vector:
        return point if self.basis is None else self.basis.mean + matmul(self.basis.root, point)

    @property
    def point_shape(self) -> tuple[int, ...]:
        return self.typical.shape[1:]

    def features(self, point: Array) -> Array:
        return self.unpack(self._coordinates(point)).features

    def log_prob(self, point: Array) -> Array:
        _, log_prior, log_jacobian = self.unpack(self._coordinates(point))
        volume = 0 if self.basis is None else jnp.log(diagonal(self.basis.root)).sum()
        return log_prior + log_jacobian + volume

    def sample(self, key: PRNGKeyArray) -> Array:
        return self.point_of(self.draw_coordinates(key))

    def update(self, statistics: Array) -> "GaussianBelief":
        return GaussianBelief(self, self.gaussian(statistics))

    def log_evidence(self, statistics: Array) -> Array:
        raise NotImplementedError("sites that are not conjugate have no evidence in closed form")

    def mode(self, statistics: Array) -> tuple[Array, Array]:
        """Of the sites as the program names them, so without the Jacobian."""
        mean = self.gaussian(statistics).mean
        return self.point_of(mean), self.unpack(mean).log_prior

    def mean_field(self, statistics: Array) -> tuple[Array, Array]:
        """The features have a row for each quadrature point, over which a process averages."""
        belief = self.gaussian(statistics)
        features, log_prior, log_jacobian = jax.vmap(self.unpack)(belief.points())
        return features, -belief.entropy() - (log_prior + log_jacobian).mean()

    def resample(self, key: PRNGKeyArray, statistics: Array, point: Array) -> Array:
        """A Gibbs sweep moves these sites before it draws the path."""
        return point


class GaussianBelief(AbstractPosterior):
    sites: AbstractGradientSites
    gaussian: Gaussian

    def expected_features(self) -> Array:
        return jax.vmap(self.sites.unpack)(self.gaussian.points()).features

    def mean(self) -> Array:
        return self.sites.point_of(self.sites.coordinates_of(self.expected_features().mean(0)))

    def sample(self, key: PRNGKeyArray) -> Array:
        mean, root = self.gaussian
        return self.sites.point_of(mean + matmul(root, jax.random.normal(key, mean.shape)))
