"""The times of words and phones, and their TextGrids."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.data.features import AudioFeatures
from sonorant.data.formats.writers import write_textgrid
from sonorant.data.utterances import Utterance
from sonorant.runtime.destinations import check_files_free
from sonorant.runtime.notices import listing, notify
from sonorant.speech.recognition.networks import Network
from sonorant.speech.recognition.routes import Route

type Tier = list[tuple[float, float, str]]


class Verdict(NamedTuple):
    """How well a transcript fits its audio.

    Attributes:
        score: 1 if every frame is in its best state, and 0 if the fit is no better than that of the
            same transcript with every phone replaced. Right transcripts score about 0.7.
        doubtful: Whether the transcript deserves a look.
        words: Each word's own score, with shape (words,). It is NaN for an unknown word.
    """

    score: float
    doubtful: bool
    words: Float[np.ndarray, " words"]


class Alignment(NamedTuple):
    """When each word and phone of one utterance is spoken, in seconds of its recording.

    Attributes:
        words: Intervals of (start, end, word). Silence has an empty label.
        phones: Intervals of (start, end, phone), likewise.
        intervals: The low and high ends of a 90% interval for each of the `edges`, with shape
            (edges, 2). A segment model gives None.
        verdict: How well the transcript fits the audio. A segment model gives None.
    """

    words: Tier
    phones: Tier
    intervals: Float[np.ndarray, "edges 2"] | None = None
    verdict: Verdict | None = None

    @property
    def edges(self) -> Float[np.ndarray, " edges"]:
        """The start of each interval of `phones`, and the end of the last."""
        return np.array([*(start for start, _, _ in self.phones), self.phones[-1][1]])

    def moved_to(self, edges: Float[np.ndarray, "edges 3"]) -> "Alignment":
        """With these edges, each followed by its interval."""
        edges = np.vstack([edges[0], edges[1:-1].round(5), edges[-1]])
        times = dict(zip(self.edges.tolist(), edges[:, 0].tolist(), strict=True))
        words = [(times[start], times[end], word) for start, end, word in self.words]
        phones = [(times[start], times[end], phone) for start, end, phone in self.phones]
        return Alignment(words, phones, edges[:, 1:], self.verdict)

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a Praat TextGrid with the tiers "words" and "phones".

        Args:
            path: The file.
            overwrite: Whether to replace a file that is there.
        """
        check_files_free([Path(path)], overwrite)
        write_textgrid(Path(path), {"words": self.words, "phones": self.phones})


def notify_too_short(names: list[str]) -> None:
    if names:
        notify(f"Not aligned, as too short for its transcript: {listing(names, 20)}.")


def to_alignment(
    route: Route, network: Network, utterance: Utterance, features: AudioFeatures
) -> Alignment:
    """Boundaries fall halfway between the centres of frames. What was left out is silence."""
    centers, origin = utterance.times(features), utterance.span[0] if utterance.span else 0
    first, last = origin, round(origin + utterance.seconds, 9)
    hop = float(np.diff(features.times(2, features.rate or 1))[0])
    starts, ends = (centers - hop / 2).round(9), (centers + hop / 2).round(9)
    # The recording's outermost frames answer for its very ends.
    if centers[0] - first < features.window_seconds / 2 + hop / 2:
        starts[0] = first
    if last - centers[-1] < features.window_seconds / 2 + hop * 1.01:
        ends[-1] = last

    def tier(onsets: list[int], labels: list[str]) -> Tier:
        intervals, reached = [], float(first)
        for onset, after, label in zip(onsets, [*onsets[1:], len(centers)], labels, strict=True):
            if not label:
                continue
            if starts[onset] > reached + hop / 2:
                intervals.append((reached, float(starts[onset]), ""))
                reached = float(starts[onset])
            intervals.append((reached, float(ends[after - 1]), label))
            reached = intervals[-1][1]
        if reached < last:
            intervals.append((reached, last, ""))
        return intervals

    onsets = route.phone_onsets(network)
    phones = [network.phones[route.nodes[frame]] for frame in onsets]
    return Alignment(tier(list(route.onsets), list(route.labels)), tier(onsets, phones))
