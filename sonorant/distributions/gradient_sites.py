"""Sites that are not conjugate, as blocks that gradients update.

Sites that belong to one state each form *cells*, which are independent given the path and are all
updated at once. Any others are one joint cell.

A cell's belief is a Gaussian over unconstrained coordinates, in units of the prior's spread. Its
"statistics" are its precision, bordered by the precision times the mean. Like conjugate statistics,
they add up when states merge, and scale to stand for more data.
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
from sonorant.kernels.numerics import LOG_2PI, cholesky, diagonal, einsum, invert_lower

JOINT_SITES, STATE_SITES = "joint_sites", "state_sites"
_LEAST_JOINT_PAIRS, _LEAST_CELL_PAIRS = 8, 4
_FIRST_WIDTH = 0.01

type Vectors = Float[Array, "*cells coordinates"]
type Matrices = Float[Array, "*cells coordinates coordinates"]
type ByCell = Float[Array, " *cells"]


@functools.cache
def _quadrature(size: int, least_pairs: int) -> Float[np.ndarray, "points size"]:
    pairs = max(size, least_pairs)
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(pairs, size)))[0]
    return np.sqrt(pairs) * np.vstack([axes, -axes])


def apply(matrices: Matrices, vectors: Vectors) -> Vectors:
    return einsum("...ij,...j->...i", matrices, vectors)


def identity_like(vectors: Vectors) -> Matrices:
    return jnp.broadcast_to(jnp.eye(vectors.shape[-1]), (*vectors.shape, vectors.shape[-1]))


class Normals(NamedTuple):
    """In each cell, mean + root · ε, for an upper triangular root and standard normal ε."""

    mean: Vectors
    root: Matrices

    @property
    def offsets(self) -> Float[Array, "points coordinates"]:
        """Fixed values of ε with the standard normal's first three moments.

        Expectations over them are deterministic, so a bound can be climbed with a line search.
        """
        least = _LEAST_JOINT_PAIRS if self.mean.ndim == 1 else _LEAST_CELL_PAIRS
        return jnp.asarray(_quadrature(self.mean.shape[-1], least))

    def points(self, reach: float = 1.0) -> Float[Array, "points *cells coordinates"]:
        return self.mean[None] + reach * einsum("...ij,pj->p...i", self.root, self.offsets)

    def entropy(self) -> ByCell:
        return (jnp.log(diagonal(self.root)) + (1 + LOG_2PI) / 2).sum(-1)


def as_statistics(mean: Vectors, precision: Matrices) -> Array:
    pull = apply(precision, mean)
    corner = (pull * mean).sum(-1)[..., None, None]
    return jnp.block([[corner, pull[..., None, :]], [pull[..., None], precision]])


def belief_of(statistics: Array) -> Normals:
    """A cell that has been emptied gets about the prior's own spread."""
    pull, precision = statistics[..., 1:, 0], statistics[..., 1:, 1:]
    precision = jnp.where(precision[..., :1, :1] > 0, precision, identity_like(pull))
    root = invert_lower(cholesky(precision)).mT
    return Normals(apply(root, apply(root.mT, pull)), root)


class Unpacked(NamedTuple):
    """Each cell's values end to end, their log prior, and the log Jacobian of the coordinates."""

    features: Float[Array, "*cells values"]
    log_prior: ByCell
    log_jacobian: ByCell


class AbstractGradientSites(AbstractPrior):
    """`spread` is the prior's, in NumPyro's unconstrained coordinates.

    A point is the coordinates themselves or, given a `basis`, their distance from that belief's
    mean in its own units. Samplers then need no scales of their own, whatever the data's units.
    """

    spread: eqx.AbstractVar[Vectors]
    basis: eqx.AbstractVar[Normals | None]

    @abc.abstractmethod
    def unpack(self, coordinates: Vectors) -> Unpacked: ...

    @abc.abstractmethod
    def coordinates_of(self, features: Array) -> Vectors: ...

    @abc.abstractmethod
    def draw_coordinates(self, key: PRNGKeyArray) -> Vectors: ...

    def centered_on(self, statistics: Array) -> Self:
        basis = belief_of(statistics)
        return eqx.tree_at(lambda sites: sites.basis, self, basis, is_leaf=lambda x: x is None)

    def near(self, coordinates: Vectors) -> Array:
        """The statistics of a narrow belief, from which to start."""
        precisions = (self.spread.clip(min=1) / _FIRST_WIDTH) ** 2
        return as_statistics(coordinates, identity_like(coordinates) * precisions[..., None])

    def no_statistics(self) -> Array:
        return self.near(jnp.zeros(self.point_shape))

    def point_at(self, coordinates: Vectors) -> Array:
        if self.basis is None:
            return coordinates
        return apply(invert_lower(self.basis.root.mT).mT, coordinates - self.basis.mean)

    def coordinates_at(self, point: Array) -> Vectors:
        return point if self.basis is None else self.basis.mean + apply(self.basis.root, point)

    @property
    def point_shape(self) -> tuple[int, ...]:
        return self.spread.shape

    def features(self, point: Array) -> Array:
        return self.unpack(self.coordinates_at(point)).features

    def log_prob(self, point: Array) -> Array:
        _, log_prior, log_jacobian = self.unpack(self.coordinates_at(point))
        volume = 0 if self.basis is None else jnp.log(diagonal(self.basis.root)).sum()
        return (log_prior + log_jacobian).sum() + volume

    def sample(self, key: PRNGKeyArray) -> Array:
        return self.point_at(self.draw_coordinates(key))

    def update(self, statistics: Array) -> "NormalBelief":
        return NormalBelief(self, belief_of(statistics))

    def log_evidence(self, statistics: Array) -> Array:
        """Roughly, and less the likelihood's peak. It shows what two cells gain by merging."""
        belief = belief_of(statistics)
        misfit = statistics[..., 0, 0] - (statistics[..., 1:, 0] * belief.mean).sum(-1)
        return jnp.log(diagonal(belief.root)).sum(-1) - misfit / 2

    def mode(self, statistics: Array) -> tuple[Array, Array]:
        """Of the sites as the program names them, so without the Jacobian."""
        mean = belief_of(statistics).mean
        return self.point_at(mean), self.unpack(mean).log_prior.sum()

    def mean_field(self, statistics: Array) -> tuple[Array, Array]:
        """The features have a row for each quadrature point, over which the likelihood averages."""
        belief = belief_of(statistics)
        features, log_prior, log_jacobian = jax.vmap(self.unpack)(belief.points())
        return features, -(belief.entropy() + (log_prior + log_jacobian).mean(0)).sum()


class NormalBelief(AbstractPosterior):
    sites: AbstractGradientSites
    normals: Normals

    def expected_features(self) -> Array:
        return jax.vmap(self.sites.unpack)(self.normals.points()).features

    def mean(self) -> Array:
        return self.sites.point_at(self.sites.coordinates_of(self.expected_features().mean(0)))

    def sample(self, key: PRNGKeyArray) -> Array:
        mean, root = self.normals
        return self.sites.point_at(mean + apply(root, jax.random.normal(key, mean.shape)))
