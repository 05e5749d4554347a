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
from sonorant.models.tube.closures import find_closures
from sonorant.models.tube.numbering import COUNT
from sonorant.models.tube.smoothing import ENVELOPE_FREQUENCIES
from sonorant.models.tube.speakers import Speaker
from sonorant.models.tube.spectrum import PRIOR_SD, SIZE
from sonorant.models.tube.timeline import FRAME_RATE
from sonorant.runtime.notices import listing

if TYPE_CHECKING:
    import pandas as pd

_DECIBELS = 20 / np.log(10)
# A glottal quantity is left empty if the polarity is in doubt, or the prior's spread remains.
_POLARITY_MARGIN, _MOST_PRIOR_LEFT = 1.5, 0.6
_GLOTTAL_ERROR = np.array([0.15, 0.25], np.float32)
# The open quotient of a polynomial pulse, times its fitted resonance over the pitch.
OPEN_QUOTIENT_SCALE = 0.61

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
    quotient_scale: float = OPEN_QUOTIENT_SCALE

    @classmethod
    def unvoiced(
        cls, harmonics: int, frame_powers: Series, channel: Channel, gain: float
    ) -> "Shape":
        widths = SIZE, SIZE, len(ENVELOPE_FREQUENCIES), harmonics, harmonics, 2
        arrays: Any = [np.zeros((0, width), np.float32) for width in widths]
        return cls._make([*arrays, frame_powers, channel, gain, 1, 0.0, OPEN_QUOTIENT_SCALE])


class Formants(NamedTuple):
    """F1 to F4 of every frame in Hz, and NaN where it has none.

    `low` and `high` take in any rival numbering, whose probability is `doubt`. The bandwidths'
    spread is that of their logarithms. `creak` runs from 0 to 1.
    """

    frequency: Float[np.ndarray, "frames 4"]
    low: Float[np.ndarray, "frames 4"]
    high: Float[np.ndarray, "frames 4"]
    bandwidth: Float[np.ndarray, "frames 4"]
    bandwidth_sd: Float[np.ndarray, "frames 4"]
    doubt: Series
    creak: Series

    @classmethod
    def absent(cls, count: int) -> "Formants":
        tracks = np.full((5, count, COUNT), np.nan, np.float32)
        return cls._make([*tracks, np.full(count, np.nan, np.float32), np.zeros(count, np.float32)])

    def spread(self, frames: np.ndarray, count: int) -> "Formants":
        """Its rows as these `frames` of a recording that has `count`."""
        whole = Formants.absent(count)
        for track, own in zip(whole, self, strict=True):
            track[frames] = own
        return whole


