"""Running a program with given values, and taking its trace apart."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array, Float, Int
from numpyro import handlers

from sonorant.data.batch import Batch
from sonorant.distributions import HiddenMarkov, LinearStateSpace
from sonorant.runtime.parallel import HANDLER_STACK

type Chain = HiddenMarkov | LinearStateSpace
# A site as NumPyro's handlers see it.
type Message = dict[str, Any]


class ProgramError(ValueError):
    """A program that the drivers cannot serve."""


class ProgramData(eqx.Module):
    """The argument of a program.

    Attributes:
        values: The frames in the data's own units, with NaN where missing and as padding.
        lengths: The frames in each sequence.
        inputs: The covariates of each frame, with zeros as padding.
        groups: Each sequence's group, numbered as in the training data.
        num_groups: How many groups the training data has.
    """

    values: Float[Array, "sequences frames features"]
    lengths: Int[Array, " sequences"]
    inputs: Float[Array, "sequences frames inputs"]
    groups: Int[Array, " sequences"]
    num_groups: int = eqx.field(static=True)

    @property
    def num_frames(self) -> int:
        """Those of the longest sequence."""
        return self.values.shape[1]

    @staticmethod
    def of(batch: Batch, num_groups: int) -> "ProgramData":
        values = jnp.where(batch.valid[..., None], batch.values, jnp.nan)
        inputs = values[..., :0] if batch.inputs is None else jnp.asarray(batch.inputs)
        return ProgramData(
            values, jnp.asarray(batch.lengths), inputs, jnp.asarray(batch.groups), num_groups
        )


class Trace(NamedTuple):
    """`observed` is the chain's site. `factors` add to the prior. `latent` sites are in order."""

    chain: Chain
    observed: Message
    latent: dict[str, Message]
    factors: dict[str, Message]
    deterministic: dict[str, Array]


def unwrapped(distribution: dist.Distribution) -> dist.Distribution:
    """Without the layers that `plate`, `expand` and `to_event` add."""
    while isinstance(distribution, dist.Independent | dist.ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution


def log_density(site: Message) -> Array:
    terms = site["fn"].log_prob(site["value"])
    return jnp.sum(terms if site["scale"] is None else site["scale"] * terms)


def run(
    function: Callable,
    data: ProgramData,
    value_of: Mapping[str, Array] | Callable[[Message], Array | None],
) -> Trace:
    """Run the program, with each latent site's value by its name or from its message."""

    def substitute(site: Message) -> Array | None:
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ProgramError(
                f"the plate {site['name']!r} subsamples; use the method 'svi' instead"
            )
        if site["type"] in ("param", "mutable"):
            raise ProgramError(
                f"the site {site['name']!r} is a numpyro.{site['type']}; sample it from a prior"
            )
        if site["type"] != "sample" or site["is_observed"]:
            return None
        _check_latent(site)
        return value_of(site) if callable(value_of) else value_of[site["name"]]

    # A sampler that calls this has handlers of its own, which must not see these sites.
    with HANDLER_STACK, handlers.block():
        sites = handlers.trace(handlers.substitute(function, None, substitute)).get_trace(data)
    samples = {name: site for name, site in sites.items() if site["type"] == "sample"}
    latent = {name: site for name, site in samples.items() if not site["is_observed"]}
    factors = {
        n: site for n, site in samples.items() if isinstance(unwrapped(site["fn"]), dist.Unit)
    }
    observed = _chain_site([site for n, site in samples.items() if n not in (*latent, *factors)])
    named = {n: site["value"] for n, site in sites.items() if site["type"] == "deterministic"}
    return Trace(unwrapped(observed["fn"]), observed, latent, factors, named)


def _check_latent(site: Message) -> None:
    name, distribution = site["name"], site["fn"]
    if isinstance(unwrapped(distribution), HiddenMarkov | LinearStateSpace):
        raise ProgramError(
            f"the site {name!r} is a chain that is not observed; pass obs=data.values"
        )
    if unwrapped(distribution).support is dist.constraints.circular:
        raise ProgramError(
            f"the site {name!r} is an angle, whose posterior would be cut in two at ±π; give it a "
            "Normal prior around its likely direction"
        )
    if distribution.is_discrete:
        raise ProgramError(
            f"the site {name!r} is discrete, and only a HiddenMarkov's states are summed out"
        )


def _chain_site(observed: list[Message]) -> Message:
    if not observed:
        raise ProgramError(
            "the program observes nothing; end it with numpyro.sample(name, chain, "
            "obs=data.values) for a HiddenMarkov or LinearStateSpace"
        )
    for site in observed:
        if not isinstance(unwrapped(site["fn"]), HiddenMarkov | LinearStateSpace):
            raise ProgramError(
                f"the site {site['name']!r} observes a {type(unwrapped(site['fn'])).__name__}, but "
                "data is scored frame by frame, through a HiddenMarkov or LinearStateSpace"
            )
        if site["scale"] is not None:
            raise ProgramError(f"the site {site['name']!r} is scaled, so it is no likelihood")
    if len(observed) > 1:
        raise ProgramError(
            f"the site {observed[1]['name']!r} is a second chain, but a program has one; give it "
            "an emission over all the features"
        )
    return observed[0]
