"""A sequence with its states."""

import numpy as np
from jaxtyping import Float, Int
from matplotlib import colormaps
from matplotlib.axes import Axes

from sonorant.data.writing import runs


def states_over_signal(
    axes: Axes, frames: Float[np.ndarray, "frames features"], states: Int[np.ndarray, " frames"]
) -> None:
    """The features as lines, over a band of colour for each visit to a state."""
    for begin, end in zip(*runs(states), strict=True):
        colour = colormaps["tab20"]((2 * states[begin] + states[begin] // 10) % 20)
        axes.axvspan(begin - 0.5, end - 0.5, color=colour, alpha=0.35, linewidth=0)
    axes.plot(frames, color="#222222", linewidth=0.9)
    axes.set(xlabel="frame", xlim=(-0.5, len(frames) - 0.5))
