"""What the staged fit finds in one recording."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Complex, Float

from sonorant.data.recording import Recording
from sonorant.kernels.numerics import INTERVAL_90
from sonorant.models.tube import spectrum
from sonorant.models.tube.background import FREQUENCIES, Channel
from sonorant.models.tube.smoothing import ENVELOPE_FREQUENCIES
from sonorant.models.tube.spectrum import GLOTTAL_BANDWIDTH, GLOTTAL_FREQUENCY, PRIOR_SD, SIZE
from sonorant.models.tube.timeline import FRAME_RATE

if TYPE_CHECKING:
    import pandas as pd

_DECIBELS = 20 / np.log(10)
_REPORTED_FORMANTS = 4
# A glottal quantity is left empty if the polarity is in doubt, or the prior's spread remains.
_POLARITY_MARGIN, _MOST_PRIOR_LEFT = 1.5, 0.6
# The open quotient of a polynomial pulse, times its glottal resonance over the pitch.
OPEN_QUOTIENT_SCALE = 0.55

type Series = Float[np.ndarray, " frames"]


class Pitch(NamedTuple):
    """All but the first are NaN where the probability of voicing is below one half."""

    voiced_probability: Series
    f0: Series
    low: Series
    high: Series
    chirp: Series
    swell: Series


class Shape(NamedTuple):
    """The source and tract of the voiced frames, laid out as in `spectrum`.

    Amplitudes are those of the recording divided by `gain`. `powers` are periodic and aperiodic.
    """

    mean: Float[np.ndarray, "voiced size"]
    sd: Float[np.ndarray, "voiced size"]
    envelope_sd: Float[np.ndarray, "voiced frequencies"]
    amplitudes: Complex[np.ndarray, "voiced harmonics"]
    noise: Float[np.ndarray, "voiced harmonics"]
    powers: Float[np.ndarray, "voiced 2"]
    frame_powers: Series
    channel: Channel
    gain: float
    polarity: int
    polarity_margin: float

    @classmethod
    def unvoiced(
        cls, harmonics: int, frame_powers: Series, channel: Channel, gain: float
    ) -> "Shape":
        widths = SIZE, SIZE, len(ENVELOPE_FREQUENCIES), harmonics, harmonics, 2
        arrays: Any = [np.zeros((0, width), np.float32) for width in widths]
        return cls._make([*arrays, frame_powers, channel, gain, 1, 0.0])


def total_sd(sd: Float[np.ndarray, "voiced size"], f0: np.ndarray) -> np.ndarray:
    """The Laplace spread, plus the model's own error, which grows as harmonics thin out."""
    floor = np.zeros_like(sd)
    floor[:, spectrum.FORMANTS] = np.outer(f0 / 200, [0.02, 0.008, 0.006, 0.008, 0.02, 0.02])
    floor[:, spectrum.BANDWIDTHS] = 0.15
    floor[:, spectrum.GLOTTIS] = np.outer((f0 / 200) ** 2, [0.15, 0.25])
    return np.hypot(sd, floor)


