"""Speech from the tube's source and tract, as it was or with another pitch, pace or formants."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from sonorant.models.tube import spectrum, synthesis
from sonorant.models.tube.background import triangles
from sonorant.models.tube.harmonics import periods
from sonorant.models.tube.model import AcousticTube
from sonorant.models.tube.result import Analysis
from sonorant.models.tube.spectrum import FORMANTS, LogSpectrum
from sonorant.models.tube.synthesis import HOP, NOISE_FREQUENCIES, RATE, WINDOW
from sonorant.models.tube.timeline import Signal, take
from sonorant.speech.analysis import analysis_of
from sonorant.speech.edits import Edits

_BLOCK = 2**20
# Bands for the noise's spectrum, and broader ones that set the harmonics' level.
_NOISE_BANDS = triangles(NOISE_FREQUENCIES, 900, 30)
_LEVEL_BANDS = triangles(NOISE_FREQUENCIES, 500, 2.5)
_SMOOTHER = (_NOISE_BANDS / _NOISE_BANDS.sum(1, keepdims=True)).T @ _NOISE_BANDS


def resynthesize(
    audio: Any,
    rate: int | None = None,
    *,
    contour: Any = None,
    pitch_scale: float = 1.0,
    duration_scale: float = 1.0,
    formant_scale: float | Sequence[float] = 1.0,
    model: AcousticTube | None = None,
    seed: int = 0,
) -> tuple[np.ndarray, int]:
    """Rebuild one recording from its source and tract, with another pitch, pace or formants.

    Use it to make stimuli. Edits change neither voicing nor a voiced frame's loudness. The result
    is mono, and holds nothing above 8 kHz.

    Args:
        audio: A file, a pair (samples, rate), an array of samples, or a recording's `Analysis`.
        rate: The sampling rate in Hz of a bare array.
        contour: New tracks, at the original's times. It is a Praat PitchTier, or a table of `time`
            in seconds and any of `f0` to `f3` in Hz, as a file, a DataFrame or a dict. The scales
            apply after it.
        pitch_scale: The factor on the pitch, from 0.25 to 4.
        duration_scale: The factor on the duration, from 0.25 to 4.
        formant_scale: The factor on all the formants, from 0.5 to 2; or two to four factors, for
            F1, F2 and so on.
        model: An `AcousticTube`, to set the range of pitch.
        seed: The seed of the noise.

    Returns:
        The samples, with shape (samples,), and their rate, which is the recording's.

    Example:
        ```py
        import soundfile
        from sonorant.speech import analyze, resynthesize

        (word,) = analyze("word.wav")
        rise = {"time": [0.0, 0.5], "f0": [110, 200]}
        soundfile.write("question.wav", *resynthesize(word, contour=rise))
        soundfile.write("fronted.wav", *resynthesize(word, formant_scale=[1, 1.2]))
        ```
    """
    edits = Edits.of(contour, pitch_scale, duration_scale, formant_scale)
    analysis = analysis_of(audio, rate, model, pitch_only=False)
    blocks = list(resynthesized_blocks(analysis, edits, seed))
    return np.concatenate(blocks), analysis.recording.rate


def resynthesized_blocks(analysis: Analysis, edits: Edits, seed: int = 0) -> Iterator[np.ndarray]:
    import soxr

    edits.check_timing(analysis.recording)
    waveform = _render(analysis, edits, seed)
    parts = [waveform[start : start + _BLOCK] for start in range(0, len(waveform), _BLOCK)]
    # A frame of silence after the end makes up for rounding in the resampler.
    parts.append(np.zeros(HOP, np.float32))
    stream = soxr.ResampleStream(RATE, analysis.recording.rate, 1)
    left = max(1, round(analysis.recording.length * edits.duration_scale))
    for part in parts:
        block = stream.resample_chunk(part, last=part is parts[-1])[:left]
        left -= len(block)
        yield block


def _breath_share(analysis: Analysis, rows: np.ndarray, f0: np.ndarray) -> np.ndarray:
    """The aperiodic share of voiced frames' power at each frequency."""
    shape = analysis.full_shape()
    ratios: np.ndarray = NOISE_FREQUENCIES / f0[:, None]
    nearest: np.ndarray = np.rint(ratios).astype(int)
    harmonic: np.ndarray = nearest.clip(1, shape.noise.shape[1]) - 1
    count: np.ndarray = periods(f0)
    breath: np.ndarray = shape.noise[rows] * count[:, None] / 3
    total: np.ndarray = np.abs(shape.amplitudes[rows]) ** 2 + breath
    shares: np.ndarray = breath / total.clip(1e-20)
    share = shares[np.arange(len(f0))[:, None], harmonic]
    # The measured harmonics already carry much of the breath's power.
    return np.where(shape.channel.band[1] < NOISE_FREQUENCIES, 1, share**2)


