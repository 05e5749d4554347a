"""A spectrogram with the acoustic tube's pitch and formants, and their 90% bands."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sonorant.data.formats.audio import to_mono
from sonorant.data.labels import Label
from sonorant.data.recording import Recording
from sonorant.models.tube.result import Analysis
from sonorant.plots.saving import save_png

_USUAL_SECONDS, _MOST_SECONDS = 20.0, 120.0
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


def _span(analysis: Analysis, start: float, end: float | None) -> tuple[float, float]:
    check_span(analysis.recording, start, end)
    return start, min(end or start + _USUAL_SECONDS, analysis.recording.duration)


def check_span(recording: Recording, start: float, end: float | None) -> None:
    if not 0 <= start < recording.duration:
        raise ValueError(f"{recording}: has nothing at {start:g} s")
    if end is not None and not start < min(end, recording.duration) <= start + _MOST_SECONDS:
        raise ValueError(
            f"a picture must end after its start, and within {_MOST_SECONDS:g} s of it"
        )


def spectrogram(
    axes: Axes, analysis: Analysis, start: float = 0.0, end: float | None = None
) -> None:
    """From `start`, by default for 20 s: a wide-band spectrogram, under any formants."""
    from scipy.signal import ShortTimeFFT

    rate, span = analysis.recording.rate, _span(analysis, start, end)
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


def pitch_track(
    axes: Axes, analysis: Analysis, start: float = 0.0, end: float | None = None
) -> None:
    """Likewise the pitch, over shading for the probability of voicing, and marks for creak."""
    span = _span(analysis, start, end)
    _band(axes, analysis, "f0", "#0072b2", span)
    shown = (analysis.time >= span[0]) & (analysis.time <= span[1])
    shade = {
        "color": "#000000",
        "alpha": 0.07,
        "linewidth": 0,
        "transform": axes.get_xaxis_transform(),
    }
    axes.fill_between(analysis.time[shown], analysis["voiced_probability"][shown], **shade)  # type: ignore[arg-type]
    if analysis.formants is not None and (creaky := shown & (analysis["creak"] > 0.5)).any():
        times, place = analysis.time[creaky], shade["transform"]
        axes.plot(times, 0 * times + 0.04, "|", color="#d55e00", transform=place, label="creak")
        axes.legend(ncols=2, loc="upper right")
    axes.set(xlim=span, xlabel="time (s)", ylabel="pitch (Hz)")


def _tier(axes: Axes, labels: Sequence[Label], span: tuple[float, float]) -> None:
    for start, end, text in labels:
        if end > span[0] and start < span[1]:
            axes.vlines([start, end], 0, 1, color="#555555", linewidth=0.6)
            middle = (max(start, span[0]) + min(end, span[1])) / 2
            # A label that is wider than its interval stands on end.
            turn = 90 * (len(text) > 130 * (end - start) / (span[1] - span[0]))
            style = {"ha": "center", "va": "center", "clip_on": True, "parse_math": False}
            axes.text(middle, 0.5, text, size=8, rotation=turn, **style)  # type: ignore[arg-type]
    axes.set(xlim=span, ylim=(0, 1), yticks=[])


def write_picture(
    path: Path,
    analysis: Analysis,
    start: float = 0.0,
    end: float | None = None,
    labels: Sequence[Label] = (),
) -> None:
    """The spectrogram, any `labels` under it, and the pitch."""
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    heights = [2, 0.3, 1] if labels else [2, 1]
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    spectrogram(panels[0], analysis, start, end)
    if labels:
        _tier(panels[1], labels, _span(analysis, start, end))
    pitch_track(panels[-1], analysis, start, end)
    save_png(figure, path)
