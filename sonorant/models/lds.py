"""The linear dynamical system, and the factor analyser that is its control.

    x_1 ~ N(start_mean, start_covariance)
    x_t ~ N(dynamics x_{t-1} + dynamics_bias, dynamics_covariance)
    y_t ~ N(emission x_t + emission_bias, emission noise)

Each line is a regression with a matrix-normal inverse-Wishart prior.
"""

from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro

from sonorant.data.batch import Batch
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding, standardize
from sonorant.distributions import Sequences
from sonorant.distributions.dynamics import LinearDynamics
from sonorant.distributions.groups import GroupedProcess
from sonorant.distributions.linear import LinearProcess
from sonorant.distributions.process import AbstractProcess, Assignment
from sonorant.distributions.regression import regression_features
from sonorant.distributions.sequences import ProgramData
from sonorant.inference.guesses import guess_latent
from sonorant.inference.model import AbstractModel, Draws
from sonorant.models.parts.groups import GroupVector, as_groups, without_group_means
from sonorant.models.parts.linear import (
    apart_from_coordinates,
    check_linear_settings,
    sample_dynamics,
    sample_readout,
)


class AbstractLinearModel(AbstractModel):
    """A model with a continuous state, which is identified only up to its coordinates."""

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        return self, standardize(data)

    def identified_quantities(self, draws: Draws) -> Draws:
        return apart_from_coordinates(draws)


class LDS(AbstractLinearModel):
    """`emission` says whether the observation noise is "diagonal" or "full".

    With `groups`, a `GroupVector` or its rank, each speaker or subject shifts the observations.
    """

    name: ClassVar[str] = "lds"

    state_dim: int
    emission: str = "diagonal"
    groups: GroupVector | None = eqx.field(default=None, converter=as_groups)

    def __check_init__(self) -> None:
        check_linear_settings(self.state_dim, self.emission)

    def program(self, data: ProgramData) -> None:
        dynamics = sample_dynamics({}, data.encoding, self.state_dim)
        readout = sample_readout({}, data.encoding, self.state_dim, self.emission, self.groups)
        process: AbstractProcess = LinearProcess(dynamics, readout)
        if self.groups:
            process = GroupedProcess.of(process, self.groups.rank)
        numpyro.sample("observations", Sequences(process, data), obs=data.values)

    def guess(self, rng: np.random.Generator, batch: Batch) -> Assignment:
        states = np.zeros(batch.starts.shape, np.int32)
        vectors = self.groups and self.groups.guess(rng, batch, states)
        latent = guess_latent(rng, without_group_means(batch) if vectors else batch, self.state_dim)
        return Assignment(states, belief=latent, memory=vectors)  # type: ignore[arg-type]


class FactorAnalyzer(AbstractLinearModel):
    """An LDS with no memory: x_t ~ N(0, I) at every frame."""

    name: ClassVar[str] = "factor-analyzer"

    state_dim: int

    def __check_init__(self) -> None:
        check_linear_settings(self.state_dim, "diagonal")

    def program(self, data: ProgramData) -> None:
        size = self.state_dim
        opening = regression_features(jnp.zeros((size, 1)), jnp.eye(size))
        steps = regression_features(jnp.zeros((size, size + 1)), jnp.eye(size))
        readout = sample_readout({}, data.encoding, size, "diagonal")
        process = LinearProcess(LinearDynamics(opening, steps[None]), readout, static=True)
        numpyro.sample("observations", Sequences(process, data), obs=data.values)

    def guess(self, rng: np.random.Generator, batch: Batch) -> Assignment:
        return LDS(self.state_dim).guess(rng, batch)
