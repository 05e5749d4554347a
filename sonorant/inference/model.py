"""What a model must provide to get every driver."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpy.typing import DTypeLike

from sonorant.data.batch import Batch, Packing, one_per_row, one_row_per_group, pack
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding, identity, standardize
from sonorant.data.loading import as_dataset
from sonorant.distributions.prior import AbstractPrior
from sonorant.distributions.probabilities import check_probabilities, safe_log
from sonorant.distributions.process import AbstractProcess, Assignment
from sonorant.inference.part import Part

if TYPE_CHECKING:
    from sonorant.inference.drivers.search import Incumbent

type Features = dict[str, Array]
type Statistics = dict[str, Any]
# Parameters by name, each as (chains, draws, ...) in the data's units.
type Draws = dict[str, np.ndarray]
type Move = Callable[[Incumbent], Iterator[Statistics]]

STATE_AXES = ("state", "next_state")
_DRAWS_PER_BLOCK = 100


class AbstractBlock(eqx.Module):
    """Parameters that share a prior, and their names and units as users know them.

    `axes` names the leading axes of the block's features and statistics.
    """

    prior: eqx.AbstractVar[AbstractPrior]
    axes: eqx.AbstractVar[tuple[str, ...]]

    @property
    @abc.abstractmethod
    def dims(self) -> dict[str, tuple[str, ...]]:
        """The names of the parameters, and of each one's axes."""

    @abc.abstractmethod
    def describe(self, features: Array) -> dict[str, Array]: ...

    @abc.abstractmethod
    def encode(self, parameters: Mapping[str, np.ndarray]) -> Array:
        """The inverse of `describe`. It raises on invalid values."""

    def reordered[T: (np.ndarray, Array)](self, features: T, order: T) -> T:
        """Features or statistics in which state i is the former state `order[i]`."""
        for axis, label in enumerate(self.axes):
            if label in STATE_AXES:
                features = features.take(order, axis)
        return features


class ProbabilityBlock(AbstractBlock):
    prior: AbstractPrior
    axes: tuple[str, ...]
    name: str

    @property
    def dims(self) -> dict[str, tuple[str, ...]]:
        return {self.name: self.axes}

    def describe(self, features: Array) -> dict[str, Array]:
        return {self.name: jnp.exp(features)}

    def encode(self, parameters: Mapping[str, np.ndarray]) -> Array:
        check_probabilities(self.name, parameters[self.name])
        return safe_log(parameters[self.name])


