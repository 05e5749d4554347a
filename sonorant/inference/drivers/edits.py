"""The steps from which moves are made: pooling, replacing and weighing states' statistics."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from sonorant.distributions.blocks import reorder_states, state_axes
from sonorant.inference.drivers.ordering import swap_neighbours
from sonorant.inference.drivers.search import Incumbent
from sonorant.inference.model import Statistics
from sonorant.inference.problem import Problem
from sonorant.runtime.compiled import compiled

# A state or component with no more expected frames than this is unused.
EMPTY = 0.5
# How many nats, on top of its labels' entropy, the transitions might repay a merge.
_MERGE_ALLOWANCE = 100


def entries_of(statistics: Statistics) -> Float[np.ndarray, " states"]:
    """How often each state is chosen, which for a Markov chain is at each of its frames."""
    return statistics["initial"] + statistics["transition"].sum(0)


def pairs_to_merge(best: Incumbent) -> tuple[list[np.ndarray], np.ndarray]:
    """Disjoint pairs that promise a gain, and all that might give one, best first."""
    size = entries_of(best.statistics)
    both = size[:, None] + size[None]
    entropy = -size[:, None] * np.log((size[:, None] + 1e-9) / (both + 2e-9))
    gains = _emission_gains(
        best.problem.without_frames, pool_components(best, best.statistics, slice(None))
    )
    promise = np.asarray(gains) + entropy + entropy.T
    used = best.occupancy > EMPTY
    hopeful = used[:, None] & used[None] & (promise > -_MERGE_ALLOWANCE)
    pairs = np.argwhere(np.triu(hopeful, 1))
    pairs = pairs[np.argsort(-promise[*pairs.T], kind="stable")]
    disjoint: list[np.ndarray] = []
    for pair in pairs[promise[*pairs.T] > 0]:
        if not np.isin(pair, disjoint).any():
            disjoint.append(pair)
    return disjoint, pairs


def merged(best: Incumbent, pairs: list[np.ndarray]) -> Statistics:
    target = np.arange(len(best.occupancy))
    for keep, drop in pairs:
        target[drop] = keep
    return tidy(best, _map_states(best, np.eye(len(target))[:, target]))


def without_states(best: Incumbent, dropped: Bool[np.ndarray, " states"]) -> Statistics:
    return tidy(best, _map_states(best, np.diag(~dropped)))


def take_states(best: Incumbent, new: Statistics, states: list[int]) -> Statistics:
    """The incumbent's statistics, except for those that involve `states`."""
    chosen = np.isin(np.arange(len(best.occupancy)), states)
    edited = {}
    for name, block in best.blocks.items():
        old = best.statistics[name]
        involved = np.zeros(old.shape, bool)
        for axis in state_axes(block.axes):
            np.moveaxis(involved, axis, 0)[chosen] = True
        edited[name] = np.where(involved, new[name], old)
    return edited


def _map_states(best: Incumbent, shares: Float[np.ndarray, "new old"]) -> Statistics:
    """Statistics in which each new state has the given share of each old one."""
    edited = dict(best.statistics)
    for name, block in best.blocks.items():
        for axis in state_axes(block.axes):
            edited[name] = np.moveaxis(np.tensordot(shares, edited[name], (1, axis)), 0, axis)
    return edited


def _mixture_blocks(best: Incumbent) -> list[str]:
    return [name for name, block in best.blocks.items() if "component" in block.axes]


def pool_components(best: Incumbent, statistics: Statistics, states: object) -> Statistics:
    edited = dict(statistics)
    for name in _mixture_blocks(best):
        edited[name] = statistics[name].copy()
        edited[name][states] = 0
        edited[name][states, 0] = statistics[name][states].sum(1)
    return edited


def tidy(best: Incumbent, statistics: Statistics) -> Statistics:
    """Sort components and states by size, then let the prior adjust the order of the states."""
    statistics, program = dict(statistics), best.problem.program
    if _mixture_blocks(best):
        order = np.argsort(-statistics["weights"].round(1), axis=1, kind="stable")
        for name in _mixture_blocks(best):
            statistics[name] = statistics[name][np.arange(len(order))[:, None], order]
    if best.problem.pinned or not program.structure.ordered:
        return statistics
    sizes = np.asarray(program.occupancy(statistics)).round(1)
    by_size = np.argsort(-sizes, kind="stable")
    statistics = reorder_states(best.blocks, statistics, by_size)
    preferred = np.asarray(_preferred_order(best.problem, statistics))
    return reorder_states(best.blocks, statistics, preferred)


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


def evidence_by_state(problem: Problem, statistics: Statistics) -> Float[np.ndarray, " states"]:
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
