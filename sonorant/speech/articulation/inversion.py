"""From sound to movement and back, by conditioning one joint density either way."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.data.features import AudioFeatures
from sonorant.data.formats.audio import analysis_rate
from sonorant.data.formats.est import Track
from sonorant.data.formats.writers import write_series
from sonorant.kernels.numerics import INTERVAL_90
from sonorant.models.factor_density import FactorDensity, Filled
from sonorant.runtime.destinations import check_files_free
from sonorant.runtime.store import INVERTER
from sonorant.speech.articulation.context import Context
from sonorant.speech.articulation.corpus import (
    MAX_MINUTES,
    cepstra_of,
    recordings_of,
)
from sonorant.speech.articulation.smoothing import Positions, smooth, with_velocities
from sonorant.speech.articulation.synthesis import render
from sonorant.speech.articulation.tracks import load_matching, resample


class Movement(NamedTuple):
    """The movements recovered from one recording, every 10 ms and in the training data's units.

    Attributes:
        name: The recording's name.
        times: The frames' times in seconds, with shape (frames,).
        mean: The estimated positions, with shape (frames, coordinates).
        sd: Their standard deviations, with the same shape.
        columns: The name of each coordinate.
    """

    name: str
    times: Float[np.ndarray, " frames"]
    mean: Positions
    sd: Positions
    columns: tuple[str, ...]

    @property
    def track(self) -> Track:
        """The estimated positions as a `Track`."""
        return Track(self.times, self.mean, self.columns)

    def truth(self, track: Track) -> Positions:
        """Line up measured movements with these, for `Accuracy.of`.

        Args:
            track: The measured positions of the same coordinates.

        Returns:
            Their values at these times and in this order of columns, with shape (frames,
                coordinates). They are NaN where nothing was measured.
        """
        data = load_matching(track, self.columns, len(self.columns), "the model")
        return resample(Track(track.times, data[0], self.columns), self.times)

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a CSV file of `time`, each coordinate, and each `<coordinate>_sd`.

        Args:
            path: The file.
            overwrite: Whether to replace a file that is there.
        """
        check_files_free([Path(path)], overwrite)
        names = [*self.columns, *(f"{name}_sd" for name in self.columns)]
        values = np.hstack([self.mean, self.sd]).T
        write_series(Path(path), self.times, dict(zip(names, values, strict=True)))


