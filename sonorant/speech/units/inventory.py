"""What each discovered unit is like: its sound, length, speakers and neighbours."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.data.batch import runs
from sonorant.data.dataset import Dataset
from sonorant.data.formats.audio import AUDIO_SUFFIXES, read_audio, to_mono
from sonorant.inference import Fit

_MOST_FRAMES = 60_000
_CLIPS, _CANDIDATES = 5, 40
_LONGEST_CLIP_SECONDS, _FADE_SECONDS = 0.4, 0.005

type Signal = Float[np.ndarray, " samples"]


class Unit(NamedTuple):
    """What one discovered unit is like. Its dicts list the largest share first.

    Attributes:
        number: Its number, as in `fit.states`.
        share: Its share of all the frames.
        visits: How many times it is entered.
        duration: The median visit in seconds, or in frames if the data has no clock.
        speakers: The share of its frames that each group has.
        before: The share of its visits that follow each other unit.
        after: The share of its visits that lead to each other unit.
        features: Its mean frame, with shape (features,).
        spectrum: Its mean level in each mel band, in decibels against the recording's level. It is
            None if the recordings cannot be found.
        clips: The samples of up to five typical visits, from different speakers if possible, at the
            features' sampling rate. They need the recordings too.
    """

    number: int
    share: float
    visits: int
    duration: float
    speakers: dict[str, float]
    before: dict[int, float]
    after: dict[int, float]
    features: Float[np.ndarray, " features"]
    spectrum: Float[np.ndarray, " bands"] | None = None
    clips: tuple[Signal, ...] = ()


class _Visit(NamedTuple):
    """`before` and `after` are -1 at the ends of a sequence."""

    unit: int
    sequence: int
    frames: slice
    before: int
    after: int

    @property
    def length(self) -> int:
        return self.frames.stop - self.frames.start


def inventory(fit: Fit, recordings: str | Path | None = None) -> list[Unit]:
    """Describe the units that a fit has found: their sound, length, speakers and neighbours.

    It looks at about 60,000 frames of the fit's data at most, in whole sequences.

    Args:
        fit: A fit of a model with discrete states, such as a `PhoneLoop`.
        recordings: The folder of audio that was fitted, if it has moved.

    Returns:
        The units in use, commonest first.

    Example:
        ```py
        import sonorant
        from sonorant.models import PhoneLoop
        from sonorant.speech.units import inventory

        fit = sonorant.fit(PhoneLoop(), sonorant.load("recordings/", groups="folder"))
        for unit in inventory(fit):
            print(unit.number, unit.share, unit.duration)
        ```
    """
    order = np.random.default_rng(0).permutation(len(fit.data))
    count = np.searchsorted(fit.data.lengths[order].cumsum(), _MOST_FRAMES) + 1
    data = fit.data[np.sort(order[:count])]
    by_unit: dict[int, list[_Visit]] = {}
    for sequence, states in enumerate(fit.states(data)):
        begins, ends = runs(states)
        units = [-1, *states[begins].tolist(), -1]
        for place, frames in enumerate(map(slice, begins, ends), 1):
            visit = _Visit(units[place], sequence, frames, units[place - 1], units[place + 1])
            by_unit.setdefault(visit.unit, []).append(visit)
    found = sorted((_described(data, own) for own in by_unit.values()), key=lambda u: -u.share)
    files = _files(data, Path(recordings) if recordings else data.folder)
    if recordings and not files:
        raise ValueError(f"{recordings}: has none of the fit's recordings, such as {data.names[0]}")
    return _with_sounds(found, by_unit, data, files) if files else found


def _shares[T](items: list[T], weights: list[int]) -> dict[T, float]:
    totals: dict[T, float] = {}
    for item, weight in zip(items, weights, strict=True):
        totals[item] = totals.get(item, 0) + weight
    whole = sum(weights)
    return {item: totals[item] / whole for item in sorted(totals, key=lambda own: -totals[own])}


def _described(data: Dataset, visits: list[_Visit]) -> Unit:
    lengths, groups = [int(own.length) for own in visits], data.groups or data.names
    before = [visit.before for visit in visits if visit.before >= 0]
    after = [visit.after for visit in visits if visit.after >= 0]
    frames = np.concatenate([data[own.sequence][own.frames] for own in visits])
    return Unit(
        visits[0].unit,
        sum(lengths) / data.num_frames,
        len(visits),
        float(np.median(lengths)) * (data.period or 1),
        _shares([groups[own.sequence] for own in visits], lengths),
        _shares(before, [1] * len(before)),
        _shares(after, [1] * len(after)),
        np.ma.masked_invalid(frames).mean(0).filled(0),
    )


def _files(data: Dataset, folder: Path | None) -> dict[int, Path]:
    """The recording of each sequence that can still be found."""
    if not folder or not data.settings.audio:
        return {}
    by_name: dict[Path, Path] = {}
    for parent in {(folder / name).parent for name in data.names}:
        for file in parent.glob("*"):
            if file.suffix.lower() in AUDIO_SUFFIXES:
                by_name |= {file: file, file.with_suffix(""): file}
    places = (by_name.get(folder / name) for name in data.names)
    return {sequence: file for sequence, file in enumerate(places) if file}


def _typical(unit: Unit, visits: list[_Visit], data: Dataset) -> list[_Visit]:
    """Those nearest the unit's mean, with one from each speaker before a second from any."""

    def distance(visit: _Visit) -> float:
        return float(((data[visit.sequence][visit.frames].mean(0) - unit.features) ** 2).sum())

    nearest, groups = sorted(visits, key=distance)[:_CANDIDATES], data.group_index
    speakers = [groups[own.sequence] for own in nearest]
    turns = [speakers[:place].count(speaker) for place, speaker in enumerate(speakers)]
    return [nearest[place] for place in np.argsort(turns, kind="stable")[:_CLIPS]]


