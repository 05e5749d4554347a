"""Melodies: a pitch at each time, and the files that hold them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from sonorant.data.formats.tables.columns import column_key
from sonorant.data.formats.writers import write_csv
from sonorant.data.recording import Recording
from sonorant.runtime.destinations import check_files_free
from sonorant.runtime.inputs import note_input
from sonorant.runtime.notices import notify

STATES = ("accompaniment", "unvoiced", "voiced")
ACCOMPANIMENT, UNVOICED, VOICED = range(3)
LOWEST_PITCH, HIGHEST_PITCH = 30, 2500
MAX_BYTES = 2**26
_KIND = "a melody"
_PV_STEP, _MAX_STEP = 0.02, 0.25
_HERTZ_NAMES = ("f0", "f0_(hz)", "f0_hz", "frequency", "frequency_(hz)", "freq", "pitch", "hz")


def hertz(note: Any) -> Any:
    """The frequency of a MIDI number."""
    return 440 * 2 ** ((note - 69) / 12)


def midi(frequency: Any) -> Any:
    return 69 + 12 * np.log2(frequency / 440)


@dataclass(frozen=True, eq=False)
class Melody:
    """The pitch of a singing voice over time. Every array has shape (frames,).

    Attributes:
        time: Rising times in seconds.
        f0: The pitch, from 30 to 2,500 Hz, or NaN where there is none. Zero and below become NaN.
        unvoiced: Where the voice makes a sound without a pitch, such as a consonant, if known.
        voiced_probability: The probability that a pitch is sung, if a tracker gave one.

    Example:
        ```python
        import numpy as np
        from sonorant.speech.separation import Melody

        melody = Melody(time=np.array([0.0, 0.1, 0.2]), f0=np.array([220.0, 230.0, 0.0]))
        print(melody.voiced, melody.at(np.array([0.05])).f0)
        ```
    """

    time: Float[np.ndarray, " frames"]
    f0: Float[np.ndarray, " frames"]
    unvoiced: Bool[np.ndarray, " frames"] | None = None
    voiced_probability: Float[np.ndarray, " frames"] | None = None

    def __post_init__(self) -> None:
        time, f0 = np.asarray(self.time, float), np.asarray(self.f0, float)
        given = [part for part in (f0, self.unvoiced, self.voiced_probability) if part is not None]
        if time.ndim != 1 or not len(time) or any(np.shape(part) != time.shape for part in given):
            raise ValueError("a melody needs one pitch for each of one or more times")
        if not np.isfinite(time).all():
            raise ValueError("one of the melody's times is missing")
        if len(back := np.flatnonzero(np.diff(time) <= 0)):
            earlier, later = time[back[0] :][:2]
            raise ValueError(f"the melody's times must rise, but {later:g} follows {earlier:g}")
        f0 = np.where(f0 > 0, f0, np.nan)
        if len(odd := np.flatnonzero((f0 < LOWEST_PITCH) | (f0 > HIGHEST_PITCH))):
            raise ValueError(
                f"the pitch at {time[odd[0]]:g} s is {f0[odd[0]]:g}, "
                f"but must be from {LOWEST_PITCH} to {HIGHEST_PITCH} Hz"
            )
        object.__setattr__(self, "time", time)
        object.__setattr__(self, "f0", f0)

    @property
    def voiced(self) -> Bool[np.ndarray, " frames"]:
        """Which frames have a pitch."""
        return np.isfinite(self.f0)

    @property
    def states(self) -> Int[np.ndarray, " frames"]:
        """Each frame's kind: 0 for accompaniment alone, 1 for unvoiced voice and 2 for a pitch."""
        unvoiced = False if self.unvoiced is None else self.unvoiced
        return np.where(self.voiced, VOICED, np.where(unvoiced, UNVOICED, ACCOMPANIMENT))

    def at(self, time: Float[np.ndarray, " frames"]) -> "Melody":
        """Resample the melody.

        Pitch glides between rows that are within two semitones, and otherwise takes the nearest.
        There is no voice further from a row than the usual step between rows.

        Args:
            time: Rising times in seconds, with shape (frames,).

        Returns:
            The melody at those times.
        """
        step = np.median(np.diff(self.time)) if len(self.time) > 1 else _PV_STEP
        place = np.interp(time, self.time, np.arange(len(self.time)))
        nearest, before, after = (way(place).astype(int) for way in (np.round, np.floor, np.ceil))
        covered = abs(time - self.time[nearest]) < 0.99 * step
        ratio = self.f0[after] / self.f0[before]
        # A leap is not a glide.
        gliding = abs(np.log2(ratio)) < 2 / 12
        f0 = np.where(gliding, self.f0[before] * ratio ** (place - before), self.f0[nearest])
        unvoiced, probability = (
            None if part is None else np.asarray(part)[nearest] * covered
            for part in (self.unvoiced, self.voiced_probability)
        )
        return Melody(time, np.where(covered, f0, np.nan), unvoiced, probability)


