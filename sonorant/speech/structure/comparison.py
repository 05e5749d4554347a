"""Comparing speakers by their structures: a learner with a teacher, and many with each other."""

from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.inference.part import check_count
from sonorant.speech.structure.events import Events, bhattacharyya

_MOST_SPEAKERS = 2000


class Assessment(NamedTuple):
    """How a learner's structure differs from a teacher's.

    Attributes:
        distance: The structural distance between them.
        names: The sounds that both made.
        differences: The learner's structure less the teacher's, with shape (streams, sounds,
            sounds). Without a `width` there is one stream.
    """

    distance: float
    names: tuple[str, ...]
    differences: Float[np.ndarray, "streams events events"]

    @property
    def ranking(self) -> list[tuple[str, float]]:
        """Each sound's share of the squared distance, largest first."""
        squares = (self.differences**2).sum((0, 1))
        shares = squares / (squares.sum() or 1)
        return [(self.names[index], float(shares[index])) for index in np.argsort(-shares)]


class SpeakerTree(NamedTuple):
    """A hierarchical clustering of speakers.

    Attributes:
        speakers: Their names.
        distances: The distance between each two, with shape (speakers, speakers).
        linkage: Ward's tree over those distances, as `scipy.cluster.hierarchy.linkage` gives it.
    """

    speakers: tuple[str, ...]
    distances: Float[np.ndarray, "speakers speakers"]
    linkage: Float[np.ndarray, "speakers-1 4"]

    def groups(self, count: int) -> dict[str, int]:
        """Cut the tree into groups.

        Args:
            count: The number of groups.

        Returns:
            The number of each speaker's group, counted from 0.
        """
        from scipy.cluster.hierarchy import cut_tree

        check_count("count", count, most=len(self.speakers))
        return dict(zip(self.speakers, cut_tree(self.linkage, count)[:, 0].tolist(), strict=True))

    def coordinates(self) -> Float[np.ndarray, "speakers 2"]:
        """Place the speakers on a map, by classical scaling of their distances.

        Returns:
            Points with shape (speakers, 2).
        """
        squares = self.distances**2 - (self.distances**2).mean(0)
        spreads, directions = np.linalg.eigh((squares.mean(1, keepdims=True) - squares) / 2)
        largest = np.maximum(spreads[:-3:-1], 0)
        return directions[:, :-3:-1] * np.sqrt(largest)


def _in_common(speakers: Iterable[Events]) -> list[Events]:
    first, *others = speakers = list(speakers)
    names = [name for name in first.names if all(name in other.names for other in others)]
    if len(names) < 2:
        raise ValueError("the speakers have fewer than two sounds in common")
    if len({events.means.shape[1] for events in speakers}) > 1:
        raise ValueError("the speakers' events have different numbers of features")
    return [events.only(names) for events in speakers]


def _matrices(events: Events, width: int | None, normalize: bool) -> np.ndarray:
    matrices = events.structure(width).reshape(-1, len(events), len(events))
    mean = matrices.mean() * len(events) / (len(events) - 1)
    return matrices / (mean or 1) if normalize else matrices


def assess(
    learner: Events,
    teacher: Events,
    *,
    width: int | None = None,
    normalize: bool = False,
    relative: bool = False,
) -> Assessment:
    """Compare a learner's pronunciation with a teacher's, whatever their voices.

    The distance is the root of the sum of squared differences between the two structures, over all
    pairs of the sounds that both made, divided by the number of those sounds.

    Args:
        learner: The learner's events.
        teacher: The teacher's.
        width: The width of a stream, as for `Events.structure`.
        normalize: Whether to divide each structure by its mean, which discounts overall clarity.
        relative: Whether to divide each difference by the sum of the two entries.

    Returns:
        The distance, and in `ranking` the sounds that it comes from.

    Example:
        ```py
        from sonorant.speech.structure import assess, phone_events

        voices = phone_events("class.csv")
        print(assess(voices["ann"], voices["teacher"]).ranking[:3])
        ```
    """
    both = _in_common([learner, teacher])
    own, target = (_matrices(events, width, normalize) for events in both)
    differences = (own - target) / (np.maximum(own + target, 1e-300) if relative else 1)
    distance = np.sqrt((differences**2).sum() / (2 * len(both[0])))
    return Assessment(float(distance), both[0].names, differences)


def cluster_speakers(
    speakers: Mapping[str, Events],
    *,
    structural: bool = True,
    width: int | None = None,
    normalize: bool = False,
) -> SpeakerTree:
    """Cluster speakers by their pronunciation, over the sounds that all of them made.

    Args:
        speakers: The events of 2 to 2,000 speakers, by name.
        structural: Whether to use the distance of `assess`. If not, it is the root of the mean
            Bhattacharyya distance between corresponding sounds, which follows the voices.
        width: The width of a stream, as for `assess`.
        normalize: Whether to divide each structure by its mean, as for `assess`.

    Returns:
        The distances, and Ward's tree over them.

    Example:
        ```py
        from sonorant.speech.structure import cluster_speakers, phone_events

        print(cluster_speakers(phone_events("class.csv")).groups(2))
        ```
    """
    from scipy.cluster.hierarchy import linkage
    from scipy.spatial.distance import pdist, squareform

    check_count("the number of speakers", len(speakers), 2, _MOST_SPEAKERS)
    events = _in_common(speakers.values())
    if structural:
        vectors = [_matrices(own, width, normalize).ravel() for own in events]
        distances = pdist(vectors) / np.sqrt(2 * len(events[0]))
    else:
        pairs = combinations(((own.means, own.covariances) for own in events), 2)
        distances = np.sqrt([bhattacharyya(*first, *second).mean() for first, second in pairs])
    return SpeakerTree(tuple(speakers), squareform(distances), linkage(distances, "ward"))
