"""Posterior draws: where they start, what is recorded of each, and how their labels are aligned."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from sonorant.distributions.blocks import reorder_states
from sonorant.distributions.process import Assignment, Memory
from sonorant.inference.drivers.driver import keys_like
from sonorant.inference.model import Draws, Features, Statistics
from sonorant.inference.problem import NonFiniteError, Problem
from sonorant.inference.program.program import Program
from sonorant.inference.stream import Stream
from sonorant.kernels.keys import new_key
from sonorant.runtime.compiled import compiled

_DRAWS_PER_BLOCK = 100


class Point(NamedTuple):
    """A value for every block, and for the sites that the process does not sum out."""

    blocks: dict[str, Array]
    memory: Memory

    def features(self, problem: Problem) -> Features:
        return {name: prior.features(self.blocks[name]) for name, prior in problem.priors().items()}

    def sites(self) -> dict[str, Array]:
        """The point as the values of the sites of `Problem.unconstrained`."""
        named = {name: value for name, value in self.blocks.items() if value.size}
        return named | (self.memory or {})

    def with_sites(self, sites: dict[str, Array]) -> "Point":
        blocks = {name: sites.get(name, value) for name, value in self.blocks.items()}
        return Point(blocks, self.memory and {name: sites[name] for name in self.memory})


def draw_blocks(
    problem: Problem, statistics: Statistics | None, key: PRNGKeyArray
) -> dict[str, Array]:
    priors = problem.priors()
    keys = keys_like(key, priors)
    return {
        name: (prior if statistics is None else prior.update(statistics[name])).sample(keys[name])
        for name, prior in priors.items()
    }


@compiled
def starting_point(
    problem: Problem, statistics: Statistics, memory: Memory
) -> tuple[Point, Int[Array, "rows frames"]]:
    """The mean of a variational posterior, and its best path as the reference for labels."""
    priors = problem.priors()
    point = Point(
        {name: prior.update(statistics[name]).mean() for name, prior in priors.items()}, None
    )
    process = problem.process(point.features(problem))
    if memory:
        # A draw remembers only values, under the names that a belief gives their means.
        drawn, _ = jax.eval_shape(lambda: process.draw(jax.random.key(0), problem.batch, memory))
        point = point._replace(
            memory={n: memory[n].astype(v.dtype) for n, v in drawn.memory.items()}
        )
    return point, jnp.maximum(process.decode(problem.batch, memory).states, 0)


def draw_features(
    problem: Problem, statistics: Statistics | None, rng: np.random.Generator, count: int
) -> dict[str, np.ndarray]:
    """Draws from a variational posterior, or without `statistics` the prior, as one chain."""
    drawn = _draw_features(problem, statistics, jax.random.split(new_key(rng), count))
    return {name: np.asarray(values)[None] for name, values in drawn.items()}


@compiled
def _draw_features(problem: Problem, statistics: Statistics | None, keys: Array) -> Features:
    return jax.lax.map(
        lambda key: Point(draw_blocks(problem, statistics, key), None).features(problem), keys
    )


def observe(
    problem: Problem, point: Point, reference: Array, key: PRNGKeyArray
) -> tuple[Assignment, dict[str, Any]]:
    """Draw the latent variables at `point`, and record how its states overlap the `reference`."""
    features = point.features(problem)
    assignment, value = problem.process(features).draw(key, problem.batch, point.memory)
    record = {"features": features, "log_likelihood": value}
    if problem.program.structure.grouped and not any(own.size for own in point.blocks.values()):
        # With every parameter frozen, the groups' vectors are all that a draw is of.
        record["ivector"] = point.memory["ivector"]
    if count := problem.program.structure.num_states:
        overlap = jnp.zeros((count, count), jnp.int32)
        record["overlap"] = overlap.at[reference, assignment.states].add(problem.batch.valid)
    return assignment, record


def check_finite(records: dict[str, Any], where: str, first_step: int = 0) -> None:
    bad = np.flatnonzero(~np.isfinite(records["log_likelihood"]))
    if len(bad):
        features = {name: values[bad[0]] for name, values in records["features"].items()}
        raise NonFiniteError(
            f"the likelihood was not finite at step {first_step + bad[0] + 1} of {where}", features
        )


def align(
    problem: Problem | Stream, records: dict[str, Any]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The features and other records of (chains, draws), with each draw's states renumbered to
    agree with the reference path on as many frames as possible.
    """
    from scipy.optimize import linear_sum_assignment

    records = dict(records)
    features, overlap = records.pop("features"), records.pop("overlap", None)
    if overlap is None:
        return features, records
    occupancy = records["occupancy"] = overlap.sum(-2).astype(float)
    if not problem.pinned:
        blocks = problem.program.block_shapes()
        # Ties leave a state where it is.
        preference = overlap + np.eye(overlap.shape[-1]) / overlap.shape[-1]
        for draw in np.ndindex(overlap.shape[:2]):
            order = linear_sum_assignment(preference[draw], maximize=True)[1]
            occupancy[draw] = occupancy[draw][order]
            moved = reorder_states(blocks, {name: v[draw] for name, v in features.items()}, order)
            for name, values in moved.items():
                features[name][draw] = values
        _align_components(features, [n for n, b in blocks.items() if "component" in b.axes])
    return features, records


