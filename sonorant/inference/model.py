"""What a model is: a NumPyro program, with what it knows of its data and of where to start."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from sonorant.data.batch import Batch
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding, summarize
from sonorant.data.loading import as_dataset, load
from sonorant.distributions.process import Assignment, Memory
from sonorant.distributions.sequences import ProgramData
from sonorant.inference.guesses import standard_frames, steady_descriptors
from sonorant.inference.part import Part
from sonorant.inference.program.plain import run_plainly

type Features = dict[str, Array]
type Statistics = dict[str, Any]
# Parameters by name, each as (chains, draws, ...) in the data's units.
type Draws = dict[str, np.ndarray]


class AbstractModel(Part):
    """A subclass writes `program`, and every driver runs that. The other methods are optional."""

    # The model's name on the command line and in summaries.
    name: ClassVar[str] = "custom"
    default_method: ClassVar[str] = "vi"
    # A larger group is cut into stretches of whole sequences, each with a vector of its own.
    most_group_frames: ClassVar[int | None] = None
    # On more data than this, restarts and moves work on a sample of this size.
    search_frames: ClassVar[int | None] = None
    # The optimisers' default, in nats per frame, if it is not to follow the size of the data.
    tolerance: ClassVar[float | None] = None

    @abc.abstractmethod
    def program(self, data: ProgramData) -> None:
        """Sample the parameters, and observe `data.values`."""

    @property
    def loading(self) -> dict[str, Any]:
        """The arguments of `sonorant.load` that follow from the columns that the model names."""
        return {}

    @property
    def takes_new_groups(self) -> bool:
        """Whether its parameters by group have a last entry, for any group not seen in training."""
        return False

    @property
    def has_default_limit(self) -> bool:
        """Whether its truncation is left to `adapt`, and so may be `widened` later."""
        return False

    def widened(self, data: Dataset) -> Self | None:
        """The adapted model with a higher limit on its states, if the budget allows one."""
        return None

    def read(self, source: Any) -> Dataset:
        """The data as `sonorant.load` reads it, with the columns that the model names."""
        if isinstance(source, Dataset):
            columns = self.loading.get("columns")
            return source if columns in (None, source.columns) else load(source, columns=columns)
        is_table = not isinstance(source, np.ndarray)
        return load(source, **self.loading) if self.loading and is_table else as_dataset(source)

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        """The model with any size that depends on the data settled, and the data's encoding."""
        return self, summarize(data)

    def check(self, data: Dataset, encoding: Encoding) -> None:
        """Raise if the model cannot take these sequences."""

    def inputs_for(self, data: Dataset, frames: list[np.ndarray]) -> Sequence[np.ndarray] | None:
        """The batch's inputs, which a model may derive from the encoded `frames`."""
        return data.inputs

    def guess(self, rng: np.random.Generator, batch: Batch) -> Assignment | None:
        """Latent variables from which to start. By default, the `descriptors` are clustered."""
        return None

    def descriptors(
        self, rng: np.random.Generator, batch: Batch, memory: Memory
    ) -> Float[np.ndarray, "rows frames size"]:
        """A vector for each frame, such that frames of one state tend to lie together."""
        return steady_descriptors(standard_frames(batch), np.asarray(batch.valid))

    def inputs_along(self, axis: str) -> tuple[Any, ...]:
        """The positions among the data's inputs of a parameter's entries along this axis."""
        return ()

    def with_spare_states(self, num_states: int) -> "AbstractModel | None":
        """If possible, the same model with states added that no path can enter."""
        return None

    def identified_quantities(self, draws: Draws) -> Draws:
        """The parameters, and any functions of them, whose draws can be averaged and diagnosed."""
        return draws

    @property
    def title(self) -> str:
        return type(self).__name__

    def __call__(self, data: Any, *, observe: bool = True) -> None:
        """Run the program on anything that `sonorant.load` takes, as NumPyro's own tools do.

        With `observe=False` the data gives only the shape and scale, as `Predictive` needs.
        """
        if isinstance(data, ProgramData):
            return self.program(data)
        data = self.read(data)
        model, encoding = self.adapt(data)
        model.check(data, encoding)
        return run_plainly(model, data, encoding, observe)


class FunctionModel(AbstractModel):
    """A plain function of the data."""

    function: Callable = eqx.field(static=True)

    def program(self, data: ProgramData) -> None:
        self.function(data)

    @property
    def name(self) -> str:  # type: ignore[override]
        return getattr(self.function, "__name__", "program")

    @property
    def title(self) -> str:
        return self.name

    @property
    def built_in(self) -> bool:
        return False

    def spec(self) -> dict[str, Any]:
        """Code is never saved."""
        return {"function": self.name}
