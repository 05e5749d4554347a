"""The best path through a network, and adapting while decoding by iterated conditional modes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from sonorant.distributions.graphs import with_durations
from sonorant.distributions.supervector_mixture import frame_basis, joint_scores
from sonorant.kernels.graph import Graph, GraphPath, graph_viterbi
from sonorant.kernels.numerics import logsumexp
from sonorant.speech.recognition.acoustics import Acoustics, Counts
from sonorant.speech.recognition.adaptation import Means
from sonorant.speech.recognition.networks import Network, padded

type Frames = Float[np.ndarray, "frames features"]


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
        cls, network: Network, score: np.ndarray, nodes: np.ndarray, entered: np.ndarray
    ) -> "Route":
        nodes, onsets = nodes[nodes >= 0], np.flatnonzero(entered)
        labels = tuple(network.words[node] for node in nodes[onsets])
        return cls(float(score), nodes, network.states[nodes], onsets, labels)

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(filter(None, self.labels))


@jax.jit
def _viterbi(
    coefficients: Array, durations: Array, graph: Graph, states: Array, frames: Array, length: int
) -> GraphPath:
    joint = joint_scores(frame_basis(frames[None]), coefficients[None])[0]
    scores = logsumexp(joint, 1)[:, states]
    return graph_viterbi(with_durations(graph, durations[states]), scores, length)


def best_routes(
    model: Acoustics, networks: Sequence[Network], frames: Sequence[Frames]
) -> list[Route]:
    parameters, routes = jax.device_put((model.coefficients(), model.log_durations)), []
    for network, values in zip(networks, frames, strict=True):
        path = _viterbi(*parameters, *network.on_device, padded(values, 2, fill=0), len(values))
        routes.append(Route.through(network, *map(np.asarray, path)))
    return routes


def adapt_and_decode(
    model: Acoustics,
    adapt: Callable[[Acoustics, Counts], Means],
    networks: Sequence[Network],
    frames: Sequence[Frames],
    routes: list[Route],
    rounds: int,
) -> tuple[list[Route], Acoustics]:
    """From a group's first `routes`, alternate means and routes until the words repeat."""
    adapted = model
    for _ in range(rounds):
        counts = adapted.counts(frames, [route.states for route in routes])
        adapted = model._replace(means=adapt(model, counts).astype(np.float32))
        earlier, routes = routes, best_routes(adapted, networks, frames)
        if all(old.words == new.words for old, new in zip(earlier, routes, strict=True)):
            break
    return routes, adapted
