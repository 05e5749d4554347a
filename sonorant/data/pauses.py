"""Telling sound from pauses and digital silence, by measures that their length cannot move."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

_NATS_PER_DECIBEL = np.log(10) / 10
# Against the recording's level. The first lies under the rounding noise of 16 bits.
_DIGITAL_SILENCE, _AUDIBLE, _PROMINENT, _LOUD = -_NATS_PER_DECIBEL * np.array([100, 50, 25, 12])
_ABOVE_BACKGROUND = 6 * _NATS_PER_DECIBEL
# Speech does not hold one level for this long, so whatever does is background.
_STEADY_SECONDS = 0.6
_SMOOTHING_SECONDS = 0.05
# Weak fricatives and the closures of stops lie within this of clearer sound.
_MARGIN_SECONDS = 0.15


class Activity(NamedTuple):
    """`heard` leaves out the depths of pauses, and any digital silence at either end. `prominent`
    is the clear sound, over which means are taken.
    """

    heard: Bool[np.ndarray, " frames"]
    prominent: Bool[np.ndarray, " frames"]


def level_of(log_energy: Float[np.ndarray, " frames"]) -> float:
    """The mean log energy, with each frame weighted by its energy, so that pauses count nothing."""
    return float(np.average(log_energy, weights=np.exp(log_energy - log_energy.max())))


def is_digital_silence(log_energy: Float[np.ndarray, " frames"]) -> Bool[np.ndarray, " frames"]:
    return log_energy < level_of(log_energy) + _DIGITAL_SILENCE


def is_prominent(log_energy: Float[np.ndarray, " frames"]) -> Bool[np.ndarray, " frames"]:
    return log_energy > level_of(log_energy) + _PROMINENT


def _sliding(values: np.ndarray, reach: int) -> np.ndarray:
    """Each value with the `reach` values on either side, where the ends repeat."""
    padded = values[np.arange(-reach, len(values) + reach).clip(0, len(values) - 1)]
    return np.lib.stride_tricks.sliding_window_view(padded, 2 * reach + 1)


def widened(flags: Bool[np.ndarray, " frames"], reach: int) -> Bool[np.ndarray, " frames"]:
    return _sliding(flags, reach).any(1)


def find_activity(
    logs: Float[np.ndarray, "frames bands"], silent: Bool[np.ndarray, " frames"], hop: float
) -> Activity:
    """From log powers, of which the first is the energy and the rest are pre-emphasised bands.

    `silent` marks the frames that were digital silence. `hop` is in seconds.
    """
    live = np.flatnonzero(~silent)
    sounds, energy = _sounds(logs[live], hop)
    sounding, prominent = np.zeros((2, len(silent)), bool)
    sounding[live] = sounds
    prominent[live] = sounds & is_prominent(energy)
    heard = widened(sounding, round(_MARGIN_SECONDS / hop))
    heard[: live[0]] = heard[live[-1] + 1 :] = False
    return Activity(heard, prominent if prominent.any() else sounding)


def is_sounding(logs: Float[np.ndarray, "frames bands"], hop: float) -> Bool[np.ndarray, " frames"]:
    """Which frames rise above the background, from log powers as for `find_activity`."""
    return _sounds(logs, hop)[0]


def _sounds(logs: Float[np.ndarray, "frames bands"], hop: float) -> tuple[np.ndarray, np.ndarray]:
    """Those frames, or all if there are none; and the smoothed energy."""
    # The sum of the bands hears fricatives that the energy misses, and ignores rumble.
    measures = logs[:, 0], np.log(np.exp(logs[:, 1:]).sum(1))
    reach = round(_SMOOTHING_SECONDS / 2 / hop - 0.25)
    energy, emphasised = (_sliding(measure, reach).mean(1) for measure in measures)
    energy -= level_of(energy)
    sounds = _stands_out(emphasised - level_of(emphasised), hop)
    sounds |= energy > max(_LOUD, energy.min() + _ABOVE_BACKGROUND)
    return sounds | ~sounds.any(), energy


def _stands_out(level: Float[np.ndarray, " frames"], hop: float) -> Bool[np.ndarray, " frames"]:
    steady = round(_STEADY_SECONDS / 2 / hop)
    # An opening follows a background that changes in steps, as where recordings were joined.
    background = _sliding(_sliding(level, steady).min(1), steady).max(1)
    return (level > background + _ABOVE_BACKGROUND) & (level > _AUDIBLE)


def with_background(
    logs: Float[np.ndarray, "frames bands"], silent: Bool[np.ndarray, " frames"]
) -> Float[np.ndarray, "frames bands"]:
    """Log powers, of which the first is the energy, with noise in place of the `silent` frames.

    The noise is like the quietest of the other frames. Digital silence itself would lie far from
    anything that a model has heard, and its equal frames would draw a Gaussian into a spike.
    """
    live = logs[~silent]
    quiet = live[np.argsort(live[:, 0])[: np.clip(len(live) // 10, 1, 30)]]
    # Speech that was cut close has no background, and its weakest sounds are too loud for one.
    center = quiet.mean(0) - max(0, quiet[:, 0].mean() - level_of(live[:, 0]) - _PROMINENT)
    noise = np.random.default_rng(0).normal(size=(silent.sum(), logs.shape[1]))
    filled = logs.copy()
    filled[silent] = center + quiet.std(0).clip(0.1, 1) * noise
    return filled
