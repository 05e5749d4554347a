"""Emissions from any NumPyro distribution, with each feature independent given the state."""

import abc
from contextlib import ExitStack
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Float

from sonorant.data.batch import Batch
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding, summarize
from sonorant.distributions.blocks import Regressor
from sonorant.distributions.families import DistributionEmission
from sonorant.inference.guesses import standard_frames, steady_descriptors
from sonorant.models.parts.emissions import AbstractEmission

# The most variance that a state is expected to have, as a share of the data's.
_SPREAD = 0.2


class Column(NamedTuple):
    """What priors may know of each feature, in its own units.

    `width` is the deviation to expect within a state: less than the data's, and no more than that
    between neighbouring frames.
    """

    mean: Float[Array, " features"]
    deviation: Float[Array, " features"]
    width: Float[Array, " features"]


class Family(AbstractEmission):
    """Subclass it and write `distribution`, for one feature in one state."""

    @abc.abstractmethod
    def distribution(self, column: Column) -> dist.Distribution:
        """Sample the parameters with `numpyro.sample`, and return the distribution of a value."""

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        return self, summarize(data)

    def sample(
        self, shape: dict[str, int], encoding: Encoding, *regressors: Regressor
    ) -> DistributionEmission:
        mean, deviation = (
            jnp.ones(encoding.num_features) if own is None else jnp.asarray(own)
            for own in (encoding.mean, encoding.deviation)
        )
        width = deviation * jnp.sqrt(jnp.minimum(encoding.noise, _SPREAD))
        plates = shape | {"feature": encoding.num_features}
        with ExitStack() as stack:
            for dim, (name, size) in enumerate(plates.items(), -len(plates)):
                stack.enter_context(numpyro.plate(name, size, dim=dim))
            each = self.distribution(Column(mean, deviation, width))
        return DistributionEmission(each.expand(tuple(plates.values())).to_event(1))

    def descriptors(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        return steady_descriptors(standard_frames(batch), np.asarray(batch.valid))


class StudentT(Family):
    """Heavy tails, so that an outlier neither moves a state nor gets one of its own."""

    def distribution(self, column: Column) -> dist.Distribution:
        locations = numpyro.sample("locations", dist.Normal(column.mean, 3 * column.deviation))
        scales = numpyro.sample("scales", dist.LogNormal(jnp.log(column.width), 1))
        degrees = numpyro.sample("degrees_of_freedom", dist.Gamma(2, 0.1))
        return dist.StudentT(degrees, locations, scales)
