"""Adapting while decoding, by iterated conditional modes: words, then means, then words again."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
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
from sonorant.speech.recognition.adaptation import feature_transform, transformed
from sonorant.speech.recognition.beam import BeamSearch
from sonorant.speech.recognition.lattice import Sentence
from sonorant.speech.recognition.networks import transcript_network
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


@dataclass(eq=False)
class Group:
    """Utterances that adapt together. `frames` are the `original` ones, perhaps transformed."""

    original: list[Frames]
    frames: list[Frames]
    scorer: Scorer
    means: Means | None = None
    sentences: list[Sentence | None] = field(default_factory=list)
    paths: list[States] = field(default_factory=list)

    @property
    def words(self) -> list[tuple[str, ...] | None]:
        return [sentence and sentence.words for sentence in self.sentences]

    def along_paths(self, frames: list[Frames]) -> tuple[Frames, States]:
        pairs = zip(frames, self.paths, strict=True)
        return np.concatenate([own[: len(path)] for own, path in pairs]), np.concatenate(self.paths)

    def counts(self, model: Acoustics) -> Counts:
        return model.counts(*self.along_paths(self.frames))


class Decoder:
    def __init__(self, units: Units, search: BeamSearch, rated: bool) -> None:
        self.search, self.rated = search, rated
        self.network = lru_cache(1024)(partial(transcript_network, units))

    def decode(self, groups: Sequence[Group], with_paths: bool) -> None:
        """Give the groups their sentences, and perhaps the states along them."""
        items = [(group, frames) for group in groups for frames in group.frames]
        for group in groups:
            group.sentences, group.paths = [], []
        durations = groups[0].scorer.model.log_durations
        for batch in batches([len(frames) for _, frames in items], len(durations)):
            scores = [own.scorer.scores(frames, own.means) for own, frames in items[batch]]
            sentences = self.search.sentences(scores, durations, self.rated)
            for (group, _), sentence, own in zip(items[batch], sentences, scores, strict=True):
                group.sentences.append(sentence)
                if with_paths:
                    network = self.network(sentence.words if sentence else ())
                    group.paths.append(best_route(network, durations, own).states)

    def adapt(self, groups: Sequence[Group], step: Callable[[Group], None], rounds: int) -> None:
        """From the groups' first paths, alternate `step` and decoding until the words repeat."""
        for _ in range(rounds):
            before = [group.words for group in groups]
            for group in groups:
                step(group)
            self.decode(groups, with_paths=True)
            groups = [own for own, words in zip(groups, before, strict=True) if own.words != words]
            if not groups:
                break


def move_means(scorer: Scorer, adapt: Callable[[Acoustics, Counts], Means], group: Group) -> None:
    group.scorer = scorer
    group.means = adapt(scorer.model, group.counts(scorer.model)).astype(np.float32)


def move_frames(scorer: Scorer, group: Group) -> None:
    aligned = group.along_paths(group.original)
    transform = feature_transform(scorer.model, *aligned, TRANSFORM_STRENGTH)
    group.frames = [transformed(frames, transform) for frames in group.original]
