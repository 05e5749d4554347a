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
    """`differences` is the learner's structure less the teacher's, over the sounds both made."""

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
    """`linkage` is Ward's tree over the `distances`, in SciPy's form."""

    speakers: tuple[str, ...]
    distances: Float[np.ndarray, "speakers speakers"]
    linkage: Float[np.ndarray, "speakers-1 4"]

    def groups(self, count: int) -> dict[str, int]:
        """Each speaker's number, from 0, when the tree is cut into `count` groups."""
        from scipy.cluster.hierarchy import cut_tree

        check_count("count", count, most=len(self.speakers))
        return dict(zip(self.speakers, cut_tree(self.linkage, count)[:, 0].tolist(), strict=True))

    def coordinates(self) -> Float[np.ndarray, "speakers 2"]:
        """A map of the speakers, by classical scaling."""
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
    """The structural distance, √(Σ_{i<j} difference² / events), and where it comes from.

    `normalize` divides each structure by its mean entry, which discounts overall clarity.
    `relative` divides each difference by the sum of the two entries.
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
    """Cluster by the distance of `assess`, over the sounds that all the speakers made.

    If not `structural`, it is the root of the mean Bhattacharyya distance between two speakers'
    corresponding sounds, which follows their voices.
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
