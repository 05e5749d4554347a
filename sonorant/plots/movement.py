"""Recovered movements against measured ones."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sonorant.data.formats.est import Track
from sonorant.kernels.numerics import INTERVAL_90
from sonorant.plots.saving import save_png
from sonorant.speech.articulation.inversion import Movement

_MOST_SECONDS, _MOST_PANELS = 20.0, 32


def recovered_movement(
    axes: Axes, movement: Movement, column: str, truth: Track | None = None, start: float = 0.0
) -> None:
    """Up to 20 s of one coordinate from `start`, with its 90% band and what was measured."""
    if column not in movement.columns:
        raise ValueError(f"there is no coordinate {column!r}; use {', '.join(movement.columns)}")
    shown = (movement.times >= start) & (movement.times <= start + _MOST_SECONDS)
    index, times = movement.columns.index(column), movement.times[shown]
    mean, reach = movement.mean[shown, index], INTERVAL_90 * movement.sd[shown, index]
    axes.fill_between(times, mean - reach, mean + reach, color="#0072b2", alpha=0.25, linewidth=0)
    axes.plot(times, mean, color="#0072b2", label="recovered, with 90% band")
    if truth is not None:
        measured = movement.truth(truth)[shown, index]
        axes.plot(times, measured, color="black", linewidth=1, label="measured")
    axes.set_ylabel(column, parse_math=False)
    axes.margins(x=0)


def write_picture(path: Path, movement: Movement, truth: Track | None = None) -> None:
    columns = movement.columns[:_MOST_PANELS]
    across = 1 + (len(columns) > 4)
    down = -(-len(columns) // across)
    figure = Figure(figsize=(12, 1.2 + 1.4 * down), layout="constrained")
    panels = np.ravel(figure.subplots(down, across, sharex=True))
    for axes, column in zip(panels, columns, strict=False):
        recovered_movement(axes, movement, column, truth)
    for spare in panels[len(columns) :]:
        spare.remove()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    figure.suptitle(movement.name, x=0.01, ha="left", parse_math=False)
    figure.supxlabel("time (s)")
    save_png(figure, path)
