"""A sequence with its states."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int
from matplotlib import colormaps
from matplotlib.axes import Axes

from sonorant.data.batch import runs
from sonorant.data.dataset import Dataset
from sonorant.data.formats.segments import frame_times
from sonorant.inference import Fit
from sonorant.kernels.numerics import INTERVAL_90

_MOST_FRAMES = 1500
_MOST_LINES = 6


def state_colour(state: int) -> tuple[float, ...]:
    return colormaps["tab20"]((2 * state + state // 10) % 20)


def states_over_signal(
    axes: Axes, frames: Float[np.ndarray, "frames features"], states: Int[np.ndarray, " frames"]
) -> None:
    """The features as lines, over a band of colour for each visit to a state."""
    for begin, end in zip(*runs(states), strict=True):
        axes.axvspan(
            begin - 0.5, end - 0.5, color=state_colour(states[begin]), alpha=0.35, linewidth=0
        )
    axes.plot(frames, color="#222222", linewidth=0.9)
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
    """The start of one sequence: its states over the signal, or above the mel spectrogram."""
    one, states = _of_one(fit, fit.states, data, index)
    frames, states = one[0][:_MOST_FRAMES], states[:_MOST_FRAMES]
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
        return states_over_signal(axes, frames, states)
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
    return None


def trajectories(axes: Axes, fit: Fit, data: Dataset | None = None, index: int = 0) -> None:
    """The first dimensions of a continuous state, with 90% bands."""
    one, trajectory = _of_one(fit, fit.trajectories, data, index)
    means, covariances = (part[: _MOST_FRAMES // 5] for part in trajectory)
    for dimension in range(min(4, means.shape[1])):
        mean, reach = (
            means[:, dimension],
            INTERVAL_90 * np.sqrt(covariances[:, dimension, dimension]),
        )
        axes.plot(mean, linewidth=1, label=f"x{dimension}")
        axes.fill_between(np.arange(len(mean)), mean - reach, mean + reach, alpha=0.3, linewidth=0)
    axes.set(xlabel="frame", ylabel="continuous state")
    axes.set_title(one.names[0], parse_math=False)
    axes.legend(ncols=4, frameon=False)