def _at_band_levels(powers: np.ndarray, frequencies: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Scale the harmonics, in a few broad bands, to the periodogram of 20 ms of the recording.

    The harmonics' longer windows blur onsets, which carry much of the intelligibility.
    """
    members = _LEVEL_BANDS.T[np.rint(frequencies / NOISE_FREQUENCIES[1]).astype(int).clip(0, HOP)]
    have = np.einsum("fh,fhb->fb", powers, members) + 1e-12
    logs = np.log((wanted @ _LEVEL_BANDS.T / HOP + 1e-12) / have).clip(-6, 3)
    return powers * np.exp(np.einsum("fb,fhb->fh", logs, members))


def _each(at: np.ndarray, places: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`np.interp` for each frame."""
    return np.array([np.interp(*row) for row in zip(at, places, values, strict=True)])


def _formants(analysis: Analysis) -> Float[np.ndarray, "frames formants"]:
    """All of the tube's, in every frame. A neutral tract's stand in for any that are absent."""
    formants = np.tile(np.exp(spectrum.PRIOR_MEAN[FORMANTS]), (len(analysis.f0), 1))
    found = analysis.full_formants().frequency
    np.copyto(formants[:, : found.shape[1]], found, where=np.isfinite(found))
    formants[analysis.voiced] = np.exp(analysis.full_shape().mean[:, FORMANTS])
    return formants


def _origins(frequencies: np.ndarray, formants: np.ndarray, ratios: np.ndarray) -> np.ndarray:
    """Where each frequency lay before the formants moved. It keeps its place between them."""
    old, new = (np.pad(np.sort(own), ((0, 0), (1, 0))) for own in (formants, formants * ratios))
    return _each(frequencies, np.c_[new, 4 * new[:, -1]], np.c_[old, 4 * old[:, -1]])


def _harmonics(
    analysis: Analysis, rows: np.ndarray, f0: np.ndarray, levels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The recording's own harmonics: frequencies, total power, and log ratio to the model's."""
    shape = analysis.full_shape()
    count, top = shape.noise.shape[1], np.full_like(f0, shape.channel.band[1])
    frequencies = f0[:, None] * np.arange(1, count + 1, dtype=np.float32)
    inside = frequencies <= top[:, None]
    measured = (abs(shape.amplitudes[rows]) ** 2 + shape.noise[rows] / 2) / 2
    powers = _at_band_levels(inside * measured, frequencies, levels)
    ideal = np.asarray(synthesis.parametric(shape.mean[rows], f0, f0, top, count).magnitude)
    ripple = np.log(2 * powers + 1e-20) / 2 - np.where(inside, ideal, 0)
    last = np.minimum(np.arange(count), inside.sum(1, keepdims=True) - 1)
    return frequencies, powers.sum(1), np.take_along_axis(ripple, last, 1)


def _render(analysis: Analysis, edits: Edits, seed: int) -> Float[np.ndarray, " samples"]:
    """The waveform at `RATE`: the edited model, times the recording's ripple around the model."""
    shape, count = analysis.full_shape(), len(analysis.f0)
    original = np.zeros((count + 2) * HOP, np.float32)
    mono = analysis.recording.mono(RATE)
    mono -= mono.mean()
    original[HOP : HOP + len(mono)] = mono
    del mono
    gain = max(float(original.max()), -float(original.min()), 1e-30)
    original /= gain
    signal, energy = Signal(original, RATE), float(WINDOW @ WINDOW)

    # Each frame of the result takes the recording's nearest one.
    places = np.arange(math.ceil(count * edits.duration_scale)) / edits.duration_scale
    sources = np.rint(places).astype(int).clip(0, count - 1)
    voiced = analysis.voiced[sources]
    # The shape has rows only for voiced frames, so any other takes the last one before it.
    rows = (np.cumsum(analysis.voiced).clip(1) - 1)[sources]
    new_f0 = np.interp(places, np.arange(count), edits.pitch(analysis))
    carrier, ratios = synthesis.running_carrier(new_f0, voiced), edits.formant_ratios(analysis)
    harmonics = 16 * math.ceil(spectrum.CEILING / float(carrier.f0.min()) / 16)
    formants, old_f0 = _formants(analysis), analysis.f0[analysis.voiced]

    def voice_at(i: np.ndarray, f0: np.ndarray, levels: np.ndarray) -> np.ndarray:
        frequencies, total, ripple = _harmonics(analysis, rows[i], f0, levels)
        values, top = shape.mean[rows[i]], np.full_like(f0, shape.channel.band[1])
        values[:, FORMANTS] += np.log(ratios[sources[i]])
        magnitude, phase = synthesis.parametric(values, f0, carrier.f0[i], top, harmonics)
        new = carrier.f0[i, None] * np.arange(1, harmonics + 1)
        origins = _origins(new, formants[sources[i]], ratios[sources[i]])
        powers = np.exp(2 * (np.asarray(magnitude) + _each(origins, frequencies, ripple)))
        # Whatever has moved, the frame stays as loud as it was.
        powers *= (voiced[i] * 2 * total / (powers.sum(1) + 1e-30))[:, None]
        amplitudes: Any = np.float32(np.log(powers + 1e-30) / 2), phase
        return np.asarray(synthesis.harmonic_frames(take(carrier, i), LogSpectrum(*amplitudes)))

    def frames_at(i: np.ndarray) -> np.ndarray:
        windowed = signal.windows(sources[i] + 1, 2 * HOP) * WINDOW
        magnitudes: np.ndarray = np.abs(np.fft.rfft(windowed))
        periodogram = magnitudes**2 / energy
        power = periodogram @ _SMOOTHER
        voice: np.ndarray = np.zeros(1)
        if voiced[i].any():
            f0 = old_f0[rows[i]]
            share = _breath_share(analysis, rows[i], f0)
            power *= np.where(voiced[i, None], share, 1)
            voice = voice_at(i, f0, periodogram * (1 - share) * (gain / shape.gain) ** 2)
        bins = np.broadcast_to(NOISE_FREQUENCIES, power.shape)
        power = _each(_origins(bins, formants[sources[i]], ratios[sources[i]]), bins, power)
        return shape.polarity * shape.gain * voice + gain * synthesis.noise_frames(i, power, seed)

    return synthesis.overlap_add(frames_at, len(places))
