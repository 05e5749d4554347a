"""Recognising isolated words from their structures alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.data.features import AudioFeatures, differences
from sonorant.data.formats.lexicons import usual_spellings, word_key
from sonorant.data.formats.manifests import read_manifest
from sonorant.data.utterances import Manifest
from sonorant.inference.part import check_count
from sonorant.runtime.notices import listing, notify
from sonorant.speech.recognition.base import (
    AbstractRecognizer,
    LanguageModel,
    Source,
    check_settings,
)
from sonorant.speech.recognition.transcripts import with_transcripts
from sonorant.speech.structure import extraction
from sonorant.speech.structure.events import Events, streams

# Utterances times the entries of a structure vector; and utterances, whose square is solved.
_MOST_VALUES, _MOST_EXAMPLES = 100_000_000, 10_000
# The energy's two streams count three times, since the cepstra have many more.
_ENERGY_COPIES = 3
_RIDGE = 0.1
_GROUP = 1024


@dataclass(frozen=True)
class StructureTraining:
    """The settings of a structure recogniser, which `train` takes as keywords.

    Attributes:
        events: The number of events into which each utterance is cut, from 2 to 100.
        width: The number of neighbouring cepstra in a stream. Narrow streams tell more words apart,
            and one of all 12 is invariant to any affine map.
        deltas: Whether to add streams of the cepstra's differences.
        energy: Whether to add a stream of the log energy.
        iterations: The number of EM steps that find each utterance's events.
        seed: Has no effect, since nothing is drawn.
    """

    events: int = 12
    width: int = 2
    deltas: bool = True
    energy: bool = True
    iterations: int = 5
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("events", self.events, 2, extraction.MAX_EVENTS)
        check_count("width", self.width)
        check_count("iterations", self.iterations)

    def vector_size(self, features: AudioFeatures) -> int:
        """The number of entries in an utterance's structure vector."""
        count = len(streams(features.num_cepstra - 1, self.width)) + _ENERGY_COPIES * self.energy
        return count * (1 + self.deltas) * self.events * (self.events - 1) // 2


class Classifier(NamedTuple):
    """Kernel ridge regression of each word's indicator, with a Gaussian kernel.

    One Gaussian for each word does worse, since speakers time a word differently.
    """

    center: Float[np.ndarray, " entries"]
    scale: Float[np.ndarray, " entries"]
    examples: Float[np.ndarray, "examples entries"]
    weights: Float[np.ndarray, "examples words"]

    @classmethod
    def fit(cls, vectors: np.ndarray, words: np.ndarray) -> "Classifier":
        center, scale = vectors.mean(0), np.sqrt((vectors.var(0) + 1e-12) * vectors.shape[1])
        examples = (vectors - center) / scale
        kernel = _kernel(examples, examples)
        kernel[np.diag_indices_from(kernel)] += _RIDGE
        return cls(center, scale, examples, np.linalg.solve(kernel, np.eye(words.max() + 1)[words]))

    def scores(self, vectors: np.ndarray) -> Float[np.ndarray, "utterances words"]:
        return _kernel((vectors - self.center) / self.scale, self.examples) @ self.weights


def _kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    logs = first @ second.T - (first**2).sum(1)[:, None] / 2 - (second**2).sum(1) / 2
    return np.exp(logs, dtype=float)


def structure_vectors(
    manifest: Manifest, settings: StructureTraining, progress: bool | None = False
) -> dict[int, Float[np.ndarray, " entries"]]:
    """The vector of each analysed utterance, by position. A notice names those that have none."""
    assert manifest.features
    usable, reasons = {}, []
    for index, utterance in enumerate(manifest):
        try:
            usable[index] = extraction.speech_in(utterance, manifest.features)
        except ValueError as error:
            reasons.append(error)
    found = extraction.aligned([*usable.values()], settings.events, settings.iterations, progress)
    vectors = {}
    for index, (speech, shares) in zip(usable, found, strict=True):
        try:
            vectors[index] = _vector(speech, shares, settings, manifest.utterances[index].name)
        except ValueError as error:
            reasons.append(error)
    if reasons:
        notify(f"Left out: {listing(reasons, 5)}.")
    return vectors


def _vector(
    speech: extraction.Speech, shares: np.ndarray, settings: StructureTraining, name: str
) -> np.ndarray:
    def of(frames: np.ndarray, width: int) -> list[np.ndarray]:
        orders = [frames, differences(frames)] if settings.deltas else [frames]
        return [Events.of([""] * settings.events, f, shares, name).vector(width) for f in orders]

    energy = of(np.asarray(speech.levels)[:, None], 1) if settings.energy else []
    return np.concatenate(
        of(speech.frames, settings.width) + _ENERGY_COPIES * energy, dtype=np.float32
    )


