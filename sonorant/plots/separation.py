"""Spectrograms of a song, its voice under the melody, and its accompaniment."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sonorant.data.recording import as_recording
from sonorant.data.spectra import ShortTime, mean_power
from sonorant.plots.saving import save_png
from sonorant.speech.separation.files import Written
from sonorant.speech.separation.melodies import UNVOICED
from sonorant.speech.separation.separator import Separation

_MOST_SECONDS, _HOP_SECONDS = 30.0, 0.02
_LOWEST, _HIGHEST = 60, 8000
_TICKS = [110, 220, 440, 880, 1760, 3520]


def separated_song(axes: Sequence[Axes], result: Separation | Written, start: float = 0.0) -> None:
    """Up to 30 s from `start`, on three axes that share one scale of decibels."""
    rate = result.rate if isinstance(result, Separation) else None
    parts = [ShortTime(as_recording(part, rate), _HOP_SECONDS) for part in result[:2]]
    times, frequencies = parts[0].times, parts[0].frequencies
    frames = np.flatnonzero((times >= start) & (times < start + _MOST_SECONDS))
    if not len(frames):
        raise ValueError(f"the song has nothing at {start} s")
    bins = (frequencies > _LOWEST / 2) & (frequencies <= _HIGHEST)
    voice, backing = (part.spectra(int(frames[0]), len(frames))[..., bins] for part in parts)
    powers = [mean_power(spectra) for spectra in (voice + backing, voice, backing)]
    for panel, power, title in zip(axes, powers, ("song", "voice", "accompaniment"), strict=True):
        image = 10 * np.log10(power.T / (powers[0].max() + 1e-300) + 1e-12)
        panel.pcolormesh(
            times[frames], frequencies[bins], image, cmap="Greys", vmin=-55, vmax=0, rasterized=True
        )
        panel.set(yscale="log", ylim=(_LOWEST, frequencies[bins][-1]), ylabel="Hz", title=title)
        panel.set_yticks(_TICKS, map(str, _TICKS))
        panel.minorticks_off()
    melody = result.melody.at(times[frames])
    axes[1].plot(melody.time, melody.f0, color="#d55e00", linewidth=1.2, label="melody")
    consonants = np.where(melody.states == UNVOICED, 1.1 * _LOWEST, np.nan)
    axes[1].plot(melody.time, consonants, color="#0072b2", linewidth=4, label="unvoiced")
    axes[1].legend(ncols=2, loc="upper right")
    axes[2].set_xlabel("time (s)")


def write_picture(path: Path, result: Separation | Written) -> None:
    figure = Figure(figsize=(12, 8), layout="constrained")
    separated_song(figure.subplots(3, sharex=True), result)
    save_png(figure, path)
