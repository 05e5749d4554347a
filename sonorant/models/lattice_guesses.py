"""First guesses at where frames lie on a lattice. From random ones, most maps end up folded."""

import numpy as np
from jaxtyping import Bool, Float, Int

type Cells = Int[np.ndarray, "cells dimensions"]

_ROTATIONS = 48
# Rotations are tried until about this many pairs of an item and a cell have been compared.
_MOST_PAIRS = 2_000_000


def place_frames(
    rng: np.random.Generator, frames: Float[np.ndarray, "frames features"], cells: Cells
) -> Int[np.ndarray, " frames"]:
    """Cut the leading principal components, one after another, into equally full slices."""
    dimensions, side = cells.shape[1], cells.max() + 1
    scores = frames @ np.linalg.eigh(frames.T @ frames)[1][:, ::-1][:, :dimensions]
    scores = np.pad(_standard(scores), [(0, 0), (0, dimensions - scores.shape[1])])
    scores = scores @ _rotation(rng, dimensions) + 0.01 * rng.normal(size=scores.shape)
    found = np.zeros(len(frames), int)
    for axis in scores.T:
        sizes = np.bincount(found)
        firsts = np.cumsum(sizes) - sizes
        rank = np.lexsort((axis, found)).argsort() - firsts[found]
        found = found * side + rank * side // sizes[found]
    return found


def place_symbols(
    rng: np.random.Generator,
    symbols: Float[np.ndarray, " frames"],
    starts: Bool[np.ndarray, " frames"],
    cells: Cells,
    wrap: bool,
) -> Int[np.ndarray, " frames"]:
    """Lay symbols out so that those which follow each other are close.

    That needs walls, and at least a symbol per cell. Otherwise they are scattered at random.
    """
    seen = ~np.isnan(symbols)
    kinds, index = np.unique(symbols[seen], return_inverse=True)
    found = rng.integers(len(cells), size=len(symbols))
    if not len(kinds):
        return found
    copies = -(-len(cells) // len(kinds))
    if wrap or copies > 1 or len(kinds) ** 2 > 10 * _MOST_PAIRS:
        homes = rng.permutation(copies * len(kinds)).reshape(-1, copies) % len(cells)
        found[seen] = homes[index, rng.integers(copies, size=len(index))]
        return found
    follows = (seen & np.roll(seen, 1) & ~starts)[seen]
    pairs = np.full((len(kinds), len(kinds)), 1e-3)
    np.add.at(pairs, (np.roll(index, 1)[follows], index[follows]), 1)
    found[seen] = _match(rng, _embed(pairs + pairs.T, cells.shape[1]), cells)[index]
    return found


def _embed(pairs: Float[np.ndarray, "symbols symbols"], dimensions: int) -> np.ndarray:
    """The slowest modes of the walk between symbols, which on a lattice follow its axes."""
    root = np.sqrt(pairs.sum(1, keepdims=True))
    modes = np.linalg.eigh(pairs / root / root.T)[1][:, ::-1]
    return _standard(modes[:, 1 : dimensions + 1] / root)


def _match(rng: np.random.Generator, points: np.ndarray, cells: Cells) -> np.ndarray:
    """A cell for each point, with cells shared evenly, under the rotation that fits best."""
    from scipy.optimize import linear_sum_assignment

    targets = np.tile(_standard(cells), (-(-len(points) // len(cells)), 1))

    def attempt() -> tuple[float, np.ndarray]:
        turned = points @ _rotation(rng, cells.shape[1])
        costs = (targets**2).sum(1) - 2 * turned @ targets.T
        rows, columns = linear_sum_assignment(costs)
        return costs[rows, columns].sum(), columns % len(cells)

    count = np.clip(_MOST_PAIRS // len(points) ** 2, 4, _ROTATIONS)
    return min((attempt() for _ in range(count)), key=lambda pair: pair[0])[1]


def _standard(points: np.ndarray) -> np.ndarray:
    return (points - points.mean(0)) / (points.std(0) + 1e-12)


def _rotation(rng: np.random.Generator, size: int) -> np.ndarray:
    return np.linalg.qr(rng.normal(size=(size, size)))[0]
