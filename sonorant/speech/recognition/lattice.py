"""The words that a search kept: the best sentence among them, and how sure each of its words is."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

PAUSE = -1


class Arcs(NamedTuple):
    """Words that end in one frame. `scores` are those of the best paths through them so far."""

    sources: Int[np.ndarray, " arcs"]
    targets: Int[np.ndarray, " arcs"]
    words: Int[np.ndarray, " arcs"]
    scores: Float[np.ndarray, " arcs"]


class Sentence(NamedTuple):
    """`spans` has each word's first frame and the frame after its last."""

    log_score: float
    words: tuple[str, ...]
    spans: list[tuple[int, int]]
    confidences: list[float]


class Lattice:
    """The first nodes are the starts of the utterances. `endings` scores those that may be last."""

    def __init__(self, utterances: int) -> None:
        self.size = self.utterances = utterances
        self.owners = [np.arange(utterances)]
        self.arcs: list[Arcs] = []
        self.endings: dict[int, float] = {}

    def extend(self, owners: Int[np.ndarray, " nodes"], arcs: Arcs) -> Int[np.ndarray, " nodes"]:
        """Add a frame's nodes, by utterance, and return their numbers.

        The `arcs` number those nodes from 0, and begin with the best arc into each.
        """
        self.owners.append(owners)
        self.arcs.append(arcs._replace(targets=arcs.targets + self.size))
        self.size += len(owners)
        return np.arange(self.size - len(owners), self.size)

    def sentences(self, names: Sequence[str], scale: float | None) -> list[Sentence | None]:
        """The best of each utterance. With a `scale` for the scores, words have confidences.

        A confidence is the posterior of all arcs with that word which cover its middle frame.
        """
        owners, counts = np.concatenate(self.owners), list(map(len, self.owners))
        times = np.repeat(np.arange(len(counts)), counts)
        best = [np.array(own)[:, :count] for own, count in zip(self.arcs, counts[1:], strict=True)]
        sources, _, words, scores = np.hstack([np.zeros((4, self.utterances)), *best])
        lasts: dict[int, tuple[float, int]] = {}
        for node, log in self.endings.items():
            owner = int(owners[node])
            if scores[node] + log > lasts.get(owner, (-np.inf, 0))[0]:
                lasts[owner] = scores[node] + log, node
        arcs = Arcs(*map(np.concatenate, zip(*self.arcs, strict=True)))
        shares = self._posteriors(scores, owners, scale) if scale else np.zeros(0)
        found: list[Sentence | None] = [None] * self.utterances
        for owner, (total, node) in lasts.items():
            path = []
            while node >= self.utterances:
                source = int(sources[node])
                if words[node] != PAUSE:
                    path.append((int(words[node]), int(times[source]), int(times[node])))
                node = source
            path.reverse()
            confidences = []
            if scale:
                own = np.flatnonzero(owners[arcs.targets] == owner)
                starts, ends = times[arcs.sources[own]], times[arcs.targets[own]]
                for word, start, end in path:
                    middle = (start + end) // 2
                    covering = (arcs.words[own] == word) & (starts <= middle) & (middle < ends)
                    confidences.append(min(1.0, float(shares[own[covering]].sum())))
            spelled = tuple(names[word] for word, _, _ in path)
            found[owner] = Sentence(float(total), spelled, [own[1:] for own in path], confidences)
        return found

    def _posteriors(self, scores: np.ndarray, owners: np.ndarray, scale: float) -> np.ndarray:
        """Of every arc, by the forward-backward algorithm."""
        logs = [scale * (arcs.scores - scores[arcs.sources]) for arcs in self.arcs]
        forward, backward = np.full((2, self.size), -np.inf)
        forward[: self.utterances] = 0
        backward[list(self.endings)] = scale * np.array(list(self.endings.values()))
        for arcs, log in zip(self.arcs, logs, strict=True):
            np.logaddexp.at(forward, arcs.targets, forward[arcs.sources] + log)
        for arcs, log in zip(self.arcs[::-1], logs[::-1], strict=True):
            np.logaddexp.at(backward, arcs.sources, backward[arcs.targets] + log)
        totals = np.nan_to_num(backward[owners], neginf=0)
        through = (
            forward[arcs.sources] + log + backward[arcs.targets] - totals[arcs.targets]
            for arcs, log in zip(self.arcs, logs, strict=True)
        )
        return np.exp(np.concatenate(list(through)))
