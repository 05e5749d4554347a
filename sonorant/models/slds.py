"""The switching linear dynamical system.

    z_1 ~ initial;   z_t ~ transition[z_{t-1}]
    x_1 ~ N(start_mean, start_covariance)
    x_t ~ N(dynamics[z_t] x_{t-1} + dynamics_bias[z_t], dynamics_covariance[z_t])
    y_t ~ N(emission x_t + emission_bias, emission noise)

The state carries across switches. The priors are the LDS's, and the HMMs' for the regimes.
"""

from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
import numpyro
from tqdm.auto import tqdm

from sonorant.data.batch import Batch
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding, identity
from sonorant.distributions import Sequences
from sonorant.distributions.blocks import Space
from sonorant.distributions.chain import AbstractChain
from sonorant.distributions.groups import GroupedProcess
from sonorant.distributions.nonlinear import NonlinearProcess
from sonorant.distributions.process import AbstractProcess, Assignment, Memory
from sonorant.distributions.sequences import ProgramData
from sonorant.distributions.switching import SwitchingProcess
from sonorant.inference.drivers.optimizers import VI
from sonorant.inference.guesses import motion_descriptors
from sonorant.inference.latent_guesses import belief_around, guess_latent, path_by_regime
from sonorant.inference.problem import Problem, decode
from sonorant.inference.program.program import Program
from sonorant.models.chain import AbstractChainModel
from sonorant.models.hmm import HMM
from sonorant.models.lds import AbstractLinearModel
from sonorant.models.parts.durations import Durations, as_durations
from sonorant.models.parts.emissions import Autoregressive
from sonorant.models.parts.family import Family
from sonorant.models.parts.groups import GroupVector, as_groups, without_group_means
from sonorant.models.parts.linear import (
    COUNTS,
    check_linear_settings,
    sample_count_readout,
    sample_dynamics,
    sample_readout,
)
from sonorant.models.parts.transitions import (
    AbstractTransitions,
    RecurrentTransitions,
    as_transitions,
)

_SMOOTH_MOTION = Autoregressive(coefficient_strength=20.0, persistence=0.9)


class SwitchingLDS(AbstractChainModel, AbstractLinearModel):
    """A linear dynamical system whose dynamics switch among regimes, by a Markov chain.

    The continuous state carries across the switches. The parameters are the chain's `initial` and
    `transition`, and those of `LDS`, with a first axis of regimes for `dynamics`, `dynamics_bias`
    and `dynamics_covariance`. `Fit.states` gives the regimes, and `Fit.trajectories` the state.

    Attributes:
        num_states: The number of regimes. With "stick-breaking" or "hdp" transitions it is only a
            limit.
        state_dim: The size of the continuous state.
        emission: "diagonal" or "full" for Gaussian noise, "poisson" for counts, or "bernoulli" for
            zeros and ones. The last two need a shared emission and no groups.
        shared_emission: Whether all regimes are observed through one matrix, bias and noise.
        transitions: As for `HMM`. With "recurrent", the continuous state steers the moves, and
            there can be no durations or groups.
        durations: Explicit durations for the visits: a `Durations`, or its `max_duration` in
            frames.
        groups: A vector for each speaker or subject, which shifts the observations: a
            `GroupVector`, or its `rank`.

    Example:
        ```py
        import sonorant
        from sonorant.models import SwitchingLDS

        fit = sonorant.fit(SwitchingLDS(num_states=3, state_dim=2), "tracks/")
        regimes, paths = fit.states(), fit.trajectories()
        ```
    """

    name: ClassVar[str] = "slds"

    num_states: int
    state_dim: int
    emission: str = "diagonal"
    shared_emission: bool = True
    transitions: AbstractTransitions = eqx.field(default="sticky", converter=as_transitions)
    durations: Durations | None = eqx.field(default=None, converter=as_durations)
    groups: GroupVector | None = eqx.field(default=None, converter=as_groups)

    def __check_init__(self) -> None:
        check_linear_settings(self.state_dim, self.emission)
        if self.counts and (self.groups or not self.shared_emission):
            raise ValueError(f"{self.emission} values need a shared emission, and no groups")

    @property
    def counts(self) -> Family | None:
        return COUNTS.get(self.emission)

    @property
    def _recurrent(self) -> bool:
        return isinstance(self.transitions, RecurrentTransitions)

    def check(self, data: Dataset, encoding: Encoding) -> None:
        AbstractChainModel.check(self, data, encoding)
        AbstractLinearModel.check(self, data, encoding)

    def program(self, data: ProgramData) -> None:
        regimes, size = {"state": self.num_states}, self.state_dim

        # z_t ~ transition[z_{t-1}], which under recurrence also depends on x_{t-1}.
        chain: AbstractChain
        if isinstance(self.transitions, RecurrentTransitions):
            chain = self.transitions.sample_on(self.num_states, Space.latent(size))
        else:
            chain = self.transitions.sample(self.num_states, self.durations)

        # x_t ~ N(dynamics[z_t] x_{t-1} + dynamics_bias[z_t], dynamics_covariance[z_t]).
        dynamics = sample_dynamics(regimes, data.encoding, size)

        # y_t is a count or a Gaussian, given emission x_t + emission_bias.
        readout: Any
        if self.counts:
            readout = sample_count_readout(data.encoding, size, self.emission)
        else:
            axes = {} if self.shared_emission else regimes
            readout = sample_readout(axes, data.encoding, size, self.emission, self.groups)

        process: AbstractProcess
        if self.counts or self._recurrent:
            process = NonlinearProcess(chain, dynamics, readout)
        else:
            process = SwitchingProcess(chain, dynamics, readout)
        if self.groups:
            # w_g ~ N(0, I), and group g adds loadings w_g to its frames.
            process = GroupedProcess.of(process, self.groups.rank)
        numpyro.sample("observations", Sequences(process, data), obs=data.values)

    def guess(self, rng: np.random.Generator, batch: Batch) -> Assignment:
        # Principal components as the state, segmented by an autoregressive HMM.
        batch = self.as_gaussian(rng, batch)
        vectors, size = {}, self.state_dim
        if self.groups:
            vectors = self.groups.guess(rng, batch, np.zeros(batch.starts.shape, int))
            batch = without_group_means(batch)
        # Regimes that read the state in their own ways spread the frames over more directions.
        seen = size if self.shared_emission else min(batch.values.shape[-1], 3 * size)
        belief = guess_latent(rng, batch, max(size, seen))
        states = self._segmented(rng, batch._replace(values=belief["latent"], gaps=None))
        if seen > size:
            belief = belief_around(rng, batch, path_by_regime(batch, size, states[batch.valid]))
        return Assignment(states, memory=belief | vectors)  # type: ignore[arg-type]

    def _segmented(self, rng: np.random.Generator, scores: Batch) -> np.ndarray:
        steps = np.diff(scores.values[scores.valid], axis=0, prepend=0)
        encoding = identity(steps.shape[1])._replace(noise=np.median(steps**2, 0) + 1e-10)
        transitions = as_transitions("sticky") if self._recurrent else self.transitions
        helper = Program.of(HMM(self.num_states, _SMOOTH_MOTION, transitions), encoding)
        problem = Problem(helper, jax.device_put(scores))
        found, _ = VI(max_iterations=100, tolerance=1e-4).solve(problem, rng, tqdm(disable=True))
        return np.maximum(decode(helper, found.features, problem.batch).states, 0)

    def descriptors(self, rng: np.random.Generator, batch: Batch, memory: Memory) -> np.ndarray:
        return motion_descriptors(rng, np.asarray(memory["latent"]))
