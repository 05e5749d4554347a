"""Speech from the tube's source and tract, at its own pitch or another."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sonorant.inference.parts import check_positive
from sonorant.models.tube import spectrum, synthesis
from sonorant.models.tube.background import triangles
from sonorant.models.tube.harmonics import periods
from sonorant.models.tube.model import AcousticTube
from sonorant.models.tube.result import Analysis
from sonorant.models.tube.spectrum import LogSpectrum
from sonorant.models.tube.synthesis import HOP, NOISE_FREQUENCIES, RATE, WINDOW
from sonorant.models.tube.tape import Signal, take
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
    nearest = np.rint(NOISE_FREQUENCIES / f0[:, None]).astype(int)
    harmonic = nearest.clip(1, noise.shape[1]) - 1
    breath = noise * np.asarray(periods(f0))[:, None] / 3  # type: ignore[arg-type]
    total = np.abs(amplitudes) ** 2 + breath
    share = np.take_along_axis(breath / total.clip(1e-20), harmonic, 1)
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
    modelled = np.einsum("fh,fhb->fb", np.exp(2 * magnitude) / 2, members)
    ratios = (power @ bands.T / HOP + 1e-12) / (modelled + 1e-12)
    change = np.einsum("fb,fhb->fh", np.log(ratios).clip(-6, 3) / 2, members)
    return ideal._replace(magnitude=jnp.asarray(magnitude + change, jnp.float32))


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
    np.subtract(mono, mono.mean(), out=original[HOP:][: len(mono)])
    del mono
    gain = max(float(original.max()), -float(original.min()), 1e-30)
    original /= gain
    signal, smoother = Signal(original, RATE), _band_smoother()
    carrier = synthesis.running_carrier(analysis.f0 * pitch_scale, voiced)
    rows, top = (np.cumsum(voiced) - 1).clip(0), shape.channel.band[1]
    harmonics = 16 * int(np.ceil(spectrum.CEILING / carrier.f0.min() / 16))

    def frames_at(i: np.ndarray) -> np.ndarray:
        periodogram = abs(np.fft.rfft(signal.windows(i + 1, 2 * HOP) * WINDOW)) ** 2
        power, voice = periodogram @ smoother / (WINDOW @ WINDOW), np.zeros(())
        if voiced[i].any():
            f0, row = carrier.f0[i] / np.float32(pitch_scale), rows[i]
            share = _breath_share(shape.amplitudes[row], shape.noise[row], f0, top)
            levels = periodogram * (1 - share) / (WINDOW @ WINDOW)
            power *= np.where(voiced[i, None], share, 1)
            ideal = synthesis.parametric(
                shape.mean[row], f0, carrier.f0[i], top * voiced[i], harmonics
            )
            ideal = _with_band_levels(ideal, carrier.f0[i], levels * (gain / shape.gain) ** 2)
            voice = np.asarray(synthesis.harmonic_frames(take(carrier, i), ideal))
        noise = synthesis.noise_frames(i, power, seed)
        return shape.polarity * shape.gain * voice + gain * noise

    return synthesis.overlap_add(frames_at, count)
