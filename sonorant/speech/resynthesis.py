"""Speech from the tube's source and tract, at its own pitch or another."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from sonorant.inference.part import check_positive
from sonorant.models.tube import spectrum, synthesis
from sonorant.models.tube.background import triangles
from sonorant.models.tube.harmonics import periods
from sonorant.models.tube.model import AcousticTube
from sonorant.models.tube.result import Analysis
from sonorant.models.tube.spectrum import LogSpectrum
from sonorant.models.tube.synthesis import HOP, NOISE_FREQUENCIES, RATE, WINDOW
from sonorant.models.tube.timeline import Signal, take
from sonorant.speech.analysis import analysis_of

_BLOCK = 2**20
_PITCH_SCALES = 0.25, 4


def check_pitch_scale(pitch_scale: float) -> None:
    check_positive("the pitch scale", pitch_scale)
    least, most = _PITCH_SCALES
    if not least <= pitch_scale <= most:
        raise ValueError(f"the pitch scale must be from {least} to {most}, not {pitch_scale:g}")


def _band_smoother() -> Float[np.ndarray, "bins bins"]:
    """Reduces a periodogram to the levels of mel bands, and interpolates between them."""
    bands = triangles(NOISE_FREQUENCIES, 900, 14)
    return (bands / bands.sum(1, keepdims=True)).T @ bands


def _breath_share(
    amplitudes: np.ndarray, noise: np.ndarray, f0: np.ndarray, top: float
) -> np.ndarray:
    """The aperiodic share of voiced frames' power at each frequency."""
    ratios: np.ndarray = NOISE_FREQUENCIES / f0[:, None]
    nearest: np.ndarray = np.rint(ratios).astype(int)
    harmonic: np.ndarray = nearest.clip(1, noise.shape[1]) - 1
    count: np.ndarray = periods(f0)
    breath: np.ndarray = noise * count[:, None] / 3
    total: np.ndarray = np.abs(amplitudes) ** 2 + breath
    shares: np.ndarray = breath / total.clip(1e-20)
    share = shares[np.arange(len(f0))[:, None], harmonic]
    # The model's harmonics already carry much of the breath's power.
    return np.where(top < NOISE_FREQUENCIES, 1, share**2)


def _with_band_levels(ideal: LogSpectrum, f0: np.ndarray, power: np.ndarray) -> LogSpectrum:
    """Scale the harmonics, in a few broad bands, to the `power` that 20 ms of the recording has.

    The fit's windows and its smoothing blur onsets, which carry much of the intelligibility.
    """
    magnitude, bands = np.asarray(ideal.magnitude), triangles(NOISE_FREQUENCIES, 500, 2.5)
    frequencies = f0[:, None] * np.arange(1, magnitude.shape[1] + 1)
    bins = np.rint(frequencies / NOISE_FREQUENCIES[1]).astype(int).clip(0, HOP)
    members = bands.T[bins]
    powers = np.exp(2 * magnitude) / 2
    modelled = np.einsum("fh,fhb->fb", powers, members) + 1e-12
    measured = power @ bands.T / HOP
    logs = np.log((measured + 1e-12) / modelled).clip(-6, 3)
    change = np.einsum("fb,fhb->fh", logs, members) / 2
    return ideal._replace(magnitude=np.float32(magnitude + change))


def resynthesize(
    audio: Any,
    rate: int | None = None,
    *,
    pitch_scale: float = 1.0,
    model: AcousticTube | None = None,
    seed: int = 0,
) -> tuple[np.ndarray, int]:
    """One recording, or its `Analysis`, rebuilt in mono at its own length and rate."""
    check_pitch_scale(pitch_scale)
    analysis = analysis_of(audio, rate, model, pitch_only=False)
    blocks = resynthesized_blocks(analysis, pitch_scale, seed)
    return np.concatenate(list(blocks)), analysis.recording.rate


def resynthesized_blocks(
    analysis: Analysis, pitch_scale: float, seed: int = 0
) -> Iterator[np.ndarray]:
    import soxr

    waveform = _render(analysis, pitch_scale, seed)
    parts = [waveform[start : start + _BLOCK] for start in range(0, len(waveform), _BLOCK)]
    # A frame of silence after the end makes up for rounding in the resampler.
    parts.append(np.zeros(HOP, np.float32))
    stream, left = soxr.ResampleStream(RATE, analysis.recording.rate, 1), analysis.recording.length
    for part in parts:
        block = stream.resample_chunk(part, last=part is parts[-1])[:left]
        left -= len(block)
        yield block


def _render(analysis: Analysis, pitch_scale: float, seed: int = 0) -> Float[np.ndarray, " samples"]:
    """The waveform at `RATE`. Beyond the fit, only band levels come from the recording."""
    shape, voiced, count = analysis.full_shape(), analysis.voiced, len(analysis.f0)
    original = np.zeros((count + 2) * HOP, np.float32)
    mono = analysis.recording.mono(RATE)
    mono -= mono.mean()
    original[HOP : HOP + len(mono)] = mono
    del mono
    gain = max(float(original.max()), -float(original.min()), 1e-30)
    original /= gain
    signal, smoother = Signal(original, RATE), _band_smoother()
    carrier = synthesis.running_carrier(analysis.f0 * pitch_scale, voiced)
    rows = np.cumsum(voiced).clip(1) - 1
    top = shape.channel.band[1]
    lowest, energy = float(carrier.f0.min()), float(WINDOW @ WINDOW)
    harmonics, voice_gain = (
        16 * math.ceil(spectrum.CEILING / lowest / 16),
        shape.polarity * shape.gain,
    )

    def frames_at(i: np.ndarray) -> np.ndarray:
        windowed = signal.windows(i + 1, 2 * HOP) * WINDOW
        magnitudes: np.ndarray = np.abs(np.fft.rfft(windowed))
        periodogram = magnitudes**2 / energy
        power = periodogram @ smoother
        voice: np.ndarray = np.zeros(1)
        if voiced[i].any():
            f0, row = carrier.f0[i] / np.float32(pitch_scale), rows[i]
            share = _breath_share(shape.amplitudes[row], shape.noise[row], f0, top)
            levels = periodogram * (1 - share)
            power *= np.where(voiced[i, None], share, 1)
            ideal = synthesis.parametric(
                shape.mean[row], f0, carrier.f0[i], top * voiced[i], harmonics
            )
            ideal = _with_band_levels(ideal, carrier.f0[i], levels * (gain / shape.gain) ** 2)
            voice = np.asarray(synthesis.harmonic_frames(take(carrier, i), ideal))
        noise = synthesis.noise_frames(i, power, seed)
        return voice_gain * voice + gain * noise

    return synthesis.overlap_add(frames_at, count)
