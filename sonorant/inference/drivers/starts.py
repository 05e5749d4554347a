"""Where chains begin: at independent variational fits, so that R-hat can see rival modes."""

from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from sonorant.inference.drivers.ascent import Climb, Position
from sonorant.inference.drivers.optimizers import SMALL_DATA_VALUES, VI, merit, states_by_start
from sonorant.inference.problem import Problem
from sonorant.inference.stream import Stream
from sonorant.runtime.parallel import repeated

_TOLERANCE = 1e-4
# An optimum whose bound is lower by more nats than this has under 1% of the best one's mass.
_MOST_DEFICIT = 5.0


def starts_of_chains(
    problem: Problem | Stream, chains: int, fits: int | None, rng: np.random.Generator, bar: tqdm
) -> tuple[list[Position], dict[str, Any]]:
    """A start for each chain, best first, and a report.

    A fit at a clearly worse optimum is passed over, and its chain starts from a better one.
    """
    fits = fits or chains * (2 if problem.num_values <= SMALL_DATA_VALUES else 1)
    # Moves would renumber the states of a start that the user gave.
    given = problem.without_frames.start
    tolerance = problem.program.model.tolerance or _TOLERANCE
    driver = VI(tolerance=tolerance, restarts=1, move_sweeps=0 if given else None)
    found = repeated(lambda own: driver.solve(problem, own, bar)[0], fits, rng)
    # Rounding must not choose among fits of one optimum, so their order is kept.
    merits = np.array([merit(problem, climb) for climb in found])
    deficits = merits.max() - merits
    # Each fit stops a few of its last gains short of its optimum.
    most = _MOST_DEFICIT + 10 * tolerance * problem.num_frames
    rivals = [found[i] for i in np.argsort(deficits.round(2), kind="stable") if deficits[i] <= most]
    chosen = _most_unlike(rivals, chains)
    positions = [chosen[chain % len(chosen)].position for chain in range(chains)]
    report = {"starts": fits, "starts_passed_over": fits - len(rivals)}
    return positions, report | states_by_start(problem, found)


def _most_unlike(climbs: list[Climb], count: int) -> list[Climb]:
    """The first, and then each time the one furthest from those chosen."""
    marks = np.array([_mark(climb.position) for climb in climbs])
    chosen, distances = [0], np.full(len(climbs), np.inf)
    while len(chosen) < min(count, len(climbs)):
        distances = np.minimum(distances, abs(marks - marks[chosen[-1]]).sum(1).round(2))
        distances[chosen] = -1
        chosen.append(int(distances.argmax()))
    return [climbs[index] for index in chosen]


def _mark(position: Position) -> np.ndarray:
    """Sorting the statistics makes them the same however the states are numbered."""
    blocks = jax.tree.leaves(jax.device_get(position.statistics))
    return np.concatenate([np.sort(block, axis=None) for block in blocks])