@dataclass(frozen=True, eq=False)
class Analysis:
    """Pitch, formants and the glottal source of one recording, with a row every 10 ms.

    Index it by a column's name, as in `analysis["f1"]`, or take all of them with `to_pandas`. Times
    are in seconds and frequencies in Hz. NaN marks what is absent or unidentified, and the suffixes
    `_low` and `_high` give 90% intervals.

    The columns `time`, `f0` and `voiced_probability` are always there. Unless only the pitch was
    analysed, so are `f1` to `f4`, the bandwidths `b1` to `b4`, `numbering_doubt`, `creak`,
    `glottal_frequency`, `glottal_bandwidth`, `open_quotient`, `breathiness`, `voiced_amplitude` and
    `unvoiced_amplitude`.

    Attributes:
        recording: The audio, with its `name`, `rate` and `duration`.
        pitch: The arrays behind the columns of pitch and voicing.
        shape: The source and tract of the voiced frames, or None if only the pitch was analysed.
        hum: The frequencies of any mains hum that was removed, in Hz.
        formants: The arrays behind the columns of formants, or None likewise.
        speaker: What was learnt of the speaker, or None likewise.
    """

    recording: Recording
    pitch: Pitch
    shape: Shape | None
    hum: np.ndarray
    formants: Formants | None = None
    speaker: Speaker | None = None

    def __repr__(self) -> str:
        return f"Analysis({self.recording}: {len(self.time)} frames, {self.voiced.sum()} voiced)"

    def __getitem__(self, column: str) -> Series:
        if column not in self.columns:
            hint = "; only pitch was analysed" if self.formants is None else ""
            raise KeyError(f"{column} is not among {listing(list(self.columns), 12)}{hint}")
        return self.columns[column]

    @property
    def time(self) -> Series:
        """The centre of each frame in seconds, with shape (frames,)."""
        return np.arange(len(self.f0)) / FRAME_RATE

    @property
    def f0(self) -> Series:
        """The pitch in Hz, with shape (frames,), and NaN where voicing is less likely than not."""
        return self.pitch.f0

    @property
    def voiced(self) -> Bool[np.ndarray, " frames"]:
        """Which frames have a pitch, with shape (frames,)."""
        return np.isfinite(self.f0)

    @cached_property
    def columns(self) -> dict[str, Series]:
        """Every column by its name, each with shape (frames,)."""
        pitch = self.pitch
        columns = {
            "time": self.time,
            "f0": pitch.f0,
            "voiced_probability": pitch.voiced_probability,
        }
        columns |= {"f0_low": pitch.low, "f0_high": pitch.high}
        if self.formants is None:
            return columns
        middles, bounds = {}, {}
        for name, (value, low, high) in (self._formant_columns() | self._glottal_columns()).items():
            middles[name], bounds[f"{name}_low"], bounds[f"{name}_high"] = value, low, high
        more = {"creak": self.formants.creak, "numbering_doubt": self.formants.doubt}
        return columns | middles | self._amplitude_columns() | bounds | more

    def to_pandas(self) -> "pd.DataFrame":
        """Gather the columns in a table.

        Returns:
            A row for each frame, as `sonorant analyze` writes.
        """
        import pandas as pd

        return pd.DataFrame(self.columns)

    def full_shape(self) -> Shape:
        """The `shape`, or an error if only the pitch was analysed."""
        if self.shape is None:
            raise ValueError(f"{self.recording}: only pitch was analysed; drop pitch_only")
        return self.shape

    def per_frame(self, values: np.ndarray, fill: float = np.nan) -> np.ndarray:
        """Values of the voiced frames, spread over all frames."""
        spread = np.full((len(self.f0), *values.shape[1:]), fill, values.dtype)
        spread[self.voiced] = values
        return spread

    def full_formants(self) -> Formants:
        """The `formants`, or an error if only the pitch was analysed."""
        self.full_shape()
        assert self.formants is not None
        return self.formants

    def _formant_columns(self) -> dict[str, tuple[Series, ...]]:
        tracks = self.full_formants()
        reach = np.exp(INTERVAL_90 * tracks.bandwidth_sd)
        widths = tracks.bandwidth, tracks.bandwidth / reach, tracks.bandwidth * reach
        return {
            f"{letter}{index + 1}": tuple(part[:, index] for part in parts)
            for letter, parts in (("f", tracks[:3]), ("b", widths))
            for index in range(COUNT)
        }

    def _glottal_columns(self) -> dict[str, tuple[Series, ...]]:
        shape, f0 = self.full_shape(), self.f0[self.voiced]
        centre, width = np.exp(shape.mean[:, spectrum.GLOTTIS]).T
        # The model's own error grows as the harmonics thin out.
        sd = np.hypot(shape.sd[:, spectrum.GLOTTIS], np.outer((f0 / 200) ** 2, _GLOTTAL_ERROR)).T
        quotient = shape.quotient_scale / centre
        phased = shape.polarity_margin >= _POLARITY_MARGIN and shape.channel.band[0] == 0
        known = phased & (quotient < 1) & (sd < _MOST_PRIOR_LEFT * PRIOR_SD[spectrum.GLOTTIS, None])
        columns = {}
        for name, value, row, most in (
            ("glottal_frequency", f0 * centre, 0, None),
            ("glottal_bandwidth", f0 * width, 1, None),
            ("open_quotient", quotient, 0, 1),
        ):
            value, reach = np.where(known[row], value, np.nan), np.exp(INTERVAL_90 * sd[row])
            parts = value, value / reach, (value * reach).clip(0, most)
            columns[name] = tuple(map(self.per_frame, parts))
        return columns

    def _amplitude_columns(self) -> dict[str, Series]:
        """Without a pitch, the power above the background is the voice's as far as it creaks."""
        shape, tracks = self.full_shape(), self.full_formants()
        above = np.maximum(shape.frame_powers - shape.channel.noise.mean(), 0)
        powers = np.stack([tracks.creak, 1 - tracks.creak], 1) * above[:, None]
        powers[self.voiced] = shape.powers
        periodic, breath = powers.T
        spoken = self.voiced | np.isfinite(tracks.frequency[:, 0])
        return {
            "breathiness": np.where(spoken, breath / (periodic + breath + 1e-20), np.nan),
            "voiced_amplitude": shape.gain * np.sqrt(periodic),
            "unvoiced_amplitude": shape.gain * np.sqrt(breath),
        }

    def envelope(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Compute the vocal tract's frequency response in each frame.

        Returns:
            The frequencies in Hz, with shape (50,); then the gain and its standard deviation in dB,
                each with shape (frames, 50) and NaN where there is no pitch.
        """
        shape = self.full_shape()
        grid = np.broadcast_to(ENVELOPE_FREQUENCIES, shape.envelope_sd.shape)
        gain = np.asarray(spectrum.tract(shape.mean, grid).magnitude)  # type: ignore[arg-type]
        gain, sd = (self.per_frame(_DECIBELS * part) for part in (gain, shape.envelope_sd))
        return ENVELOPE_FREQUENCIES, gain, sd

    def closures(self) -> Float[np.ndarray, " closures"]:
        """Find the instants at which the glottis closes.

        Unless only the pitch was analysed, they include the pulses of creak.

        Returns:
            Times in seconds, with shape (closures,).
        """
        voicing = self.pitch.voiced_probability
        if self.formants is not None:
            voicing = np.maximum(voicing, self.formants.creak)
        return find_closures(self.recording, self.f0, voicing)

    def background(self) -> tuple[np.ndarray, np.ndarray]:
        """Get the spectrum of the recording's background noise.

        Returns:
            The frequencies in Hz up to 6 kHz, and the noise's power per Hz at each.
        """
        shape = self.full_shape()
        return FREQUENCIES, shape.channel.noise * shape.gain**2 * 2 / spectrum.RATE