@dataclass(frozen=True, eq=False)
class Analysis:
    """A row every 10 ms. Index it by a column's name; NaN marks what is absent or unidentified.

    `shape` is None after a pitch-only fit, and `hum` lists the mains lines that were removed.
    """

    recording: Recording
    pitch: Pitch
    shape: Shape | None
    hum: np.ndarray

    def __repr__(self) -> str:
        return f"Analysis({self.recording}: {len(self.time)} frames, {self.voiced.sum()} voiced)"

    def __getitem__(self, column: str) -> Series:
        return self.columns[column]

    @property
    def time(self) -> Series:
        return np.arange(len(self.f0)) / FRAME_RATE

    @property
    def f0(self) -> Series:
        return self.pitch.f0

    @property
    def voiced(self) -> Bool[np.ndarray, " frames"]:
        return np.isfinite(self.f0)

    @cached_property
    def columns(self) -> dict[str, Series]:
        pitch = self.pitch
        columns = {
            "time": self.time,
            "f0": pitch.f0,
            "voiced_probability": pitch.voiced_probability,
        }
        columns |= {"f0_low": pitch.low, "f0_high": pitch.high}
        if self.shape is not None:
            columns |= {name: self.per_frame(v) for name, v in self._shape_columns().items()}
            above = np.maximum(self.shape.frame_powers - self.shape.channel.noise.mean(), 0)
            columns["unvoiced_amplitude"][~self.voiced] = (
                self.shape.gain * above[~self.voiced] ** 0.5
            )
            columns["voiced_amplitude"][~self.voiced] = 0
        return columns

    def to_pandas(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.columns)

    def full_shape(self) -> Shape:
        if self.shape is None:
            raise ValueError(f"{self.recording}: only pitch was analysed; drop pitch_only")
        return self.shape

    def per_frame(self, values: np.ndarray, fill: float = np.nan) -> np.ndarray:
        """Values of the voiced frames, spread over all frames."""
        spread = np.full((len(self.f0), *values.shape[1:]), fill, values.dtype)
        spread[self.voiced] = values
        return spread

    def _shape_columns(self) -> dict[str, np.ndarray]:
        shape, f0 = self.full_shape(), self.f0[self.voiced]
        values, sd = np.exp(shape.mean[:, : spectrum.GAIN]), total_sd(shape.sd, f0)
        bottom, top = shape.channel.band
        # Each entry is a quantity's name, values, parameter, and where the data identify it.
        entries = []
        for letter, first in (("f", 0), ("b", spectrum.NUM_FORMANTS)):
            for index in range(_REPORTED_FORMANTS):
                where = first + index
                entries.append(
                    (f"{letter}{index + 1}", values[:, where], where, values[:, index] < top)
                )
        phased = shape.polarity_margin >= _POLARITY_MARGIN and bottom == 0
        for name, value, where in (
            ("glottal_frequency", f0 * values[:, GLOTTAL_FREQUENCY], GLOTTAL_FREQUENCY),
            ("glottal_bandwidth", f0 * values[:, GLOTTAL_BANDWIDTH], GLOTTAL_BANDWIDTH),
            (
                "open_quotient",
                OPEN_QUOTIENT_SCALE / values[:, GLOTTAL_FREQUENCY],
                GLOTTAL_FREQUENCY,
            ),
        ):
            entries.append(
                (name, value, where, phased & (sd[:, where] < _MOST_PRIOR_LEFT * PRIOR_SD[where]))
            )
        middles, bounds = {}, {}
        for name, value, where, known in entries:
            reach, most = (
                np.exp(INTERVAL_90 * sd[:, where]),
                1 if name == "open_quotient" else None,
            )
            value = np.where(known, value, np.nan)
            middles[name] = value.clip(0, most)
            bounds[f"{name}_low"] = (middles[name] / reach).clip(0, most)
            bounds[f"{name}_high"] = (value * reach).clip(0, most)
        periodic, breath = shape.powers.T
        middles["breathiness"] = breath / (periodic + breath + 1e-20)
        middles["voiced_amplitude"] = shape.gain * np.sqrt(periodic)
        middles["unvoiced_amplitude"] = shape.gain * np.sqrt(breath)
        return middles | bounds

    def envelope(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Frequencies, then the tract's gain and its standard deviation in dB for every frame."""
        shape = self.full_shape()
        grid = np.broadcast_to(ENVELOPE_FREQUENCIES, shape.envelope_sd.shape)
        gain = np.asarray(spectrum.tract(shape.mean, grid).magnitude)  # type: ignore[arg-type]
        gain, sd = (self.per_frame(_DECIBELS * part) for part in (gain, shape.envelope_sd))
        return ENVELOPE_FREQUENCIES, gain, sd

    def background(self) -> tuple[np.ndarray, np.ndarray]:
        """Frequencies, and the background noise's power per Hz."""
        shape = self.full_shape()
        return FREQUENCIES, shape.channel.noise * shape.gain**2 * 2 / spectrum.RATE
