"""A function as a model. Tracing it gives the blocks, and running it gives the likelihood."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import DTypeLike

from sonorant.data.batch import Batch, Packing, one_per_row
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding, identity
from sonorant.distributions import Dirichlet, HiddenMarkov
from sonorant.distributions.gradient_sites import GRADIENT_BLOCK
from sonorant.distributions.prior import Fixed
from sonorant.distributions.process import AbstractProcess, Assignment
from sonorant.inference.guesses import guess_states, steady_landmarks
from sonorant.inference.model import (
    AbstractBlock,
    AbstractModel,
    Features,
    ProbabilityBlock,
    Statistics,
)
from sonorant.inference.program.inspection import Structure, inspect
from sonorant.inference.program.process import LinearProcess, MarkovProcess
from sonorant.inference.program.running import ProgramData, run
from sonorant.inference.program.sites import ProgramSites, SitesBlock, split
from sonorant.runtime.notices import listing

_OCCUPANCY = "state_occupancy"
# A deterministic site is kept for every draw, so one with a value for each frame is left out.
_MOST_DETERMINISTIC_VALUES = 1000


class _Tilt(AbstractBlock):
    """No parameter: see `MarkovProcess`."""

    prior: Fixed
    axes: tuple[str, ...] = ("state",)

    @property
    def dims(self) -> dict[str, tuple[str, ...]]:
        return {}

    def describe(self, features: Array) -> dict[str, Array]:
        return {}

    def encode(self, parameters: Mapping[str, np.ndarray]) -> Array:
        return self.prior.value


class Program(AbstractModel):
    """A function together with what `inspect` found by running it on the training data."""

    single_precision: ClassVar[bool] = False
    streams: ClassVar[bool] = False
    takes_inputs: ClassVar[bool] = True
    structure: Structure = eqx.field(static=True)
    training: ProgramData
    concentrations: dict[str, np.ndarray]
    typical: Float[np.ndarray, "draws coordinates"]
    group_names: tuple[str, ...] = eqx.field(static=True)
    has_groups: bool = eqx.field(static=True)

    @staticmethod
    def of(function: Callable, data: Dataset) -> "Program":
        packing, groups = one_per_row(data.lengths), data.group_index
        batch = _with_covariates(packing.batch(data.sequences, float), data, packing, groups)
        with jax.enable_x64(True):
            structure, concentrations, typical = inspect(function, data, batch)
            training = jax.device_get(ProgramData.of(batch, structure.num_groups))
        return Program(
            structure, training, concentrations, typical, data.group_names, bool(data.groups)
        )

    @property
    def name(self) -> str:  # type: ignore[override]
        return getattr(self.structure.function, "__name__", "program")

    @property
    def title(self) -> str:
        return self.name

    def spec(self) -> dict[str, Any]:
        """A function cannot be saved, so this only lets `load_fit` check the one it is given."""
        sites = {site.name: {"shape": list(site.shape)} for site in self.structure.sites}
        for name, own in self.concentrations.items():
            sites[name]["concentration"] = own.tolist()
        return {
            "type": "Program",
            "name": self.name,
            "sites": sites,
            "digest": self.structure.digest,
        }

    def adapt(self, data: Dataset) -> tuple["Program", Encoding]:
        return self, identity(data.num_features)

    def pack(self, data: Dataset, rows: int | None = None) -> Packing:
        return one_per_row(data.lengths)

    def batch(
        self,
        data: Dataset,
        encoding: Encoding,
        packing: Packing,
        dtype: DTypeLike,
        labels: Any = None,
    ) -> Batch:
        batch = super().batch(data, encoding, packing, dtype, labels)
        return _with_covariates(batch, data, packing, self._groups_of(data))

    def _groups_of(self, data: Dataset) -> np.ndarray:
        """Each sequence's number among the training groups. It raises for a new one, if used."""
        structure = self.structure
        if structure.divisible and not structure.reads_groups:
            return np.zeros(len(data), int)
        numbers = {name: number for number, name in enumerate(self.group_names)}
        groups = np.array([numbers.get(name, -1) for name in data.groups or data.names])
        if not self.has_groups:
            # Arrays are named by their position, so a name alone does not show a known sequence.
            openings = np.array([frames[0] for frames in data])
            known = np.isclose(openings, self.training.values[groups, 0], equal_nan=True).all(1)
            groups = np.where(known, groups, -1)
        if (groups < 0).any():
            raise ValueError(
                f"{data.names[groups.argmin()]}: the program has parameters by sequence or group, "
                f"and this is not one of {listing(self.group_names)}; give its group to load"
            )
        return groups

    def check(self, data: Dataset, encoding: Encoding) -> None:
        if self.structure.divisible:
            return
        same = (
            len(data) == len(self.training.lengths)
            and data.lengths.max() == self.training.num_frames
        )
        if not same or (self._groups_of(data) != self.training.groups).any():
            raise ValueError(
                "the program takes only data of the training data's shape, since a size in it is "
                "that of data.values; for a parameter by sequence, use data.num_groups and "
                "data.groups"
            )

    @property
    def has_continuous_state(self) -> bool:
        return self.structure.num_states is None

    @property
    def divisible(self) -> bool:
        return self.structure.divisible

    @property
    def exchangeable(self) -> bool:
        return self.structure.exchangeable

    @property
    def generative(self) -> bool:
        return not self.structure.reads_values

    @property
    def discrete(self) -> bool:
        return self.structure.symbolic

    def modelled_columns(self, num_features: int) -> tuple[int, ...]:
        return tuple(sorted(self.structure.columns))

    def values_per_frame(self, encoding: Encoding) -> int:
        return encoding.num_features * (1 + (self.structure.num_states or 8))

    def blocks(self, encoding: Encoding) -> dict[str, AbstractBlock]:
        structure, blocks = self.structure, dict[str, AbstractBlock]()
        for site in structure.sites:
            if site.conjugate:
                prior = Dirichlet(jnp.asarray(self.concentrations[site.name]))
                blocks[site.name] = ProbabilityBlock(prior, site.axes, site.name)
        if structure.gradient_sites:
            stand_ins = {
                name: jnp.asarray(own / own.sum(-1, keepdims=True))
                for name, own in self.concentrations.items()
            }
            sites = ProgramSites(
                typical=jnp.asarray(self.typical),
                basis=None,
                training=self.training,
                stand_ins=stand_ins,
                function=structure.function,
                sites=structure.gradient_sites,
            )
            blocks[GRADIENT_BLOCK] = SitesBlock(sites)
        if structure.num_states:
            blocks[_OCCUPANCY] = _Tilt(Fixed(jnp.zeros(structure.num_states)))
        return blocks

    def _conjugate(self, features: Features) -> dict[str, Array]:
        return {name: jnp.exp(features[name]) for name in self.concentrations}

    def process(self, features: Features) -> AbstractProcess:
        parts = (
            self.structure,
            self._conjugate(features),
            features.get(GRADIENT_BLOCK, jnp.zeros(0)),
        )
        if self.structure.num_states:
            return MarkovProcess(*parts, features[_OCCUPANCY])
        return LinearProcess(*parts)

    def derived(self, features: Features) -> dict[str, Array]:
        """The deterministic sites, and the transition matrix if no site has that name."""
        others = split(self.structure.gradient_sites, features.get(GRADIENT_BLOCK, jnp.zeros(0)))
        trace = run(self.structure.function, self.training, self._conjugate(features) | others)
        named = {name: jnp.asarray(value) for name, value in trace.deterministic.items()}
        chain = trace.chain
        steady = isinstance(chain, HiddenMarkov) and chain.chain.log_transition.ndim == 2
        if steady and "transition" not in named | trace.latent:
            named["transition"] = jnp.exp(chain.chain.log_transition)
        return {n: v for n, v in named.items() if v.size <= _MOST_DETERMINISTIC_VALUES}

    def initialize(self, rng: np.random.Generator, batch: Batch) -> Assignment:
        valid, count = np.asarray(batch.valid), self.structure.num_states
        if count is None:
            return Assignment(jnp.zeros(valid.shape, jnp.int32))
        values = np.asarray(batch.values)[..., list(self.structure.columns)]
        frames = np.ma.masked_invalid(values[valid])
        standard = (values - frames.mean(0).filled(0)) / (frames.std(0).filled(0) + 1e-300)
        states = guess_states(rng, batch, steady_landmarks(standard, valid), count)
        if not self.exchangeable and batch.labels is None:
            # Programs that tell their states apart mostly number them from low to high.
            levels = np.bincount(states[valid], np.nan_to_num(standard[valid, 0]), count)
            rising = (
                (levels / np.bincount(states[valid], minlength=count).clip(1)).argsort().argsort()
            )
            states = (rising if rng.random() < 0.6 else rng.permutation(count))[states]
        return Assignment(jnp.asarray(states, jnp.int32))

    def loosen(self, statistics: Statistics) -> Statistics:
        """A guess rules no move out."""
        counts = {name: statistics[name] for name in self.concentrations}
        return statistics | {
            n: 0.8 * own + 0.2 * own.mean(-1, keepdims=True) for n, own in counts.items()
        }

    def occupancy(self, statistics: Statistics) -> np.ndarray | None:
        return statistics.get(_OCCUPANCY)


def _with_covariates(batch: Batch, data: Dataset, packing: Packing, groups: np.ndarray) -> Batch:
    by_row = np.zeros(len(batch.lengths), np.int32)
    by_row[packing.rows] = groups
    inputs = None if data.inputs is None else packing.scatter(data.inputs, float, 0)
    return batch._replace(inputs=inputs, groups=by_row)
