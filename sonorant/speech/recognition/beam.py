"""Beam search for the best sentence under a language model of any order.

Pronunciations share their beginnings in a tree. A token is a node of that tree together with the
words that the language model remembers, so the model is applied exactly and never expanded. Many
utterances advance together, frame by frame, which shares the cost of each array operation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sonorant.speech.recognition.language import END, START, NGram, remembered
from sonorant.speech.recognition.lattice import PAUSE, Arcs, Lattice, Sentence
from sonorant.speech.recognition.networks import LOG_PAUSE, log_odds
from sonorant.speech.recognition.settings import Decoding
from sonorant.speech.recognition.units import Units

type Scores = Float[np.ndarray, "frames states"]

# A token's key holds its utterance, then its history, then its node.
_BITS = 24
_MASK = (1 << _BITS) - 1
# A word that ends is kept within this share of the beam.
_WORD_BEAM = 0.7
_MOST_STEPS_KEPT = 1_000_000
_WIDENINGS = (1, 3, np.inf)


class _Spans(NamedTuple):
    """Each node's run of entries in another array."""

    first: Int[np.ndarray, " nodes"]
    counts: Int[np.ndarray, " nodes"]

    @classmethod
    def of(cls, counts: Sequence[int], start: int = 0) -> "_Spans":
        return cls(start + np.cumsum(counts) - counts, np.array(counts))

    def expand(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Every entry of the `nodes`, after the position of its node among them."""
        count = self.counts[nodes]
        owners = np.repeat(np.arange(len(nodes)), count)
        return owners, (self.first[nodes] - count.cumsum() + count)[owners] + np.arange(len(owners))


class _Branch:
    """`lookahead` is the best unigram score of the words that lie ahead."""

    def __init__(self, state: int) -> None:
        self.state, self.lookahead = state, -np.inf
        self.children: dict[int, _Branch] = {}
        self.ends: list[tuple[int, float]] = []

    def add(self, states: Sequence[int], word: int, odds: float, lookahead: float) -> None:
        branch = self
        for state in states:
            branch = branch.children.setdefault(state, _Branch(state))
            branch.lookahead = max(branch.lookahead, lookahead + odds)
        branch.ends.append((word, odds))


class _Tokens(NamedTuple):
    """`origins` are the nodes of the lattice at which their words began."""

    keys: Int[np.ndarray, " tokens"]
    scores: Float[np.ndarray, " tokens"]
    origins: Int[np.ndarray, " tokens"]

    def where(self, chosen: np.ndarray) -> "_Tokens":
        return _Tokens(self.keys[chosen], self.scores[chosen], self.origins[chosen])

    def joined(self, other: "_Tokens") -> "_Tokens":
        return _Tokens(*map(np.concatenate, zip(self, other, strict=True)))

    def winners(self) -> Int[np.ndarray, " keys"]:
        """The first of the best tokens with each key, in order of keys."""
        order = np.argsort(self.keys, kind="stable")
        keys, scores = self.keys[order], self.scores[order]
        group = np.cumsum(np.diff(keys, prepend=-1) != 0) - 1
        best = np.full(len(keys), -np.inf)
        np.maximum.at(best, group, scores)
        tied = np.flatnonzero(scores == best[group])
        return order[tied[np.diff(group[tied], prepend=-1) != 0]]


class BeamSearch:
    """Of `words` that sound alike and are equally likely, the first is recognised."""

    def __init__(
        self, units: Units, model: NGram, words: Sequence[str], decoding: Decoding
    ) -> None:
        self.model, self.words, self.decoding = model, words, decoding
        self.histories = model.histories()
        self.names = sorted(self.histories)
        self.numbers = {history: number for number, history in enumerate(self.names)}
        self.steps: dict[int, tuple[float, int]] = {}
        # After these no word can follow, and tokens in words would only crowd out the pause.
        self.closed = np.array([self._is_closed(history) for history in self.names])
        root, weight = _Branch(0), decoding.lm_weight
        root.lookahead = 0
        root.add(range(units.silence_states), PAUSE, LOG_PAUSE, 0)
        least = min((log for log in model.unigrams.values() if log > -np.inf), default=0)
        for number, word in enumerate(words):
            variants = units.pronunciations(word)
            lookahead = weight * max(model.unigrams[word], least) - decoding.word_penalty
            for said, odds in zip(variants, log_odds(variants), strict=True):
                root.add(units.states(said), number, weight * odds, lookahead)
        nodes = [root]
        for branch in nodes:
            nodes += branch.children.values()
        self.states = np.array([branch.state for branch in nodes])
        self.lookahead = np.array([branch.lookahead for branch in nodes])
        self.in_words = self.states >= units.silence_states
        self.children = _Spans.of([len(branch.children) for branch in nodes], 1)
        self.ends = _Spans.of([len(branch.ends) for branch in nodes])
        self.end_words, self.end_odds = map(
            np.array, zip(*(end for branch in nodes for end in branch.ends), strict=True)
        )

    def _is_closed(self, history: str) -> bool:
        listed = self.model.pairs.get(history, {})
        return self.model.backoffs.get(history) == -np.inf and listed.keys() <= {END}

    def _step(self, key: int) -> tuple[float, int]:
        """The score of a word after a history, and the history that results."""
        number, word = divmod(key, len(self.words) + 1)
        if word == len(self.words):
            return self.steps.setdefault(key, (0.0, number))
        history, spelling = self.names[number], self.words[word]
        score = self.decoding.lm_weight * self.model.log_prob(history, spelling)
        after = self.numbers[remembered(history, spelling, self.histories)]
        return self.steps.setdefault(key, (score - self.decoding.word_penalty, after))

    def sentences(
        self,
        scores: Sequence[Scores],
        log_durations: Float[np.ndarray, "states 2"],
        rated: bool = False,
    ) -> list[Sentence | None]:
        """The best for each utterance, or None if it is too short for any.

        Words have confidences if `rated`. Where the beam loses every path it is widened.
        """
        found: list[Sentence | None] = [None] * len(scores)
        if len(self.steps) > _MOST_STEPS_KEPT:
            self.steps = {}
        for factor in _WIDENINGS:
            if lost := [index for index, sentence in enumerate(found) if sentence is None]:
                lattice = self._lattice([scores[i] for i in lost], log_durations, factor, rated)
                scale = 1 / self.decoding.lm_weight if rated else None
                for index, sentence in zip(lost, lattice.sentences(self.words, scale), strict=True):
                    found[index] = sentence
        return found

    def _lattice(
        self, scores: Sequence[Scores], log_durations: np.ndarray, factor: float, whole: bool
    ) -> Lattice:
        """Unless it is to be `whole`, the lattice has only the best arc into each node."""
        lengths, emission = np.array(list(map(len, scores))), np.concatenate(scores)
        firsts, beam = np.cumsum(lengths) - lengths, factor * self.decoding.beam
        stay, leave = log_durations[self.states].T.astype(float)
        # The root emits nothing.
        stay[0], leave[0] = -np.inf, 0
        start = self.numbers[remembered("", START, self.histories)]
        everyone, lattice = np.arange(len(scores)), Lattice(len(scores))
        tokens = _Tokens((everyone << _BITS | start) << _BITS, np.zeros(len(scores)), everyone)
        for frame in range(lengths.max()):
            tokens = self._moved(tokens, stay, leave)
            owners = tokens.keys >> 2 * _BITS
            tokens.scores[:] += emission[firsts[owners] + frame, self.states[tokens.keys & _MASK]]
            best = np.full(len(scores), -np.inf)
            np.maximum.at(best, owners, tokens.scores)
            tokens = tokens.where(tokens.scores > best[owners] - beam)
            tokens = _fewer(tokens.where(tokens.winners()), factor * self.decoding.most_tokens)
            last = lengths == frame + 1
            ended, words = self._ended(
                tokens, leave, np.where(last, -np.inf, best - _WORD_BEAM * beam)
            )
            tokens = tokens.joined(self._recorded(lattice, ended, words, last, whole))
            if last.any():
                tokens = tokens.where(~last[tokens.keys >> 2 * _BITS])
        return lattice

    def _moved(self, tokens: _Tokens, stay: np.ndarray, leave: np.ndarray) -> _Tokens:
        nodes = tokens.keys & _MASK
        sources, children = self.children.expand(nodes)
        keys = (tokens.keys - nodes)[sources] + children
        leaving = tokens.scores + leave[nodes] - self.lookahead[nodes]
        scores = leaving[sources] + self.lookahead[children]
        if self.closed.any():
            scores[self.closed[keys >> _BITS & _MASK] & self.in_words[children]] = -np.inf
        stayed = tokens._replace(scores=tokens.scores + stay[nodes])
        return stayed.joined(_Tokens(keys, scores, tokens.origins[sources]))

    def _ended(
        self, tokens: _Tokens, leave: np.ndarray, floors: np.ndarray
    ) -> tuple[_Tokens, np.ndarray]:
        """Tokens at the root for the words that end above their utterances' `floors`."""
        nodes = tokens.keys & _MASK
        sources, ends = self.ends.expand(nodes)
        tokens, nodes, words = tokens.where(sources), nodes[sources], self.end_words[ends]
        choices = len(self.words) + 1
        asked = ((tokens.keys >> _BITS & _MASK) * choices + words % choices).tolist()
        steps = np.reshape([self.steps.get(key) or self._step(key) for key in asked], (-1, 2))
        scores = (
            tokens.scores + leave[nodes] - self.lookahead[nodes] + self.end_odds[ends] + steps[:, 0]
        )
        owners = tokens.keys >> 2 * _BITS
        ended = _Tokens(
            (owners << _BITS | steps[:, 1].astype(int)) << _BITS, scores, tokens.origins
        )
        kept = scores > floors[owners]
        return ended.where(kept), words[kept]

    def _recorded(
        self, lattice: Lattice, ended: _Tokens, words: np.ndarray, last: np.ndarray, whole: bool
    ) -> _Tokens:
        """The best tokens at the root, each of which becomes a node of the lattice."""
        winners = ended.winners()
        roots = ended.where(winners)
        # The best arcs come first, in the order of their nodes.
        kept = np.r_[winners, np.setdiff1d(np.arange(len(words)), winners)] if whole else winners
        arcs = ended.where(kept)
        nodes = lattice.extend(
            roots.keys >> 2 * _BITS,
            Arcs(arcs.origins, np.searchsorted(roots.keys, arcs.keys), words[kept], arcs.scores),
        )
        for index in np.flatnonzero(last[roots.keys >> 2 * _BITS]):
            history = self.names[roots.keys[index] >> _BITS & _MASK]
            log_end = self.model.log_prob(history, END)
            lattice.endings[nodes[index]] = self.decoding.lm_weight * log_end
        return roots._replace(origins=nodes)


def _fewer(tokens: _Tokens, most: float) -> _Tokens:
    """The `most` best of each utterance, from tokens in order of keys."""
    if len(tokens.keys) <= most:
        return tokens
    counts, kept = np.bincount(tokens.keys >> 2 * _BITS), np.ones(len(tokens.keys), bool)
    for count, after in zip(counts[counts > most], counts.cumsum()[counts > most], strict=True):
        own = tokens.scores[after - count : after]
        kept[after - count : after] = own >= np.partition(own, -int(most))[-int(most)]
    return tokens if kept.all() else tokens.where(kept)
