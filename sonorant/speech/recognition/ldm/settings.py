"""What can be chosen in training and in decoding. See docs/segment-model.md."""

from dataclasses import dataclass

import numpy as np

from sonorant.inference.part import check_count, check_positive
from sonorant.speech.recognition.settings import NORMALIZATIONS, check_choice


@dataclass(frozen=True)
class SegmentTraining:
    state_dim: int = 6
    regions: int | None = None
    states: int | None = None
    dynamics: str = "reset"
    noise: str = "full"
    durations: str = "gamma"
    max_duration: int = 30
    passes: int | None = None
    iterations: int = 8
    tying: float = 300.0
    normalize: str | None = None
    tier: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("state_dim", self.state_dim, most=32)
        check_count("regions", 1 if self.regions is None else self.regions, most=5)
        check_count("states", 1 if self.states is None else self.states, most=100)
        check_count("max_duration", self.max_duration, 2, 200)
        check_count("passes", self.passes or 0, least=0)
        check_count("iterations", self.iterations)
        check_count("seed", self.seed, least=0)
        check_positive("tying", self.tying)
        check_choice("dynamics", self.dynamics, ("reset", "pass", "none"))
        check_choice("noise", self.noise, ("full", "diagonal"))
        check_choice("durations", self.durations, ("gamma", "histogram"))
        check_choice("normalize", self.normalize or "none", NORMALIZATIONS)


@dataclass(frozen=True)
class SegmentDecoding:
    """These defaults are for words. A recogniser of phones has its own."""

    lm_weight: float = 14.0
    word_penalty: float = 25.0
    duration_weight: float = 3.0

    def __post_init__(self) -> None:
        check_positive("lm_weight", self.lm_weight)
        check_positive("duration_weight", self.duration_weight, or_zero=True)
        if not np.isfinite(self.word_penalty):
            raise ValueError(f"word_penalty must be finite, not {self.word_penalty}")
