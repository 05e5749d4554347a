"""Transcripts and language models as graphs of HMM states."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
from jaxtyping import Array, Int

from sonorant.kernels.graph import Arcs, Graph
from sonorant.speech.recognition.language import END, START, Bigram
from sonorant.speech.recognition.units import Units

_LOG_PAUSE = math.log(0.5)
type Chain = tuple[int, int]


def padded(array: np.ndarray, steps_per_octave: int = 1, fill: float = -np.inf) -> np.ndarray:
    """The array at one of a few sizes, so that few programs are compiled."""
    step = max(64, (1 << len(array).bit_length()) // (2 * steps_per_octave))
    room = -len(array) % step, *array.shape[1:]
    return np.concatenate(
        [array, np.full(room, fill if array.dtype.kind == "f" else 0, array.dtype)]
    )


@dataclass(frozen=True, eq=False)
class Network:
    """A graph whose nodes are copies of `states`. Durations are not yet in its weights.

    `words` names each node's word, and `phones` the phone that begins at it. Silence is "".
    """

    graph: Graph
    states: Int[np.ndarray, " nodes"]
    words: list[str]
    phones: dict[int, str]

    @cached_property
    def on_device(self) -> tuple[Graph, Int[Array, " nodes"]]:
        """The `padded` graph and states, for all the searches that use them."""
        return jax.device_put(jax.tree.map(padded, (self.graph, self.states)))


class _Builder:
    def __init__(self, units: Units) -> None:
        self.units = units
        self.states: list[int] = []
        self.words: list[str] = []
        self.phones: dict[int, str] = {}
        self.ends: list[int] = []
        self.entries: list[tuple[int, int, float]] = []
        self.exits: list[tuple[int, int, float]] = []

    def _chain(self, word: str, phones: Sequence[str], states: Sequence[int]) -> Chain:
        first = len(self.states)
        self.states += states
        self.words += [word] * len(states)
        self.phones |= {first + i * self.units.states_per_unit: p for i, p in enumerate(phones)}
        self.ends.append(len(self.states) - 1)
        return first, self.ends[-1]

    def word(self, word: str) -> list[Chain]:
        variants = self.units.pronunciations(word)
        return [self._chain(word, phones, self.units.states(phones)) for phones in variants]

    def pause(self, junction: int) -> list[Chain]:
        """Optional silence, which returns to where it began."""
        chains = [self._chain("", [""], range(self.units.silence_states))]
        self.enter(junction, chains, _LOG_PAUSE)
        self.leave(chains, junction, 0)
        return chains

    def enter(self, junction: int, chains: list[Chain], weight: float) -> None:
        self.entries += [(junction, first, weight) for first, _ in chains if weight > -math.inf]

    def leave(self, chains: list[Chain], junction: int, weight: float) -> None:
        self.exits += [(last, junction, weight) for _, last in chains if weight > -math.inf]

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
        chains = builder.word(word)
        builder.enter(index, chains, -math.log(len(chains)))
        builder.leave(chains, index + 1, 0)
        builder.pause(index + 1)
    return builder.network({0: 0}, {len(words): 0}, len(words) + 1)


def language_network(
    units: Units, model: Bigram, words: Sequence[str], weight: float, penalty: float
) -> Network:
    """Any sequence of `words`, scored by `weight` times its log probability less `penalty` a word.

    Junction 0 has forgotten the last word. A word with bigrams of its own has its own junction,
    and its own silence, so that it is remembered across a pause.
    """
    builder = _Builder(units)
    chains = {word: builder.word(word) for word in words}
    initial, final = {}, {}

    def branch(junction: int, followers: dict[str, float]) -> None:
        builder.pause(junction)
        final[junction] = weight * followers.get(END, -math.inf)
        for word in filter(chains.__contains__, followers):
            builder.enter(junction, chains[word], weight * followers[word] - penalty)

    branch(0, model.unigrams)
    for before in (START, *words):
        followers = model.pairs.get(before, {})
        followers = {word: log for word, log in followers.items() if word in model.unigrams}
        routes = {0: weight * model.backoffs.get(before, 0)}
        if any(log < model.backed_off(before, word) - 1e-3 for word, log in followers.items()):
            # The best path would back off to avoid a bigram that is listed as less likely.
            followers = {word: model.log_prob(before, word) for word in (*words, END)}
            routes = {}
        if followers:
            routes[len(final)] = 0
            branch(len(final), followers)
        if before == START:
            initial = routes
            continue
        for junction, cost in routes.items():
            builder.leave(chains[before], junction, cost)
    return builder.network(initial, final, len(final))
