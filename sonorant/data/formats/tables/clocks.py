"""A table's times as frames: how far apart they are, and which are absent."""

from itertools import pairwise

import numpy as np
from jaxtyping import Bool, Float, Int

type Times = Float[np.ndarray, " rows"]

# After more absent frames than this, the rows that follow are a sequence of their own.
LONGEST_GAP = 500
DAY = 86400.0
# Rates count as one within this ratio, which passes a short month and tells 25 Hz from 30.
_SAME_RATE = 1.12


def ticks_evenly(steps: Float[np.ndarray, " steps"]) -> bool:
    """Whether most steps rise by one amount, or by the two that its rounding gives."""
    if len(steps) < 4 or not (usual := np.median(steps)) > 0:
        return False
    near = abs(steps / usual - 1) < 1e-3
    if len(steps) < 8:
        return bool(near.all())
    others = steps[~near & (abs(steps / usual - 1) < 0.35)]
    if len(others):
        near |= abs(steps / np.quantile(others, 0.5, method="lower") - 1) < 1e-3
    return bool(near.mean() >= 0.7)


def rises_evenly(values: Float[np.ndarray, "rows columns"]) -> Bool[np.ndarray, " columns"]:
    """Which columns of an array rise throughout like a clock, over at least eight steps."""
    steps = np.diff(values, axis=0)
    rising = (steps > 0).all(0) & (len(steps) >= 8)
    return np.array([up and ticks_evenly(own) for up, own in zip(rising, steps.T, strict=True)])


def period_of(steps: Float[np.ndarray, " steps"]) -> float | None:
    """The time from one frame to the next, if the steps are whole numbers of some such time."""
    steps = steps[steps > 0]
    if not len(steps):
        return None
    # Where most rows are absent, only the shortest steps are single frames.
    for guess, tolerance in (
        (np.quantile(steps, 0.5, method="lower"), 0.25),
        (np.quantile(steps, 0.05, method="lower"), 0.1),
    ):
        single = abs(steps / guess - 1) < 0.5
        period = steps[single].mean()
        frames = steps / period
        on_grid = (abs(frames - frames.round()) < tolerance) & (frames > 0.5)
        if (on_grid | (frames > 20)).mean() >= 0.9 and single.mean() >= 0.15:
            return float(period)
    return None


def weekdays_as_frames(times: Times) -> Times:
    """Daily dates that avoid weekends, as markets' do, counted in working days."""
    days = (times // DAY).astype("datetime64[D]")
    daily = len(times) >= 10 and (np.diff(times) % DAY == 0).all()
    if not daily or not np.is_busday(days).all() or np.median(np.diff(times)) != DAY:
        return times
    return DAY * np.busday_count(days.min(), days)


def stretches(times: Times, period: float | None) -> list[tuple[slice, Int[np.ndarray, " _rows"]]]:
    """The rows between very long gaps, each with its frame number in that stretch.

    With no `period` the clock is irregular, and every row is the next frame.
    """
    steps = np.diff(times)
    if not len(steps):
        return [(slice(0, 1), np.zeros(1, int))]
    step = period or np.median(steps)
    frames = np.maximum(np.round(steps / step), 1)
    cuts = [0, *(np.flatnonzero(frames > LONGEST_GAP + 1) + 1).tolist(), len(times)]
    frames = np.minimum(frames, LONGEST_GAP + 1) if period else np.ones(len(steps))
    numbers = np.r_[0, frames.cumsum()].astype(int)
    return [(slice(a, b), numbers[a:b] - numbers[a]) for a, b in pairwise(cuts)]


def frame_period(times: Times | None) -> float | None:
    """Of a sequence whose gaps have been filled, if it has an even clock."""
    return None if times is None or len(times) < 4 else period_of(np.diff(times[:1000]))


def rates_differ(period: float | None, other: float | None) -> bool:
    return bool(period and other and max(period, other) > _SAME_RATE * min(period, other))
