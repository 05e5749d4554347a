"""A program's sites that are not conjugate: their coordinates, their prior and their block."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro import handlers
from numpyro.distributions.transforms import biject_to

from sonorant.distributions.gradient_sites import AbstractGradientSites, Gaussian, Unpacked, Vector
from sonorant.inference.model import STATE_AXES, AbstractBlock
from sonorant.inference.program.running import Message, ProgramData, Trace, log_density, run


class Site(NamedTuple):
    """`axes` names those of its value; the states' are "state" and "next_state"."""

    name: str
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    conjugate: bool


def split[T: (np.ndarray, Array)](sites: tuple[Site, ...], features: T) -> dict[str, T]:
    """The values of `sites` by name, from all of them end to end."""
    values, first = {}, 0
    for site in sites:
        size = math.prod(site.shape)
        values[site.name] = features[first : first + size].reshape(site.shape)
        first += size
    return values


def joined(sites: tuple[Site, ...], values: Mapping[str, Array | np.ndarray]) -> Array:
    return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(values[site.name]) for site in sites)])


def coordinates_in(trace: Trace, sites: tuple[Site, ...]) -> Vector:
    """The unconstrained coordinates of the values that the `sites` took."""
    own = (trace.latent[site.name] for site in sites)
    return joined(sites, {s["name"]: biject_to(s["fn"].support).inv(s["value"]) for s in own})


def draw_from_prior(function: Callable, data: ProgramData, key: PRNGKeyArray) -> Trace:
    return run(handlers.seed(function, key), data, lambda _: None)


class ProgramSites(AbstractGradientSites):
    """Priors are those of the program run on its `training` data, which they may depend on.

    No prior depends on a conjugate site, so those take any `stand_ins`.
    """

    typical: Float[Array, "draws coordinates"]
    basis: Gaussian | None
    training: ProgramData
    stand_ins: dict[str, Array]
    function: Callable = eqx.field(static=True)
    sites: tuple[Site, ...] = eqx.field(static=True)

    def unpack(self, coordinates: Vector) -> Unpacked:
        shapes = {site.name: site.shape for site in self.sites}
        used, log_jacobian = 0, jnp.zeros(())

        def value_of(site: Message) -> Array:
            # A support may depend on earlier sites, so it is known only as the program runs.
            nonlocal used, log_jacobian
            if site["name"] in self.stand_ins:
                return self.stand_ins[site["name"]]
            transform = biject_to(site["fn"].support)
            shape = transform.inverse_shape(shapes[site["name"]])
            free = coordinates[used : used + math.prod(shape)].reshape(shape)
            value = transform(free)
            used += free.size
            log_jacobian += jnp.sum(transform.log_abs_det_jacobian(free, value))
            return value

        trace = run(self.function, self.training, value_of)
        own = [trace.latent[name] for name in shapes]
        log_prior = sum(map(log_density, [*own, *trace.factors.values()]), jnp.zeros(()))
        features = joined(self.sites, {site["name"]: site["value"] for site in own})
        return Unpacked(features, log_prior, log_jacobian)

    def coordinates_of(self, features: Array) -> Vector:
        values = self.stand_ins | split(self.sites, features)
        return coordinates_in(run(self.function, self.training, values), self.sites)

    def draw_coordinates(self, key: PRNGKeyArray) -> Vector:
        return coordinates_in(draw_from_prior(self.function, self.training, key), self.sites)


class SitesBlock(AbstractBlock):
    """Its features are the sites' own values, end to end."""

    prior: ProgramSites
    axes: tuple[str, ...] = ()

    @property
    def dims(self) -> dict[str, tuple[str, ...]]:
        return {site.name: site.axes for site in self.prior.sites}

    def describe(self, features: Array) -> dict[str, Array]:
        return split(self.prior.sites, features)

    def encode(self, parameters: Mapping[str, np.ndarray]) -> Array:
        features = joined(self.prior.sites, parameters)
        if not jnp.isfinite(self.prior.coordinates_of(features)).all():
            raise ValueError(
                f"a value of {' or '.join(self.dims)} lies outside its prior's support"
            )
        return features

    def reordered[T: (np.ndarray, Array)](self, features: T, order: T) -> T:
        places = split(self.prior.sites, np.arange(len(features)))
        moved = []
        for site in self.prior.sites:
            own = places[site.name]
            for axis in (axis for axis, label in enumerate(site.axes) if label in STATE_AXES):
                own = own.take(order, axis)
            moved.append(own.ravel())
        return features[np.concatenate(moved)]
