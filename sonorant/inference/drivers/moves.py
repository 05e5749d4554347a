"""Edits that take variational inference out of a local optimum.

Each move yields new statistics, most promising first. The driver runs a few iterations from each,
and keeps one only if the bound has risen (compare Hughes, Stephenson & Sudderth, 2015).
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from sonorant.data.batch import runs
from sonorant.data.clustering import cluster
from sonorant.distributions.blocks import STATE_AXES, reorder_states
from sonorant.inference.drivers.ordering import swap_neighbours
from sonorant.inference.drivers.search import Incumbent, Move
from sonorant.inference.model import Statistics
from sonorant.inference.problem import Problem
from sonorant.inference.program.structure import Structure
from sonorant.runtime.compiled import compiled

_EMPTY = 0.5
_TRIES = 5
_RARE, _INSEPARABLE = 0.2, 0.6
_LEAST_FRAMES_TO_SPLIT = 8
# How many nats, on top of its labels' entropy, the transitions might repay a merge.
_MERGE_ALLOWANCE = 100


def moves_for(structure: Structure) -> tuple[Move, ...]:
    """Those that suit a program's nonparametric priors, if it has any."""
    moves: tuple[Move, ...] = ()
    if structure.truncated and any("position" in site.axes for site in structure.sites):
        # A sweep over speech is too dear to try units one at a time.
        moves += merge_units, join_units, delete_units, split_units
    elif structure.truncated:
        moves += reorder, merge, delete, split, split_by_context
    if structure.growing_mixtures:
        moves += merge_components, split_components
    return moves if structure.can_edit_states else ()


def reorder(best: Incumbent) -> Iterator[Statistics]:
    """Put the states, and each one's components, in the order that the prior likes best."""
    tidied = _tidy(best, best.statistics)
    if any(not np.allclose(tidied[name], best.statistics[name], atol=_EMPTY) for name in tidied):
        yield tidied


def merge(best: Incumbent) -> Iterator[Statistics]:
    """Join states that emit alike: all likely pairs at once, and then single pairs."""
    disjoint, pairs = _pairs_to_merge(best)
    for group in [disjoint] * (len(disjoint) > 1) + [[pair] for pair in pairs[:_TRIES]]:
        yield _merged(best, group)


def merge_units(best: Incumbent) -> Iterator[Statistics]:
    """Join all the likely pairs at once."""
    if disjoint := _pairs_to_merge(best)[0]:
        yield _merged(best, disjoint)


def _entries(statistics: Statistics) -> Float[np.ndarray, " states"]:
    """How often each state is chosen, which for a Markov chain is at each of its frames."""
    return statistics["initial"] + statistics["transition"].sum(0)


def _pairs_to_merge(best: Incumbent) -> tuple[list[np.ndarray], np.ndarray]:
    """Disjoint pairs that promise a gain, and all that might give one, best first."""
    size = _entries(best.statistics)
    both = size[:, None] + size[None]
    entropy = -size[:, None] * np.log((size[:, None] + 1e-9) / (both + 2e-9))
    gains = _emission_gains(
        best.problem.without_frames, _pool_components(best, best.statistics, slice(None))
    )
    promise = np.asarray(gains) + entropy + entropy.T
    used = best.occupancy > _EMPTY
    pairs = np.argwhere(np.triu(used[:, None] & used[None] & (promise > -_MERGE_ALLOWANCE), 1))
    pairs = pairs[np.argsort(-promise[*pairs.T], kind="stable")]
    disjoint: list[np.ndarray] = []
    for pair in pairs[promise[*pairs.T] > 0]:
        if not np.isin(pair, disjoint).any():
            disjoint.append(pair)
    return disjoint, pairs


def _merged(best: Incumbent, pairs: list[np.ndarray]) -> Statistics:
    target = np.arange(len(best.occupancy))
    for keep, drop in pairs:
        target[drop] = keep
    return _tidy(best, _map_states(best, np.eye(len(target))[:, target]))


def delete(best: Incumbent) -> Iterator[Statistics]:
    """Forget a little-used state, so that its frames go elsewhere."""
    used = np.flatnonzero(best.occupancy > _EMPTY)
    for state in used[np.argsort(best.occupancy[used])][: min(_TRIES, len(used) - 1)]:
        yield _tidy(best, _map_states(best, np.diag(np.arange(len(best.occupancy)) != state)))


def join_units(best: Incumbent) -> Iterator[Statistics]:
    """Make one unit of each two that hardly occur but in succession."""
    moves, entries = best.statistics["transition"], _entries(best.statistics)
    shares = moves / (np.maximum(entries[:, None], entries[None]) + 1)
    np.fill_diagonal(shares, 0)
    target, involved = np.arange(len(moves)), list[int]()
    for first, second in np.argwhere(shares > _INSEPARABLE):
        if first not in involved and second not in involved:
            target[second] = first
            involved += [first, second]
    if involved:
        yield _tidy(best, _take_states(best, best.statistics_of(target[best.path]), involved))


