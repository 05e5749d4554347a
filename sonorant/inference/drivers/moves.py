"""Edits that take variational inference out of a local optimum.

Each move yields new statistics, most promising first. The driver runs a few iterations from each,
and keeps one only if the bound has risen (compare Hughes, Stephenson & Sudderth, 2015).
"""

from collections.abc import Iterator

import numpy as np

from sonorant.data.clustering import cluster
from sonorant.inference.drivers.edits import (
    EMPTY,
    merged,
    pairs_to_merge,
    pool_components,
    take_states,
    tidy,
    without_states,
)
from sonorant.inference.drivers.search import Incumbent, Move
from sonorant.inference.drivers.unit_moves import delete_units, join_units, merge_units, split_units
from sonorant.inference.model import Statistics
from sonorant.inference.program.structure import Structure

_TRIES = 5
_LEAST_FRAMES_TO_SPLIT = 8


def moves_for(structure: Structure) -> tuple[Move, ...]:
    """Those that suit a program's nonparametric priors, if it has any."""
    moves: tuple[Move, ...] = ()
    if structure.truncated and any("position" in site.axes for site in structure.sites):
        moves += merge_units, join_units, delete_units, split_units
    elif structure.truncated:
        moves += reorder, merge, delete, split, split_by_context
    if structure.growing_mixtures:
        moves += merge_components, split_components
    return moves if structure.can_edit_states else ()


def reorder(best: Incumbent) -> Iterator[Statistics]:
    """Put the states, and each one's components, in the order that the prior likes best."""
    tidied = tidy(best, best.statistics)
    if any(not np.allclose(tidied[name], best.statistics[name], atol=EMPTY) for name in tidied):
        yield tidied


def merge(best: Incumbent) -> Iterator[Statistics]:
    """Join states that emit alike: all likely pairs at once, and then single pairs."""
    disjoint, pairs = pairs_to_merge(best)
    if len(disjoint) > 1:
        yield merged(best, disjoint)
    for pair in pairs[:_TRIES]:
        yield merged(best, [pair])


def delete(best: Incumbent) -> Iterator[Statistics]:
    """Forget a little-used state, so that its frames go elsewhere."""
    used = np.flatnonzero(best.occupancy > EMPTY)
    for state in used[np.argsort(best.occupancy[used])][: min(_TRIES, len(used) - 1)]:
        yield without_states(best, np.arange(len(best.occupancy)) == state)


def split(best: Incumbent) -> Iterator[Statistics]:
    """Give an empty state one half of a 2-means split of another's frames."""
    for state, empty in _splittable(best):
        members = best.path == state
        path = best.path.copy()
        path[members] = np.where(_halves(best, members), empty, state)
        yield _after_split(best, path, state, empty)


def split_by_context(best: Incumbent) -> Iterator[Statistics]:
    """Give an empty state the visits that come from a state's second commonest predecessor.

    This finds states that sound alike but lead to different places.
    """
    for state, empty in _splittable(best):
        valid = np.asarray(best.batch.valid)
        flat, opening = best.path[valid], np.asarray(best.batch.starts)[valid]
        begins, ends = best.visits
        sources = np.where(opening[begins] | (flat[begins] != state), -1, flat[begins - 1])
        counts = np.bincount(sources[sources >= 0], minlength=len(best.occupancy))
        second = np.argsort(counts)[-2]
        if counts[second] >= max(3, 0.15 * counts.sum()):
            path = best.path.copy()
            path[valid] = np.where(np.repeat(sources == second, ends - begins), empty, flat)
            yield _after_split(best, path, state, empty)


def merge_components(best: Incumbent) -> Iterator[Statistics]:
    """Reduce mixtures to one Gaussian: all at once, and then state by state."""
    mixed = np.flatnonzero((best.statistics["weights"] > EMPTY).sum(1) > 1)
    if len(mixed) > 1:
        yield pool_components(best, best.statistics, mixed)
    for state in mixed[::-1][:_TRIES]:
        yield pool_components(best, best.statistics, [state])


def split_components(best: Incumbent) -> Iterator[Statistics]:
    """Share a state's frames among one more component than it uses."""
    weights = best.statistics["weights"]
    counts = (weights > EMPTY).sum(1)
    roomy = (counts < weights.shape[1]) & (best.occupancy > 4 * _LEAST_FRAMES_TO_SPLIT)
    for state in np.flatnonzero(roomy)[:_TRIES].tolist():
        members = best.path == state
        if members.sum() > _LEAST_FRAMES_TO_SPLIT:
            components = np.zeros_like(best.path)
            components[members] = cluster(
                best.rng, np.asarray(best.batch.values)[members], counts[state] + 1, 1
            )
            yield tidy(best, take_states(best, best.statistics_of(best.path, components), [state]))


def _splittable(best: Incumbent) -> Iterator[tuple[int, int]]:
    """States large enough to split, largest first, each with the empty state to use."""
    empty = np.flatnonzero(best.occupancy <= EMPTY)
    if not len(empty):
        return
    for state in np.argsort(-best.occupancy):
        if best.occupancy[state] > EMPTY and (best.path == state).sum() >= _LEAST_FRAMES_TO_SPLIT:
            yield state, int(empty[0])


def _halves(best: Incumbent, members: np.ndarray) -> np.ndarray:
    descriptors = best.problem.program.model.descriptors(best.rng, best.batch, best.memory)
    return cluster(best.rng, descriptors[members], 2, runs=1) == 1


def _after_split(best: Incumbent, path: np.ndarray, state: int, empty: int) -> Statistics:
    return tidy(best, take_states(best, best.statistics_of(path), [state, empty]))
