"""What can be chosen in training and in decoding."""

from dataclasses import dataclass, replace

import numpy as np

from sonorant.data.utterances import Manifest
from sonorant.inference.part import check_count, check_positive
from sonorant.runtime.notices import listing

METHODS = ("supervector", "map", "mllr", "eigenvoice")
NORMALIZATIONS = ("utterance", "speaker", "none")
MLLR_STRENGTH = 300.0
TRANSFORM_STRENGTH = 100.0


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {listing(choices)}, not {value!r}")


def are_isolated(manifest: Manifest) -> bool:
    """Whether the utterances are mostly single words."""
    return bool(np.mean([len(utterance.words or ()) for utterance in manifest]) < 2)


def default_normalization(manifest: Manifest, by_speaker: bool = False) -> str:
    """The mean of an isolated word is much of what identifies it, so it must not be subtracted.

    Other speech is normalised `by_speaker` only if the speakers are named.
    """
    named = by_speaker and all(utterance.speaker for utterance in manifest)
    return "speaker" if are_isolated(manifest) or named else "utterance"


@dataclass(frozen=True)
class Training:
    """The settings of the supervector HMM's training, which `train` takes as keywords.

    Attributes:
        components: The number of Gaussians in each state.
        rank: The size of a speaker's vector. It is lowered to the number of groups less one.
        states: The number of states in a unit; by default 3 for a phone and 10 for a whole word.
        context_count: How often a phone must occur between two given neighbours in a word to earn
            its own model there. 0 or None gives monophones.
        normalize: "speaker" removes each speaker's mean and variance, "utterance" each utterance's
            mean cepstrum, and "none" neither. By default it is "speaker" if the speakers are named
            or the words are isolated, and otherwise "utterance".
        group_by: What shares a vector in training: a "speaker" or an "utterance".
        iterations: Scales every stage. The flat start has twice as many sweeps, and the contexts a
            third as many realignments.
        tying: How firmly a mean is held to that of its phone, in frames.
        loading_tying: How firmly the loadings are held to their prior, in frames.
        seed: The seed of the vectors' first guess, and of the perceptron.
        units: With no lexicon, "words" gives each word a model and "letters" spells them out. By
            default they are words if there are at most 200, which are either isolated or said five
            times each on average.
        epochs: The perceptron's passes over the frames, up to ten million frames in all. With 0, or
            with under 20 speakers or 200 s of speech, there is no perceptron.
    """

    components: int = 1
    rank: int = 20
    states: int | None = None
    context_count: int | None = 5
    normalize: str | None = None
    group_by: str = "speaker"
    iterations: int = 6
    tying: float = 10.0
    loading_tying: float = 3000.0
    seed: int = 0
    units: str | None = None
    epochs: int = 4

    def __post_init__(self) -> None:
        check_count("components", self.components, most=256)
        check_count("rank", self.rank, 0, 500)
        check_count("states", 1 if self.states is None else self.states, most=100)
        check_count("context_count", self.context_count or 0, least=0)
        check_count("iterations", self.iterations)
        check_count("epochs", self.epochs, least=0)
        check_count("seed", self.seed, least=0)
        check_positive("tying", self.tying)
        check_positive("loading_tying", self.loading_tying)
        check_choice("normalize", self.normalize or "none", NORMALIZATIONS)
        check_choice("units", self.units or "words", ("words", "letters"))
        check_choice("group_by", self.group_by, ("speaker", "utterance"))

    def suited_to(self, manifest: Manifest) -> "Training":
        """The settings with those that depend on the data settled."""
        return replace(self, normalize=self.normalize or default_normalization(manifest, True))


@dataclass(frozen=True)
class Decoding:
    """The settings of search and adaptation, which `Recognizer.recognize` takes as keywords.

    Attributes:
        adapt: What adapts together: a "speaker", each "utterance", or "none".
        method: How the means move: by the "supervector", or by the baselines "map", "mllr" and
            "eigenvoice".
        rounds: The most rounds of adapting and decoding again. They stop once the words repeat.
        lm_weight: The factor on the log probabilities of the language model and of pronunciations.
        word_penalty: The cost of each word, in nats.
        vector_strength: The precision of the prior on a speaker's vector.
        residual_strength: After adaptation each mean moves alone, by the speaker's other
            utterances, against a prior worth this many frames. By default it is 20, and infinity
            turns that step off.
        map_strength: For "map", the prior's strength in frames.
        mllr_strength: For "mllr", the ridge that holds the map near the identity.
        beam: How far below the best hypothesis another is kept, in nats.
        most_tokens: The most hypotheses to keep in a frame.
    """

    adapt: str = "speaker"
    method: str = "supervector"
    rounds: int = 3
    lm_weight: float = 13.0
    word_penalty: float = 0.0
    vector_strength: float = 1.0
    residual_strength: float | None = None
    map_strength: float = 10.0
    mllr_strength: float = MLLR_STRENGTH
    beam: float = 220.0
    most_tokens: int = 3000

    def __post_init__(self) -> None:
        check_choice("adapt", self.adapt, ("none", "utterance", "speaker"))
        check_choice("method", self.method, METHODS)
        check_count("rounds", self.rounds)
        check_count("most_tokens", self.most_tokens, most=10**7)
        for name in ("lm_weight", "vector_strength", "map_strength", "mllr_strength", "beam"):
            check_positive(name, getattr(self, name))
        if self.residual_strength not in (None, np.inf):
            check_positive("residual_strength", self.residual_strength)
        if not np.isfinite(self.word_penalty):
            raise ValueError(f"word_penalty must be finite, not {self.word_penalty}")

    @property
    def residual(self) -> float:
        """The `residual_strength`, or its default."""
        return self.residual_strength or 20.0
