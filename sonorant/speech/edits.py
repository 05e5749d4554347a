"""What resynthesis is to change: contours of pitch and formants, and scales."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from sonorant.data.formats.contours import TRACKS, read_contours
from sonorant.data.recording import Recording
from sonorant.models.tube.result import Analysis
from sonorant.models.tube.spectrum import NUM_FORMANTS

_LIMITS = {"f0": (20, 2500), "f1": (50, 5000), "f2": (200, 6000), "f3": (400, 7000)}
_OVERHANG = 0.5


@dataclass(frozen=True, eq=False)
class Edits:
    """`contours` has `time`, in the recording's own seconds, and any of f0 to f3 in Hz.

    The scales apply after them. `formant_scales` has one for each of the tube's formants.
    """

    contours: dict[str, np.ndarray]
    origin: str
    pitch_scale: float
    duration_scale: float
    formant_scales: Float[np.ndarray, " formants"]

    @classmethod
    def of(
        cls,
        contour: Any = None,
        pitch_scale: float = 1.0,
        duration_scale: float = 1.0,
        formant_scale: float | Sequence[float] = 1.0,
    ) -> Self:
        """One `formant_scale` serves all formants, and several serve F1, F2 and so on."""
        given = np.atleast_1d(np.asarray(formant_scale, float))
        if given.ndim > 1 or not 1 <= len(given) <= 4:
            raise ValueError("give one formant scale, or one for each formant from F1 up to F4")
        _check_scale("pitch", pitch_scale, 4)
        _check_scale("duration", duration_scale, 4)
        for scale in given:
            _check_scale("formant", scale, 2)
        scales = np.full(NUM_FORMANTS, given[0] if len(given) == 1 else 1.0)
        scales[: len(given)] = given
        origin = str(contour) if isinstance(contour, str | PathLike) else "the contour"
        contours = {} if contour is None else _checked(_contours(contour), origin)
        return cls(contours, origin, pitch_scale, duration_scale, scales)

    def check_timing(self, recording: Recording) -> None:
        times = self.contours.get("time", np.zeros(1))
        if times[-1] > recording.duration + _OVERHANG or times[0] < -_OVERHANG:
            raise ValueError(
                f"{self.origin}: runs from {times[0]:g} to {times[-1]:g} s, but {recording} lasts "
                f"{recording.duration:.2f} s"
            )

    def pitch(self, analysis: Analysis) -> Float[np.ndarray, " frames"]:
        """At every frame. As in Praat, a contour is straight between points and level beyond."""
        times, f0 = analysis.time, analysis.f0
        if np.isfinite(self.contours.get("f0", np.nan)).any():
            times, f0 = self.contours["time"], self.contours["f0"]
        given = np.isfinite(f0)
        if not given.any():
            return np.full(len(analysis.time), 100.0)
        return self.pitch_scale * np.interp(analysis.time, times[given], f0[given])

    def formant_ratios(self, analysis: Analysis) -> Float[np.ndarray, "frames formants"]:
        """A formant stays as it is beside an empty cell, and beyond the table's rows."""
        ratios = np.ones((len(analysis.time), NUM_FORMANTS))
        for index, name in enumerate(TRACKS[1:]):
            if name in self.contours:
                times, hertz = self.contours["time"].round(6), self.contours[name]
                wanted = np.interp(analysis.time.round(6), times, hertz, np.nan, np.nan)
                ratios[:, index] = np.nan_to_num(wanted / analysis[name], nan=1)
        return ratios * self.formant_scales


def _check_scale(name: str, scale: float, most: float) -> None:
    if not 1 / most <= scale <= most:
        raise ValueError(f"the {name} scale must be from {1 / most} to {most}, not {scale:g}")


def _contours(contour: Any) -> dict[str, np.ndarray]:
    if isinstance(contour, str | PathLike):
        return read_contours(Path(contour))
    names = [name for name in TRACKS if name in contour]
    if "time" not in contour or not names:
        raise ValueError("a contour needs the column time, and one or more of f0, f1, f2 and f3")
    return {name: np.asarray(contour[name], float) for name in ("time", *names)}


def _checked(contours: dict[str, np.ndarray], origin: str) -> dict[str, np.ndarray]:
    """With NaN for zero, which other trackers write where there is no voice."""
    times = contours["time"]
    if times.ndim != 1 or not len(times) or any(o.shape != times.shape for o in contours.values()):
        raise ValueError(f"{origin}: needs a value for each of one or more times")
    if not np.isfinite(times).all():
        raise ValueError(f"{origin}: one of its times is missing")
    if len(back := np.flatnonzero(np.diff(times) <= 0)):
        earlier, later = times[back[0] :][:2]
        raise ValueError(f"{origin}: its times must rise, but {later:g} follows {earlier:g}")
    checked = {"time": times}
    for name in contours.keys() & _LIMITS.keys():
        least, most = _LIMITS[name]
        values = np.where(contours[name] == 0, np.nan, contours[name])
        if len(odd := np.flatnonzero((values < least) | (values > most))):
            raise ValueError(
                f"{origin}: {name} at {times[odd[0]]:g} s is {values[odd[0]]:g}, but must be from "
                f"{least} to {most} Hz"
            )
        checked[name] = values
    return checked
