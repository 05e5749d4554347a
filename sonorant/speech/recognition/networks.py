"""Transcripts and language models as graphs of HMM states."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from sonorant.data.formats.lexicons import Pronunciation
from sonorant.data.utterances import Manifest
from sonorant.kernels.graph import Arcs, Graph
from sonorant.speech.recognition.language import END, START, NGram, remembered
from sonorant.speech.recognition.units import Units

LOG_PAUSE = math.log(0.5)
_LEAST_PROBABILITY = 1e-12
# Frames times states. A search holds up to three floats for each.
_MOST_CELLS = 300_000_000
# The first and last of its nodes, and the weight of choosing it.
type Chain = tuple[int, int, float]


def padded(array: np.ndarray, steps_per_octave: int = 1, fill: float = -np.inf) -> np.ndarray:
    """The array at one of a few sizes, so that few programs are compiled."""
    step = max(64, (1 << len(array).bit_length()) // (2 * steps_per_octave))
    room = -len(array) % step, *array.shape[1:]
    return np.concatenate(
        [array, np.full(room, fill if array.dtype.kind == "f" else 0, array.dtype)]
    )


def check_searchable(manifest: Manifest, sizes: Sequence[int]) -> None:
    for utterance, size in zip(manifest, sizes, strict=True):
        if utterance.frames is not None and len(utterance.frames) * size > _MOST_CELLS:
            raise ValueError(
                f"{utterance.name}: {utterance.seconds:.0f} s is too long to search among "
                f"{size} states; cut it into parts, or use fewer words"
            )


def log_odds(variants: Sequence[Pronunciation]) -> list[float]:
    """Of each of a word's pronunciations against its likeliest."""
    logs = [math.log(max(said.probability, _LEAST_PROBABILITY)) for said in variants]
    return [log - max(logs) for log in logs]


@dataclass(frozen=True, eq=False)
class Network:
    """A graph whose nodes are copies of `states`. Durations are not yet in its weights.

    `words` names each node's word, and `phones` the phone that begins at it. Silence is "".
    """

    graph: Graph
    states: Int[np.ndarray, " nodes"]
    words: list[str]
    phones: dict[int, str]


class _Builder:
    def __init__(self, units: Units) -> None:
        self.units = units
        self.states: list[int] = []
        self.words: list[str] = []
        self.phones: dict[int, str] = {}
        self.ends: list[int] = []
        self.entries: list[tuple[int, int, float]] = []
        self.exits: list[tuple[int, int, float]] = []

    def _chain(
        self, word: str, phones: Sequence[str], states: Sequence[int], log: float = 0
    ) -> Chain:
        first = len(self.states)
        self.states += states
        self.words += [word] * len(states)
        self.phones |= {first + i * self.units.states_per_unit: p for i, p in enumerate(phones)}
        self.ends.append(len(self.states) - 1)
        return first, self.ends[-1], log

    def word(self, word: str, weight: float) -> list[Chain]:
        """`weight` scales the log odds of its pronunciations."""
        variants = self.units.ways_to_say(word)
        return [
            self._chain(word, said.marked, self.units.states(said), weight * log)
            for said, log in zip(variants, log_odds(variants), strict=True)
        ]

    def pause(self, junction: int) -> list[Chain]:
        """Optional silence, which returns to where it began."""
        chains = [self._chain("", [""], range(self.units.silence_states))]
        self.enter(junction, chains, LOG_PAUSE)
        self.leave(chains, junction, 0)
        return chains

    def enter(self, junction: int, chains: list[Chain], weight: float) -> None:
        self.entries += [
            (junction, first, weight + log) for first, _, log in chains if weight > -math.inf
        ]

    def leave(self, chains: list[Chain], junction: int, weight: float) -> None:
        self.exits += [(last, junction, weight) for _, last, _ in chains if weight > -math.inf]

    def network(self, initial: dict[int, float], final: dict[int, float], size: int) -> Network:
        def weights(given: dict[int, float]) -> np.ndarray:
            return np.array([given.get(index, -math.inf) for index in range(size)], np.float32)

        def arcs(listed: list[tuple[int, int, float]]) -> Arcs:
            columns = zip(zip(*listed, strict=True), (np.int32, np.int32, np.float32), strict=True)
            return Arcs(*(np.array(column, dtype) for column, dtype in columns))

        stay, advance = np.zeros((2, len(self.states)), np.float32)
        advance[self.ends] = -math.inf
        graph = Graph(
            weights(initial), weights(final), stay, advance, arcs(self.entries), arcs(self.exits)
        )
        return Network(graph, np.array(self.states, np.int32), self.words, self.phones)


def transcript_network(units: Units, words: Sequence[str]) -> Network:
    """The words in order, in any of their pronunciations, with optional silence around each."""
    builder = _Builder(units)
    builder.pause(0)
    for index, word in enumerate(words):
        chains = builder.word(word, 1)
        builder.enter(index, chains, -math.log(sum(math.exp(log) for *_, log in chains)))
        builder.leave(chains, index + 1, 0)
        builder.pause(index + 1)
    return builder.network({0: 0}, {len(words): 0}, len(words) + 1)


def language_network(
    units: Units, model: NGram, words: Sequence[str], weight: float, penalty: float
) -> Network:
    """Any sequence of `words`, scored by `weight` times its log probability less `penalty` a word.

    Each history that the model tells apart has a junction, and its own silence, so that it is
    remembered across a pause. A word has a copy for each history in which it can result.
    """
    builder, histories = _Builder(units), model.histories()
    junctions: dict[str, int] = {}
    waiting: list[str] = []
    copies: dict[tuple[str, str], list[Chain]] = {}
    final, vocabulary = {}, {*words, END}
    of_bigrams = not any(" " in history for history in histories)

    def junction(history: str) -> int:
        if history not in junctions:
            junctions[history] = len(junctions)
            waiting.append(history)
        return junctions[history]

    def backs_off(history: str) -> bool:
        """Whether an arc may stand for backing off, as no best path could gain by taking it."""
        listed = vocabulary & model.pairs.get(history, {}).keys()
        gains = (model.backed_off(history, word) - model.log_prob(history, word) for word in listed)
        return bool(history) and of_bigrams and not any(gain > 1e-3 for gain in gains)

    def routes(history: str) -> dict[int, float]:
        own = {junction(history): 0.0}
        return (
            own | {junction(""): weight * model.backoffs.get(history, 0)}
            if backs_off(history)
            else own
        )

    initial = routes(remembered("", START, histories))
    for history in waiting:
        here, listed = junctions[history], model.pairs.get(history, {})
        builder.pause(here)
        final[here] = weight * model.log_prob(history, END)
        for word in filter(listed.__contains__, words) if backs_off(history) else words:
            after = remembered(history, word, histories)
            if (word, after) not in copies:
                copies[word, after] = builder.word(word, weight)
                for target, cost in routes(after).items():
                    builder.leave(copies[word, after], target, cost)
            builder.enter(
                here, copies[word, after], weight * model.log_prob(history, word) - penalty
            )
    return builder.network(initial, final, len(junctions))
