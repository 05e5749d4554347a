"""What a program is made of: its sites, how each is updated, and its latent variables."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from sonorant.distributions.count_readout import CountReadout
from sonorant.distributions.factor_mixture import FactorMixture
from sonorant.distributions.families import DistributionEmission, unwrapped
from sonorant.distributions.groups import AbstractGrouped
from sonorant.distributions.markov import MarkovChain
from sonorant.distributions.normal_weights import NormalWeights
from sonorant.distributions.semi_markov import SegmentChain
from sonorant.distributions.sequences import ProgramData, ProgramError, Sequences
from sonorant.distributions.sites import AbstractConjugateSite, Probabilities, Regressions
from sonorant.inference.program.running import Message, Trace, run

type Update = Literal["conjugate", "by state", "joint"]

_SYMBOLIC = dist.CategoricalProbs, dist.CategoricalLogits, dist.BernoulliProbs, dist.BernoulliLogits
# Inference holds about this many numbers for each segment that a state might emit.
_VALUES_PER_SEGMENT = 5
_VALUES_PER_PREDICTOR = 2


class Site(NamedTuple):
    """`axes` names those of its value; the states' are "state" and "next_state".

    The features of `probabilities` are their logarithms, and those of any other site its value.
    """

    name: str
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    update: Update
    probabilities: bool


class Structure(NamedTuple):
    """All that the drivers need to know of a program without running it.

    Attributes:
        observed: The name of the chain's site.
        columns: The features that are observed.
        cells: The leading axes of the sites that are updated by state.
        entering: Sites whose statistics count each state's frames. Without any, a tilt does.
        grouped: Whether a group's sequences share a latent variable, and so a row of the batch.
        truncated: Whether the number of states is only a limit on a nonparametric prior.
        ordered: Whether that prior prefers states with low numbers.
        growing_mixtures: Whether the number of each state's components is only a limit.
        single_precision: Whether a large fit may hold its frames in float32.
        symbolic: Whether scores are probabilities of symbols, and not densities.
        exchangeable: Whether renumbering the sites' state axes changes nothing.
        packs: Whether sequences may lie end to end in a row, and be fitted in parts.
        divisible: False if some site has an entry for each training sequence or frame.
        fitted_locally: Sites of `NormalWeights`, in which the likelihood is only locally affine.
        digest: Of the operations of a program that is not built in.
    """

    sites: tuple[Site, ...]
    observed: str
    columns: tuple[int, ...]
    cells: tuple[int, ...]
    entering: tuple[str, ...]
    num_states: int | None
    state_dim: int
    values_per_frame: int
    grouped: bool
    truncated: bool
    ordered: bool
    growing_mixtures: bool
    has_mode: bool
    single_precision: bool
    symbolic: bool
    exchangeable: bool = True
    packs: bool = True
    divisible: bool = True
    reads_values: bool = False
    reads_groups: bool = False
    fitted_locally: tuple[str, ...] = ()
    digest: str = ""

    def updated(self, update: Update) -> tuple[Site, ...]:
        return tuple(site for site in self.sites if site.update == update)

    @property
    def group_effects(self) -> tuple[Site, ...]:
        """The sites of random effects, whose last axis has each group and then a new one."""
        named = (site for site in self.sites if site.name.endswith("_effects"))
        return tuple(site for site in named if site.axes[-1:] == ("group",))

    @property
    def gradient_sites(self) -> tuple[str, ...]:
        return tuple(site.name for site in self.sites if site.update != "conjugate")

    @property
    def can_edit_states(self) -> bool:
        """Whether all that belongs to a state is in statistics that can be merged and moved."""
        return self.exchangeable and not any("state" in s.axes for s in self.updated("joint"))


def abstractly[T](look: Callable[[Trace], T], program: Callable, data: ProgramData) -> T:
    """What `look` finds in the program's trace, without computing anything."""
    found = []
    try:
        eqx.filter_eval_shape(
            lambda own, data: found.append(look(run(own, data, {}))), program, data
        )
    except jax.errors.JAXTypeError as error:
        raise ProgramError(
            "the program is compiled, so it must compute with jax.numpy, and take sizes from "
            f"shapes or data.num_groups: {str(error).splitlines()[0]}"
        ) from error
    return found[0]


