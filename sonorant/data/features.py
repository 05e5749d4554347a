"""Mel cepstra, PLP cepstra and log-mel spectra, by Kaldi's conventions with a Hamming window."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float

from sonorant.data import pauses

_PRE_EMPHASIS = 0.97
_LIFTER = 22
_FLOOR = 1e-11
_BLOCK_FRAMES = 128
_hamming = functools.lru_cache(16)(np.hamming)


@dataclass(frozen=True)
class AudioFeatures:
    """How audio becomes frames of features.

    Energies are relative to each recording's level, and digital silence is replaced by noise like
    its background, so neither gain nor padding moves the features. With `raw`, neither is done, and
    the features are Kaldi's with a Hamming window and no dither.

    Attributes:
        kind: "mfcc" or "plp" for a log energy and cepstra, or "log-mel" for the bands themselves.
        rate: The sampling rate in Hz to which audio is converted. By default it is the lowest among
            the recordings, and at most 16 kHz.
        window_seconds: The length of a frame.
        hop_seconds: The time from one frame to the next.
        num_bands: The number of mel bands.
        num_cepstra: The number of cepstra, counting the log energy that replaces the first.
        deltas: The number of orders of differences to append. By default it is 2 for cepstra, which
            makes 39 features, and 0 for "log-mel".
        center: Whether to subtract the mean of each recording's clear sound, which removes a fixed
            channel.
        raw: Whether energies are absolute and every frame counts.

    Example:
        ```python
        import numpy as np
        from sonorant.data import AudioFeatures

        features = AudioFeatures("log-mel", num_bands=40)
        signal = np.random.default_rng(0).normal(size=16000)
        print(features(signal, 16000).shape)  # (98, 40)
        ```

        ```py
        data = sonorant.load("recordings/", features=AudioFeatures("plp", deltas=1))
        ```
    """

    kind: str = "mfcc"
    rate: int | None = None
    window_seconds: float = 0.025
    hop_seconds: float = 0.010
    num_bands: int = 26
    num_cepstra: int = 13
    deltas: int | None = None
    center: bool = False
    raw: bool = False

    @classmethod
    def saved(cls, fields: dict[str, Any]) -> "AudioFeatures":
        """From a saved description. The first release had only raw features."""
        return cls(**{"raw": True, **fields})

    def __post_init__(self) -> None:
        if self.kind not in ("mfcc", "plp", "log-mel"):
            raise ValueError(f"features must be 'mfcc', 'plp' or 'log-mel', not {self.kind!r}")
        if self.kind != "log-mel" and not 1 <= self.num_cepstra <= self.num_bands:
            raise ValueError("num_cepstra must be from 1 to num_bands")
        if min(self.window_seconds, self.hop_seconds) <= 0:
            raise ValueError("window_seconds and hop_seconds must be positive")

    @property
    def _orders(self) -> int:
        return (0 if self.kind == "log-mel" else 2) if self.deltas is None else self.deltas

    @functools.cached_property
    def columns(self) -> tuple[str, ...]:
        """The names of the features, with the prefix `d_` for each order of difference."""
        if self.kind != "log-mel":
            static = ["energy", *(f"c{index}" for index in range(1, self.num_cepstra))]
        else:
            static = [f"mel{index}" for index in range(self.num_bands)]
        return tuple("d_" * order + name for order in range(self._orders + 1) for name in static)

    def _sizes(self, rate: int) -> tuple[int, int]:
        return round(self.window_seconds * rate), round(self.hop_seconds * rate)

    def times(self, num_frames: int, rate: int) -> Float[np.ndarray, " frames"]:
        """Find when each frame is heard.

        Args:
            num_frames: The number of frames.
            rate: The sampling rate in Hz.

        Returns:
            The centre of each frame in seconds, with shape (frames,).
        """
        window, hop = self._sizes(rate)
        return (window / 2 + hop * np.arange(num_frames)) / rate

    def log_mel(
        self, frames: Float[np.ndarray, "frames features"]
    ) -> Float[np.ndarray, "frames bands"]:
        """Recover the mel spectrum that features describe. From cepstra it comes out smoothed.

        Args:
            frames: Features of this kind, with shape (frames, features).

        Returns:
            The natural log of each band's power, with shape (frames, bands).
        """
        if self.kind == "log-mel":
            return frames[:, : self.num_bands]
        cepstra = frames[:, 1 : self.num_cepstra]
        if self.kind == "plp":
            # Cepstra are those of the amplitude, and of the cube root of the power.
            cosines = _band_cosines(self.num_bands, self.num_cepstra)
            waves = cosines[1:-1] / _lifter(self.num_cepstra)
            loudness = _equal_loudness(self.rate or 16000, self.num_bands)
            shape = 6 * cepstra @ waves[:, 1:].T - np.log(loudness)
        else:
            shape = cepstra @ np.linalg.pinv(_liftered_dct(self.num_bands, self.num_cepstra)[:, 1:])
        return frames[:, :1] + shape - np.logaddexp.reduce(shape, 1, keepdims=True)

    def log_powers(
        self, frames: Float[np.ndarray, "frames features"]
    ) -> Float[np.ndarray, "frames 1+bands"]:
        """Each frame's log energy, and then `log_mel` at the level that pre-emphasis leaves it."""
        bands = self.log_mel(frames)
        plain = np.exp(bands) @ (1 / _emphasis(self.rate or 16000, self.num_bands))
        if self.kind == "log-mel":
            return np.column_stack([np.log(plain), bands])
        return np.column_stack([frames[:, 0], bands + (frames[:, 0] - np.log(plain))[:, None]])

    def log_spectrum(
        self, cepstra: Float[np.ndarray, "frames cepstra"], rate: int, bins: int
    ) -> Float[np.ndarray, "frames bins"]:
        """The log power from 0 to half the rate, up to a constant, given cepstra without energy."""
        bands = replace(self, rate=rate).log_mel(np.pad(cepstra, ((0, 0), (1, 0))))
        centers = _band_frequencies(rate, self.num_bands)
        # A mel band's width grows as its frequency plus 700 Hz.
        densities = bands - np.log(_emphasis(rate, self.num_bands) * (centers + 700))
        frequencies = np.linspace(0, rate / 2, bins)
        return np.array([np.interp(frequencies, centers, own) for own in densities])

    def __call__(
        self, signal: Float[np.ndarray, " samples"], rate: int
    ) -> Float[np.ndarray, "frames features"]:
        """Compute the features of one signal as Kaldi does, whatever `raw` says.

        Args:
            signal: Mono samples, with shape (samples,). If they are shorter than a window, they are
                padded to one frame.
            rate: Their sampling rate in Hz. They are not resampled.

        Returns:
            Features with shape (frames, features).
        """
        return replace(self, raw=True).of_recording(signal, rate)[0]

    def of_recording(
        self, signal: Float[np.ndarray, " samples"], rate: int
    ) -> tuple[Float[np.ndarray, "frames features"], pauses.Activity]:
        """The features of a whole mono recording, and where in it there is sound."""
        window, hop = self._sizes(rate)
        if len(signal) < window:
            signal = np.pad(signal, (0, window - len(signal)))
        frames = np.lib.stride_tricks.sliding_window_view(signal, window)[::hop]
        blocks = (frames[i : i + _BLOCK_FRAMES] for i in range(0, len(frames), _BLOCK_FRAMES))
        power = np.concatenate([_band_power(block, rate, self.num_bands) for block in blocks])
        if self.raw or not power[:, 0].any():
            # The floor lies under 16-bit noise, and follows a recording that is quieter still.
            logs = np.log(np.maximum(power, _FLOOR * min(1.0, power.max() or 1.0)))
            activity = pauses.Activity(*np.ones((2, len(logs)), bool))
        else:
            logs, activity = self._levelled(power)
        static = logs[:, 1:]
        if self.kind == "mfcc":
            static = static @ _liftered_dct(self.num_bands, self.num_cepstra)
        elif self.kind == "plp":
            static = _plp(np.exp(static), rate, self.num_cepstra)
        if self.kind != "log-mel":
            static[:, 0] = logs[:, 0]
        orders = [static - static[activity.prominent].mean(0) if self.center else static]
        for _ in range(self._orders):
            orders.append(differences(orders[-1]))
        return np.hstack(orders).astype(np.float32), activity

    def _levelled(self, power: np.ndarray) -> tuple[np.ndarray, pauses.Activity]:
        """Log powers against the recording's own level, with digital silence filled."""
        logs = np.log(np.maximum(power / power[:, 0].max(), _FLOOR / 10))
        logs -= pauses.level_of(logs[:, 0])
        silent = pauses.is_digital_silence(logs[:, 0])
        if silent.any():
            # Frames that reach into the silence are false too, unless a sound begins in them.
            touching = pauses.widened(silent, round(self.window_seconds / self.hop_seconds))
            clear = logs[~touching, 0]
            silent |= touching & (logs[:, 0] < (clear.min() if len(clear) else -np.inf))
            logs = pauses.with_background(logs, silent)
        return logs, pauses.find_activity(logs, silent, self.hop_seconds)


