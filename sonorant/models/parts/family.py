"""Emissions from any NumPyro distribution, with each feature independent given the state."""

import abc
from contextlib import ExitStack
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from sonorant.data.batch import Batch
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding, summarize
from sonorant.distributions.blocks import Regressor
from sonorant.distributions.families import DistributionEmission
from sonorant.distributions.regressed import Inputs
from sonorant.distributions.sequences import ProgramData
from sonorant.inference.guesses import standard_frames, steady_descriptors
from sonorant.kernels.numerics import einsum
from sonorant.models.parts.emissions import AbstractEmission
from sonorant.runtime.parallel import HANDLER_STACK

# The most variance that a state is expected to have, as a share of the data's.
_SPREAD = 0.2
_SLOPE_SPREAD = 2.5


class Column(NamedTuple):
    """What the priors of a `Family` may know of each feature, in the data's own units.

    Attributes:
        mean: The mean over the training data, of shape (features,).
        deviation: The standard deviation, likewise.
        width: The standard deviation to expect within a state. It is less than the data's, and no
            more than that between neighbouring frames.
        inputs: Any covariates less their means, of shape (sequences, frames, inputs).
        input_deviation: Their standard deviations, of shape (inputs,).
    """

    mean: Float[Array, " features"]
    deviation: Float[Array, " features"]
    width: Float[Array, " features"]
    inputs: Float[Array, "rows frames inputs"] | None = None
    input_deviation: Float[Array | np.ndarray, " inputs"] | None = None

    @staticmethod
    def of(data: ProgramData, inputs: Inputs | None) -> "Column":
        encoding = data.encoding
        mean, deviation = (
            jnp.ones(encoding.num_features) if own is None else jnp.asarray(own)
            for own in (encoding.mean, encoding.deviation)
        )
        width = deviation * jnp.sqrt(jnp.minimum(encoding.noise, _SPREAD))
        if inputs is None:
            return Column(mean, deviation, width)
        return Column(mean, deviation, width, inputs.centered(data.batch), inputs.deviation)

    def effect(self, scale: ArrayLike = 1.0, axes: tuple[str, ...] = ("input",)) -> Array:
        """Sample the parameter `slopes`, and return what the covariates add in each frame.

        Args:
            scale: About how much one standard deviation of a covariate may add. A slope's normal
                prior has 2.5 times that deviation.
            axes: The names of the slopes' axes that no plate gives.

        Returns:
            Shape (sequences, frames, states, features), or zero if there are no covariates.
        """
        if self.inputs is None or self.input_deviation is None:
            return jnp.zeros(())
        spread = _SLOPE_SPREAD * jnp.asarray(scale)[..., None] / self.input_deviation
        prior = dist.Normal(0, spread).to_event(len(axes))
        slopes = numpyro.sample("slopes", prior, infer={"axes": axes})
        return einsum("...i,...kfi->...kf", self.inputs, jnp.asarray(slopes))


class Family(AbstractEmission):
    """The base of an emission made from any NumPyro distribution.

    Subclass it and write `distribution`, for one feature in one state. The part repeats that over
    the states and the features, which are independent given the state. It then works under every
    method, with any transitions and with durations.

    A subclass's fields are saved with a fit, so they must be plain values. Define or import the
    class before `sonorant.load_fit`.

    Example:
        ```python
        import numpyro
        import numpyro.distributions as dist

        from sonorant.models import HMM, Family


        class Laplace(Family):
            def distribution(self, column):
                center = numpyro.sample("centers", dist.Normal(column.mean, 3 * column.deviation))
                spread = numpyro.sample("spreads", dist.Gamma(2, 2 / column.width))
                return dist.Laplace(center + column.effect(column.deviation), spread)


        model = HMM(2, Laplace())
        ```
    """

    takes_inputs: ClassVar[bool] = True
    # What `allows` asks of a value, for the message that refuses one.
    needs: ClassVar[str] = "within its distribution's support"

    @abc.abstractmethod
    def distribution(self, column: Column) -> dist.Distribution:
        """Sample the parameters of one feature in one state, with `numpyro.sample`.

        It runs inside plates, so each parameter has the shape (states, features).

        Args:
            column: The feature's `mean`, `deviation` and `width`, from which priors can take their
                scale, and the `effect` of any covariates.

        Returns:
            The distribution of one value, in the data's own units.
        """

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        return self, summarize(data)

    def allows(self, values: np.ndarray) -> np.ndarray:
        """Which values the family can give. Data that has any other is refused.

        The default follows the distribution's support, and allows everything if that support has
        parameters.

        Args:
            values: Shape (frames, features).

        Returns:
            Booleans of the same shape.
        """
        supports = []

        def look() -> None:
            with HANDLER_STACK, numpyro.handlers.block(), numpyro.handlers.seed(rng_seed=0):
                plates = {"state": 1, "feature": 1}
                supports.append(self._within(plates, Column(*jnp.ones((3, 1)))).support)

        jax.eval_shape(look)
        if any(isinstance(bound, jax.Array) for bound in jax.tree.leaves(supports)):
            return np.ones(values.shape, bool)
        return np.asarray(supports[0](values))

    def check(self, data: Dataset, encoding: Encoding) -> None:
        frames = np.concatenate(data.sequences)
        if (bad := ~np.isnan(frames) & ~self.allows(frames)).any():
            frame, column = np.argwhere(bad)[0]
            index = np.searchsorted(data.lengths.cumsum(), frame, "right")
            raise ValueError(
                f"{data.names[index]}: row {frame - data.lengths[:index].sum() + 1} of "
                f"{data.feature_names[column]} is {frames[frame, column]:g}, but a value of "
                f"{type(self).__name__} must be {self.needs}"
            )

    def sample(
        self,
        shape: dict[str, int],
        data: ProgramData,
        *regressors: Regressor,
        inputs: Inputs | None = None,
    ) -> DistributionEmission:
        plates = shape | {"feature": data.encoding.num_features}
        each = self._within(plates, Column.of(data, inputs))
        whole = jnp.broadcast_shapes(each.batch_shape, tuple(plates.values()))
        return DistributionEmission(each.expand(whole).to_event(1))

    def _within(self, plates: dict[str, int], column: Column) -> dist.Distribution:
        with ExitStack() as stack:
            for dim, (name, size) in enumerate(plates.items(), -len(plates)):
                stack.enter_context(numpyro.plate(name, size, dim=dim))
            return self.distribution(column)

    def descriptors(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        return steady_descriptors(standard_frames(batch), np.asarray(batch.valid))