def delete_units(best: Incumbent) -> Iterator[Statistics]:
    """Forget all the units that are entered far less often than the usual one."""
    used, entries = best.occupancy > _EMPTY, _entries(best.statistics)
    if (rare := used & (entries < _RARE * np.median(entries[used]))).any():
        yield _tidy(best, _map_states(best, np.diag(~rare)))


def split_units(best: Incumbent) -> Iterator[Statistics]:
    """Halve every unit's visits by 2-means, and keep all the splits that promise a gain."""
    empty, valid = np.flatnonzero(best.occupancy <= _EMPTY), np.asarray(best.batch.valid)
    if not len(empty):
        return
    path, second = best.path, np.zeros_like(valid)
    second[valid] = _second_halves(best)
    halves = [best.statistics_of(np.where(half, path, empty[0])) for half in (~second, second)]
    whole = {name: halves[0][name] + halves[1][name] for name in halves[0]}
    first, other, both = (_evidence_by_state(best.problem, own) for own in (*halves, whole))
    sizes = np.array([_entries(own) for own in halves]) + 1e-9
    gains = first + other - both + (sizes * np.log(sizes / sizes.sum(0))).sum(0)
    gains = np.where(best.occupancy > _EMPTY, gains, -np.inf)
    chosen = np.argsort(-gains)[: min(len(empty), (gains > 0).sum())]
    if len(chosen):
        target = np.arange(len(gains))
        target[chosen] = empty[: len(chosen)]
        split = best.statistics_of(np.where(second, target[path], path))
        yield _tidy(best, _take_states(best, split, [*chosen, *target[chosen]]))


def _second_halves(best: Incumbent) -> Bool[np.ndarray, " frames"]:
    valid, count = np.asarray(best.batch.valid), len(best.occupancy)
    descriptors = best.problem.program.model.descriptors(best.rng, best.batch, best.memory)
    states, opening = best.path[valid], np.asarray(best.batch.starts)[valid]
    begins, ends = runs(states + count * np.cumsum(opening))
    means = np.add.reduceat(np.nan_to_num(descriptors[valid]), begins) / (ends - begins)[:, None]
    rows, second = np.nonzero(valid)[0][begins], np.zeros(len(begins), bool)
    for state in np.unique(states):
        own = np.flatnonzero(states[begins] == state)
        # Without each row's offset, the halves would often be two kinds of speaker.
        offsets, members = means[own] - means[own].mean(0), np.eye(len(valid))[rows[own]]
        offsets -= members @ (members.T @ offsets / (members.sum(0)[:, None] + 1))
        second[own] = cluster(best.rng, offsets, 2, runs=1) == 1
    return np.repeat(second, ends - begins)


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
        begins, ends = runs(flat + len(best.occupancy) * np.cumsum(opening))
        sources = np.where(opening[begins] | (flat[begins] != state), -1, flat[begins - 1])
        counts = np.bincount(sources[sources >= 0], minlength=len(best.occupancy))
        second = np.argsort(counts)[-2]
        if counts[second] >= max(3, 0.15 * counts.sum()):
            path = best.path.copy()
            path[valid] = np.where(np.repeat(sources == second, ends - begins), empty, flat)
            yield _after_split(best, path, state, empty)


def merge_components(best: Incumbent) -> Iterator[Statistics]:
    """Reduce mixtures to one Gaussian: all at once, and then state by state."""
    mixed = np.flatnonzero((best.statistics["weights"] > _EMPTY).sum(1) > 1)
    for states in [mixed] * (len(mixed) > 1) + [[state] for state in mixed[::-1][:_TRIES]]:
        yield _pool_components(best, best.statistics, states)


def split_components(best: Incumbent) -> Iterator[Statistics]:
    """Share a state's frames among one more component than it uses."""
    weights = best.statistics["weights"]
    counts = (weights > _EMPTY).sum(1)
    roomy = (counts < weights.shape[1]) & (best.occupancy > 4 * _LEAST_FRAMES_TO_SPLIT)
    for state in np.flatnonzero(roomy)[:_TRIES].tolist():
        members = best.path == state
        if members.sum() > _LEAST_FRAMES_TO_SPLIT:
            components = np.zeros_like(best.path)
            components[members] = cluster(
                best.rng, np.asarray(best.batch.values)[members], counts[state] + 1, 1
            )
            yield _tidy(
                best, _take_states(best, best.statistics_of(best.path, components), [state])
            )


