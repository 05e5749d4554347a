"""Checking a user's program, whose sites may be used in any way at all."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from sonorant.data.batch import Batch
from sonorant.data.dataset import Dataset
from sonorant.distributions.chain import AbstractChain
from sonorant.distributions.families import DistributionEmission
from sonorant.distributions.probabilities import check_probabilities
from sonorant.distributions.sequences import ProgramData, ProgramError
from sonorant.distributions.sites import AbstractConjugateSite, AbstractHierarchical
from sonorant.distributions.state_space import StateSpaceProcess
from sonorant.inference.program.dependence import Sources, sources_of
from sonorant.inference.program.running import Checked, Trace, log_densities, run
from sonorant.inference.program.sites import prior_draws
from sonorant.inference.program.structure import (
    Site,
    Structure,
    abstractly,
    cells_of,
    parts_of,
    structure_of,
)
from sonorant.inference.program.symmetry import cells_are_independent, find_state_axes
from sonorant.runtime.compiled import compiled

# Sites cannot have these names, since their values are kept in one dictionary with them.
_VALUES, _GROUPS, _INPUTS, _OBSERVED = "data.values", "data.groups", "data.inputs", "data.observed"
_LENGTHS = "data.lengths"


def inspect(program: Callable, data: Dataset, training: ProgramData) -> Structure:
    """Run the program on some of its data, and raise if the drivers cannot serve it."""
    structure = abstractly(lambda trace: _checked_structure(trace, training), program, training)
    sources, digest = _dependence(program, training, structure)
    sites = _with_updates(structure.sites, sources)
    likelihood = sources["likelihood"].all
    priors = frozenset().union(*(own.all for own in sources["priors"].values()))
    for name in sources["priors"].keys() - {site.name for site in sites}:
        if _VALUES in sources["priors"][name].all:
            raise ProgramError(
                f"the factor {name!r} reads data.values, which only the chain may score"
            )
    abstractly(lambda trace: _check_settings(trace, sites), program, training)
    # With the digest, what is compiled from here on serves the same program's next fit too.
    structure = structure._replace(sites=sites, cells=cells_of(sites), digest=digest)
    values, other_values = _typical_values(program, training, structure)
    structure = structure._replace(
        columns=_check_values(program, training, values, structure, data)
    )
    if _VALUES in likelihood:
        _check_causal(program, training, values, structure)
    axes = find_state_axes(program, training, structure, values)
    sites = tuple(_with_axes(site, axes) for site in sites)
    if structure.cells and not cells_are_independent(
        program, training, structure, values, other_values
    ):
        sites = _all_joint(sites)
    sites_hold, arrays_hold = _same_on_more_data(program, training)
    reads = (likelihood | priors) & {_VALUES, _GROUPS, _INPUTS, _LENGTHS}
    return structure._replace(
        sites=sites,
        cells=cells_of(sites),
        entering=(),
        exchangeable=axes is not None,
        packs=structure.packs and not reads and arrays_hold,
        divisible=sites_hold,
        reads_values=_VALUES in likelihood,
        reads_groups=_GROUPS in likelihood,
    )


def _checked_structure(trace: Trace, training: ProgramData) -> Structure:
    name, chain, whole = trace.observed["name"], trace.chain, training.batch.values.shape
    shape = jnp.shape(trace.observed["value"])
    if shape != (whole[0], *chain.event_shape) or shape[1] != training.num_frames:
        raise ProgramError(
            f"the site {name!r} observes the shape {shape} by a chain of {chain.event_shape}, but "
            f"both must cover all of data.values, {whole}, or some of its features"
        )
    if not trace.latent:
        raise ProgramError("the program samples no site, so there is nothing to fit")
    return structure_of(trace)


def _check_settings(trace: Trace, sites: tuple[Site, ...]) -> None:
    for site in sites:
        prior = trace.latent[site.name]["fn"]
        learns = isinstance(prior, AbstractConjugateSite) and isinstance(
            prior.prior, AbstractHierarchical
        )
        if learns and site.update != "conjugate":
            raise ProgramError(
                f"the site {site.name!r} has settings to learn, so it must reach the chain as it is"
            )


def _dependence(
    program: Callable, training: ProgramData, structure: Structure
) -> tuple[dict[str, Any], str]:
    """What reaches each prior and each part of the likelihood; and a digest of the operations.

    The likelihood is affine in its "slots", which are the arrays of the package's own chains and
    emissions. What NumPyro's distributions score is the "rest".
    """
    batch = training.batch
    units = {name: own for name, own in training.encoding._asdict().items() if own is not None}

    def flat(tree: Any) -> Array:
        arrays = jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))
        return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, arrays)])

    def parts(given: dict[str, Array]) -> dict[str, Any]:
        read = batch._replace(
            values=given[_VALUES],
            lengths=given[_LENGTHS],
            inputs=given[_INPUTS],
            groups=given[_GROUPS],
        )
        fields: Any = {name: given[f"data.{name}"] for name in units}
        encoding = training.encoding._replace(**fields)
        trace = run(program, replace(training, batch=read, encoding=encoding), given)
        process = trace.process(structure.columns)
        observed = Batch(given[_OBSERVED], np.asarray(batch.lengths), batch.starts)
        own, foreign = eqx.partition(
            process, lambda node: not _is_foreign(node), is_leaf=_is_foreign
        )
        rest = flat([_scored(node, observed) for node in jax.tree.leaves(foreign, _is_foreign)])
        priors = {
            name: flat(site["fn"].prior)
            if isinstance(site["fn"], AbstractConjugateSite)
            else log_densities(site)
            for name, site in (trace.latent | trace.factors).items()
        }
        both = jnp.concatenate([flat(own), rest])
        return {"slots": flat(own), "rest": rest, "likelihood": both, "priors": priors}

    inputs = {site.name: jax.ShapeDtypeStruct(site.shape, float) for site in structure.sites}
    inputs[_OBSERVED] = jax.ShapeDtypeStruct((*batch.starts.shape, len(structure.columns)), float)
    inputs |= {f"data.{name}": own for name, own in units.items()}
    read = batch.values, training.lengths, training.inputs, training.groups
    sources, operations = sources_of(
        parts, inputs | dict(zip((_VALUES, _LENGTHS, _INPUTS, _GROUPS), read, strict=True))
    )
    digest = hashlib.sha256(operations.pretty_print(use_color=False).encode())
    for constant in operations.consts:
        digest.update(np.ascontiguousarray(constant))
    return sources, digest.hexdigest()[:24]


def _is_foreign(node: Any) -> bool:
    return isinstance(node, DistributionEmission | StateSpaceProcess)


def _scored(node: DistributionEmission | StateSpaceProcess, observed: Batch) -> Any:
    """Only what reaches the scores matters, so an emission of some columns may take any."""
    if isinstance(node, StateSpaceProcess):
        return node.system
    width = math.prod(node.distribution.event_shape)
    return node.scores(observed._replace(values=observed.values[..., :width]))


def _with_updates(sites: tuple[Site, ...], sources: dict[str, Any]) -> tuple[Site, ...]:
    names, priors = {site.name for site in sites}, sources["priors"]
    slots: Sources = sources["slots"]

    def elsewhere(name: str) -> bool:
        """Whether it acts on another prior, or another site on its own."""
        on_others = any(name in own.all for other, own in priors.items() if other != name)
        return on_others or bool(priors[name].all & names - {name})

    def updated(site: Site) -> Site:
        # The log potentials are affine in a site's features only if those reach them unchanged.
        changed = slots.mixed | (slots.copied if site.probabilities else slots.logged)
        has_family = site.probabilities or site.update == "conjugate"
        affine = site.name not in changed | sources["rest"].all and not elsewhere(site.name)
        if has_family and affine and site.name in slots.all:
            return site._replace(update="conjugate")
        return site._replace(update="joint") if site.update == "conjugate" else site

    sites = tuple(map(updated, sites))
    by_state = {site.name for site in sites if site.update == "by state"}
    joint = {site.name for site in sites if site.update == "joint"}
    beyond = [slots, *(own for name, own in priors.items() if name not in by_state)]
    within = [sources["rest"], *(priors[name] for name in by_state)]
    if any(own.all & by_state for own in beyond) or any(own.all & joint for own in within):
        return _all_joint(sites)
    return sites


def _all_joint(sites: tuple[Site, ...]) -> tuple[Site, ...]:
    return tuple(s._replace(update="joint") if s.update == "by state" else s for s in sites)


def _with_axes(site: Site, state_axes: dict[str, tuple[int, ...]] | None) -> Site:
    found = dict(zip((state_axes or {}).get(site.name, ()), ("state", "next_state"), strict=False))
    return site._replace(axes=tuple(found.get(axis, own) for axis, own in enumerate(site.axes)))


def _typical_values(
    program: Callable, training: ProgramData, structure: Structure
) -> list[dict[str, np.ndarray]]:
    """Two draws of the sites. Vague priors overflow now and then, so these are the most central."""
    checked = Checked(program, structure.digest)
    draws = jax.device_get(prior_draws(checked, training, structure.gradient_sites, True)[0])
    flat = np.hstack([own.reshape(len(own), -1) for own in draws.values()])
    ranks = flat.argsort(0).argsort(0) - len(flat) // 2
    central = (ranks**2).sum(1).argsort()[:2]
    return [{name: own[draw] for name, own in draws.items()} for draw in central]


@compiled
def _look(
    program: Callable, training: ProgramData, structure: Structure, values: dict[str, Any]
) -> tuple:
    """What is observed, which frames the emission could give, and the chain's probabilities."""
    trace, shape = run(program, training, values), training.batch.starts.shape
    process = trace.process(structure.columns)
    observed = jnp.reshape(trace.observed["value"], (*shape, -1))
    supported = jnp.ones(shape, bool)
    for emission in parts_of(process, DistributionEmission):
        # Emissions of single columns have checked those themselves.
        if math.prod(emission.distribution.event_shape) == observed.shape[-1]:
            supported &= emission.supports(observed)
    logs = [(c.log_initial, c.log_transition) for c in parts_of(process, AbstractChain)]
    return observed, supported, jax.tree.map(jnp.exp, logs)


