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
import numpy as np

from sonorant.data.batch import Batch
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding
from sonorant.distributions.markov import HiddenChain
from sonorant.distributions.process import Assignment, Memory
from sonorant.inference.model import AbstractBlock, Features, Move
from sonorant.inference.parts import check_count
from sonorant.models import moves
from sonorant.models.chain import MAX_STATES, AbstractChainModel
from sonorant.models.emissions import AbstractEmission, Autoregressive, as_emission
from sonorant.models.transitions import (
    AbstractTransitions,
    HDPTransitions,
    StickBreakingTransitions,
    as_transitions,
)


class AbstractHMM(AbstractChainModel):
    if TYPE_CHECKING:

        @property
        def emission(self) -> AbstractEmission: ...

    def blocks(self, encoding: Encoding) -> dict[str, AbstractBlock]:
        return self.chain_blocks() | self.emission.blocks({"state": self.num_states}, encoding)

    def process(self, features: Features) -> HiddenChain:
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

    def moves(self) -> Sequence[Move]:
        by_component = moves.merge_components, moves.split_components
        return *super().moves(), *by_component * getattr(self.emission, "stick_breaking", False)


class GaussianHMM(AbstractHMM):
    """The finite Bayesian HMM.

    `emission` is "full", "diagonal", "mixture", "categorical", "ar", or a part with its own
    settings. `transitions` is "dirichlet", "sticky", "left-to-right", a matrix that is zero where
    a move is forbidden, or a part.
    """

    name: ClassVar[str] = "hmm"
    num_states: int
    emission: AbstractEmission = eqx.field(default="full", converter=as_emission)
    transitions: AbstractTransitions = eqx.field(default="dirichlet", converter=as_transitions)

    def __check_init__(self) -> None:
        check_count("num_states", self.num_states, most=MAX_STATES)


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
    """Fox, Sudderth, Jordan & Willsky's (2008) sticky HDP-HMM, in its weak limit."""

    name: ClassVar[str] = "sticky-hdp-hmm"
    max_states: int | None = None
    emission: AbstractEmission = eqx.field(default="full", converter=_as_segmenting_emission)
    top_concentration: float = 5.0
    concentration: float = 2.0
    stickiness: float = 50.0

    @property
    def transitions(self) -> AbstractTransitions:
        return HDPTransitions(self.top_concentration, self.concentration, self.stickiness)