def differences(frames: Float[np.ndarray, "frames features"]) -> np.ndarray:
    """The slope of a line through five frames, with the end frames repeated."""
    padded = frames[np.arange(-2, len(frames) + 2).clip(0, len(frames) - 1)]
    return (padded[3:-1] - padded[1:-3] + 2 * (padded[4:] - padded[:-4])) / 10


@functools.lru_cache(16)
def mel_filters(rate: int, fft_size: int, num_bands: int) -> Float[np.ndarray, "bins bands"]:
    """Triangles evenly spaced in mel from 20 Hz to half the rate."""
    mels = np.log1p(np.fft.rfftfreq(fft_size, 1 / rate) / 700)
    centers, step = _mel_centers(rate, num_bands)
    return np.maximum(0, 1 - abs(mels[:, None] - centers) / step)


def _mel_centers(rate: int, num_bands: int) -> tuple[np.ndarray, float]:
    low, high = np.log1p(20 / 700), np.log1p(rate / 1400)
    edges, step = np.linspace(low, high, num_bands + 2, retstep=True)
    return edges[1:-1], step


def _band_frequencies(rate: int, num_bands: int) -> Float[np.ndarray, " bands"]:
    """The centre of each mel band, in hertz."""
    return 700 * np.expm1(_mel_centers(rate, num_bands)[0])