class Accuracy(NamedTuple):
    """How close recovered movements are to measured ones. Printing it gives the means.

    Every array has shape (coordinates,).

    Attributes:
        rms: The root mean square error, in the coordinate's units.
        correlation: The correlation of recovered and measured positions.
        coverage: The share of the measured positions that lie in their 90% intervals.
    """

    rms: Float[np.ndarray, " coordinates"]
    correlation: Float[np.ndarray, " coordinates"]
    coverage: Float[np.ndarray, " coordinates"]

    @classmethod
    def of(cls, found: Sequence[Movement | Filled], truths: Sequence[Positions]) -> "Accuracy":
        """Score recovered movements over all their frames together.

        Args:
            found: The recovered movements.
            truths: For each, the measured positions, as from `Movement.truth`. NaN is left out.

        Returns:
            The accuracy of each coordinate.
        """
        truth = np.ma.masked_invalid(np.concatenate(truths))
        mean = np.ma.masked_array(np.concatenate([one.mean for one in found]), truth.mask)
        errors, sd = abs(mean - truth), np.concatenate([one.sd for one in found])
        moved, seemed = truth - truth.mean(0), mean - mean.mean(0)
        correlation = (moved * seemed).mean(0) / (truth.std(0) * mean.std(0))
        parts = (errors**2).mean(0) ** 0.5, correlation, (errors <= INTERVAL_90 * sd).mean(0)
        return cls(*(part.filled(np.nan) for part in parts))

    def __str__(self) -> str:
        rms, correlation, coverage = (np.ma.masked_invalid(p).mean() + 0.0 for p in self)
        return (
            f"RMS error {rms:.3g}, correlation {correlation:.3f}, "
            f"90% intervals cover {coverage:.1%}"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Inverter:
    """One speaker's map from sound to the movements of the articulators, and back.

    `train_inversion` and `load_inverter` make one.

    Attributes:
        features: How audio becomes cepstra.
        columns: The names of the coordinates.
        context: The principal components of the cepstra around a frame.
        members: Mixtures of factor analysers, whose answers are averaged. Each is a joint density
            of those components, the positions and their velocities.
        widening: The factor on each coordinate's standard deviation that makes its 90% intervals
            cover that share of held-out frames.
        held_out: The accuracy of single members on the recordings that each was not trained on.
    """

    features: AudioFeatures
    columns: tuple[str, ...]
    context: Context
    members: tuple[FactorDensity, ...]
    widening: Float[np.ndarray, " coordinates"]
    held_out: Accuracy

    def __repr__(self) -> str:
        return f"Inverter({len(self.columns)} coordinates; held out: {self.held_out})"

    @property
    def rate(self) -> int:
        """The sampling rate in Hz at which audio is analysed and synthesised."""
        return self.features.rate or 16000

    def invert(self, audio: Any) -> list[Movement]:
        """Recover the movements of the articulators from speech.

        Args:
            audio: A file or a folder, a pair (samples, rate), or a list of either kind.

        Returns:
            The movements of each recording, with their standard deviations.
        """
        return list(self.movements(audio))

    def movements(self, audio: Any) -> Iterator[Movement]:
        """Do as `invert` does, but yield one recording's movements at a time."""
        recordings = recordings_of(audio)
        analysis_rate({recording: recording.rate for recording in recordings}, self.rate)
        for recording in recordings:
            times, cepstra = cepstra_of(recording, self.features)
            mean, sd = follow(self.members, self.context.encode(cepstra))
            yield Movement(recording.name, times, mean, sd * self.widening, self.columns)

    def spectra(self, articulation: Any) -> list[Track]:
        """Predict the sound of movements.

        Args:
            articulation: Files, folders or tracks; or arrays of shape (frames, coordinates) with a
                row every 10 ms.

        Returns:
            For each sequence, a track of the expected log-mel spectrum every 10 ms. Its values have
                shape (frames, bands), and are relative to the energy of loud speech.
        """
        data = load_matching(articulation, self.columns, len(self.columns), "the model")
        clocks = data.times or (None,) * len(data)
        bands, spectra = tuple(f"mel{band}" for band in range(self.features.num_bands)), []
        for name, positions, own in zip(data.names, data, clocks, strict=True):
            count = len(positions) if own is None else int(own[-1] / self.features.hop_seconds) - 1
            if count * self.features.hop_seconds > 60 * MAX_MINUTES:
                raise ValueError(f"{name}: lasts over {MAX_MINUTES} minutes; cut it into parts")
            times = self.features.times(max(count, 1), self.rate)
            if own is not None:
                positions = resample(Track(own, positions, self.columns), times)
            unheard = np.full((len(times), self.context.size), np.nan)
            frames = np.hstack([unheard, with_velocities(positions)])
            sound = _average(self.members, frames).mean[:, : self.context.size]
            spectra.append(Track(times, self.features.log_mel(self.context.decode(sound)), bands))
        return spectra

    def synthesize(
        self, articulation: Any, pitch: Any = None, seed: int = 0
    ) -> list[tuple[np.ndarray, int]]:
        """Turn movements into audio.

        Sensors do not see the larynx, so it is a whisper unless a pitch is given.

        Args:
            articulation: The movements, as for `spectra`.
            pitch: From 40 to 1,000 Hz. It is one number, or one for each frame of `spectra` with
                NaN where unvoiced.
            seed: The seed of the noise.

        Returns:
            A pair (samples, rate) for each sequence.
        """
        return [
            (render(spectra.values, self.features, pitch, seed), self.rate)
            for spectra in self.spectra(articulation)
        ]

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the model to a folder that `load_inverter` opens.

        Args:
            path: The folder.
            overwrite: Whether to replace an earlier model there.
        """
        description = {
            "features": asdict(self.features),
            "columns": self.columns,
            "widening": self.widening.tolist(),
            "held_out": {
                name: np.ma.masked_invalid(values).tolist()
                for name, values in self.held_out._asdict().items()
            },
        }
        stacked = FactorDensity(*map(np.stack, zip(*self.members, strict=True)))
        arrays: dict[str, Any] = self.context._asdict() | stacked._asdict()
        INVERTER.save(Path(path), overwrite, description, arrays)


def load_inverter(path: str | Path) -> Inverter:
    """Open a model that `Inverter.save` or `sonorant train-inversion` wrote.

    Args:
        path: Its folder.

    Returns:
        The model.
    """
    with INVERTER.opening_arrays(Path(path)) as (description, arrays):
        return _assemble(description, arrays)


def _assemble(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Inverter:
    context = Context(*(arrays[name] for name in Context._fields))
    members = zip(*(arrays[name] for name in FactorDensity._fields), strict=True)
    columns, widening = tuple(description["columns"]), np.array(description["widening"], float)
    width = context.size + 2 * len(columns)
    if arrays["centers"].shape[-1] != width or len(widening) != len(columns):
        raise ValueError("its arrays do not fit its columns")
    return Inverter(
        AudioFeatures.saved(description["features"]),
        columns,
        context,
        tuple(FactorDensity(*parts) for parts in members),
        widening,
        Accuracy(**{name: np.array(v, float) for name, v in description["held_out"].items()}),
    )


def follow(members: Sequence[FactorDensity], sound: Float[np.ndarray, "frames size"]) -> Filled:
    """The path that the members hear in a recording, with deviations that are not yet widened."""
    size = sound.shape[1]
    unseen = np.full((len(sound), members[0].centers.shape[1] - size), np.nan)
    mean, sd = _average(members, np.hstack([sound, unseen]))
    return smooth(Filled(mean[:, size:], sd[:, size:]))


def _average(members: Sequence[FactorDensity], frames: np.ndarray) -> Filled:
    """The members' mean answer and mean variance.

    Their disagreement is left out: averaging removes it, and the widening was set without it.
    """
    mean, variance = np.zeros((2, *frames.shape))
    for member in members:
        filled = member.fill(frames)
        mean += filled.mean
        variance += filled.sd**2
    return Filled(mean / len(members), np.sqrt(variance / len(members)))
