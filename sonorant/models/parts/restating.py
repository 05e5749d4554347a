"""Changes to a program's parameters by name: another prior, a fixed or shared value, or random
effects by group. The parts that sample those parameters know nothing of it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Messenger

from sonorant.data.dataset import Dataset
from sonorant.distributions.sequences import ProgramData
from sonorant.distributions.sites import Probabilities, Regressions
from sonorant.inference.program.running import Message, is_setting
from sonorant.models.parts.priors import Priors, Stated
from sonorant.models.parts.random_effects import by_row, support_of
from sonorant.runtime.notices import listing

# What an angle's vector gives can vary by group, as if these were their priors.
_DERIVED = {"mean_angles": partial(dist.Normal, 0, 3), "concentrations": dist.LogNormal}


@contextmanager
def restating(
    data: ProgramData, priors: Priors, shared: tuple = (), random_effects: tuple = ()
) -> Iterator[None]:
    """Sites that are sampled within are changed. It raises for a name that none of them has."""
    with (changes := _Restating(data, dict(priors), shared, random_effects)):
        yield
    for name in (*dict(priors), *shared, *random_effects):
        if name not in changes.seen:
            raise ValueError(
                f"the model has no parameter {name!r} to change; it has {listing(changes.seen, 20)}"
            )


def check_groups(random_effects: tuple, data: Dataset) -> None:
    if random_effects and len(data.group_names) < 2:
        raise ValueError("random_effects need several sequences, or groups of them")


class _Restating(Messenger):
    def __init__(
        self, data: ProgramData, priors: dict[str, Stated], shared: tuple, random_effects: tuple
    ) -> None:
        self.data, self.priors = data, priors
        self.shared, self.random_effects = shared, random_effects
        self.seen: list[str] = []
        self.defaults: dict[str, dist.Distribution] = {}
        super().__init__()

    def process_message(self, site: Message) -> None:
        name = site.get("name", "")
        derived = _DERIVED.get(name.rpartition(".")[2]) if site["type"] == "deterministic" else None
        if derived and name in self.random_effects and name not in (*self.priors, *self.shared):
            self.seen.append(name)
            self.defaults[name] = derived()
        if site["type"] != "sample" or is_setting(site) or isinstance(site["fn"], Regressions):
            return
        self.seen.append(name)
        self.defaults[name] = site["fn"]
        if name in self.shared:
            _share(site)
        if name in self.priors:
            _restate(site, self.priors[name])

    def postprocess_message(self, site: Message) -> None:
        """Outer handlers have recorded the site, so this value reaches only the part."""
        if (name := site.get("name")) not in self.defaults:
            return
        default = self.defaults[name]
        if name in self.shared:
            site["value"] = jnp.broadcast_to(site["value"], default.shape())
        if name in self.random_effects:
            axes = _axes(site, default)
            site["value"] = by_row(name, site["value"], default, axes, self.data)


def _axes(site: Message, prior: dist.Distribution) -> tuple[str, ...]:
    """The names of those that no plate gives."""
    return prior.axes if isinstance(prior, Probabilities) else site.get("infer", {}).get("axes", ())


def _share(site: Message) -> None:
    plates = [plate for plate in site["cond_indep_stack"] if plate.name != "state"]
    if len(plates) == len(site["cond_indep_stack"]):
        raise ValueError(f"{site['name']} cannot be shared among the states")
    prior = site["fn"]
    base = prior.base_dist if isinstance(prior, dist.ExpandedDistribution) else prior
    site["fn"], site["cond_indep_stack"] = base.expand(prior.batch_shape[1:]), plates


def _restate(site: Message, stated: Stated) -> None:
    name, default = site["name"], site["fn"]
    shape, support = default.shape(), support_of(default)
    # A vector's entries may have priors of their own, unlike a simplex's or a covariance's.
    support = constraints.real if support is constraints.real_vector else support
    if len(shape) == 2 and shape[1] == 1:
        stated = stated.with_feature_axis()
    with jax.ensure_compile_time_eval():
        given = stated.built()
        if stated.family is None and support.event_dim == 2 and given.ndim == 0:
            given = given * np.eye(shape[-1])
        own_shape = given.shape if stated.family is None else given.shape()
        event_dim = support.event_dim if stated.family is None else given.event_dim
        if event_dim < support.event_dim or not _broadcasts(own_shape, shape):
            raise ValueError(f"{name} has shape {shape}, but what is stated of it has {own_shape}")
        values = given if stated.family is None else _extremes(given)
        values = np.broadcast_to(values, np.broadcast_shapes(values.shape, shape))
        if not support(values).all():
            raise ValueError(f"what is stated of {name} reaches beyond its range, {support}")
    if stated.family is None:
        site["type"], site["value"] = "deterministic", jnp.broadcast_to(given, shape)
        return
    site["infer"] = site["infer"] | {"axes": _axes(site, default)}
    whole = given.expand(shape[: len(shape) - given.event_dim])
    site["fn"] = whole.to_event(default.event_dim - given.event_dim)


def _broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], onto[::-1], strict=False)
    return len(shape) <= len(onto) and all(size in (1, wanted) for size, wanted in pairs)


def _extremes(prior: dist.Distribution) -> np.ndarray:
    """Values near both ends of its support, on a first axis that lies before any parameter's."""
    transform = biject_to(prior.support)
    reach = 1.0 if prior.event_dim else 20.0
    ends = [transform(jnp.full(transform.inverse_shape(prior.shape()), x)) for x in (-reach, reach)]
    return np.reshape(ends, (2, *(1,) * 4, *prior.shape()))
