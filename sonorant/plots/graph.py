"""The transitions between the states in use, as a graph."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch

from sonorant.inference import Fit
from sonorant.inference.draws import in_use
from sonorant.plots.states import state_colour

MOST_STATES = 24


def transition_graph(axes: Axes, fit: Fit, least: float = 0.1) -> None:
    """The states on a circle, sized by occupancy, with an arrow for each of their main moves.

    Of over 24 states it shows the busiest, and says so.

    Args:
        axes: Where to draw.
        fit: A fit with one transition matrix.
        least: The share of a state's departures that a move must exceed to be drawn.
    """
    occupancy, transition = fit.occupancy, fit.parameters["transition"]
    num_used = int(in_use(occupancy).sum())
    states = np.sort(np.argsort(-occupancy)[: min(MOST_STATES, num_used)])
    if len(states) < num_used:
        axes.set_title(f"the {len(states)} busiest of {num_used} states", size=10)
    angles = 2 * np.pi * np.arange(len(states)) / len(states)
    xs, ys = np.sin(angles), np.cos(angles)
    radii = (7 + 9 * np.sqrt(occupancy[states] / occupancy.max())) * min(1, 14 / len(states))
    leaving = transition * ~np.eye(len(transition), dtype=bool)
    shares = (leaving / np.maximum(leaving.sum(1, keepdims=True), 1e-300))[np.ix_(states, states)]
    for source, target in np.argwhere(shares > least):
        arrow = FancyArrowPatch(
            (xs[source], ys[source]),
            (xs[target], ys[target]),
            arrowstyle="-|>",
            connectionstyle="arc3,rad=0.15",
            mutation_scale=11,
            shrinkA=radii[source],
            shrinkB=radii[target],
            linewidth=0.3 + 2.2 * shares[source, target],
            color="#44505c",
        )
        axes.add_patch(arrow)
    axes.scatter(
        xs,
        ys,
        s=(2 * radii) ** 2,
        c=[state_colour(state) for state in states],
        zorder=2,
    )
    for state, x, y in zip(states, xs, ys, strict=True):
        axes.text(x, y, str(state), ha="center", va="center", size=8)
    axes.set(xlim=(-1.25, 1.25), ylim=(-1.25, 1.25), aspect="equal")
    axes.set_axis_off()
