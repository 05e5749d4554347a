"""What a program is made of: its sites, which are conjugate, what it observes and what it reads."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Float

from sonorant.data.batch import Batch
from sonorant.data.dataset import Dataset
from sonorant.distributions import HiddenMarkov
from sonorant.distributions.probabilities import check_probabilities
from sonorant.inference.program.dependence import Sources, sources_of
from sonorant.inference.program.running import (
    ProgramData,
    ProgramError,
    Trace,
    log_density,
    run,
    unwrapped,
)
from sonorant.inference.program.sites import Site, coordinates_in, draw_from_prior
from sonorant.inference.program.symmetry import find_state_axes

MOST_COORDINATES = 1000
_PRIOR_DRAWS = 31
# Sites cannot have these names, since their values are kept in one dictionary with them.
_VALUES, _GROUPS, _OBSERVED = "data.values", "data.groups", "data.observed"


class Structure(NamedTuple):
    """All that compiled code depends on. The `digest` is of the program's operations.

    `columns` are the features that the chain observes. `num_states` is None for a continuous
    state. The states are `exchangeable` if renumbering the sites' state axes changes nothing. If
    not `divisible`, some site has an entry for each training sequence or frame.
    """

    function: Callable
    digest: str
    sites: tuple[Site, ...]
    columns: tuple[int, ...]
    num_states: int | None
    num_groups: int
    exchangeable: bool
    divisible: bool
    reads_values: bool
    reads_groups: bool
    symbolic: bool

    @property
    def gradient_sites(self) -> tuple[Site, ...]:
        return tuple(site for site in self.sites if not site.conjugate)


class Inspection(NamedTuple):
    """`typical` has the gradient sites' coordinates in some draws from the prior."""

    structure: Structure
    concentrations: dict[str, np.ndarray]
    typical: Float[np.ndarray, "draws coordinates"]


def inspect(function: Callable, data: Dataset, batch: Batch) -> Inspection:
    """Run the program on the training data, and raise if the drivers cannot serve it."""
    try:
        signature(function).bind(data)
    except TypeError:
        raise ProgramError("a program takes one argument, its data") from None
    training = ProgramData.of(batch, len(data.group_names))
    outline = _outline(function, training)
    sources, digest = _dependence(function, training, batch, outline)
    sites = tuple(
        Site(
            name,
            shape.shape,
            (),
            name in outline.dirichlet and _is_conjugate(name, sources, outline),
        )
        for name, shape in outline.values.items()
    )
    others = tuple(site for site in sites if not site.conjugate)
    for name in outline.factors:
        if _VALUES in sources["priors"][name].all:
            raise ProgramError(
                f"the factor {name!r} reads data.values, which only the chain may score"
            )
    keys = jax.random.split(jax.random.key(0), _PRIOR_DRAWS)
    draws, typical, concentrations = jax.device_get(_draw(function, others, training, keys))
    if typical.shape[1] > MOST_COORDINATES:
        raise ProgramError(
            f"the sites that are not conjugate hold {typical.shape[1]:,} numbers, and the limit is "
            f"{MOST_COORDINATES:,}; run the program with NumPyro's own samplers"
        )
    # Vague priors overflow now and then, and the draw nearest their medians is safe to look at.
    typical = np.where(np.isfinite(typical), typical, np.sign(np.nan_to_num(typical)) * 30).clip(
        -1e30, 1e30
    )
    ranks = typical.argsort(0).argsort(0) - _PRIOR_DRAWS // 2
    values = {name: own[(ranks**2).sum(1).argmin()] for name, own in draws.items()}
    observed, supported, probabilities = jax.device_get(_look(function, training, values))
    for name, own in probabilities.items():
        check_probabilities(f"the chain's {name}", own)
    columns = _columns_of(outline.observed, observed, supported, data, batch)
    reads_values = _VALUES in sources["chain"].all | sources["scores"].all
    if reads_values:
        _check_causal(function, training, values, columns)
    own_batch = batch._replace(values=batch.values[..., list(columns)])
    axes = outline.num_states and find_state_axes(
        function, training, own_batch, values, outline.num_states
    )
    structure = Structure(
        function,
        digest,
        tuple(
            site._replace(axes=_axis_names(site, (axes or {}).get(site.name, ()))) for site in sites
        ),
        columns,
        outline.num_states,
        training.num_groups,
        exchangeable=bool(axes),
        divisible=_is_divisible(function, training, outline),
        reads_values=reads_values,
        reads_groups=_GROUPS in sources["chain"].all | sources["scores"].all,
        symbolic=outline.symbolic,
    )
    conjugate = {site.name: concentrations[site.name][0] for site in sites if site.conjugate}
    return Inspection(structure, conjugate, typical)


