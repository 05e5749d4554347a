"""The driver `gibbs`."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from sonorant.distributions.blocks import reorder_states
from sonorant.distributions.gradient_sites import JOINT_SITES, STATE_SITES
from sonorant.distributions.process import Assignment, Memory
from sonorant.inference.draws import Point, observe, starting_point
from sonorant.inference.drivers.ascent import Position
from sonorant.inference.drivers.driver import keys_like
from sonorant.inference.drivers.mcmc import AbstractSampler, Runner
from sonorant.inference.drivers.ordering import swap_neighbours
from sonorant.inference.drivers.split_merge import can_split, split_or_merge
from sonorant.inference.gradients import hamiltonian_step, langevin_steps, log_joint_of
from sonorant.inference.model import Statistics
from sonorant.inference.part import check_count, check_positive
from sonorant.inference.problem import Problem
from sonorant.inference.stream import Stream
from sonorant.runtime.compiled import compiled
from sonorant.runtime.devices import to_host
from sonorant.runtime.spool import Spool

_VALUES_PER_DRAW = 4000


class Gibbs(AbstractSampler):
    """The method "gibbs": it draws whole paths given the parameters, and then the reverse.

    Parameters that are not conjugate take Langevin steps given the paths if each belongs to one
    state, and otherwise a Hamiltonian step with the paths summed out. Pass these settings to
    `sonorant.fit` as keywords.

    Attributes:
        chains: The number of chains. One alone cannot show convergence.
        warmup: The draws that each chain discards.
        draws: The draws that each chain keeps. By default it takes 250, and doubles that until
            R-hat is at most 1.01 with 400 effective draws, or it reaches `max_draws`.
        restarts: The runs of "vi" among which the chains' starts are chosen. The default is two for
            each chain, or one on over 200,000 values.
        thin: The sweeps for each draw. The default falls from 10 on 400 values to 1 on over 2,000,
            and is at most 2 if some parameters are not conjugate.
        max_draws: The limit on the doubling of `draws`. The default falls from 4,000 to 1,000 as
            the data grows.
        split_merge: The share of sweeps that also propose to split a state or merge two. That needs
            a nonparametric HMM with a conjugate emission, and no durations, groups or missing
            values.

    Example:
        ```py
        fit = sonorant.fit(StickyHDPHMM(), data, "gibbs", chains=4, draws=1000)
        fit.draws()["transition"]  # (chains, draws, states, states)
        ```
    """

    name: ClassVar[str] = "gibbs"
    streams: ClassVar[bool] = True
    most_draws: ClassVar[int] = 4000
    chains: int = 4
    warmup: int = 200
    draws: int | None = None
    restarts: int | None = None
    thin: int | None = None
    max_draws: int | None = None
    split_merge: float = 0.1

    def __check_init__(self) -> None:
        check_count("thin", 1 if self.thin is None else self.thin)
        check_positive("split_merge", self.split_merge, or_zero=True)
        if self.split_merge > 1:
            raise ValueError(f"split_merge is a share, so at most 1, not {self.split_merge}")

    def runners(self, problem: Problem | Stream, starts: list[Position]) -> list[Runner]:
        # A sweep with gradient steps already costs about ten.
        template = problem.without_frames
        most = 2 if template.gradient_blocks or _weights_of(template) else 10
        thin = self.thin or int(np.clip(_VALUES_PER_DRAW // problem.num_values, 1, most))
        if not isinstance(problem, Stream):
            return AbstractSampler.runners(replace(self, thin=thin), problem, starts)
        points, paths = zip(*(_stream_start(problem, start) for start in starts), strict=True)
        advance = partial(_stream_sweeps, problem, paths[0], thin)
        return [Runner(lambda _, point=point: point, advance) for point in points]

    def init(self, problem: Problem, point: Point, key: PRNGKeyArray) -> Point:
        return point

    def step(
        self, problem: Problem, state: Point, reference: Array, key: PRNGKeyArray
    ) -> tuple[Point, dict[str, Any]]:
        state, records = jax.lax.scan(
            lambda point, key: self.sweep(problem, point, reference, key),
            state,
            jax.random.split(key, self.thin or 1),
        )
        return state, jax.tree.map(lambda values: values[-1], records)

    def sweep(
        self, problem: Problem, state: Point, reference: Array, key: PRNGKeyArray
    ) -> tuple[Point, dict[str, Any]]:
        joint_key, path_key, block_key = jax.random.split(key, 3)
        if JOINT_SITES in problem.gradient_blocks:
            sites = problem.gradient_sites(JOINT_SITES)
            log_likelihood = problem.joint_likelihood(state.features(problem))
            moved = hamiltonian_step(
                joint_key,
                lambda own: sites.log_prob(own) + log_likelihood(sites.features(own)),
                state.blocks[JOINT_SITES],
            )
            state = state._replace(blocks=state.blocks | {JOINT_SITES: moved})
        (statistics, totals), memory = _draw_paths(
            problem, state, reference, path_key, self.split_merge
        )
        blocks = _draw_blocks(problem, problem.pinned, state.blocks, statistics, block_key)
        return Point(blocks, memory), totals | {"features": state.features(problem)}


def _draw_paths(
    problem: Problem, point: Point, reference: Array, key: PRNGKeyArray, split_merge: float = 0
) -> tuple[tuple[Statistics, dict[str, Any]], Memory]:
    """What adds up over parts of the data, and what the next sweep needs.

    In place of statistics, the state sites and any weights have their values as drawn given
    the paths.
    """
    path_key, site_key = jax.random.split(key)
    with problem.sharding.announced():
        assignment, record = observe(problem, point, reference, path_key)
        features = record.pop("features")
        if split_merge and can_split(problem, features):
            priors = {n: own.given_settings(point.blocks[n]) for n, own in problem.priors().items()}
            turn_key, move_key = jax.random.split(site_key)
            moved = partial(split_or_merge, problem, priors, assignment, move_key)
            is_turn = jax.random.uniform(turn_key) < split_merge
            assignment = jax.lax.cond(is_turn, moved, lambda own=assignment: own)
        statistics = problem.assigned_statistics(features, assignment)
        if STATE_SITES in problem.gradient_blocks:
            sites = problem.gradient_sites(STATE_SITES)
            shares = jax.nn.one_hot(assignment.states, len(features[STATE_SITES]))
            log_joint = log_joint_of(sites, problem.state_likelihood(features, shares))
            coordinates = sites.coordinates_at(point.blocks[STATE_SITES])
            statistics[STATE_SITES] = langevin_steps(site_key, log_joint, coordinates)
        for index, name in enumerate(_weights_of(problem)):
            own_key = jax.random.fold_in(site_key, index)
            statistics[name] = _draw_weights(problem, name, point, assignment, own_key)
    return (statistics, record), assignment.memory


def _weights_of(problem: Problem) -> list[str]:
    return [name for name in problem.program.structure.fitted_locally if name not in problem.frozen]


def _draw_weights(
    problem: Problem, name: str, point: Point, assignment: Assignment, key: PRNGKeyArray
) -> Array:
    """A site of `NormalWeights` given the paths, with each index of its first axis by itself."""
    prior: Any = problem.priors()[name]
    features, shape = point.features(problem), prior.point_shape

    def log_joint(flat: Array) -> Array:
        weights = flat.reshape(shape)
        process = problem.process(features | {name: prior.features(weights)})
        log_prior = prior.log_kernels(weights).reshape(len(flat), -1).sum(1)
        return log_prior + process.scores_by_cell(problem.batch, assignment)[name]

    return langevin_steps(key, log_joint, point.blocks[name].reshape(shape[0], -1)).reshape(shape)


def _draw_blocks(
    problem: Problem,
    pinned: bool,
    blocks: dict[str, Array],
    statistics: Statistics,
    key: PRNGKeyArray,
) -> dict[str, Array]:
    (order_key, block_key), priors = jax.random.split(key), problem.priors()
    structure = problem.program.structure
    if structure.ordered and structure.can_edit_states and not pinned:
        # The prior depends on the order of the states, so that is sampled too.
        chances = jax.random.uniform(order_key, (len(statistics["transition"]) - 1,))
        order = swap_neighbours(priors, statistics, jnp.log(chances))
        statistics = reorder_states(problem.program.blocks(), statistics, order)
    keys, drawn = keys_like(block_key, priors), dict(blocks)
    for name, own in statistics.items():
        if name in problem.gradient_blocks:
            drawn[name] = problem.gradient_sites(name).point_at(own)
        elif name in _weights_of(problem):
            drawn[name] = own
        else:
            drawn[name] = priors[name].resample(keys[name], own, blocks[name])
    return drawn


def _stream_start(stream: Stream, start: Position) -> tuple[Point, Spool]:
    memories, references = Spool(), Spool()
    for part, memory in stream.parts(start.memory):
        point, reference = to_host(starting_point(part, start.statistics, memory))
        memories.append(point.memory)
        references.append(reference)
    return Point(point.blocks, memories), references


def _stream_sweeps(
    stream: Stream, references: Spool, thin: int, point: Point, key: PRNGKeyArray
) -> tuple[Point, dict[str, Any]]:
    """One draw, from sweeps over all the parts."""
    template = stream.without_frames

    def paths(point: Point, keys: PRNGKeyArray, part: Problem, index: int) -> tuple[Any, Memory]:
        own = Point(point.blocks, point.memory[index])
        return compiled(_draw_paths)(part, own, references[index], keys[index + 1])

    for keys in jax.random.split(key, (thin, len(references) + 1)):
        (statistics, record), memories = stream.added_up(partial(paths, point, keys))
        record["features"] = compiled(Point.features)(Point(point.blocks, None), template)
        blocks = compiled(_draw_blocks)(template, stream.pinned, point.blocks, statistics, keys[0])
        point = Point(blocks, memories)
    return point, jax.tree.map(lambda value: np.asarray(value)[None], record)
