"""The report's pictures, each with a caption on how to read it and what it leaves out."""

import base64
import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from sonorant.inference import Fit
from sonorant.inference.comparison import Comparison
from sonorant.inference.draws import in_use
from sonorant.inference.misfit import Misfit, Replicas, worst_distribution, worst_persistence
from sonorant.plots import checks, graph, states
from sonorant.plots.squares import transition_diagram

_SIMULATED_VALUES = 20_000_000


class Picture(NamedTuple):
    title: str
    caption: str
    png: str
    wide: bool


class PredictiveCheck(NamedTuple):
    """Data simulated from a fit, and where it is least like the real data."""

    replicas: Replicas
    distribution: Misfit
    persistence: Misfit

    @classmethod
    def of(cls, fit: Fit) -> "PredictiveCheck | None":
        """None for a program that reads its own past, and so cannot simulate."""
        data, structure = fit.data, fit.program.structure
        if structure.reads_values:
            return None
        affordable = _SIMULATED_VALUES // (data.num_frames * data.num_features)
        replicas = fit.simulate(min(max(affordable, 5), 60))
        given = data, replicas, structure.columns
        return cls(replicas, worst_distribution(*given), worst_persistence(*given))


def has_transitions(fit: Fit) -> bool:
    count = len(fit.occupancy)
    return np.shape(fit.parameters.get("transition", ())) == (count, count)


def comparison_picture(comparison: Comparison) -> Picture:
    caption = (
        "Each dot is how far a fit falls short of the best, and its bar is two standard errors of "
        "that difference. A bar that reaches zero means that the data cannot tell them apart."
    )
    return _draw("Differences.", caption, checks.comparison, comparison, wide=True)


def pictures_of(fit: Fit, check: PredictiveCheck | None) -> Iterator[Picture]:
    if len(fit.occupancy) > 1:
        caption = (
            "Each colour is the most probable state, however unsure the fit is of it. "
            f"{_part_shown(fit, states.MOST_FRAMES)}"
        )
        yield _draw("States.", caption, states.segmentation, fit, wide=True)
    if size := fit.program.structure.state_dim:
        caption = (
            f"{min(size, states.MOST_DIMENSIONS)} of its {size} dimensions, with 90% bands. The "
            "coordinates are arbitrary, so read their shapes and not their values. "
            f"{_part_shown(fit, states.MOST_TRAJECTORY_FRAMES)}"
        )
        yield _draw("The continuous state.", caption, states.trajectories, fit, wide=True)
    if has_transitions(fit):
        yield from _moves(fit)
    if check:
        yield from _simulations(fit, check)
    yield _progress(fit)
    chances = fit.states_used_posterior
    if len(chances) > 1 or (chances and fit.program.structure.truncated):
        caption = (
            "The share of the draws with each number of states in use. A state is in use if it "
            "holds over 1% of the frames, or over 20."
        )
        yield _draw("The number of states.", caption, checks.states_used, fit)


def _part_shown(fit: Fit, most_frames: int) -> str:
    length, count = fit.data.lengths[0], len(fit.data)
    sequence = "the only sequence" if count == 1 else f"the first of {count:,} sequences"
    if length > most_frames:
        return f"These are the first {most_frames:,} of the {length:,} frames of {sequence}."
    return f"This is {sequence}."


def _moves(fit: Fit) -> Iterator[Picture]:
    caption = (
        "A square's area is how often the move from its row's state to its column's is made. The "
        "diagonal is staying, and an unused state leaves an empty row."
    )
    if "transition_slopes" in fit.parameters:
        caption += " The effects of what steers the moves are left out."
    yield _draw("Moves.", caption, transition_diagram, fit)
    caption = (
        "A circle's size follows its state's share of the frames. An arrow is a move that makes up "
        "over a tenth of a state's departures, so rarer moves and staying are left out."
    )
    if (used := int(in_use(fit.occupancy).sum())) > graph.MOST_STATES:
        caption += f" Only the {graph.MOST_STATES} busiest of the {used} states in use are drawn."
    yield _draw("Main paths.", caption, graph.transition_graph, fit)


def _simulations(fit: Fit, check: PredictiveCheck) -> Iterator[Picture]:
    band = (
        f"The line is the data, and the band holds 90% of {len(check.replicas)} data sets "
        "simulated from the fit."
    )
    count = len(fit.program.structure.columns)
    choice = f" Of the {count} features, this one agrees least." if count > 1 else ""
    caption = f"{band} A long stretch outside the band means the wrong shape.{choice}"
    given = fit, check.replicas, check.distribution.feature
    yield _draw("Distribution.", caption, checks.distribution_check, *given)
    caption = f"{band} A line above the band means more memory than the model has.{choice}"
    given = fit, check.replicas, check.persistence.feature
    yield _draw("Autocorrelation.", caption, checks.autocorrelation_check, *given)


def _progress(fit: Fit) -> Picture:
    if "r_hat" in fit.diagnostics:
        caption = "Each colour is a chain, after its warm-up. They should overlap, with no trend."
    else:
        caption = (
            "It should level off. Only the best start is drawn, and its value cannot be compared "
            "with that of another method."
        )
    return _draw("The objective.", caption, checks.objective_trace, fit)


def _draw(
    title: str, caption: str, plot: Callable[..., None], *arguments: Any, wide: bool = False
) -> Picture:
    figure = Figure(figsize=(10, 3) if wide else (4.9, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    plot(axes, *arguments)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=160)
    return Picture(title, caption, base64.b64encode(buffer.getvalue()).decode(), wide)