def _with_sounds(
    units: list[Unit], by_unit: dict[int, list[_Visit]], data: Dataset, files: dict[int, Path]
) -> list[Unit]:
    audio = data.settings.audio
    assert audio and audio.rate
    heard = {n: [v for v in visits if v.sequence in files] for n, visits in by_unit.items()}
    chosen = [visit for unit in units for visit in _typical(unit, heard[unit.number], data)]
    spectra: dict[int, list[np.ndarray]] = {number: [] for number in by_unit}
    clips: dict[int, list[Signal]] = {number: [] for number in by_unit}
    for sequence in sorted({visit.sequence for visit in chosen}):
        signal = to_mono(read_audio(files[sequence], audio.rate)[0])
        frames = audio.of_recording(signal, audio.rate)[0]
        if len(frames) != data.lengths[sequence]:
            raise ValueError(f"{files[sequence]}: is no longer the recording that was fitted")
        levels = 10 / np.log(10) * audio.log_powers(frames)[:, 1:]
        edges = audio.times(len(frames) + 1, audio.rate) - audio.hop_seconds / 2
        for visit in (v for own in heard.values() for v in own if v.sequence == sequence):
            spectra[visit.unit].append(levels[visit.frames])
        for visit in (own for own in chosen if own.sequence == sequence):
            span = edges[[visit.frames.start, visit.frames.stop]]
            clips[visit.unit].append(
                _clip(signal / abs(signal).max(initial=1e-9), span, audio.rate)
            )
    return [
        unit._replace(spectrum=np.concatenate(own).mean(0), clips=tuple(clips[unit.number]))
        if (own := spectra[unit.number])
        else unit
        for unit in units
    ]


def _clip(signal: Signal, span: np.ndarray, rate: int) -> Signal:
    start, end = (span * rate).round().astype(int)
    clip = signal[start:end][: round(_LONGEST_CLIP_SECONDS * rate)]
    inward = np.minimum(np.arange(len(clip)), np.arange(len(clip))[::-1])
    return clip * np.minimum(inward / (_FADE_SECONDS * rate), 1)
