"""The best path of an utterance through the network of its transcript, however long."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sonorant.data.batch import runs
from sonorant.kernels.band import band_viterbi
from sonorant.kernels.graph import with_durations
from sonorant.speech.recognition.networks import Network

# Nodes. The first holds about thirty words, so a shorter transcript is searched exactly.
BAND_WIDTHS = (512, 1024, 2048, 4096)


class Route(NamedTuple):
    """A path through a network. It is empty if the network has none as short as the audio."""

    log_score: float
    nodes: Int[np.ndarray, " frames"]
    states: Int[np.ndarray, " frames"]
    # The frames at which a word or a silence begins, and which of them it is.
    onsets: Int[np.ndarray, " words"]
    labels: tuple[str, ...]

    @classmethod
    def through(
        cls, network: Network, score: np.ndarray | float, nodes: np.ndarray, entered: np.ndarray
    ) -> "Route":
        nodes, onsets = nodes[nodes >= 0], np.flatnonzero(entered)
        labels = tuple(network.words[node] for node in nodes[onsets])
        return cls(float(score), nodes, network.states[nodes], onsets, labels)

    def phone_onsets(self, network: Network) -> list[int]:
        """The frames at which a phone or a silence begins."""
        return [frame for frame in runs(self.nodes)[0] if self.nodes[frame] in network.phones]

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(filter(None, self.labels))


def best_route(
    network: Network,
    log_durations: Float[np.ndarray, "states 2"],
    scores: Float[np.ndarray, "frames columns"],
    columns: Int[np.ndarray, " nodes"] | None = None,
) -> Route:
    """`columns` says which of the `scores` each node takes; by default, that of its state."""
    for _, route in _widening(network, log_durations, scores, columns):
        if len(route.nodes):
            break
    return route


def _widening(
    network: Network, log_durations: np.ndarray, scores: np.ndarray, columns: np.ndarray | None
) -> Iterator[tuple[bool, Route]]:
    """The best route in ever wider bands, after whether the band held the whole network."""
    chosen = network.states if columns is None else columns
    graph = with_durations(network.graph, log_durations[network.states])

    def emission(frames: slice, nodes: slice) -> np.ndarray:
        return scores[frames].take(chosen[nodes], 1)

    for width in BAND_WIDTHS:
        whole = len(network.states) <= width
        yield whole, Route.through(network, *band_viterbi(graph, emission, len(scores), width))
        if whole:
            return


def checked_route(
    network: Network,
    log_durations: Float[np.ndarray, "states 2"],
    scores: Float[np.ndarray, "frames states"],
) -> tuple[Route, bool]:
    """The best route, and whether pruning is known not to have changed it.

    It is known once the band holds the whole network, or doubling it gives the same route.
    """
    narrower = None
    for whole, route in _widening(network, log_durations, scores, None):
        if whole or (narrower and _agree(route, narrower)):
            return route, True
        narrower = route if len(route.nodes) else None
    return route, False


def _agree(first: Route, second: Route) -> bool:
    """Rounding may break a tie either way."""
    return (
        np.array_equal(first.nodes, second.nodes) or abs(first.log_score - second.log_score) < 0.01
    )