def parts_of(tree: object, kind: type) -> list[Any]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def structure_of(trace: Trace) -> Structure:
    """As the sites declare it: by their priors, their plates, and any `infer={"axes": ...}`."""
    width = math.prod(jnp.shape(trace.observed["value"])[2:])
    process = trace.process(tuple(range(width)))
    sites = tuple(_site_of(site) for site in trace.latent.values())
    priors = {
        name: site["fn"].prior
        for name, site in trace.latent.items()
        if isinstance(site["fn"], Probabilities)
    }
    sizes = {axis: size for s in sites for axis, size in zip(s.axes, s.shape, strict=False)}
    by_axis = {site.axes[-1]: priors[site.name] for site in sites if site.name in priors}
    rows, mixtures = by_axis.get("next_state"), by_axis.get("component")
    emissions = [own.distribution for own in parts_of(process, DistributionEmission)]
    gaussians = (process.num_states or 1) * sizes.get("component", 1) * sizes.get("position", 1)
    # NumPyro's distributions score each feature apart.
    values = width + gaussians * (1 + process.state_dim + (width if emissions else 0))
    values += 3 * process.state_dim**2
    for chain in parts_of(process, SegmentChain):
        values += _VALUES_PER_SEGMENT * math.prod(chain.log_durations.shape[-2:])
    varying = [c for c in parts_of(process, MarkovChain) if c.log_transition.ndim > 2]
    values += sum(chain.num_states**2 for chain in varying)
    held = {name: getattr(site["fn"], "prior", None) for name, site in trace.latent.items()}
    weights = {name: own for name, own in held.items() if isinstance(own, NormalWeights)}
    values += sum(_VALUES_PER_PREDICTOR * math.prod(w.point_shape[:-1]) for w in weights.values())
    entering: tuple[str, ...] = ()
    num_states = process.num_states
    if isinstance(process, FactorMixture):
        entering, num_states = (("weights",), num_states) if "weights" in priors else ((), None)
    elif parts_of(process, MarkovChain) and {"initial", "transition"} <= priors.keys():
        entering = "initial", "transition"
    return Structure(
        sites,
        trace.observed["name"],
        tuple(range(width)),
        cells_of(sites),
        entering,
        num_states,
        process.state_dim,
        values,
        grouped=isinstance(process, AbstractGrouped),
        truncated=rows is not None and rows.nonparametric,
        ordered=rows is not None and rows.ordered,
        growing_mixtures=mixtures is not None and mixtures.nonparametric,
        has_mode=all(prior.has_mode for prior in priors.values()),
        single_precision=not (process.state_dim or weights)
        and all(s.update == "conjugate" for s in sites)
        and not emissions,
        symbolic="symbol" in sizes
        or any(isinstance(unwrapped(e), _SYMBOLIC) for e in emissions)
        or any(own.family == "bernoulli" for own in parts_of(process, CountReadout)),
        exchangeable="cell" not in sizes,
        packs=isinstance(trace.chain, Sequences),
        fitted_locally=tuple(weights),
    )


def cells_of(sites: tuple[Site, ...]) -> tuple[int, ...]:
    by_state = [site for site in sites if site.update == "by state"]
    if not by_state:
        return ()
    by_feature = all(site.axes[1:2] == ("feature",) for site in by_state)
    return by_state[0].shape[: 2 if by_feature else 1]


def _site_of(site: Message) -> Site:
    name, prior, shape = site["name"], site["fn"], jnp.shape(site["value"])
    if isinstance(prior, AbstractConjugateSite):
        axes = prior.block(name).axes
        return Site(name, shape, axes, "conjugate", not isinstance(prior, Regressions))
    plates = {len(prior.batch_shape) + plate.dim: plate.name for plate in site["cond_indep_stack"]}
    plates |= dict(enumerate(site["infer"].get("axes", ()), len(prior.batch_shape)))
    axes = tuple(plates.get(axis, f"{name}_dim_{axis}") for axis in range(len(shape)))
    by_state = axes[:1] == ("state",) and bool(prior.batch_shape)
    is_dirichlet = type(unwrapped(prior)) is dist.Dirichlet and site["scale"] is None
    return Site(name, shape, axes, "by state" if by_state else "joint", is_dirichlet)