class _Outline(NamedTuple):
    """What can be known without computing. `values` has the latent sites' shapes, in order."""

    values: dict[str, jax.ShapeDtypeStruct]
    dirichlet: set[str]
    factors: list[str]
    observed: str
    width: int
    num_states: int | None
    symbolic: bool


def _outline(function: Callable, training: ProgramData) -> _Outline:
    found = []

    def look(training: ProgramData) -> None:
        found.append(_outline_of(draw_from_prior(function, training, jax.random.key(0)), training))

    try:
        jax.eval_shape(look, training)
    except jax.errors.JAXTypeError as error:
        raise ProgramError(
            "the program is compiled, so it must compute with jax.numpy, and take sizes from "
            f"shapes or data.num_groups: {str(error).splitlines()[0]}"
        ) from error
    except NotImplementedError as error:
        raise ProgramError(
            "the program has a prior that cannot be sampled; give it a proper one"
        ) from error
    return found[0]


def _outline_of(trace: Trace, training: ProgramData) -> _Outline:
    name, chain = trace.observed["name"], trace.chain
    if (shape := jnp.shape(trace.observed["value"])) != (
        len(training.lengths),
        *chain.event_shape,
    ) or shape[1] != training.num_frames:
        raise ProgramError(
            f"the site {name!r} observes the shape {shape} by a chain of {chain.event_shape}, but "
            f"both must cover all of data.values, {training.values.shape}, or some of its features"
        )
    if not trace.latent:
        raise ProgramError("the program samples no site, so there is nothing to fit")
    markov = isinstance(chain, HiddenMarkov)
    symbols = (
        dist.CategoricalProbs,
        dist.CategoricalLogits,
        dist.BernoulliProbs,
        dist.BernoulliLogits,
    )
    return _Outline(
        {n: jax.ShapeDtypeStruct(jnp.shape(s["value"]), float) for n, s in trace.latent.items()},
        {
            n
            for n, s in trace.latent.items()
            if type(unwrapped(s["fn"])) is dist.Dirichlet and s["scale"] is None
        },
        list(trace.factors),
        name,
        int(np.prod(shape[2:])),
        chain.num_states if markov else None,
        markov and isinstance(unwrapped(chain.emission), symbols),
    )


def _dependence(
    function: Callable, training: ProgramData, batch: Batch, outline: _Outline
) -> tuple[dict[str, Any], str]:
    """What reaches the chain's probabilities, the rest of it, and each prior; and a digest."""

    def parts(given: dict[str, Array]) -> dict[str, Any]:
        trace = run(
            function, replace(training, values=given[_VALUES], groups=given[_GROUPS]), given
        )
        chain, flat = (
            trace.chain,
            lambda tree: jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(tree)]),
        )
        if isinstance(chain, HiddenMarkov):
            scores = chain.scores(batch._replace(values=given[_OBSERVED], gaps=None))
            steps = flat(chain.probabilities or chain.chain)
            # The logarithms of a site are not the probabilities whose counts would update it.
            steps = steps if chain.probabilities else jnp.exp(steps)
        else:
            scores, steps = flat(chain.system), jnp.zeros(0)
        priors = {name: log_density(site) for name, site in (trace.latent | trace.factors).items()}
        return {"chain": steps, "scores": scores, "priors": priors}

    observed = jax.ShapeDtypeStruct((*batch.starts.shape, outline.width), float)
    inputs = {_VALUES: training.values, _GROUPS: training.groups, _OBSERVED: observed}
    sources, operations = sources_of(parts, outline.values | inputs)
    digest = hashlib.sha256(operations.pretty_print(use_color=False).encode())
    for constant in operations.consts:
        digest.update(np.ascontiguousarray(constant))
    return sources, digest.hexdigest()[:24]


def _is_conjugate(name: str, sources: dict[str, Any], outline: _Outline) -> bool:
    """A Dirichlet site is if its entries are themselves the chain's probabilities, and do nothing
    else. Only then are the log potentials affine in their logarithms.
    """
    priors: dict[str, Sources] = sources["priors"]
    elsewhere = [sources["scores"], *(own for other, own in priors.items() if other != name)]
    fixed_prior = priors[name].all & outline.values.keys() == {name}
    unmixed = name not in sources["chain"].mixed and all(name not in own.all for own in elsewhere)
    return outline.num_states is not None and fixed_prior and unmixed