def _align_components(features: dict[str, np.ndarray], names: list[str]) -> None:
    """Renumber each state's mixture components, in place, to match those of the first draw."""
    from scipy.optimize import linear_sum_assignment

    if not names:
        return
    flat = [features[name].reshape(*features[name].shape[:4], -1) for name in names]
    # Arcsinh keeps the wide draws of unused components from deciding the match.
    marks = np.arcsinh(np.concatenate(flat, -1))
    for place in np.ndindex(marks.shape[:3]):
        order = linear_sum_assignment(marks[0, 0, place[2]] @ marks[place].T, maximize=True)[1]
        for name in names:
            features[name][place] = features[name][place][order]


def describe_draws(program: Program, features: dict[str, np.ndarray]) -> Draws:
    """The parameters of (chains, draws) of features, by name and in the data's units."""
    chains, draws = next(iter(features.values())).shape[:2]
    flat = {
        name: values.reshape(chains * draws, *values.shape[2:]) for name, values in features.items()
    }
    # Blocks of one size share a compiled program, however long the chains grow.
    size, parts = min(chains * draws, _DRAWS_PER_BLOCK), []
    with jax.enable_x64(True):
        for first in range(0, chains * draws, size):
            picks = np.arange(first, first + size).clip(max=chains * draws - 1)
            block = {name: jnp.asarray(values[picks]) for name, values in flat.items()}
            parts.append(jax.device_get(_describe_block(program, block)))
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    for name in (name for name in joined if name.removesuffix("_by_group").endswith("mean_angles")):
        # Draws on both sides of ±π are kept together, so that they can be averaged.
        middle = np.angle(np.exp(1j * joined[name]).mean(0))
        joined[name] = middle + np.angle(np.exp(1j * (joined[name] - middle)))
    return {
        name: values[: chains * draws].reshape(chains, draws, *values.shape[1:])
        for name, values in joined.items()
    }


@compiled
def _describe_block(program: Program, features: Features) -> dict[str, Array]:
    return jax.lax.map(program.describe, features)


def in_use(occupancy: np.ndarray) -> np.ndarray:
    """Which states hold over 1% of the frames, or over 20 frames."""
    return occupancy > np.minimum(0.01 * occupancy.sum(-1, keepdims=True), 20)


def spread(features: dict[str, np.ndarray], most: int) -> list[Features]:
    """Up to `most` of the (chains, draws), evenly spaced."""
    shape = next(iter(features.values())).shape[:2]
    picks = np.linspace(0, math.prod(shape) - 1, min(most, math.prod(shape))).round().astype(int)
    places = [divmod(pick, shape[1]) for pick in picks.tolist()]
    return [
        {name: values[chain][draw] for name, values in features.items()} for chain, draw in places
    ]
