"""Where an ascent begins: the statistics of a guess at the latent variables."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from tqdm.auto import tqdm

from sonorant.data.batch import Batch
from sonorant.distributions.blocks import STATE_AXES
from sonorant.distributions.gradient_sites import JOINT_SITES
from sonorant.distributions.process import Assignment, Memory
from sonorant.inference.drivers.ascent import Position, climb, mean_field
from sonorant.inference.gradients import belief_from_afar, log_joint_of
from sonorant.inference.guesses import guess_states, standard_frames
from sonorant.inference.model import Statistics
from sonorant.inference.problem import Problem, statistics_of
from sonorant.inference.program.program import Program
from sonorant.runtime.compiled import compiled
from sonorant.runtime.devices import to_host

_DRAWS_FOR_A_START = 5
_SWEEPS_WITH_REGIMES_HELD = 20
# The share of a guess's counts that is spread out. It flickers, so its durations are far off.
_SMOOTHING, _SMOOTHING_OF_DURATIONS, _SMOOTHING_OF_MAPS = 0.2, 0.5, 0.5


def first_position(problem: Problem, rng: np.random.Generator) -> Position:
    program, batch = problem.program, problem.trimmed(problem.batch)
    guess = problem.extended(program.model.guess(rng, batch) or _clustered(program, rng, batch))
    statistics = _smoothed(program, jax.device_get(statistics_of(problem.without_start, guess)))
    if JOINT_SITES in problem.gradient_blocks:
        draws = program.scales[JOINT_SITES].draws
        start = np.median(draws[rng.integers(len(draws), size=_DRAWS_FOR_A_START)], 0)
        statistics[JOINT_SITES] = _joint_belief(problem.without_start, guess, start)
    if problem.start or problem.frozen:
        return Position(*_sweep_from_given(problem, statistics))
    position, structure = Position(statistics, guess.memory), program.structure
    if structure.fitted_locally and structure.state_dim and (structure.num_states or 1) > 1:
        return _settled(problem, position, guess)
    return position


def _settled(problem: Problem, position: Position, guess: Assignment) -> Position:
    """Weights take several steps to learn, and regimes would dissolve meanwhile unless held."""
    labels = np.asarray(guess.states, np.int32)
    if problem.batch.labels is not None:
        known = to_host(problem.batch.labels)
        labels = np.where(known < 0, labels, known)
    held = problem.with_batch(problem.batch._replace(labels=problem.sharding.place(labels)))
    found = climb(held, mean_field, position, tqdm(disable=True), _SWEEPS_WITH_REGIMES_HELD, 0)
    return Position(*found.position[:2])


def _clustered(program: Program, rng: np.random.Generator, batch: Batch) -> Assignment:
    structure = program.structure
    if structure.num_states is None:
        return Assignment(jnp.zeros(batch.starts.shape, jnp.int32))
    batch = batch._replace(values=batch.values[..., list(structure.columns)])
    descriptors = program.model.descriptors(rng, batch, None)
    states = guess_states(rng, batch, descriptors, structure.num_states)
    if not structure.exchangeable and batch.labels is None:
        states = _numbered(rng, batch, structure.num_states, states)
    return Assignment(jnp.asarray(states, jnp.int32))


def _numbered(
    rng: np.random.Generator, batch: Batch, count: int, states: Int[np.ndarray, "rows frames"]
) -> np.ndarray:
    """Programs that tell their states apart mostly number them from low to high."""
    valid = np.asarray(batch.valid)
    first_feature = np.nan_to_num(standard_frames(batch)[valid, 0])
    sums = np.bincount(states[valid], first_feature, count)
    sizes = np.bincount(states[valid], minlength=count)
    rising = (sums / sizes.clip(1)).argsort().argsort()
    return (rising if rng.random() < 0.6 else rng.permutation(count))[states]


def _smoothed(program: Program, statistics: Statistics) -> Statistics:
    """Blend a guess's counts with those of chance, so that it rules nothing out."""
    smoothed = dict(statistics)
    for site in program.structure.updated("conjugate"):
        counts, last = statistics[site.name], site.axes[-1:]
        if not site.probabilities or last == ("component",):
            continue
        chance, share = np.full(counts.shape[-1], 1 / counts.shape[-1]), _SMOOTHING
        if last[0] in STATE_AXES:
            occupancy = np.asarray(program.occupancy(statistics))
            chance = occupancy / occupancy.sum()
        elif last == ("duration",):
            share = _SMOOTHING_OF_DURATIONS
        elif last == ("symbol",):
            # A map's cells start in rough places, but clusters of symbols are good as they are.
            share = _SMOOTHING_OF_MAPS if site.axes[0] == "cell" else 0.0
        smoothed[site.name] = (1 - share) * counts + share * counts.sum(-1, keepdims=True) * chance
    return smoothed


@compiled
def _joint_belief(problem: Problem, guess: Assignment, start: Array) -> Array:
    """The joint sites from the median of a few prior draws, fitted to the guess."""
    sites, features = problem.gradient_sites(JOINT_SITES), problem.prior_mean()
    if problem.program.structure.num_states is None:
        return sites.near(start)

    def score(own: Array) -> Array:
        return problem.process(features | {JOINT_SITES: own}).score(problem.batch, guess)

    # The mode of a hierarchical prior can have a spread near zero, which no ascent would leave.
    return belief_from_afar(log_joint_of(sites, score), sites.near(start), variational=True)


@compiled
def _sweep_from_given(problem: Problem, statistics: Statistics) -> tuple[Statistics, Memory]:
    for name in problem.start.keys() & problem.gradient_blocks:
        sites = problem.gradient_sites(name)
        statistics = statistics | {name: sites.near(sites.coordinates_of(problem.start[name]))}
    features = problem.posterior_mean(statistics) | problem.start | problem.frozen
    memory = problem.process(features).decode(problem.batch).memory
    _, found, memory = problem.expected_statistics(features, memory)
    return statistics | found, memory
