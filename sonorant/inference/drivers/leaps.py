"""Leaping ahead of a slow ascent.

A continuous state's coordinates and noise drift steadily for thousands of sweeps. Gains shrink as
the square of the distance that is left, which tells how far to follow that drift.
"""

from typing import Any

import jax
import numpy as np

from sonorant.distributions.process import Memory
from sonorant.inference.model import Statistics
from sonorant.inference.program.structure import Structure

# In units of the last stretch of sweeps.
_LONGEST_LEAP = 6
_JITTER = 1e-10


def leap(structure: Structure, earlier: Any, later: Any) -> tuple[Statistics, Memory]:
    """Where the sweeps between two positions were heading. Counts stay, and soon follow."""
    earlier, later = jax.device_get((earlier, later))
    shrinking = np.sqrt(np.clip(later.gain / earlier.gain, 0, 0.99))
    reach = min(shrinking / (1 - shrinking), _LONGEST_LEAP)

    def onward(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return (new + reach * (new - old)).astype(new.dtype)

    statistics = dict(later.statistics)
    for site in structure.updated("conjugate"):
        name = site.name
        ends = earlier.statistics[name], later.statistics[name]
        if name in structure.fitted_locally:
            statistics[name] = _with_peak(ends[1], onward(*map(_peak_of, ends)))
        elif not site.probabilities:
            statistics[name] = _scatter_of(onward(*map(_coordinates_of, ends)))
    return statistics, jax.tree.map(onward, earlier.memory, later.memory)


def _curvature_of(terms: np.ndarray) -> np.ndarray:
    """Of the quadratic in some weights that these statistics are, with a prior of unit scale."""
    return np.eye(terms.shape[-1] - 1) - (terms + terms.mT)[..., 1:, 1:]


def _peak_of(terms: np.ndarray) -> np.ndarray:
    return np.linalg.solve(_curvature_of(terms), (terms + terms.mT)[..., 1:, :1])


def _with_peak(terms: np.ndarray, peak: np.ndarray) -> np.ndarray:
    moved = terms.copy()
    moved[..., 0, 1:] = moved[..., 1:, 0] = (_curvature_of(terms) @ peak)[..., 0] / 2
    return moved


def _coordinates_of(scatter: np.ndarray) -> np.ndarray:
    """Its Cholesky factor with logs on the diagonal, in which a shrinking noise stays positive."""
    unit = np.eye(scatter.shape[-1], dtype=bool)
    sizes, axes = np.linalg.eigh(scatter + scatter.mT)
    sizes = np.maximum(sizes / 2, _JITTER * (1e-3 * sizes[..., -1:] + 1))
    root = np.linalg.cholesky(axes * sizes[..., None, :] @ axes.mT)
    return np.where(unit, np.log(np.where(unit, root, 1)), root)


def _scatter_of(coordinates: np.ndarray) -> np.ndarray:
    unit = np.eye(coordinates.shape[-1], dtype=bool)
    root = np.where(unit, np.exp(np.where(unit, coordinates, 0)), coordinates)
    return root @ root.mT