def read_melody(path: str | Path) -> Melody:
    """Read a melody from a file.

    Args:
        path: A table of `time` and either `f0` in Hz or `midi` in note numbers, with an optional
            `state`; two bare columns of seconds and Hz; or MIR-1K's `.pv` file. A pitch that is
            empty, zero or negative means that none is sung.

    Returns:
        The melody, at the file's own times.

    Example:
        ```py
        from sonorant.speech.separation import read_melody, separate

        parts = separate("song.wav", melody=read_melody("corrected.csv"))
        ```
    """
    from sonorant.data.formats.tables.delimited import read_table

    path = Path(path)
    table = read_table(path, series=True, most_bytes=MAX_BYTES).without_blank_rows()
    note_input(path, _KIND)
    columns, unvoiced = {column_key(name): name for name in table.cells}, None
    if table.has_header:
        clock = table.find_clock()
        pitches = (columns[name] for name in (*_HERTZ_NAMES, "midi") if name in columns)
        pitch_name = next(pitches, None) or table.find("f0")
        table = replace(table, cells=table.cells[~table.rows_without_values()])
        time, f0 = table.seconds(clock), table.numbers([pitch_name])[:, 0]
        f0 = _from_midi(f0) if column_key(pitch_name) == "midi" else f0
        if "state" in columns:
            unvoiced = (table.cells[columns["state"]].str.lower() == STATES[UNVOICED]).to_numpy()
    elif len(columns) == 2:
        time, f0 = table.numbers(list(table.cells)).T
    elif len(columns) == 1 and path.suffix.lower() == ".pv":
        f0 = _from_midi(table.numbers(list(table.cells))[:, 0])
        time = _PV_STEP * (1 + np.arange(len(f0)))
    else:
        raise ValueError(f"{path}: needs the columns time and f0, in seconds and Hz")
    try:
        return Melody(time, f0, unvoiced)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def check_timing(melody: Melody, recording: Recording, name: object) -> Melody:
    """The melody, unless its times are plainly not those of the recording."""
    first, last, duration = melody.time[0], melody.time[-1], recording.duration
    timing = f"{name}: runs from {first:g} to {last:g} s, but {recording} lasts {duration:.2f} s"
    if first > duration or last < 0 or np.median(np.diff(melody.time, append=last)) > _MAX_STEP:
        raise ValueError(f"{timing}; it needs a row every {_MAX_STEP} s or less, in seconds")
    if last > duration + 1 or last < duration / 2 - 1:
        notify(f"{timing}.")
    if melody.voiced.any() and np.nanmax(melody.f0) < 90:
        notify(f"{name}: stays below 90 Hz. If it holds MIDI numbers, name their column midi.")
    return melody


def _from_midi(notes: np.ndarray) -> np.ndarray:
    return np.where(notes > 0, hertz(notes.clip(0, 1000)), np.nan)


def write_melody(path: str | Path, melody: Melody, *, overwrite: bool = False) -> None:
    """Write a melody as a CSV file of `time`, `f0`, `voiced_probability` and `state`.

    Args:
        path: The file, which `read_melody` can read.
        melody: The melody.
        overwrite: Whether to replace a file that is there.
    """
    check_files_free([Path(path)], overwrite, _KIND)
    probability = melody.voiced if melody.voiced_probability is None else melody.voiced_probability
    rows = (
        [f"{time:.4f}", f"{f0:.2f}" if state == VOICED else "", f"{chance:.3f}", STATES[state]]
        for time, f0, chance, state in zip(
            melody.time, melody.f0, probability.astype(float), melody.states, strict=True
        )
    )
    write_csv(Path(path), ["time", "f0", "voiced_probability", "state"], rows, _KIND)
