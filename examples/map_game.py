"""The map game: recover a hidden grid of letters from the noisy reports of random walks over it.

Usage: python map_game.py [SEED]
"""

import sys

import numpy as np

import sonorant
from sonorant.models import Lattice, LatticeHMM

LATTICE = Lattice(5, stay=False)


def play(seed: int, lattice: Lattice = LATTICE, noise: float = 0.15) -> tuple[np.ndarray, ...]:
    """The hidden grid, and the one that is learnt from 100 walks of 30 steps."""
    rng, moves = np.random.default_rng(seed), lattice.adjacent
    grid = rng.permutation(len(moves))
    cells = [rng.integers(len(grid), size=100)]
    while len(cells) < 30:
        cells.append((moves[cells[-1]] * rng.random((100, len(grid)))).argmax(1))
    reports = grid[np.transpose(cells)]
    wrong = rng.random(reports.shape) < noise
    reports[wrong] = rng.integers(len(grid), size=wrong.sum())
    fit = sonorant.fit(LatticeHMM(lattice, "categorical"), list(reports), seed=seed)
    found = fit.parameters["probabilities"].argmax(1)
    return grid.reshape(lattice.side, -1), found.reshape(lattice.side, -1)


def solved(grid: np.ndarray, found: np.ndarray) -> bool:
    """Walks cannot tell a map from its turns and mirror images."""
    views = (np.rot90(side, turns) for side in (found, found.T) for turns in range(4))
    return any((view == grid).all() for view in views)


if __name__ == "__main__":
    grid, found = play(int(sys.argv[1]) if len(sys.argv) > 1 else 0)
    print("hidden       found")
    for rows in zip(grid, found, strict=True):
        print("    ".join(" ".join(chr(ord("A") + symbol) for symbol in row) for row in rows))
    print("Solved, up to turning and mirroring." if solved(grid, found) else "The map is folded.")