@dataclass(frozen=True, eq=False, repr=False)
class StructureRecognizer(AbstractRecognizer):
    """A recogniser of isolated words that hears only the contrasts among each utterance's sounds.

    `train(..., model="structure")` makes one. It takes each utterance for one of the training
    transcripts, and has `errors` and `save` as a `Recognizer` does. It cannot align.

    Attributes:
        settings: How it was trained.
        features: How audio becomes frames.
        texts: The distinct transcripts among which it chooses.
        classifier: The kernel ridge regression from a structure to a score for each text.

    Example:
        ```py
        from sonorant.speech.recognition import train

        recognizer = train("digits.csv", model="structure")
        print(recognizer.recognize("test.csv"))
        ```
    """

    model: ClassVar[str] = "structure"
    settings: StructureTraining
    features: AudioFeatures
    texts: Sequence[str]
    classifier: Classifier

    def recognize(
        self,
        manifest: Source,
        *,
        lm: LanguageModel = None,
        single_word: bool = False,
        progress: bool | None = None,
        **settings: Any,
    ) -> list[str]:
        """Choose one of the `texts` for each utterance.

        Args:
            manifest: The utterances, as a `Manifest` or anything that `read_manifest` takes.
            lm: None or "loop", since it takes no language model.
            single_word: Has no effect, since every answer is one whole text.
            progress: Whether to show a progress bar; by default only in a terminal or notebook.
            **settings: Only `adapt` is accepted, and it has no effect.

        Returns:
            Each utterance's text, which is empty if it is too short or steady to have a structure.
        """
        if settings.pop("adapt", None) not in (None, "none"):
            notify("A structure recogniser does not adapt, so adapt has no effect.")
        unused = list(settings)
        if lm not in (None, "loop"):
            unused.append("lm")
        if unused:
            raise ValueError(
                f"structure chooses among whole utterances, and takes no {listing(unused)}"
            )
        scores = self.scores(manifest, progress=progress)
        return ["" if np.isnan(own[0]) else self.texts[own.argmax()] for own in scores]

    def scores(
        self, manifest: Source, *, progress: bool | None = None
    ) -> Float[np.ndarray, "utterances words"]:
        """Score every one of the `texts` for each utterance.

        Args:
            manifest: The utterances, as a `Manifest` or anything that `read_manifest` takes.
            progress: Whether to show a progress bar; by default only in a terminal or notebook.

        Returns:
            Scores with shape (utterances, texts), near 1 for the text that was said and near 0 for
                the rest. They are NaN for an utterance that has no structure.
        """
        manifest = read_manifest(manifest, "test").analyzed(self.features)
        scores = np.full((len(manifest), len(self.texts)), np.nan)
        for start in range(0, len(manifest), _GROUP):
            group = replace(manifest, utterances=manifest.utterances[start : start + _GROUP])
            if vectors := structure_vectors(group, self.settings, progress):
                found = self.classifier.scores(np.array([*vectors.values()]))
                scores[start + np.array([*vectors])] = found
        return scores

    def __repr__(self) -> str:
        return (
            f"StructureRecognizer({len(self.texts)} words, {self.settings.events} events, "
            f"streams of {self.settings.width}, {self.features.rate} Hz)"
        )


def train_structure(
    manifest: Source,
    lexicon: None = None,
    *,
    features: AudioFeatures | str | None = None,
    progress: bool | None = None,
    **options: Any,
) -> StructureRecognizer:
    """Train on isolated words or fixed phrases. `options` are the fields of `StructureTraining`."""
    check_settings(StructureRecognizer.model, StructureTraining, options)
    settings, manifest = StructureTraining(**options), read_manifest(manifest, "train")
    if lexicon is not None:
        raise ValueError("structure has a model for each whole word, and takes no lexicon")
    if not isinstance(features, AudioFeatures):
        features = replace(extraction.FEATURES, kind=features or "mfcc")
    extraction.check_features(features)
    manifest = with_transcripts(manifest)
    most = min(_MOST_EXAMPLES, _MOST_VALUES // settings.vector_size(features))
    if len(manifest) > most:
        raise ValueError(f"structures of this size allow {most} utterances, not {len(manifest)}")
    said = [" ".join(utterance.words or ()) for utterance in manifest]
    if any(" " in text for text in said):
        notify("A structure recogniser knows only whole transcripts, and cannot combine words.")
    manifest = manifest.analyzed(features)
    vectors = structure_vectors(manifest, settings, progress)
    spellings = usual_spellings([[said[index] for index in vectors]])
    if len(spellings) < 2:
        raise ValueError("structure needs usable recordings of at least two different words")
    keys, words = np.unique([word_key(said[index]) for index in vectors], return_inverse=True)
    classifier = Classifier.fit(np.array([*vectors.values()]), words)
    texts = [spellings[key] for key in keys]
    return StructureRecognizer(settings, manifest.features or features, texts, classifier)
