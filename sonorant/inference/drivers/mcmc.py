"""The drivers `gibbs` and `nuts`, which share one loop."""

import abc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from tqdm.auto import tqdm

from sonorant.distributions.blocks import reorder_states
from sonorant.distributions.gradient_sites import JOINT_SITES, STATE_SITES
from sonorant.distributions.process import Memory
from sonorant.inference.draws import Point, align, check_finite, observe, starting_point
from sonorant.inference.drivers.ascent import Position
from sonorant.inference.drivers.convergence import diagnose, has_converged, has_mixed, watched
from sonorant.inference.drivers.driver import AbstractDriver, keys_like, new_key
from sonorant.inference.drivers.ordering import swap_neighbours
from sonorant.inference.drivers.starts import starts_of_chains
from sonorant.inference.gradients import hamiltonian_step, langevin_steps, log_joint_of
from sonorant.inference.model import Statistics
from sonorant.inference.part import check_count
from sonorant.inference.problem import Outcome, Problem
from sonorant.inference.stream import Stream
from sonorant.runtime.compiled import compiled
from sonorant.runtime.devices import to_host
from sonorant.runtime.parallel import HANDLER_STACK, heavy_step, independently
from sonorant.runtime.progress import begin_stage
from sonorant.runtime.resumable import iterate, once
from sonorant.runtime.spool import Spool

_STEPS_PER_CALL = 25
_VALUES_PER_DRAW = 4000
_FIRST_DRAWS, _LEAST_BUDGET = 250, 1000
# Draws times values of data: past this, the default budget shrinks towards its least.
_BUDGET_VALUES = 40_000_000
_MOST_KEPT_BYTES = 2**30


class _Chain(NamedTuple):
    """`kept` holds the records of the steps after warm-up, in blocks."""

    state: Any
    steps: int
    kept: list[dict[str, Any]]


class _Runner(NamedTuple):
    """A chain's first state from a key; and from a state and a key, the next with its draws."""

    begin: Callable
    advance: Callable


