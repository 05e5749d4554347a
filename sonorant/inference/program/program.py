"""A model's program with its data's encoding: the one thing that every driver runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from inspect import signature
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import DTypeLike

from sonorant.data.batch import (
    MOST_ROWS_ON_A_CPU,
    Batch,
    Packing,
    in_stretches,
    one_per_row,
    one_row_per_group,
    pack,
)
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding
from sonorant.data.graphs import pack_graphs
from sonorant.distributions.blocks import AbstractBlock, ProbabilityBlock, UnnamedBlock
from sonorant.distributions.families import unwrapped
from sonorant.distributions.gradient_sites import JOINT_SITES, STATE_SITES
from sonorant.distributions.prior import Fixed
from sonorant.distributions.probabilities import safe_exp
from sonorant.distributions.process import AbstractProcess, Memory
from sonorant.distributions.sequences import ProgramData, ProgramError
from sonorant.distributions.sites import AbstractConjugateSite, Regressions
from sonorant.distributions.sticks import StatedDirichlet
from sonorant.inference.model import AbstractModel, Features, FunctionModel, Statistics
from sonorant.inference.program.additions import OCCUPANCY, AveragedEmission, tilted
from sonorant.inference.program.inspection import inspect
from sonorant.inference.program.running import Checked, Trace, run
from sonorant.inference.program.sites import (
    PriorScale,
    ProgramSites,
    SiteGroup,
    SitesBlock,
    prior_draws,
    prior_scale,
)
from sonorant.inference.program.structure import Structure, abstractly, structure_of
from sonorant.kernels import forms
from sonorant.runtime.notices import listing

# A deterministic site is kept for every draw, so one with a value for each frame is left out.
_MOST_DETERMINISTIC_VALUES = 1000
# A user's program is tried on this much data, and on all of it only if it reads the data itself.
_TRIAL_SEQUENCES, _TRIAL_FRAMES = 2, 200
_STRUCTURES: dict[Any, Structure] = {}


def as_model(model: Any) -> AbstractModel:
    if isinstance(model, AbstractModel):
        return model
    if not callable(model) or isinstance(model, type):
        raise TypeError(
            f"model must be a model such as GaussianHMM(3), or a function, not {model!r}"
        )
    try:
        signature(model).bind(None)
    except TypeError:
        raise ProgramError("a program takes one argument, its data") from None
    return FunctionModel(model)


class Program(eqx.Module):
    """Tracing the model gives its blocks of parameters, and running it gives the likelihood.

    `training` is the data on which priors are found. It is None unless the program reads its data,
    as `group_names` is unless that has named groups. `scales` has each block of gradient sites'.
    """

    model: AbstractModel
    encoding: Encoding
    structure: Structure = eqx.field(static=True)
    training: Batch | None = None
    scales: dict[str, PriorScale] = eqx.field(default_factory=dict)
    group_names: tuple[str, ...] = eqx.field(static=True, default=())
    has_groups: bool = eqx.field(static=True, default=False)

    @staticmethod
    def of(model: AbstractModel, encoding: Encoding, data: Dataset | None = None) -> "Program":
        """The model must have been adapted to the data, which a built-in one does not need."""
        with jax.enable_x64(True):
            if model.built_in:
                program = Program(model, encoding, _declared_structure(model, encoding))
            else:
                assert data is not None
                program = _inspected(model, encoding, data)
            structure, groups = program.structure, program.site_groups
            if not groups:
                return program
            checked = Checked(model, structure.digest)
            # Inspection has compiled the draws of every site already.
            wanted = structure.gradient_sites, not model.built_in
            coordinates = prior_draws(checked, program._data(), *wanted)[1]
        scales = {name: prior_scale(coordinates, group) for name, group in groups.items()}
        return replace(program, scales=scales)

    @property
    def site_groups(self) -> dict[str, SiteGroup]:
        """The sites that gradients update, by their block."""
        structure = self.structure
        groups = {
            JOINT_SITES: SiteGroup(structure.updated("joint"), ()),
            STATE_SITES: SiteGroup(structure.updated("by state"), structure.cells),
        }
        return {name: group for name, group in groups.items() if group.sites}

    @property
    def streams(self) -> bool:
        """Whether data too large for memory can be fitted in parts."""
        return self.structure.packs and not (self.site_groups or self.structure.fitted_locally)

    def _data(self, batch: Batch | None = None) -> ProgramData:
        batch = batch or self.training or _empty_batch(self.encoding)
        return ProgramData(batch, self.encoding, len(self.group_names) or 1)

    def run(self, features: Features, batch: Batch | None = None) -> Trace:
        values = {}
        for site in self.structure.updated("conjugate"):
            own = jnp.asarray(features[site.name])
            values[site.name] = safe_exp(own) if site.probabilities else own
        for name, group in self.site_groups.items():
            values |= group.split(features[name])
        for site in self.structure.group_effects:
            # `inference.new_groups` puts an entry for each new group in place of the last.
            if (new := features.get(site.name)) is not None:
                values[site.name] = jnp.concatenate([values[site.name][..., :-1], new], -1)
        return run(self.model, self._data(batch), values)

    def blocks(self) -> dict[str, AbstractBlock]:
        structure, data = self.structure, self._data()
        latent, blocks = run(self.model, data, {}).latent, dict[str, AbstractBlock]()
        for name, shape, axes, *_ in structure.updated("conjugate"):
            prior = unwrapped(latent[name]["fn"])
            if isinstance(prior, AbstractConjugateSite):
                blocks[name] = prior.block(name)
            else:
                counts = jnp.broadcast_to(prior.concentration, shape).astype(float)
                blocks[name] = ProbabilityBlock(StatedDirichlet(counts), axes, name)
        for name, group in self.site_groups.items():
            center, spread = map(jnp.asarray, self.scales[name][:2])
            sites = ProgramSites(spread, None, center, self.model, data, group)
            blocks[name] = SitesBlock(sites, group.sites[0].axes[: len(group.cells)])
        if structure.num_states and not structure.entering:
            blocks[OCCUPANCY] = UnnamedBlock(Fixed(jnp.zeros(structure.num_states)), ("state",))
        return blocks

    def block_shapes(self) -> dict[str, AbstractBlock]:
        """The blocks with their names and axes, but without the cost of building their priors."""
        with jax.enable_x64(True):
            return eqx.filter_eval_shape(_blocks, self)

    def dims(self) -> dict[str, tuple[str, ...]]:
        """The names of each parameter's axes. One column's own emission has its own features."""
        dims = {n: axes for block in self.block_shapes().values() for n, axes in block.dims.items()}
        for site in self.structure.group_effects:
            name = site.name.removesuffix("_effects")
            dims[f"{name}_by_group"] = max(site.axes, (*dims.get(name, ()), "group"), key=len)
        for name, axes in dims.items():
            column, own = name.rpartition(".")[0], ("feature", "other_feature", "symbol")
            dims[name] = tuple(f"{column}.{a}" if column and a in own else a for a in axes)
        return dims

    def process(self, features: Features, batch: Batch) -> AbstractProcess:
        """The likelihood. Under mean field, the features of the state sites have several points."""
        structure = self.structure
        points = features.get(STATE_SITES)
        if points is not None and points.ndim > len(structure.cells) + 1:

            def at(point: Array) -> Any:
                return self.process(features | {STATE_SITES: point}, batch)

            emission = AveragedEmission(lambda point: at(point).emission, points)
            return replace(at(points[0]), emission=emission)
        process = self.run(features, batch).process(structure.columns)
        return tilted(process, features[OCCUPANCY]) if OCCUPANCY in features else process

    def averaged[T](self, of_process: Callable[[Any], T], features: Features, batch: Batch) -> T:
        """A result of the process, or under mean field its mean over the joint sites' points."""
        points = features.get(JOINT_SITES)
        if points is None or points.ndim == 1:
            return of_process(self.process(features, batch))

        # Each point's pass is run again for its gradient, so that only one is ever held.
        @jax.checkpoint
        def at(point: Array) -> T:
            return of_process(self.process(features | {JOINT_SITES: point}, batch))

        return jax.tree.map(lambda each: each.mean(0), jax.lax.map(at, points))

    def bound(self, features: Features, batch: Batch, memory: Memory) -> tuple[Array, Memory]:
        return self.averaged(lambda process: process.bound(batch, memory), features, batch)

    def central(self, features: Features) -> Features:
        """The features with one point in place of a belief's several."""
        return features | {
            name: features[name].mean(0)
            for name, group in self.site_groups.items()
            if features[name].ndim > len(group.cells) + 1
        }

    def describe(self, features: Features) -> dict[str, Array]:
        """Every parameter by name, in the data's units."""
        named: dict[str, Array] = {}
        for name, block in self.blocks().items():
            named |= block.describe(features[name])
        if self.model.built_in and not self.site_groups:
            return named
        trace = self.run(features)
        derived = {name: jnp.asarray(value) for name, value in trace.deterministic.items()}
        for site in self.structure.updated("joint"):
            if isinstance(prior := trace.latent[site.name]["fn"], Regressions):
                named |= prior.own_block.describe(named.pop(site.name))
        process = trace.process(self.structure.columns)
        if self.structure.num_states and "transition" not in named | derived:
            steps = process.chain.moves.log_transition
            derived |= {"transition": jnp.exp(steps)} if steps.ndim == 2 else {}
        return named | {n: v for n, v in derived.items() if v.size <= _MOST_DETERMINISTIC_VALUES}

    def occupancy(self, statistics: Statistics) -> Float[np.ndarray, " states"] | None:
        """Expected frames in each discrete state, if there are any."""
        count, entering = self.structure.num_states, self.structure.entering
        if not entering:
            return statistics.get(OCCUPANCY)
        first, *others = (statistics[name].reshape(-1, count).sum(0) for name in entering)
        return sum(others, first)

    def pack(self, data: Dataset, rows: int | None = None) -> Packing:
        if self.structure.grouped:
            return one_row_per_group(data.lengths, self.owners(data))
        if not self.structure.packs:
            return one_per_row(data.lengths)
        # An accelerator's time is in its steps, so there rows are as many and short as can be.
        return pack(data.lengths, rows, len(data) if forms.on_accelerator() else MOST_ROWS_ON_A_CPU)

    def owners(self, data: Dataset) -> np.ndarray:
        """A number for each sequence, shared by those that must stay together."""
        if not self.structure.grouped:
            return np.arange(len(data))
        most = self.model.most_group_frames
        return in_stretches(data.lengths, data.group_index, most) if most else data.group_index

    def batch(
        self,
        data: Dataset,
        packing: Packing,
        dtype: DTypeLike,
        labels: Sequence[np.ndarray] | None = None,
    ) -> Batch:
        frames = [self.encoding.apply(own) for own in data]
        groups = None if self.training is None else self._groups_of(data)
        batch = packing.batch(
            frames, dtype, labels, inputs=self.model.inputs_for(data, frames), groups=groups
        )
        if data.graphs is None:
            return batch
        return batch._replace(graphs=pack_graphs(data.graphs, packing))

    def _groups_of(self, data: Dataset) -> np.ndarray:
        """Each sequence's number among the training groups, which any new ones follow."""
        assert self.training
        if self.structure.divisible and not self.structure.reads_groups:
            return np.zeros(len(data), int)
        numbers = {name: number for number, name in enumerate(self.group_names)}
        groups = np.array([numbers.get(name, -1) for name in data.groups or data.names])
        if not self.has_groups:
            # Arrays are named by their position, so a name alone does not show a known sequence.
            openings = self.encoding.apply(np.array([frames[0] for frames in data]))
            known = np.isclose(openings, self.training.values[groups, 0], equal_nan=True).all(1)
            groups = np.where(known, groups, -1)
        if self.model.takes_new_groups:
            new = groups < 0
            groups[new] = len(numbers) + np.unique(data.group_index[new], return_inverse=True)[1]
            return groups
        if (groups < 0).any():
            raise ValueError(
                f"{data.names[groups.argmin()]}: the program has parameters by sequence or group, "
                f"and this is not one of {listing(self.group_names)}; give its group to load"
            )
        return groups

    def check(self, data: Dataset) -> None:
        """Raise if the program cannot take these sequences."""
        self.model.check(data, self.encoding)
        if self.training is None or self.structure.divisible:
            return
        same = (len(data), data.lengths.max()) == self.training.starts.shape
        if not same or (self._groups_of(data) != self.training.groups).any():
            raise ValueError(
                "the program takes only data of the training data's shape, since a size in it is "
                "that of data.values; for a parameter by sequence, use data.num_groups and "
                "data.groups"
            )


