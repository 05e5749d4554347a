"""A sequence with its states."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from sonorant.data.batch import runs
from sonorant.data.dataset import Dataset
from sonorant.data.formats.segments import frame_times
from sonorant.inference import Fit
from sonorant.kernels.numerics import INTERVAL_90

MOST_FRAMES = 1500
MOST_TRAJECTORY_FRAMES = 300
MOST_DIMENSIONS = 4
_MOST_LINES, _MOST_NAMED_STATES = 6, 8


def state_colour(state: int) -> tuple[float, float, float, float]:
    return colormaps["tab20"]((2 * state + state // 10) % 20)


def states_over_signal(
    axes: Axes, frames: Float[np.ndarray, "frames features"], states: Int[np.ndarray, " frames"]
) -> None:
    """The features as lines, over a band of colour for each visit to a state."""
    for begin, end in zip(*runs(states), strict=True):
        axes.axvspan(
            begin - 0.5, end - 0.5, color=state_colour(states[begin]), alpha=0.35, linewidth=0
        )
    lines = axes.plot(frames, linewidth=0.9)
    for line, shade in zip(lines, np.linspace(0.1, 0.55, len(lines)), strict=True):
        line.set_color(str(shade))
    axes.set(xlabel="frame", xlim=(-0.5, len(frames) - 0.5))


def _of_one[T](
    fit: Fit, query: Callable[[Dataset], list[T]], data: Dataset | None, index: int
) -> tuple[Dataset, T]:
    """One sequence, and the query's answer for it."""
    given, data = data, fit.load(data)
    alone = fit.program.structure.divisible and not (data.front_end and isinstance(given, Dataset))
    answer = query(data[[index]])[0] if alone else query(data)[index]
    # A front end's features are harder to read than those that it was given.
    shown = given if data.front_end and isinstance(given, Dataset) else data
    return shown[[index]], answer


def segmentation(axes: Axes, fit: Fit, data: Dataset | None = None, index: int = 0) -> None:
    """The first 1,500 frames of a sequence: its states over the signal, or above its spectrogram.

    Args:
        axes: Where to draw.
        fit: A fit of a model with discrete states.
        data: Sequences to segment; by default the training data.
        index: Which of them to draw.
    """
    one, states = _of_one(fit, fit.states, data, index)
    frames, states = one[0][:MOST_FRAMES], states[:MOST_FRAMES]
    audio = one.settings.audio
    axes.set_title(one.names[0], parse_math=False)
    if audio and one.columns == audio.columns:
        image, times = audio.log_mel(frames), frame_times(one)[0][: len(frames)]
        axes.set(xlabel="time (s)", ylabel="mel band")
    elif one.num_features > _MOST_LINES:
        image = np.ma.masked_invalid(frames)
        image, times = (image - image.mean(0)) / image.std(0), np.arange(len(frames))
        axes.set(xlabel="frame", ylabel="feature, standardised")
    else:
        states_over_signal(axes, frames, states)
        _name_lines_and_states(axes, one.feature_names, states)
        return
    step, height = times[1] - times[0] if len(times) > 1 else 1, image.shape[1]
    left, top = times[0] - step / 2, 1.12 * height
    extent = left, times[-1] + step / 2, 0, height
    axes.imshow(
        image.T, "Greys", origin="lower", aspect="auto", extent=extent, interpolation="nearest"
    )
    for begin, end in zip(*runs(states), strict=True):
        span = left + begin * step, left + end * step
        axes.fill_between(span, height, top, color=state_colour(states[begin]), linewidth=0)
        if end - begin > len(states) / 50:
            axes.text(
                sum(span) / 2,
                (height + top) / 2,
                str(states[begin]),
                ha="center",
                va="center",
                size=7,
            )
    axes.set_ylim(0, top)


def _name_lines_and_states(axes: Axes, features: tuple[str, ...], states: np.ndarray) -> None:
    shown = np.unique(states)[:_MOST_NAMED_STATES]
    lines = list(axes.lines)[-len(features) :]
    patches = [Patch(color=state_colour(state), alpha=0.35) for state in shown]
    labels = [*features, *(f"state {state}" for state in shown)]
    legend = axes.legend(
        [*lines, *patches],
        labels,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize=8,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def trajectories(axes: Axes, fit: Fit, data: Dataset | None = None, index: int = 0) -> None:
    """The first four dimensions of a continuous state over 300 frames, with 90% bands.

    Args:
        axes: Where to draw.
        fit: A fit of an LDS, a switching LDS or a factor model.
        data: Sequences to follow; by default the training data.
        index: Which of them to draw.
    """
    one, trajectory = _of_one(fit, fit.trajectories, data, index)
    means, covariances = (part[:MOST_TRAJECTORY_FRAMES] for part in trajectory)
    for dimension in range(min(MOST_DIMENSIONS, means.shape[1])):
        mean, reach = (
            means[:, dimension],
            INTERVAL_90 * np.sqrt(covariances[:, dimension, dimension]),
        )
        axes.plot(mean, linewidth=1, label=f"x{dimension}")
        axes.fill_between(np.arange(len(mean)), mean - reach, mean + reach, alpha=0.3, linewidth=0)
    axes.set(xlabel="frame", ylabel="continuous state")
    axes.set_title(one.names[0], parse_math=False)
    axes.legend(ncols=4, frameon=False)