def _check_values(
    program: Callable,
    training: ProgramData,
    values: dict[str, np.ndarray],
    structure: Structure,
    data: Dataset,
) -> tuple[int, ...]:
    """The features that are observed, once they and the chain's probabilities are found valid."""
    observed, supported, chains = jax.device_get(_look(program, training, structure, values))
    for chain in chains:
        for name, own in zip(("initial", "transition"), chain, strict=True):
            check_probabilities(f"the chain's {name}", own)
    site, in_any_units = structure.observed, structure.packs
    standardized = training.encoding.mean is None
    if standardized and not in_any_units:
        raise ProgramError(
            f"the site {site!r} scores the data's own units, so the model must not standardise it"
        )
    return _columns_of(site, observed, supported, data, np.asarray(training.values), training.batch)


def _columns_of(
    site: str,
    observed: np.ndarray,
    supported: np.ndarray,
    data: Dataset,
    values: np.ndarray,
    batch: Batch,
) -> tuple[int, ...]:
    """The features that are observed. A function of them would need a Jacobian to be scored."""
    valid = np.asarray(batch.valid)
    frames, columns = values[valid], []
    for own in observed[valid].reshape(len(frames), -1).T:
        same = (np.isclose(own[:, None], frames, 1e-6, 0) | np.isnan(frames)).all(0)
        if not (matches := [int(c) for c in np.flatnonzero(same) if c not in columns]):
            raise ProgramError(
                f"the site {site!r} observes something other than features of data.values, so its "
                "scores would not be in the data's units; transform the data, or the emission"
            )
        columns.append(matches[0])
    seen = valid & ~np.isnan(values[..., columns]).any(-1)
    if (outside := seen & ~supported).any():
        row, frame = np.argwhere(outside)[0]
        raise ValueError(
            f"{data.names[row]}: frame {frame} is {data[int(row)][frame, columns]}, which the "
            f"emission of the site {site!r} cannot give"
        )
    return tuple(columns)


