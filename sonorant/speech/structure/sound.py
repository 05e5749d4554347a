"""Audio from events, and audio whose vocal tract has been made longer or shorter."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from sonorant.data.features import AudioFeatures
from sonorant.data.labels import Label
from sonorant.speech.structure.events import Events

type Signal = Float[np.ndarray, " samples"]

_WINDOW_SECONDS = 0.032
# Quefrencies below this belong to the vocal tract, for a pitch of up to 400 Hz.
_ENVELOPE_SECONDS = 0.0025
_MOST_SAMPLES = 10_000_000
_PEAK = 0.9


def warp_frequency(frequency: np.ndarray, alpha: float) -> np.ndarray:
    """Warp frequencies by a first-order all-pass filter, as a change of vocal tract length does.

    Args:
        frequency: Angular frequencies from 0 to π, where π is half the sampling rate.
        alpha: Between -1 and 1. A positive value raises frequencies, and `-alpha` undoes `alpha`.

    Returns:
        The warped frequencies, with the same shape.
    """
    if not -1 < alpha < 1:
        raise ValueError(f"alpha must lie between -1 and 1, not {alpha}")
    return frequency + 2 * np.arctan2(alpha * np.sin(frequency), 1 - alpha * np.cos(frequency))


def _filtered(
    signal: Signal, rate: int, log_gain: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> Signal:
    """Filter with minimum phase, by the `log_gain` of the frames' times and log amplitudes."""
    from scipy.signal import ShortTimeFFT

    if signal.ndim != 1 or len(signal) > _MOST_SAMPLES:
        raise ValueError(f"the signal must be one channel of at most {_MOST_SAMPLES:,} samples")
    size = 4 * round(_WINDOW_SECONDS * rate / 4)
    transform = ShortTimeFFT(np.hanning(size + 1)[:-1], size // 4, rate, mfft=2 * size)
    padded = np.pad(signal, (0, size))
    spectra = transform.stft(padded).T
    logs = np.log(abs(spectra) + 1e-6 * (abs(spectra).max() or 1))
    cepstra = np.fft.irfft(log_gain(transform.t(len(padded)), logs))[:, :size]
    cepstra[:, 1:] *= 2
    shaped = spectra * np.exp(np.fft.rfft(cepstra, 2 * size))
    return transform.istft(shaped.T)[: len(signal)]


def warp_audio(signal: Signal, rate: int, alpha: float) -> Signal:
    """Make a voice's vocal tract sound longer or shorter, and keep its pitch and timing.

    The spectral envelope moves along `warp_frequency`.

    Args:
        signal: Mono samples, with shape (samples,).
        rate: Their sampling rate in Hz.
        alpha: Between -1 and 1. A positive value raises the formants, as a shorter tract does.

    Returns:
        The warped samples, with the same shape.

    Example:
        ```py
        import soundfile
        from sonorant.speech.structure import warp_audio

        signal, rate = soundfile.read("word.wav")
        soundfile.write("smaller.wav", warp_audio(signal, rate, 0.1), rate)
        ```
    """

    def log_gain(times: np.ndarray, logs: np.ndarray) -> np.ndarray:
        orders = np.arange(1, round(_ENVELOPE_SECONDS * rate))
        here = np.linspace(0, np.pi, logs.shape[1])
        moved, still = (np.cos(np.outer(orders, w)) for w in (warp_frequency(here, -alpha), here))
        return 2 * np.fft.irfft(logs)[:, orders] @ (moved - still)

    return _filtered(np.asarray(signal, float), rate, log_gain)


def synthesize(
    events: Events,
    rate: int,
    pitch: float | Float[np.ndarray, " steps"] = 120.0,
    *,
    timing: Sequence[Label] | None = None,
    features: AudioFeatures | None = None,
    seed: int = 0,
) -> Signal:
    """Turn events of cepstra into audio, by filtering pulses or noise.

    Args:
        events: The events to speak.
        rate: The sampling rate in Hz at which they were analysed, which the result has too.
        pitch: In Hz. It is one value, or one for every 10 ms as `sonorant.speech.analyze` gives,
            with NaN for noise.
        timing: Intervals of (start, end, name) in seconds, where a name that is no event's is
            silent. By default it is the events' own.
        features: The features of the events' analysis; by default MFCCs.
        seed: The seed of the noise.

    Returns:
        Samples with shape (samples,), whose peak is 0.9.

    Example:
        ```py
        from sonorant.speech.structure import find_events, synthesize

        samples = synthesize(find_events("word.wav"), 16000, pitch=220)
        ```
    """
    features, timing = features or AudioFeatures(), events.timing if timing is None else timing
    heard = [Label(*label) for label in timing if label[2] in events.names]
    if not heard or events.means.shape[1] != features.num_cepstra - 1:
        raise ValueError("speech needs events of cepstra, and a timing that names some of them")
    if (length := round(timing[-1][1] * rate)) > _MOST_SAMPLES:
        raise ValueError(f"the timing lasts over {_MOST_SAMPLES:,} samples")
    clock, track = np.arange(length) / rate, np.atleast_1d(pitch)
    if ((track <= 0) | (track >= rate / 2)).any():
        raise ValueError("pitch must be positive and below half the rate, or NaN")
    f0 = track[np.minimum(np.round(clock * 100).astype(int), len(track) - 1)]
    cycles = np.floor(np.nancumsum(f0) / rate)
    pulses = np.diff(cycles, prepend=0) * np.sqrt(rate / f0)
    noise = np.random.default_rng(seed).normal(size=length)
    excitation = np.where(np.isnan(f0), noise, pulses - np.sqrt(f0 / rate))
    starts, ends = np.transpose([label[:2] for label in heard])
    excitation *= (clock >= starts[0]) & (clock < ends[np.searchsorted(starts, clock, "right") - 1])
    spoken = events.only([label.text for label in heard])
    levels = np.zeros(len(heard)) if spoken.levels is None else spoken.levels

    def log_gain(times: np.ndarray, logs: np.ndarray) -> np.ndarray:
        envelopes = features.log_spectrum(spoken.means, rate, logs.shape[1])
        envelopes += levels[:, None] - np.logaddexp.reduce(envelopes, 1, keepdims=True)
        return np.array([np.interp(times, (starts + ends) / 2, own) for own in envelopes.T]).T / 2

    signal = _filtered(excitation, rate, log_gain)
    return signal * _PEAK / (abs(signal).max() or 1)