def _emphasis(rate: int, num_bands: int) -> Float[np.ndarray, " bands"]:
    """What pre-emphasis multiplies each band's power by."""
    turns = _band_frequencies(rate, num_bands) / rate
    return abs(1 - _PRE_EMPHASIS * np.exp(2j * np.pi * turns)) ** 2


def _band_power(frames: np.ndarray, rate: int, num_bands: int) -> np.ndarray:
    """Each frame's energy, followed by its power in the mel bands."""
    frames = frames - frames.mean(1, keepdims=True, dtype=np.float64)
    emphasised = frames.copy()
    emphasised[:, 0] *= 1 - _PRE_EMPHASIS
    emphasised[:, 1:] -= _PRE_EMPHASIS * frames[:, :-1]
    emphasised *= _hamming(frames.shape[1])
    fft_size = 1 << (frames.shape[1] - 1).bit_length()
    spectrum = np.fft.rfft(emphasised, fft_size)
    bands = (spectrum.real**2 + spectrum.imag**2) @ mel_filters(rate, fft_size, num_bands)
    return np.column_stack([np.einsum("ft,ft->f", frames, frames), bands])


@functools.lru_cache(16)
def _liftered_dct(num_bands: int, num_cepstra: int) -> Float[np.ndarray, "bands cepstra"]:
    order = np.arange(num_cepstra)
    centers = np.arange(num_bands) + 0.5
    basis = np.cos(np.pi * np.outer(centers, order) / num_bands)
    return np.sqrt(2 / num_bands) * basis * _lifter(num_cepstra)


def _lifter(num_cepstra: int) -> Float[np.ndarray, " cepstra"]:
    return 1 + _LIFTER / 2 * np.sin(np.pi * np.arange(num_cepstra) / _LIFTER)


def _equal_loudness(rate: int, num_bands: int) -> Float[np.ndarray, " bands"]:
    square = _band_frequencies(rate, num_bands) ** 2
    return (square / (square + 1.6e5)) ** 2 * (square + 1.44e6) / (square + 9.61e6)


def _band_cosines(num_bands: int, count: int) -> Float[np.ndarray, "bands+2 count"]:
    angles = np.linspace(0, np.pi, num_bands + 2)
    return np.cos(angles[:, None] * np.arange(count))


def _plp(
    power: Float[np.ndarray, "frames bands"], rate: int, count: int
) -> Float[np.ndarray, "frames cepstra"]:
    """Perceptual linear prediction: the cepstra of an all-pole fit to loudness.

    The first is left at zero.
    """
    loudness = np.cbrt(power * _equal_loudness(rate, power.shape[1]))
    # The end bands are repeated at zero and half the rate, where the trapezoid rule halves them.
    spectrum = np.column_stack([loudness[:, 0] / 2, loudness, loudness[:, -1] / 2])
    lags = (spectrum @ _band_cosines(power.shape[1], count)).T
    weights, cepstra, error = np.zeros_like(lags), np.zeros_like(lags), lags[0]
    for order in range(1, count):
        reflection = (lags[order] - (weights[1:order] * lags[order - 1 : 0 : -1]).sum(0)) / error
        weights[1:order] -= reflection * weights[order - 1 : 0 : -1]
        weights[order], error = reflection, error * (1 - reflection**2)
    for order in range(1, count):
        earlier = np.arange(1, order)[:, None] / order * cepstra[1:order]
        cepstra[order] = weights[order] + (earlier * weights[order - 1 : 0 : -1]).sum(0)
    return cepstra.T * _lifter(count)