@compiled
def _scores_reading(
    program: Callable, training: ProgramData, structure: Structure, values: Any, read: Any
) -> Array:
    trace = run(program, replace(training, batch=training.batch._replace(values=read)), values)
    return trace.process(structure.columns).log_predictive(training.batch)


def _check_causal(
    program: Callable, training: ProgramData, values: dict[str, Any], structure: Structure
) -> None:
    """A chain may read earlier frames. If it read the ones that it scores, it would be no density.

    So the later half of one sequence is changed where the program reads it, and not where observed.
    """
    batch = training.batch
    row, half = int(batch.lengths.argmax()), training.num_frames // 2
    changed = np.array(batch.values)
    swings = 10 * (1 + np.nanmax(abs(changed))) * (-2.0) ** (np.arange(len(changed[row])) % 2)
    changed[row, half:, list(structure.columns)] += swings[half:]
    before, after = (
        np.array(_scores_reading(program, training, structure, values, read))
        for read in (batch.values, changed)
    )
    before[row, half + 1 :] = after[row, half + 1 :] = 0
    if not np.allclose(before, after, 1e-9, equal_nan=True):
        raise ProgramError(
            f"the chain of the site {structure.observed!r} depends on more of data.values than "
            "each frame's past; compute a mean or scale outside the program, or use it in a prior"
        )


def _same_on_more_data(program: Callable, training: ProgramData) -> tuple[bool, bool]:
    """Whether the sites, and the likelihood's arrays, keep their shapes on a larger batch."""
    batch = training.batch._replace(gaps=None)
    larger = jax.tree.map(
        lambda x: np.broadcast_to(x.dtype.type(1), (*np.add(x.shape[:2], 1), *x.shape[2:])), batch
    )

    def shapes(trace: Trace) -> list[list]:
        values = [site["value"] for site in trace.latent.values()]
        return [list(map(np.shape, jax.tree.leaves(own))) for own in (values, trace.process(()))]

    own = abstractly(shapes, program, training)
    try:
        other = abstractly(shapes, program, replace(training, batch=larger))
    except (ValueError, TypeError):
        # It holds arrays of its own that are as long as the data.
        return False, False
    return own[0] == other[0], own == other
