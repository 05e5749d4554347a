"""Adapting while decoding, by iterated conditional modes: words, then means, then words again."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

import numpy as np

from sonorant.speech.recognition.acoustics import (
    Acoustics,
    Counts,
    Frames,
    Means,
    Scorer,
    States,
)
from sonorant.speech.recognition.adaptation import feature_transform, map_means, transformed
from sonorant.speech.recognition.beam import BeamSearch
from sonorant.speech.recognition.lattice import Sentence
from sonorant.speech.recognition.networks import transcript_network
from sonorant.speech.recognition.perceptron import Perceptron
from sonorant.speech.recognition.routes import best_route
from sonorant.speech.recognition.settings import TRANSFORM_STRENGTH
from sonorant.speech.recognition.units import Units

# Frames times states, for the utterances that are searched together.
_BATCH_CELLS = 8_000_000
_MOST_UTTERANCES = 1024
# A speaker needs this many frames for a transform of their own.
LEAST_TRANSFORM_FRAMES = 500


def batches(sizes: Sequence[int], states: int) -> Iterator[slice]:
    """Runs of items, with these numbers of frames, that fit in a batch."""
    first = total = 0
    for index, size in enumerate(sizes):
        if total and ((total + size) * states > _BATCH_CELLS or index - first == _MOST_UTTERANCES):
            yield slice(first, index)
            first, total = index, 0
        total += size
    if sizes:
        yield slice(first, len(sizes))


class Group:
    """Utterances that adapt together. `frames` are the `original` ones, perhaps transformed.

    `means` gives those for each utterance, by its position.
    """

    def __init__(self, frames: list[Frames], scorer: Scorer) -> None:
        self.original = self.frames = frames
        self.scorer = scorer
        self.means: Callable[[int], Means] = lambda _: scorer.model.means
        self.sentences: list[Sentence | None] = [None] * len(frames)
        self.paths: list[States] = [np.zeros(0, int)] * len(frames)

    @property
    def words(self) -> list[tuple[str, ...] | None]:
        return [sentence and sentence.words for sentence in self.sentences]

    def along_paths(self, frames: list[Frames]) -> tuple[Frames, States]:
        pairs = zip(frames, self.paths, strict=True)
        return np.concatenate([own[: len(path)] for own, path in pairs]), np.concatenate(self.paths)


class Decoder:
    def __init__(
        self, units: Units, search: BeamSearch, perceptron: Perceptron | None, rated: bool
    ) -> None:
        self.search, self.perceptron, self.rated = search, perceptron, rated
        self.network = lru_cache(1024)(partial(transcript_network, units))

    def _scores(self, group: Group, index: int, adapted: bool) -> np.ndarray:
        scores = group.scorer.scores(group.frames[index], group.means(index))
        if adapted and self.perceptron:
            return self.perceptron.joined_with(scores, group.frames[index])
        return scores

    def decode(self, groups: Sequence[Group], with_paths: bool, adapted: bool = True) -> None:
        """Give the groups their sentences, and perhaps the states along those that changed.

        Groups that are yet to be `adapted` may lie far from anything that the perceptron knows.
        """
        items = [(group, index) for group in groups for index in range(len(group.frames))]
        durations = groups[0].scorer.model.log_durations
        for batch in batches([len(group.frames[i]) for group, i in items], len(durations)):
            scores = [self._scores(*item, adapted) for item in items[batch]]
            sentences = self.search.sentences(scores, durations, self.rated)
            for (group, index), sentence, own in zip(items[batch], sentences, scores, strict=True):
                before, group.sentences[index] = group.sentences[index], sentence
                if with_paths and sentence and not (before and before.words == sentence.words):
                    network = self.network(sentence.words)
                    group.paths[index] = best_route(network, durations, own).states

    def adapt(self, groups: Sequence[Group], step: Callable[[Group], None], rounds: int) -> None:
        """From the groups' first paths, alternate `step` and decoding until the words repeat."""
        for left in reversed(range(rounds)):
            before = [group.words for group in groups]
            for group in groups:
                step(group)
            self.decode(groups, with_paths=left > 0)
            groups = [own for own, words in zip(groups, before, strict=True) if own.words != words]
            if not groups:
                break


def move_means(
    scorer: Scorer,
    adapt: Callable[[Acoustics, Counts], Means],
    group: Group,
    residual: float = np.inf,
) -> None:
    """After `adapt`, each mean moves alone against a prior worth `residual` frames.

    It does so by the group's other utterances, since an utterance would confirm its own errors.
    """
    model, frames, paths = scorer.model, group.frames, list(group.paths)
    counts = model.counts(*group.along_paths(frames))
    shared = model._replace(means=adapt(model, counts).astype(np.float32))

    def means(index: int) -> Means:
        if residual == np.inf or len(paths) == 1:
            return shared.means
        own = model.counts(frames[index][: len(paths[index])], paths[index])
        others = Counts(counts.occupancy - own.occupancy, counts.sums - own.sums)
        return map_means(shared, others, residual).astype(np.float32)

    group.scorer, group.means = scorer, means


def move_frames(scorer: Scorer, group: Group) -> None:
    aligned = group.along_paths(group.original)
    transform = feature_transform(scorer.model, *aligned, TRANSFORM_STRENGTH)
    group.frames = [transformed(frames, transform) for frames in group.original]