def _draw(
    function: Callable, others: tuple[Site, ...], training: ProgramData, keys: Array
) -> tuple:
    """Each site's values, the coordinates of the `others`, and any Dirichlet's concentrations."""

    def one(training: ProgramData, key: Array) -> tuple:
        trace = draw_from_prior(function, training, key)
        values = {name: site["value"] for name, site in trace.latent.items()}
        priors = {name: unwrapped(site["fn"]) for name, site in trace.latent.items()}
        concentrations = {
            name: jnp.broadcast_to(prior.concentration, values[name].shape).astype(float)
            for name, prior in priors.items()
            if isinstance(prior, dist.Dirichlet)
        }
        return values, coordinates_in(trace, others), concentrations

    return jax.jit(lambda training, keys: jax.lax.map(partial(one, training), keys))(training, keys)


def _look(function: Callable, training: ProgramData, values: dict[str, np.ndarray]) -> tuple:
    """What is observed, which of it the emission can give, and the chain's probabilities."""

    def look(training: ProgramData, values: dict[str, Array]) -> tuple:
        trace = run(function, training, values)
        chain, observed = trace.chain, jnp.asarray(trace.observed["value"])
        if not isinstance(chain, HiddenMarkov):
            return observed, jnp.ones(observed.shape[:2], bool), {}
        logs = {"initial": chain.chain.log_initial, "transition": chain.chain.log_transition}
        return observed, chain.supports(observed), jax.tree.map(jnp.exp, logs)

    return jax.jit(look)(training, values)


def _columns_of(
    site: str, observed: np.ndarray, supported: np.ndarray, data: Dataset, batch: Batch
) -> tuple[int, ...]:
    """The features that are observed. A function of them would need a Jacobian to be scored."""
    valid = np.asarray(batch.valid)
    frames, columns = np.asarray(batch.values)[valid], []
    for own in observed[valid].reshape(len(frames), -1).T:
        same = (np.isclose(own[:, None], frames, 1e-6, 0) | np.isnan(frames)).all(0)
        if not (matches := [int(c) for c in np.flatnonzero(same) if c not in columns]):
            raise ProgramError(
                f"the site {site!r} observes something other than features of data.values, so its "
                "scores would not be in the data's units; transform the data, or the emission"
            )
        columns.append(matches[0])
    seen = valid & ~np.isnan(np.asarray(batch.values)[..., columns]).any(-1)
    if (outside := seen & ~supported).any():
        row, frame = np.argwhere(outside)[0]
        raise ValueError(
            f"{data.names[row]}: frame {frame} is {data[int(row)][frame, columns]}, which the "
            f"emission of the site {site!r} cannot give"
        )
    return tuple(columns)


def _check_causal(
    function: Callable,
    training: ProgramData,
    values: dict[str, Any],
    columns: tuple[int, ...],
) -> None:
    """A chain may read earlier frames. If it read the ones that it scores, it would be no density.

    So the later half of one sequence is changed where the program reads it, and not where observed.
    """
    row, changed = int(training.lengths.argmax()), np.array(training.values)
    half = training.num_frames // 2
    swings = 10 * (1 + np.nanmax(abs(changed))) * (-2.0) ** (np.arange(len(changed[row])) % 2)
    changed[row, half:, list(columns)] += swings[half:]
    observed = run(function, training, values).observed

    @jax.jit
    def scores(read: Array) -> Array:
        chain = run(function, replace(training, values=read), values).chain
        return chain.log_predictive(observed["value"]).at[row, half + 1 :].set(0)

    if not np.allclose(scores(training.values), scores(changed), 1e-9, equal_nan=True):
        raise ProgramError(
            f"the chain of the site {observed['name']!r} depends on more of data.values than each "
            "frame's past; compute a mean or scale outside the program, or use it in a prior"
        )


def _is_divisible(function: Callable, training: ProgramData, outline: _Outline) -> bool:
    """Whether the sites keep their shapes on more sequences and frames."""
    rows, frames = len(training.lengths) + 1, training.num_frames + 1
    larger = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            (rows, frames, x.shape[2]) if x.ndim > 1 else (rows,), x.dtype
        ),
        training,
    )
    try:
        return _outline(function, larger).values == outline.values
    except (ValueError, TypeError):
        # It holds arrays of its own that are as long as the data.
        return False


def _axis_names(site: Site, state_axes: tuple[int, ...]) -> tuple[str, ...]:
    names = dict(zip(state_axes, ("state", "next_state"), strict=False))
    return tuple(names.get(axis, f"{site.name}_dim_{axis}") for axis in range(len(site.shape)))
