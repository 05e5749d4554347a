"""What can be chosen in training and in decoding. See docs/segment-model.md."""

from dataclasses import dataclass

import numpy as np

from sonorant.inference.part import check_count, check_positive
from sonorant.speech.recognition.settings import NORMALIZATIONS, check_choice


@dataclass(frozen=True)
class SegmentTraining:
    """The settings of the segment model's training, which `train` takes as keywords.

    Attributes:
        state_dim: The size of the continuous state, at most 32.
        regions: The number of regions in a segment, each with its own linear system. By default a
            phone has one to three by its class, and a whole word's segments have two. Silence
            always has one.
        states: The number of segments in a unit; by default 1 for a phone and 4 for a whole word.
        dynamics: "reset" begins the state again in each region, and "pass" carries it on. "none" is
            the control, a factor analyser.
        noise: Whether the observation noise is "full" or "diagonal".
        durations: "gamma", fitted by moments, or a "histogram" that the gamma smooths.
        max_duration: The most frames in a segment. A longer phone repeats, at a cost.
        passes: The number of realignments; by default 2, or 0 if there are label files.
        iterations: The most EM steps in each pass.
        tying: How firmly each region's noise is held to that of all regions, in frames.
        normalize: "speaker", "utterance" or "none", as in `Training`. By default it is "speaker" if
            the words are isolated, and otherwise "utterance".
        tier: The tier of phones, if the label files are TextGrids.
        seed: Has no effect, since nothing is drawn.
    """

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
    """The settings of the segment model's search, which its methods take as keywords.

    The defaults are for words. A recogniser of phones has 6 and -12 for the first two.

    Attributes:
        lm_weight: The factor on the language model's log probabilities.
        word_penalty: The cost of each word, in nats.
        duration_weight: The factor on the log probability of each segment's duration, and in
            `classify` on that of its phone.
    """

    lm_weight: float = 14.0
    word_penalty: float = 25.0
    duration_weight: float = 3.0

    def __post_init__(self) -> None:
        check_positive("lm_weight", self.lm_weight)
        check_positive("duration_weight", self.duration_weight, or_zero=True)
        if not np.isfinite(self.word_penalty):
            raise ValueError(f"word_penalty must be finite, not {self.word_penalty}")