_blocks = eqx.filter_jit(Program.blocks)


def _empty_batch(encoding: Encoding) -> Batch:
    width = encoding.num_features if encoding.codebook is None else 1
    inputs = None if encoding.input_mean is None else np.zeros((1, 2, len(encoding.input_mean)))
    return Batch(np.zeros((1, 2, width)), np.full(1, 2), np.zeros((1, 2), bool), inputs=inputs)


def _declared_structure(model: AbstractModel, encoding: Encoding) -> Structure:
    """Built-in parts use their sites as they declare them, so one trace serves all like fits."""
    leaves, tree = jax.tree.flatten((model, encoding))
    key = (
        tree,
        *(np.shape(x) if eqx.is_inexact_array_like(x) or eqx.is_array(x) else x for x in leaves),
    )
    if key not in _STRUCTURES:
        data = ProgramData(_empty_batch(encoding), encoding)
        _STRUCTURES[key] = abstractly(structure_of, model, data)
    return _STRUCTURES[key]


def _inspected(model: AbstractModel, encoding: Encoding, data: Dataset) -> Program:
    def on(data: Dataset) -> Program:
        frames, groups = [encoding.apply(own) for own in data], data.group_index
        batch = one_per_row(data.lengths).batch(frames, float, inputs=data.inputs, groups=groups)
        structure = inspect(model, data, ProgramData(batch, encoding, len(data.group_names)))
        return Program(model, encoding, structure, batch, {}, data.group_names, bool(data.groups))

    short = len(data) <= _TRIAL_SEQUENCES and data.lengths.max() <= _TRIAL_FRAMES
    whole = on(data) if short or isinstance(model, FunctionModel) else None
    if not isinstance(model, FunctionModel):
        trial = whole or on(data[:_TRIAL_SEQUENCES].beginnings(_TRIAL_FRAMES))
        if trial.structure.packs:
            return Program(model, encoding, trial.structure)
    whole = whole or on(data)
    if whole.structure.grouped:
        raise ProgramError("a program with a vector for each group must be a model of parts")
    return replace(whole, structure=whole.structure._replace(packs=False))
