"""Hidden Markov models: finite, stick-breaking and sticky HDP.

    initial, transition ~ transitions' prior
    θ_k ~ emission's prior,        for each state k
    z_1 ~ initial;   z_t ~ transition[z_{t-1}];   y_t ~ emission(θ[z_t])

They differ only in their parts.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from sonorant.data.batch import Batch
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding
from sonorant.distributions.markov import HiddenChain
from sonorant.distributions.process import AbstractProcess, Assignment, Memory
from sonorant.distributions.semi_markov import HiddenSegments
from sonorant.inference.drivers import moves
from sonorant.inference.model import AbstractBlock, Draws, Features, Move, Statistics
from sonorant.inference.part import check_count
from sonorant.models.chain import MAX_STATES, AbstractChainModel
from sonorant.models.parts.blocks import ProbabilityBlock
from sonorant.models.parts.emissions import AbstractEmission, Autoregressive, as_emission
from sonorant.models.parts.transitions import (
    AbstractTransitions,
    ExplicitDurations,
    HDPTransitions,
    StickBreakingTransitions,
    as_transitions,
)

# Inference holds about 150 bytes for each segment that a state might emit.
_MOST_SEGMENTS = 20_000_000


class AbstractHMM(AbstractChainModel):
    if TYPE_CHECKING:

        @property
        def emission(self) -> AbstractEmission: ...

    def blocks(self, encoding: Encoding) -> dict[str, AbstractBlock]:
        return self.chain_blocks() | self.emission.blocks({"state": self.num_states}, encoding)

    def process(self, features: Features) -> AbstractProcess:
        return HiddenChain(self.chain(features), self.emission.given(features))

    def initialize(self, rng: np.random.Generator, batch: Batch) -> Assignment:
        states = self.guess_states(rng, batch)
        return Assignment(states, self.emission.components(rng, batch, states))  # type: ignore[arg-type]

    def landmarks(self, rng: np.random.Generator, batch: Batch, memory: Memory) -> np.ndarray:
        return self.emission.landmarks(rng, batch)

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        emission, encoding = self.emission.adapt(data)
        return replace(self, **{"emission": emission} | self._sizes(data)), encoding

    def _sizes(self, data: Dataset) -> dict[str, Any]:
        return {}

    def check(self, data: Dataset, encoding: Encoding) -> None:
        self.emission.check(data, encoding)

    @property
    def discrete(self) -> bool:
        return self.emission.discrete

    def identified_quantities(self, draws: Draws) -> Draws:
        if "weights" not in draws:
            return draws
        return draws | {"state_means": (draws["weights"][..., None] * draws["means"]).sum(-2)}

    def moves(self) -> Sequence[Move]:
        by_component = moves.merge_components, moves.split_components
        return *super().moves(), *by_component * getattr(self.emission, "stick_breaking", False)


class GaussianHMM(AbstractHMM):
    """The finite Bayesian HMM.

    `emission` is "full", "diagonal", "mixture", "categorical", "ar", or a part with its own
    settings. `transitions` is "dirichlet", "sticky", "left-to-right", "explicit-durations", a
    matrix that is zero where a move is forbidden, or a part.
    """

    name: ClassVar[str] = "hmm"
    takes_durations: ClassVar[bool] = True
    num_states: int
    emission: AbstractEmission = eqx.field(default="full", converter=as_emission)
    transitions: AbstractTransitions = eqx.field(default="dirichlet", converter=as_transitions)

    def __check_init__(self) -> None:
        check_count("num_states", self.num_states, most=MAX_STATES)

    @property
    def _durations(self) -> ExplicitDurations | None:
        return self.transitions if isinstance(self.transitions, ExplicitDurations) else None

    def chain_blocks(self) -> dict[str, AbstractBlock]:
        if not self._durations:
            return super().chain_blocks()
        prior = self._durations.duration_prior(self.num_states)
        block = ProbabilityBlock(prior, ("state", "duration"), "durations")
        return super().chain_blocks() | {"durations": block}

    def process(self, features: Features) -> AbstractProcess:
        if not self._durations:
            return super().process(features)
        return HiddenSegments(
            self.chain(features), features["durations"], self.emission.given(features)
        )

    def check(self, data: Dataset, encoding: Encoding) -> None:
        super().check(data, encoding)
        size = data.num_frames * self.num_states * getattr(self._durations, "max_duration", 0)
        if size > _MOST_SEGMENTS:
            raise ValueError(
                f"frames times states times max_duration is {size:,}, but explicit durations allow "
                f"{_MOST_SEGMENTS:,}; use less of one of them"
            )

    def loosen(self, statistics: Statistics) -> Statistics:
        """A guess flickers between states, so its durations are blended with flat ones."""
        if self._durations:
            counts = statistics["durations"]
            statistics = statistics | {"durations": (counts + counts.mean(1, keepdims=True)) / 2}
        return super().loosen(statistics)

    def likeliest_states(self, features: Features, marginals: Array, batch: Batch) -> Array:
        if self._durations:
            stays = np.eye(self.num_states, dtype=bool)
            features = features | {"transition": jnp.where(stays, 0, features["transition"])}
        return super().likeliest_states(features, marginals, batch)

    def occupancy(self, statistics: Statistics) -> np.ndarray:
        """With explicit durations the chain counts visits, so observed frames are counted."""
        if not self._durations:
            return super().occupancy(statistics)
        if self.discrete or "weights" in statistics:
            return statistics["emission" if self.discrete else "weights"].sum(1)
        return statistics["emission"][..., 0, 0].reshape(self.num_states, -1).max(1)


class AbstractNonparametricHMM(AbstractHMM):
    """`max_states` truncates the prior. The default grows with the data, from 20 to 50."""

    max_states: eqx.AbstractVar[int | None]

    def __check_init__(self) -> None:
        check_count("max_states", self.num_states, most=MAX_STATES)
        self.transitions  # noqa: B018 (building the part checks its settings)

    @property
    def num_states(self) -> int:
        return 20 if self.max_states is None else self.max_states

    def _sizes(self, data: Dataset) -> dict[str, Any]:
        return {"max_states": self.max_states or min(50, max(20, math.isqrt(data.num_frames) // 4))}


class StickBreakingHMM(AbstractNonparametricHMM):
    """Ding & Ou's (2010) nonparametric HMM: sticks choose the next state, and the component."""

    name: ClassVar[str] = "stick-breaking-hmm"
    max_states: int | None = None
    emission: AbstractEmission = eqx.field(default="stick-breaking-mixture", converter=as_emission)
    concentration: float = 1.0
    stickiness: float = 0.0

    @property
    def transitions(self) -> AbstractTransitions:
        return StickBreakingTransitions(self.concentration, self.stickiness)


def _as_segmenting_emission(value: Any) -> AbstractEmission:
    """A broad prior on the noise keeps the phases of one activity together in one state."""
    broad = Autoregressive(spread=3.0, coefficient_strength=2.0, persistence=0.0)
    return broad if isinstance(value, str) and value == "ar" else as_emission(value)


class StickyHDPHMM(AbstractNonparametricHMM):
    """Fox, Sudderth, Jordan & Willsky's (2008) sticky HDP-HMM, in its weak limit.

    The concentrations and the stickiness are learnt, unless they are given.
    """

    name: ClassVar[str] = "sticky-hdp-hmm"
    max_states: int | None = None
    emission: AbstractEmission = eqx.field(default="full", converter=_as_segmenting_emission)
    top_concentration: float | None = None
    concentration: float | None = None
    stickiness: float | None = None

    @property
    def transitions(self) -> AbstractTransitions:
        return HDPTransitions(self.top_concentration, self.concentration, self.stickiness)
