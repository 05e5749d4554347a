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
    """The base of every model: a NumPyro program, with its settings as fields.

    A subclass writes `program`, which every method of inference runs. Its other methods are
    optional. A plain function is a model too, but a subclass is saved with its fit, so its fields
    must be plain values. Define or import the class before `sonorant.load_fit`.

    Example:
        ```python
        import numpyro
        import numpyro.distributions as dist

        from sonorant.distributions import HiddenChain, Sequences
        from sonorant.inference import AbstractModel
        from sonorant.models import DirichletTransitions


        class Bursts(AbstractModel):
            num_states: int

            def program(self, data):
                chain = DirichletTransitions().sample(self.num_states)
                with numpyro.plate("state", self.num_states):
                    rates = numpyro.sample("rates", dist.Gamma(2, 0.1))
                process = HiddenChain(chain, dist.Poisson(rates))
                numpyro.sample("counts", Sequences(process, data), obs=data.values)


        model = Bursts(num_states=2)
        ```
    """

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
        """Sample the parameters with `numpyro.sample`, and observe the data through one chain.

        Args:
            data: The sequences. Its `values` have the shape (sequences, frames, features), and it
                also has `lengths`, `num_frames`, `inputs`, `groups` and `num_groups`.
        """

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
        """Settle whatever depends on the training data, before a fit begins.

        Args:
            data: The training data.

        Returns:
            The model with any such sizes filled in, and the encoding from the data's units to those
            in which it works. By default the data keeps its own.
        """
        return self, summarize(data)

    def check(self, data: Dataset, encoding: Encoding) -> None:
        """Raise `ValueError` if the model cannot take these sequences.

        Args:
            data: The training data, or new data for a fit.
            encoding: The one that `adapt` gave.
        """

    def inputs_for(self, data: Dataset, frames: list[np.ndarray]) -> Sequence[np.ndarray] | None:
        """The batch's inputs, which a model may derive from the encoded `frames`."""
        return data.inputs

    def guess(self, rng: np.random.Generator, batch: Batch) -> Assignment | None:
        """Guess the latent variables from which a fit starts. Each restart asks again.

        Args:
            rng: The source of any randomness.
            batch: The encoded frames, whose `values` have the shape (rows, frames, features).

        Returns:
            The guess, whose `states` have the shape (rows, frames); or None, to cluster the
            `descriptors`.
        """
        return None

    def descriptors(
        self, rng: np.random.Generator, batch: Batch, memory: Memory
    ) -> Float[np.ndarray, "rows frames size"]:
        """A vector for each frame, such that frames of one state tend to lie together.

        Args:
            rng: The source of any randomness.
            batch: The encoded frames, whose `values` have the shape (rows, frames, features).
            memory: The current belief about a continuous state or groups' vectors, if there is one.

        Returns:
            Shape (rows, frames, size). The default is the frames, scaled so that features which
            change slowly count most.
        """
        return steady_descriptors(standard_frames(batch), np.asarray(batch.valid))

    def inputs_along(self, axis: str) -> tuple[Any, ...]:
        """The positions among the data's inputs of a parameter's entries along this axis."""
        return ()

    def with_spare_states(self, num_states: int) -> "AbstractModel | None":
        """If possible, the same model with states added that no path can enter."""
        return None

    def with_spare_features(self, real: np.ndarray) -> "AbstractModel | None":
        """If possible, the same model for data with columns of zeros where `real` is false."""
        return None

    def identified_quantities(self, draws: Draws) -> Draws:
        """Choose the quantities whose draws can be averaged, and on which convergence is judged.

        Args:
            draws: The parameters by name, each of shape (chains, draws, ...) in the data's units.

        Returns:
            Those that are identified, and any functions of the others that are. By default, all of
            them.
        """
        return draws

    @property
    def title(self) -> str:
        """What messages and reports call the model."""
        return type(self).__name__

    def __call__(self, data: Any, *, observe: bool = True) -> None:
        """Run the program, so that NumPyro's own samplers and handlers can take the model.

        Args:
            data: Anything that `sonorant.load` takes or returns. It sets the priors' scale, so it
                cannot be traced.
            observe: If False, the data gives only the shape and scale, as `Predictive` needs.

        Example:
            ```py
            kernel = numpyro.infer.NUTS(GaussianHMM(3))
            sampler = numpyro.infer.MCMC(kernel, num_warmup=200, num_samples=200)
            sampler.run(jax.random.key(0), frames)
            ```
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
