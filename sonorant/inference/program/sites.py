"""A program's sites that are not conjugate: their coordinates, their prior and their blocks."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro import handlers
from numpyro.distributions.transforms import biject_to

from sonorant.distributions.blocks import AbstractBlock, state_axes
from sonorant.distributions.gradient_sites import AbstractGradientSites, Normals, Unpacked, Vectors
from sonorant.distributions.sequences import ProgramData, ProgramError
from sonorant.inference.program.running import Message, Trace, log_densities, run, stand_in
from sonorant.inference.program.structure import Site
from sonorant.kernels.keys import new_key
from sonorant.runtime.compiled import compiled_briefly

MOST_COORDINATES = 1000
_PRIOR_DRAWS = 31


class SiteGroup(NamedTuple):
    """Sites that share the leading axes `cells`. In each cell, their values lie end to end."""

    sites: tuple[Site, ...]
    cells: tuple[int, ...]

    def split[T: (np.ndarray, Array)](self, features: T) -> dict[str, T]:
        values, first = {}, 0
        for site in self.sites:
            size = math.prod(site.shape[len(self.cells) :])
            values[site.name] = features[..., first : first + size].reshape(site.shape)
            first += size
        return values

    def joined(self, values: Mapping[str, Array | np.ndarray]) -> Array:
        parts = [jnp.reshape(values[site.name], (*self.cells, -1)) for site in self.sites]
        return jnp.concatenate(parts, -1)

    def unconstrained(self, trace: Trace) -> Vectors:
        """NumPyro's coordinates of the values that the sites took."""
        return self.joined(
            {site.name: _coordinates(trace.latent[site.name]) for site in self.sites}
        )


def _coordinates(site: Message) -> Array:
    return biject_to(site["fn"].support).inv(site["value"])


def draw_from_prior(program: Callable, data: ProgramData, key: PRNGKeyArray) -> Trace:
    try:
        return run(handlers.seed(program, key), data, lambda _: None)
    except NotImplementedError as error:
        raise ProgramError(
            "the program has a prior that cannot be sampled; give it a proper one"
        ) from error


def _draw(program: Callable, data: ProgramData, group: SiteGroup, key: PRNGKeyArray) -> Vectors:
    return group.unconstrained(draw_from_prior(program, data, key))


class PriorScale(NamedTuple):
    """The prior's median and spread in each coordinate, and some draws in those units."""

    center: Float[np.ndarray, "*cells coordinates"]
    spread: Float[np.ndarray, "*cells coordinates"]
    draws: Float[np.ndarray, "draws *cells coordinates"]


@compiled_briefly
def prior_draws(
    program: Callable, data: ProgramData, free: tuple[str, ...], every: bool
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Some draws: of the sites if `every` one is wanted, and of the `free` ones' coordinates."""

    def draw(key: PRNGKeyArray) -> tuple[dict[str, Array], dict[str, Array]]:
        latent = draw_from_prior(program, data, key).latent
        values = {name: site["value"] for name, site in latent.items() if every}
        return values, {name: _coordinates(latent[name]) for name in free}

    key = new_key(np.random.default_rng(0))
    return jax.lax.map(draw, jax.random.split(key, _PRIOR_DRAWS))


def prior_scale(coordinates: Mapping[str, Array], group: SiteGroup) -> PriorScale:
    shape = _PRIOR_DRAWS, *group.cells, -1
    draws = np.concatenate(
        [np.reshape(np.asarray(coordinates[s.name]), shape) for s in group.sites], -1
    )
    size = draws.shape[-1]
    if size > MOST_COORDINATES:
        raise ProgramError(
            f"the sites that are not conjugate hold {size:,} numbers, and the limit is "
            f"{MOST_COORDINATES:,}; run the program with NumPyro's own samplers"
        )
    draws = np.nan_to_num(draws, posinf=30, neginf=-30).clip(-1e30, 1e30)
    # States share their units, so that their statistics can be moved among them.
    pooled = (0, 1) if group.cells else (0,)
    center = np.median(draws, pooled, keepdims=True)
    spread = np.median(abs(draws - center), pooled, keepdims=True) + 1e-12
    center, spread = (np.broadcast_to(own[0], draws.shape[1:]).copy() for own in (center, spread))
    return PriorScale(center, spread, (draws - center) / spread)


class ProgramSites(AbstractGradientSites):
    """Priors are those of the program run on its `training` data, which they may depend on."""

    spread: Vectors
    basis: Normals | None
    center: Vectors
    program: Callable
    training: ProgramData
    group: SiteGroup = eqx.field(static=True)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        cells = self.group.cells
        return *cells, sum(math.prod(site.shape[len(cells) :]) for site in self.group.sites)

    def unpack(self, coordinates: Vectors) -> Unpacked:
        cells, shapes = self.group.cells, {site.name: site.shape for site in self.group.sites}
        unconstrained = self.center + self.spread * coordinates
        used, log_jacobian = 0, jnp.log(self.spread).sum(-1)

        def by_cell(terms: Array) -> Array:
            return jnp.reshape(terms, (*cells, -1)).sum(-1)

        def value_of(site: Message) -> Array:
            # A support may depend on earlier sites, so it is known only as the program runs.
            nonlocal used, log_jacobian
            if site["name"] not in shapes:
                return stand_in(site)
            transform = biject_to(site["fn"].support)
            shape = transform.inverse_shape(shapes[site["name"]])
            size = math.prod(shape[len(cells) :])
            free = unconstrained[..., used : used + size].reshape(shape)
            value = transform(free)
            used += size
            log_jacobian += by_cell(transform.log_abs_det_jacobian(free, value))
            return value

        trace = run(self.program, self.training, value_of)
        own = [trace.latent[name] for name in shapes]
        factors = [] if cells else list(trace.factors.values())
        log_prior = sum((by_cell(log_densities(site)) for site in own + factors), jnp.zeros(cells))
        features = self.group.joined({site["name"]: site["value"] for site in own})
        return Unpacked(features, log_prior, log_jacobian)

    def coordinates_of(self, features: Array) -> Vectors:
        trace = run(self.program, self.training, self.group.split(features))
        return (self.group.unconstrained(trace) - self.center) / self.spread

    def draw_coordinates(self, key: PRNGKeyArray) -> Vectors:
        return (_draw(self.program, self.training, self.group, key) - self.center) / self.spread


class SitesBlock(AbstractBlock):
    """Its features are the sites' own values."""

    prior: ProgramSites
    axes: tuple[str, ...]

    @property
    def dims(self) -> dict[str, tuple[str, ...]]:
        return {site.name: site.axes for site in self.prior.group.sites}

    def describe(self, features: Array) -> dict[str, Array]:
        return self.prior.group.split(features)

    def encode(self, parameters: Mapping[str, np.ndarray]) -> Array:
        features = self.prior.group.joined(parameters)
        if not jnp.isfinite(self.prior.coordinates_of(features)).all():
            raise ValueError(
                f"a value of {' or '.join(self.dims)} lies outside its prior's support"
            )
        return features

    def reordered[T: (np.ndarray, Array)](self, features: T, order: T) -> T:
        group = self.prior.group
        if group.cells or not any("state" in site.axes for site in group.sites):
            return super().reordered(features, order)
        places, moved = group.split(np.arange(len(features))), []
        for site in group.sites:
            own = places[site.name]
            for axis in state_axes(site.axes):
                own = own.take(order, axis)
            moved.append(own.ravel())
        return features[np.concatenate(moved)]