class AbstractSampler(AbstractDriver):
    """Each chain starts at its own run of `vi`, among `restarts` of them.

    Unless `draws` is set, chains double in length until they converge or reach `max_draws`.
    """

    most_draws: ClassVar[int]
    chains: eqx.AbstractVar[int]
    warmup: eqx.AbstractVar[int]
    draws: eqx.AbstractVar[int | None]
    max_draws: eqx.AbstractVar[int | None]
    restarts: eqx.AbstractVar[int | None]

    def __check_init__(self) -> None:
        check_count("chains", self.chains)
        check_count("warmup", self.warmup, least=0)
        for name, value in (("draws", self.draws), ("max_draws", self.max_draws)):
            check_count(name, 4 if value is None else value, least=4)
        check_count("restarts", 1 if self.restarts is None else self.restarts)

    @abc.abstractmethod
    def init(self, problem: Problem, point: Point, key: PRNGKeyArray) -> Any: ...

    @abc.abstractmethod
    def step(
        self, problem: Problem, state: Any, reference: Array, key: PRNGKeyArray
    ) -> tuple[Any, dict[str, Any]]: ...

    def run(self, problem: Problem | Stream, rng: np.random.Generator, bar: tqdm) -> Outcome:
        starts, report = once(
            lambda: starts_of_chains(problem, self.chains, self.restarts, rng, bar)
        )
        runners = self.runners(problem, starts)
        budget = np.clip(_BUDGET_VALUES // problem.num_values, _LEAST_BUDGET, self.most_draws)
        most = self.draws or self.max_draws or int(budget)

        def lengthen(so_far: tuple[list[_Chain], dict]) -> tuple[list[_Chain], dict]:
            chains, diagnostics = so_far
            draws = min(
                most, 2 * diagnostics["draws"] if diagnostics else self.draws or _FIRST_DRAWS
            )
            total = self.warmup + draws
            begin_stage(bar, self.name, self.chains * (total - chains[0].steps))
            chains = independently(
                [
                    partial(self._extend, chain, total, runner.advance, bar)
                    for chain, runner in zip(chains, runners, strict=True)
                ],
                rng,
            )
            return chains, _diagnostics(problem, chains)

        def finished(so_far: tuple[list[_Chain], dict]) -> bool:
            chains, diagnostics = so_far
            if not diagnostics:
                return False
            size = sum(leaf.nbytes for leaf in jax.tree.leaves([chain.kept for chain in chains]))
            return (
                has_mixed(diagnostics)
                or diagnostics["draws"] >= most
                or 2 * size > _MOST_KEPT_BYTES
            )

        first = [_Chain(runner.begin(new_key(rng)), 0, []) for runner in runners]
        chains, diagnostics = iterate(lengthen, (first, dict[str, Any]()), finished)
        features, trace, per_draw = _aligned(problem, chains)
        converged = has_converged(diagnostics, self.chains)
        return Outcome(
            features, None, float(trace.mean()), converged, trace, per_draw, diagnostics | report
        )

    def runners(self, problem: Any, starts: list[Position]) -> list[_Runner]:
        """The first start's path is the reference for the labels of all."""
        problems = [problem.centered_on(start.statistics) for start in starts]
        pairs = zip(problems, starts, strict=True)
        points, paths = zip(*(starting_point(own, *start[:2]) for own, start in pairs), strict=True)
        # How long the chains run is no part of the compiled step.
        sampler = replace(self, draws=None, max_draws=None)
        return [
            _Runner(partial(_init, sampler, own, point), partial(_advance, sampler, own, paths[0]))
            for own, point in zip(problems, points, strict=True)
        ]

    def _extend(
        self, chain: _Chain, total: int, advance: Callable, bar: tqdm, rng: np.random.Generator
    ) -> _Chain:
        def step(chain: _Chain) -> _Chain:
            state, done, kept = chain
            state, records = advance(state, new_key(rng))
            records = to_host(records)
            check_finite(records, "a chain", done)
            count = min(len(records["log_likelihood"]), total - done)
            bar.update(count)
            if done + count > self.warmup:
                window = slice(max(self.warmup - done, 0), count)
                kept = [*kept, jax.tree.map(lambda values: values[window].copy(), records)]
            return _Chain(state, done + count, kept)

        return iterate(step, chain, lambda chain: chain.steps >= total)


def _aligned(
    problem: Problem | Stream, chains: list[_Chain]
) -> tuple[dict[str, np.ndarray], np.ndarray, dict[str, np.ndarray]]:
    """The features, the log-likelihoods and the other records, as (chains, draws, ...)."""
    joined = [jax.tree.map(lambda *parts: np.concatenate(parts), *chain.kept) for chain in chains]
    features, per_draw = align(problem, jax.tree.map(lambda *own: np.stack(own), *joined))
    return features, per_draw.pop("log_likelihood"), per_draw


def _diagnostics(problem: Problem | Stream, chains: list[_Chain]) -> dict[str, Any]:
    features, trace, per_draw = _aligned(problem, chains)
    return diagnose(watched(problem.program, features, trace, per_draw.get("occupancy")), per_draw)


@compiled
def _init(sampler: AbstractSampler, problem: Problem, point: Point, key: PRNGKeyArray) -> Any:
    return sampler.init(problem, point, key)


@heavy_step
def _advance(
    sampler: AbstractSampler, problem: Problem, reference: Array, state: Any, key: PRNGKeyArray
) -> tuple[Any, dict[str, Any]]:
    keys = jax.random.split(key, _STEPS_PER_CALL)
    return jax.lax.scan(
        lambda state, key: sampler.step(problem, state, reference, key), state, keys
    )


class Gibbs(AbstractSampler):
    """Blocked Gibbs: whole paths given the parameters, then the parameters given the paths.

    Sites that are not conjugate take Langevin steps given the paths if each belongs to a state,
    and otherwise a Hamiltonian step with the paths summed out.

    Each draw takes `thin` sweeps: by default up to ten on small data, where they cost little,
    and otherwise one.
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

    def __check_init__(self) -> None:
        check_count("thin", 1 if self.thin is None else self.thin)

    def runners(self, problem: Problem | Stream, starts: list[Position]) -> list[_Runner]:
        # A sweep with gradient steps already costs about ten.
        most = 2 if problem.without_frames.gradient_blocks else 10
        thin = self.thin or int(np.clip(_VALUES_PER_DRAW // problem.num_values, 1, most))
        if not isinstance(problem, Stream):
            return AbstractSampler.runners(replace(self, thin=thin), problem, starts)
        points, paths = zip(*(_stream_start(problem, start) for start in starts), strict=True)
        advance = partial(_stream_sweeps, problem, paths[0], thin)
        return [_Runner(lambda _, point=point: point, advance) for point in points]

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
        (statistics, totals), memory = _draw_paths(problem, state, reference, path_key)
        blocks = _draw_blocks(problem, problem.pinned, state.blocks, statistics, block_key)
        return Point(blocks, memory), totals | {"features": state.features(problem)}


def _draw_paths(
    problem: Problem, point: Point, reference: Array, key: PRNGKeyArray
) -> tuple[tuple[Statistics, dict[str, Any]], Memory]:
    """What adds up over parts of the data, and what the next sweep needs.

    In place of statistics, the state sites have their coordinates as drawn given the paths.
    """
    path_key, site_key = jax.random.split(key)
    with problem.sharding.announced():
        assignment, record = observe(problem, point, reference, path_key)
        features = record.pop("features")
        statistics = problem.assigned_statistics(features, assignment)
        if STATE_SITES in problem.gradient_blocks:
            sites = problem.gradient_sites(STATE_SITES)
            shares = jax.nn.one_hot(assignment.states, len(features[STATE_SITES]))
            log_joint = log_joint_of(sites, problem.state_likelihood(features, shares))
            coordinates = sites.coordinates_at(point.blocks[STATE_SITES])
            statistics[STATE_SITES] = langevin_steps(site_key, log_joint, coordinates)
    return (statistics, record), assignment.memory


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


class NUTS(AbstractSampler):
    """NumPyro's No-U-Turn sampler on the model's program."""

    name: ClassVar[str] = "nuts"
    most_draws: ClassVar[int] = 2000
    chains: int = 4
    warmup: int = 300
    draws: int | None = None
    restarts: int | None = None
    target_accept_prob: float = 0.85
    max_tree_depth: int = 8
    max_draws: int | None = None

    def _start(self, problem: Problem, point: Point, key: PRNGKeyArray) -> tuple[Any, Any]:
        import numpyro.infer
        from numpyro.infer.util import potential_energy

        if not point.sites():
            raise ValueError("every parameter is frozen, so there is nothing to sample")

        def potential(sites: dict[str, Array]) -> Array:
            with HANDLER_STACK:
                return potential_energy(problem.unconstrained, (), {}, sites)

        kernel = numpyro.infer.NUTS(
            potential_fn=potential,
            step_size=0.05,
            target_accept_prob=self.target_accept_prob,
            max_tree_depth=self.max_tree_depth,
        )
        return kernel, kernel.init(key, self.warmup, point.sites(), (), {})

    def init(self, problem: Problem, point: Point, key: PRNGKeyArray) -> tuple[Point, Any]:
        return point, self._start(problem, point, key)[1]

    def step(
        self, problem: Problem, state: tuple[Point, Any], reference: Array, key: PRNGKeyArray
    ) -> tuple[tuple[Point, Any], dict[str, Any]]:
        # A NumPyro kernel must be initialised before use; the unused state is compiled away.
        point, chain = state
        chain = self._start(problem, point, key)[0].sample(chain, (), {})
        point = point.with_sites(chain.z)
        return (point, chain), observe(problem, point, reference, key)[1] | {
            "diverging": chain.diverging,
            "energy": chain.energy,
            "lp": -chain.potential_energy,
            "n_steps": chain.num_steps,
            "tree_depth": jnp.ceil(jnp.log2(chain.num_steps + 0.5)).astype(int),
            "reached_max_treedepth": chain.num_steps >= 2**self.max_tree_depth - 1,
            "acceptance_rate": chain.accept_prob,
            "step_size": jnp.asarray(chain.adapt_state.step_size),
        }