def _splittable(best: Incumbent) -> Iterator[tuple[int, int]]:
    """States large enough to split, largest first, each with the empty state to use."""
    empty = np.flatnonzero(best.occupancy <= _EMPTY)
    for state in np.argsort(-best.occupancy) if len(empty) else ():
        if best.occupancy[state] > _EMPTY and (best.path == state).sum() >= _LEAST_FRAMES_TO_SPLIT:
            yield state, int(empty[0])


def _halves(best: Incumbent, members: np.ndarray) -> np.ndarray:
    descriptors = best.problem.program.model.descriptors(best.rng, best.batch, best.memory)
    return cluster(best.rng, descriptors[members], 2, runs=1) == 1


def _after_split(best: Incumbent, path: np.ndarray, state: int, empty: int) -> Statistics:
    return _tidy(best, _take_states(best, best.statistics_of(path), [state, empty]))


def _take_states(best: Incumbent, new: Statistics, states: list[int]) -> Statistics:
    """The incumbent's statistics, except for those that involve `states`."""
    chosen = np.isin(np.arange(len(best.occupancy)), states)
    edited = {}
    for name, block in best.blocks.items():
        old = best.statistics[name]
        involved = np.zeros(old.shape, bool)
        for axis in (axis for axis, label in enumerate(block.axes) if label in STATE_AXES):
            np.moveaxis(involved, axis, 0)[chosen] = True
        edited[name] = np.where(involved, new[name], old)
    return edited


def _map_states(best: Incumbent, shares: Float[np.ndarray, "new old"]) -> Statistics:
    """Statistics in which each new state has the given share of each old one."""
    edited = dict(best.statistics)
    for name, block in best.blocks.items():
        for axis in (axis for axis, label in enumerate(block.axes) if label in STATE_AXES):
            edited[name] = np.moveaxis(np.tensordot(shares, edited[name], (1, axis)), 0, axis)
    return edited


def _mixture_blocks(best: Incumbent) -> list[str]:
    return [name for name, block in best.blocks.items() if "component" in block.axes]


def _pool_components(best: Incumbent, statistics: Statistics, states: object) -> Statistics:
    edited = dict(statistics)
    for name in _mixture_blocks(best):
        edited[name] = statistics[name].copy()
        edited[name][states] = 0
        edited[name][states, 0] = statistics[name][states].sum(1)
    return edited


def _tidy(best: Incumbent, statistics: Statistics) -> Statistics:
    """Sort components and states by size, then let the prior adjust the order of the states."""
    statistics, program = dict(statistics), best.problem.program
    if _mixture_blocks(best):
        order = np.argsort(-statistics["weights"].round(1), axis=1, kind="stable")
        for name in _mixture_blocks(best):
            statistics[name] = statistics[name][np.arange(len(order))[:, None], order]
    if best.problem.pinned or not program.structure.ordered:
        return statistics
    by_size = np.argsort(-np.round(np.asarray(program.occupancy(statistics)), 1), kind="stable")
    statistics = reorder_states(best.blocks, statistics, by_size)
    return reorder_states(
        best.blocks, statistics, np.asarray(_preferred_order(best.problem, statistics))
    )


@compiled
def _preferred_order(problem: Problem, statistics: Statistics) -> Array:
    return swap_neighbours(
        problem.priors(), statistics, jnp.full(4 * len(statistics["transition"]), 0.01)
    )


def _own_evidence(problem: Problem, statistics: Statistics) -> Float[Array, " states"]:
    """That of the parameters that belong to one state alone."""
    priors, count = problem.priors(), len(statistics["transition"])
    terms = [
        priors[name].log_evidence(statistics[name]).reshape(count, -1).sum(1)
        for name, block in problem.program.blocks().items()
        if block.axes[:1] == ("state",) and name not in ("initial", "transition")
    ]
    return jnp.stack(terms).sum(0)


def _evidence_by_state(problem: Problem, statistics: Statistics) -> Float[np.ndarray, " states"]:
    return np.asarray(compiled(_own_evidence)(problem.without_frames, statistics))


@compiled
def _emission_gains(problem: Problem, statistics: Statistics) -> Float[Array, "states states"]:
    """What the evidence of the states' own parameters gains if two states share them."""
    num_states = len(statistics["transition"])

    def evidence(partner: Array) -> Array:
        """Of each state pooled with `partner`, or alone if that is past the last state."""
        pooled = {
            name: own + jnp.where(partner < num_states, own[partner], 0)[None]
            for name, own in statistics.items()
        }
        return _own_evidence(problem, pooled)

    table = jax.lax.map(evidence, jnp.arange(num_states + 1))
    return table[:-1] - table[-1][None] - table[-1][:, None]
