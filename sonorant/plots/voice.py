"""A spectrogram with the acoustic tube's pitch and formants, and their 90% bands."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sonorant.data.formats.audio import to_mono
from sonorant.models.tube.result import Analysis
from sonorant.plots.saving import save_png

_MOST_SECONDS = 20.0
_FORMANT_COLOURS = {"f1": "#d55e00", "f2": "#009e73", "f3": "#cc79a7"}


def _band(
    axes: Axes, analysis: Analysis, name: str, colour: str, span: tuple[float, float]
) -> None:
    shown = (analysis.time >= span[0]) & (analysis.time <= span[1])
    time, middle, low, high = (
        analysis[c][shown] for c in ("time", name, f"{name}_low", f"{name}_high")
    )
    axes.fill_between(time, low, high, color=colour, alpha=0.35, linewidth=0)
    axes.plot(time, middle, color=colour, linewidth=1.2, label=name.upper())


def _span(analysis: Analysis, start: float) -> tuple[float, float]:
    if not 0 <= start < analysis.recording.duration:
        raise ValueError(f"{analysis.recording}: has nothing at {start} s")
    return start, min(start + _MOST_SECONDS, analysis.recording.duration)


def spectrogram(axes: Axes, analysis: Analysis, start: float = 0.0) -> None:
    """Up to 20 s from `start`: a wide-band spectrogram, under the formants if there are any."""
    from scipy.signal import ShortTimeFFT

    rate, span = analysis.recording.rate, _span(analysis, start)
    size, first = round(0.008 * rate), int(span[0] * rate)
    samples = to_mono(analysis.recording.read(first, max(int(span[1] * rate), first + size)))
    transform = ShortTimeFFT(np.hanning(size), size // 4, rate, mfft=4 * size)
    emphasis = 1 + (transform.f[:, None] / 300) ** 2
    power = transform.spectrogram(samples - samples.mean(dtype=float)) * emphasis
    image = 10 * np.log10(power / (power.max() + 1e-300) + 1e-12)
    left, right, bottom, top = transform.extent(len(samples), center_bins=True)
    extent = start + left, start + right, bottom, top
    axes.imshow(image, "Greys", origin="lower", aspect="auto", extent=extent, vmin=-55, vmax=5)
    if analysis.shape is not None:
        for name, colour in _FORMANT_COLOURS.items():
            _band(axes, analysis, name, colour, span)
        axes.legend(ncols=3, loc="upper right")
    axes.set(xlim=span, ylim=(0, min(5000, rate / 2)), ylabel="frequency (Hz)")
    axes.set_title(analysis.recording.name, parse_math=False)


def pitch_track(axes: Axes, analysis: Analysis, start: float = 0.0) -> None:
    """Up to 20 s from `start`: the pitch, over shading for the probability of voicing."""
    span = _span(analysis, start)
    _band(axes, analysis, "f0", "#0072b2", span)
    shown = (analysis.time >= span[0]) & (analysis.time <= span[1])
    shade = {
        "color": "#000000",
        "alpha": 0.07,
        "linewidth": 0,
        "transform": axes.get_xaxis_transform(),
    }
    axes.fill_between(analysis.time[shown], analysis["voiced_probability"][shown], **shade)  # type: ignore[arg-type]
    axes.set(xlim=span, xlabel="time (s)", ylabel="pitch (Hz)")


def write_picture(path: Path, analysis: Analysis) -> None:
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    spectrogram(above, analysis)
    pitch_track(below, analysis)
    save_png(figure, path)