class AbstractModel(Part):
    """A generative story: `blocks` of parameters, then a `process` that emits the sequences.

    Calling a model runs that story as a NumPyro program.
    """

    # The model's name on the command line and in summaries.
    name: ClassVar[str] = "custom"
    default_method: ClassVar[str] = "vi"
    # Whether a large fit may hold its frames in float32, as long as rounding stays negligible.
    single_precision: ClassVar[bool] = True
    # Whether a group's sequences share a latent variable, and so must share a row of the batch.
    grouped: ClassVar[bool] = False
    # False if draws wander over equivalent coordinates, so that their average means nothing.
    identified: ClassVar[bool] = True
    # Whether data too large for memory can be fitted in parts.
    streams: ClassVar[bool] = True
    takes_inputs: ClassVar[bool] = False

    @abc.abstractmethod
    def blocks(self, encoding: Encoding) -> dict[str, AbstractBlock]: ...

    @abc.abstractmethod
    def process(self, features: Features) -> AbstractProcess:
        """The likelihood. Its log potentials must be affine in each block's features."""

    @abc.abstractmethod
    def initialize(self, rng: np.random.Generator, batch: Batch) -> Assignment:
        """A guess at the latent variables, from which a fit starts."""

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        """The model with any size that depends on the data settled, and the data's encoding."""
        return self, standardize(data)

    def pack(self, data: Dataset, rows: int | None = None) -> Packing:
        if self.grouped:
            return one_row_per_group(data.lengths, data.group_index)
        return pack(data.lengths, rows)

    def batch(
        self,
        data: Dataset,
        encoding: Encoding,
        packing: Packing,
        dtype: DTypeLike,
        labels: Any = None,
    ) -> Batch:
        return packing.batch([encoding.apply(frames) for frames in data], dtype, labels)

    def owners(self, data: Dataset) -> np.ndarray:
        """A number for each sequence, shared by those that must stay together."""
        return data.group_index if self.grouped else np.arange(len(data))

    def values_per_frame(self, encoding: Encoding) -> int:
        """About how many numbers a pass over the data holds for each frame, in a few copies."""
        mixture = self if hasattr(self, "num_components") else getattr(self, "emission", None)
        cells = getattr(self, "num_states", 1) * getattr(mixture, "num_components", 1)
        state_dim = getattr(self, "state_dim", 0)
        return encoding.num_features + cells * (1 + state_dim) + 3 * state_dim**2

    def check(self, data: Dataset, encoding: Encoding) -> None:
        """Raise if the model cannot take these sequences."""

    @property
    def methods(self) -> tuple[str, ...]:
        return "em", "vi", "svi", "gibbs", "nuts", "guide"

    @property
    def truncated(self) -> bool:
        """Whether the number of states is only a limit on a nonparametric prior."""
        return False

    @property
    def discrete(self) -> bool:
        """Whether scores are probabilities of symbols, and not densities."""
        return False

    @property
    def title(self) -> str:
        return type(self).__name__

    @property
    def has_continuous_state(self) -> bool:
        return hasattr(self, "state_dim")

    @property
    def divisible(self) -> bool:
        """Whether the likelihood can be taken of some of the sequences, or of more frames."""
        return True

    @property
    def exchangeable(self) -> bool:
        """Whether the states' numbers mean nothing, so that a draw's may be changed."""
        return True

    @property
    def generative(self) -> bool:
        """Whether it can give values that it has not seen."""
        return True

    def modelled_columns(self, num_features: int) -> tuple[int, ...]:
        return tuple(range(num_features))

    def derived(self, features: Features) -> dict[str, Array]:
        """Further parameters, which are functions of the blocks."""
        return {}

    @property
    def may_spike(self) -> bool:
        """Whether a Gaussian could shrink onto tied values while others explain the rest."""
        return False

    def identified_quantities(self, draws: Draws) -> Draws:
        """The parameters, and any functions of them, whose draws can be averaged and diagnosed."""
        return draws if self.identified else {}

    def moves(self) -> Sequence[Move]:
        """Ways out of a local optimum, which `vi` keeps if they raise the bound."""
        return ()

    def loosen(self, statistics: Statistics) -> Statistics:
        """Soften the statistics of a first guess, so that it rules nothing out."""
        return statistics

    def relabel(
        self, key: PRNGKeyArray, priors: dict[str, AbstractPrior], statistics: Statistics
    ) -> Array | None:
        """A new order of the states for a Gibbs sweep, if the prior depends on their order."""
        return None

    def occupancy(self, statistics: Statistics) -> np.ndarray | None:
        """Expected frames in each discrete state, if there are any."""
        return None

    def likeliest_states(self, features: Features, marginals: Array, batch: Batch) -> Array:
        """Each frame's most probable state, as far as the model allows them in succession."""
        return marginals.argmax(-1)

    def __call__(self, data: Any, *, observe: bool = True) -> None:
        """The NumPyro program. Its site "observations" is the data, padded with NaN.

        With `observe=False` the data gives only the shape and scale, as `Predictive` needs.
        """
        import numpyro

        from sonorant.distributions.sequences import Observations

        data = as_dataset(data)
        model, encoding = self.adapt(data)
        model.check(data, encoding)
        packing = model.pack(data) if model.grouped else one_per_row(data.lengths)
        batch = model.batch(data, encoding, packing, np.float64)
        symbols, batch = batch.values, batch._replace(values=jnp.asarray(batch.values))
        blocks = model.blocks(encoding)
        features = {name: block.prior.site(name) for name, block in blocks.items()}
        for name, parameter in describe(blocks, features).items():
            numpyro.deterministic(name, parameter)
        process = model.process(features).sample_sites(batch)
        if model.discrete:
            values, encoding = symbols, identity(symbols.shape[-1])
        else:
            values = packing.scatter(data.sequences, np.float64, np.nan)
        with numpyro.plate("sequences", packing.shape[0]):
            observations = Observations(process, batch, encoding)
            numpyro.sample("observations", observations, obs=values if observe else None)


class AbstractStagedModel(Part):
    """A model with no conjugate structure, to which `fit` hands the whole job."""

    @abc.abstractmethod
    def fit_in_stages(self, data: Any, method: str | None, seed: int, **settings: Any) -> Any: ...


def describe(blocks: dict[str, AbstractBlock], features: Features) -> dict[str, Array]:
    """Every parameter by name, in the data's units."""
    described = (block.describe(features[name]) for name, block in blocks.items())
    return {name: values for parameters in described for name, values in parameters.items()}


def describe_draws(
    model: AbstractModel, encoding: Encoding, features: dict[str, np.ndarray]
) -> Draws:
    """`describe`, for (chains, draws) of features."""
    chains, draws = next(iter(features.values())).shape[:2]
    flat = {
        name: values.reshape(chains * draws, *values.shape[2:]) for name, values in features.items()
    }
    # Blocks of one size share a compiled program, however long the chains grow.
    size, parts = min(chains * draws, _DRAWS_PER_BLOCK), []
    with jax.enable_x64(True):
        for first in range(0, chains * draws, size):
            picks = np.arange(first, first + size).clip(max=chains * draws - 1)
            block = {name: jnp.asarray(values[picks]) for name, values in flat.items()}
            parts.append(jax.device_get(_describe_block(model, encoding, block)))
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return {
        name: values[: chains * draws].reshape(chains, draws, *values.shape[1:])
        for name, values in joined.items()
    }


@eqx.filter_jit
def _describe_block(
    model: AbstractModel, encoding: Encoding, features: Features
) -> dict[str, Array]:
    blocks = model.blocks(encoding)
    return jax.lax.map(lambda one: describe(blocks, one) | model.derived(one), features)


def outline(model: AbstractModel, encoding: Encoding) -> dict[str, AbstractBlock]:
    """The blocks with their names and axes, but without the cost of building their priors."""
    return eqx.filter_eval_shape(model.blocks, encoding)


def reorder_states[T: (np.ndarray, Array)](
    blocks: dict[str, AbstractBlock], arrays: dict[str, T], order: T
) -> dict[str, T]:
    return arrays | {name: block.reordered(arrays[name], order) for name, block in blocks.items()}
