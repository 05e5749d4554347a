"""Hinton diagrams: a matrix as squares whose areas are its entries."""

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from sonorant.inference import Fit

_CORNERS = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])


def hinton(axes: Axes, matrix: Float[np.ndarray, "rows columns"]) -> None:
    """A matrix as squares whose areas are its entries."""
    sides = 0.95 * np.sqrt(matrix.ravel() / matrix.max())
    centers = np.argwhere(np.ones(matrix.shape))[:, ::-1]
    squares = centers[:, None] + sides[:, None, None] * _CORNERS
    axes.add_collection(PolyCollection(list(squares), facecolors="#1f3b57", linewidths=0))
    axes.set(xlim=(-0.5, matrix.shape[1] - 0.5), ylim=(matrix.shape[0] - 0.5, -0.5), aspect="equal")
    axes.locator_params(integer=True)


def transition_diagram(axes: Axes, fit: Fit) -> None:
    """How often each move is made, so that an unused state leaves an empty row."""
    hinton(axes, fit.occupancy[:, None] * fit.parameters["transition"])
    axes.set(xlabel="to state", ylabel="from state")
