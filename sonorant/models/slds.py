"""The switching linear dynamical system.

    z_1 ~ initial;   z_t ~ transition[z_{t-1}]
    x_1 ~ N(start_mean, start_covariance)
    x_t ~ N(dynamics[z_t] x_{t-1} + dynamics_bias[z_t], dynamics_covariance[z_t])
    y_t ~ N(emission x_t + emission_bias, emission noise)

The state carries across switches. The priors are the LDS's, and the HMMs' for the regimes.
"""

from typing import ClassVar

import equinox as eqx
import jax
import numpy as np
from tqdm.auto import tqdm

from sonorant.data.batch import Batch
from sonorant.data.encoding import Encoding, identity
from sonorant.distributions.process import Assignment, Memory
from sonorant.distributions.switching import SwitchingProcess
from sonorant.inference.drivers.optimizers import VI
from sonorant.inference.guesses import guess_latent, motion_landmarks
from sonorant.inference.model import AbstractBlock, Draws, Features
from sonorant.inference.part import check_count
from sonorant.inference.problem import Problem, decode
from sonorant.models import lds
from sonorant.models.chain import MAX_STATES, AbstractChainModel
from sonorant.models.hmm import GaussianHMM
from sonorant.models.parts.emissions import Autoregressive
from sonorant.models.parts.transitions import AbstractTransitions, as_transitions

_SMOOTH_MOTION = Autoregressive(coefficient_strength=20.0, persistence=0.9)


class SwitchingLDS(AbstractChainModel):
    """`num_states` regimes move a state of `state_dim` numbers.

    `emission` says whether the observation noise is "diagonal" or "full". Unless
    `shared_emission`, each regime reads the state in its own way. `transitions` is as for
    `GaussianHMM`; with "stick-breaking" or "hdp", `num_states` is only a limit.
    """

    name: ClassVar[str] = "slds"
    single_precision: ClassVar[bool] = False
    identified: ClassVar[bool] = False
    num_states: int
    state_dim: int
    emission: str = "diagonal"
    shared_emission: bool = True
    transitions: AbstractTransitions = eqx.field(default="sticky", converter=as_transitions)

    def __check_init__(self) -> None:
        check_count("num_states", self.num_states, most=MAX_STATES)
        lds.check_settings(self.state_dim, self.emission)

    def blocks(self, encoding: Encoding) -> dict[str, AbstractBlock]:
        regimes = {"state": self.num_states}
        readers = {} if self.shared_emission else regimes
        return (
            self.chain_blocks()
            | lds.dynamics_blocks(encoding, self.state_dim, regimes)
            | {"emission": lds.emission_block(encoding, self.state_dim, self.emission, readers)}
        )

    def process(self, features: Features) -> SwitchingProcess:
        return SwitchingProcess(self.chain(features), lds.linear_dynamics(features, self.emission))

    def identified_quantities(self, draws: Draws) -> Draws:
        return lds.apart_from_coordinates(draws)

    def initialize(self, rng: np.random.Generator, batch: Batch) -> Assignment:
        """Principal components as the state, segmented by an autoregressive HMM."""
        belief = guess_latent(rng, batch, self.state_dim)
        scores = batch._replace(values=belief["latent"], gaps=None)
        steps = np.diff(belief["latent"][batch.valid], axis=0, prepend=0)
        encoding = identity(self.state_dim)._replace(noise=np.median(steps**2, 0) + 1e-10)
        helper = GaussianHMM(self.num_states, _SMOOTH_MOTION, self.transitions)
        problem = Problem(helper, encoding, jax.device_put(scores), {}, {})
        found, _ = VI(max_iterations=100, tolerance=1e-4, restarts=None).solve(
            problem, rng, tqdm(disable=True)
        )
        states = np.maximum(decode(helper, found.features, problem.batch).states, 0)
        return Assignment(states, memory=belief)  # type: ignore[arg-type]

    def landmarks(self, rng: np.random.Generator, batch: Batch, memory: Memory) -> np.ndarray:
        return motion_landmarks(rng, np.asarray(memory["latent"]))
