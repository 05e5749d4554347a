"""Moves for a loop of units. A sweep over speech is dear, so each edits many units at once."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool

from sonorant.data.clustering import cluster
from sonorant.inference.drivers.edits import (
    EMPTY,
    entries_of,
    evidence_by_state,
    merged,
    pairs_to_merge,
    take_states,
    tidy,
    without_states,
)
from sonorant.inference.drivers.search import Incumbent
from sonorant.inference.model import Statistics

# A unit is rare if it is entered less than this share as often as the median one.
_RARE = 0.2
# Two units are inseparable if one leads to the other in over this share of the visits of each.
_INSEPARABLE = 0.6


def merge_units(best: Incumbent) -> Iterator[Statistics]:
    """Join all the likely pairs at once."""
    if disjoint := pairs_to_merge(best)[0]:
        yield merged(best, disjoint)


def join_units(best: Incumbent) -> Iterator[Statistics]:
    """Make one unit of each two that hardly occur but in succession."""
    moves, entries = best.statistics["transition"], entries_of(best.statistics)
    shares = moves / (np.maximum(entries[:, None], entries[None]) + 1)
    np.fill_diagonal(shares, 0)
    target, involved = np.arange(len(moves)), list[int]()
    for first, second in np.argwhere(shares > _INSEPARABLE).tolist():
        if first not in involved and second not in involved:
            target[second] = first
            involved += [first, second]
    if involved:
        yield tidy(best, take_states(best, best.statistics_of(target[best.path]), involved))


def delete_units(best: Incumbent) -> Iterator[Statistics]:
    """Forget all the units that are entered far less often than the usual one."""
    used, entries = best.occupancy > EMPTY, entries_of(best.statistics)
    rare = used & (entries < _RARE * np.median(entries[used]))
    if rare.any():
        yield without_states(best, rare)


def split_units(best: Incumbent) -> Iterator[Statistics]:
    """Halve every unit's visits by 2-means, and keep all the splits that promise a gain."""
    empty, valid = np.flatnonzero(best.occupancy <= EMPTY), np.asarray(best.batch.valid)
    if not len(empty):
        return
    path, second = best.path, np.zeros_like(valid)
    second[valid] = _second_halves(best)
    # Frames of the other half are parked in an empty unit.
    halves = [best.statistics_of(np.where(half, path, empty[0])) for half in (~second, second)]
    whole = {name: halves[0][name] + halves[1][name] for name in halves[0]}
    first, other, both = (evidence_by_state(best.problem, own) for own in (*halves, whole))
    sizes = np.array([entries_of(own) for own in halves]) + 1e-9
    gains = first + other - both + (sizes * np.log(sizes / sizes.sum(0))).sum(0)
    gains = np.where(best.occupancy > EMPTY, gains, -np.inf)
    chosen = np.argsort(-gains)[: min(len(empty), (gains > 0).sum())]
    if len(chosen):
        target = np.arange(len(gains))
        target[chosen] = empty[: len(chosen)]
        split = best.statistics_of(np.where(second, target[path], path))
        yield tidy(best, take_states(best, split, [*chosen, *target[chosen]]))


def _second_halves(best: Incumbent) -> Bool[np.ndarray, " frames"]:
    """Which frames lie in the second of two clusters of their unit's visits."""
    valid = np.asarray(best.batch.valid)
    descriptors = best.problem.program.model.descriptors(best.rng, best.batch, best.memory)
    states, (begins, ends) = best.path[valid], best.visits
    means = np.add.reduceat(np.nan_to_num(descriptors[valid]), begins) / (ends - begins)[:, None]
    rows, second = np.nonzero(valid)[0][begins], np.zeros(len(begins), bool)
    for state in np.unique(states):
        own = np.flatnonzero(states[begins] == state)
        # Without each row's offset, the halves would often be two kinds of speaker.
        offsets, members = means[own] - means[own].mean(0), np.eye(len(valid))[rows[own]]
        offsets -= members @ (members.T @ offsets / (members.sum(0)[:, None] + 1))
        second[own] = cluster(best.rng, offsets, 2, runs=1) == 1
    return np.repeat(second, ends - begins)
