"""Running a program with given values, and taking its trace apart."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array
from numpyro import handlers

from sonorant.distributions.columns import ByColumns
from sonorant.distributions.families import DistributionEmission, unwrapped
from sonorant.distributions.hidden_chain import HiddenChain
from sonorant.distributions.hidden_markov import HiddenMarkov
from sonorant.distributions.sequences import ProgramData, ProgramError, Sequences
from sonorant.distributions.sites import AbstractConjugateSite
from sonorant.distributions.state_space import LinearStateSpace, StateSpaceProcess
from sonorant.runtime.parallel import HANDLER_STACK

_CHAINS = HiddenMarkov, LinearStateSpace, Sequences
# A site as NumPyro's handlers see it.
type Message = dict[str, Any]


class Checked(eqx.Module):
    """A user's model, as a callable that is compiled again if its operations have changed."""

    model: Callable
    digest: str = eqx.field(static=True)

    def __call__(self, data: ProgramData) -> None:
        self.model(data)


class Trace(NamedTuple):
    """`observed` is the chain's site. `factors` add to the prior. `latent` sites are in order."""

    observed: Message
    latent: dict[str, Message]
    factors: dict[str, Message]
    deterministic: dict[str, Array]

    @property
    def chain(self) -> Any:
        return unwrapped(self.observed["fn"])

    def process(self, columns: tuple[int, ...]) -> Any:
        """The likelihood of a batch, of which the chain observes these `columns`."""
        chain = self.chain
        if isinstance(chain, HiddenMarkov):
            emission = ByColumns((DistributionEmission(chain.emission),), (columns,))
            return HiddenChain(chain.chain, emission)
        if isinstance(chain, LinearStateSpace):
            return StateSpaceProcess(chain.system, columns)
        return chain.process


def log_densities(site: Message) -> Array:
    terms = site["fn"].log_prob(site["value"])
    return terms if site["scale"] is None else site["scale"] * terms


def stand_in(site: Message) -> Array:
    """Some valid value, for a site on which what is wanted does not depend."""
    prior, ones = site["fn"], jnp.ones(site["fn"].shape())
    if isinstance(prior, AbstractConjugateSite):
        return ones / ones.shape[-1]
    return prior.support.feasible_like(ones)


def is_setting(site: Message) -> bool:
    return "setting" in site["infer"]


def run(
    function: Callable,
    data: ProgramData,
    value_of: Mapping[str, Any] | Callable[[Message], Array | None],
) -> Trace:
    """Run the program, with each latent site's value by its name or from its message.

    Sites that a mapping lacks get stand-ins.
    """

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
        return value_of(site) if callable(value_of) else _given(value_of, site)

    # A sampler that calls this has handlers of its own, which must not see these sites.
    with HANDLER_STACK, handlers.block():
        sites = handlers.trace(handlers.substitute(function, None, substitute)).get_trace(data)
    samples = {name: site for name, site in sites.items() if site["type"] == "sample"}
    samples = {name: site for name, site in samples.items() if not is_setting(site)}
    latent = {n: site for n, site in samples.items() if not site["is_observed"]}
    factors = {
        n: site for n, site in samples.items() if isinstance(unwrapped(site["fn"]), dist.Unit)
    }
    observed = _chain_site([site for n, site in samples.items() if n not in (*latent, *factors)])
    named = {n: site["value"] for n, site in sites.items() if site["type"] == "deterministic"}
    return Trace(observed, latent, factors, named)


def _given(values: Mapping[str, Array], site: Message) -> Array:
    return values[site["name"]] if site["name"] in values else stand_in(site)


def _check_latent(site: Message) -> None:
    name, distribution = site["name"], site["fn"]
    if isinstance(unwrapped(distribution), _CHAINS):
        raise ProgramError(
            f"the site {name!r} is a chain that is not observed; pass obs=data.values"
        )
    if unwrapped(distribution).support is dist.constraints.circular:
        raise ProgramError(
            f"the site {name!r} is an angle, whose posterior would be cut in two at ±π; give it a "
            "Normal prior around its likely direction"
        )
    if site["cond_indep_stack"] and isinstance(unwrapped(distribution), AbstractConjugateSite):
        raise ProgramError(f"the site {name!r} has its prior's own axes; keep it out of plates")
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
        if not isinstance(unwrapped(site["fn"]), _CHAINS):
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
