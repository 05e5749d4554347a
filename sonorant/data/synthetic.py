"""The two small machines of Ding & Ou's (2010) experiments, with constants of our own."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class Machine(NamedTuple):
    """A Markov chain that starts in state 0, its silence, and emits points in the plane."""

    means: Float[np.ndarray, "states 2"]
    transition: Float[np.ndarray, "states states"]

    def sample(
        self, seed: int, num_sequences: int = 50, length: int = 20
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Sequences and their true states."""
        rng = np.random.default_rng(seed)
        states = np.zeros((num_sequences, length), int)
        for frame in range(1, length):
            states[:, frame] = rng.multinomial(1, self.transition[states[:, frame - 1]]).argmax(1)
        return list(rng.normal(self.means[states], 0.7)), list(states)


def _machine(
    routes: list[list[tuple[int, int]]], silence: tuple[int, int], stay: float, rest: float
) -> Machine:
    """Routes of phones that each stay with `stay`, from and to a silence that stays with `rest`."""
    means = np.array([silence, *(phone for route in routes for phone in route)], float)
    transition = np.diag([rest] + [stay] * (len(means) - 1))
    for route in np.arange(1, len(means)).reshape(len(routes), -1):
        transition[0, route[0]] = (1 - rest) / len(routes)
        transition[route, [*route[1:], 0]] = 1 - stay
    return Machine(means, transition)


FIVE_STATES = _machine([[(-3, 3), (3, 3)], [(-3, -3), (3, -3)]], (0, 0), 0.7, 0.6)
# The middle phone sounds the same on both routes: seven states, but six clusters.
TRIPHONE = _machine([[(-4, 3), (0, 4), (4, 3)], [(-4, -3), (0, 4), (4, -3)]], (0, -1), 0.6, 0.5)
