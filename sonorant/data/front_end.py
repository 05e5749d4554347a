"""Features from which as much of the speaker, channel and background is removed as can be."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from sonorant.data.features import AudioFeatures, differences
from sonorant.data.pauses import is_sounding, widened

type Frames = Float[np.ndarray, "frames features"]

# Higher cepstra say more about the voice than about the sound.
_CEPSTRA = 11
# In nats under a speaker's average spectrum. What lies lower is mostly the room.
_FLOOR = 6.0
_SHORTEST_PAUSE_SECONDS = 0.2
_OVERSUBTRACTION, _LEAST_LEFT = 1.0, 0.1
# A speaker with little speech is pulled towards the corpus, as by this many of its frames.
_PRIOR_FRAMES = 100
_MOST_FEATURES = 64
_SAMPLE_FRAMES = 50_000


@dataclass(frozen=True, eq=False)
class FrontEnd:
    """The steps from frames with the given `columns`, and what they learnt of the corpus.

    Spectral features become cepstra of the amplitude above each recording's background, relative
    to the speaker's average. Hundreds of features become their principal components. Then every
    speaker is standardised, with the corpus's `amplitudes`, `center` and `scale` as priors.

    In audio, every pause becomes one and the same frame, whatever its noise.
    """

    columns: tuple[str, ...] | None
    width: int
    amplitudes: Float[np.ndarray, " bands"] | None = None
    projection: Float[np.ndarray, "features components"] | None = None
    center: Float[np.ndarray, " outputs"] | None = None
    scale: Float[np.ndarray, " outputs"] | None = None

    @classmethod
    def learn(
        cls,
        speakers: Sequence[Sequence[Frames]],
        columns: tuple[str, ...] | None,
        audio: AudioFeatures | None,
    ) -> "FrontEnd":
        recordings = [frames for own in speakers for frames in own]
        stride = 1 + sum(map(len, recordings)) // _SAMPLE_FRAMES
        front_end = cls(columns, recordings[0].shape[1])
        if audio and columns == audio.columns:
            some = [_amplitudes(own[:_SAMPLE_FRAMES], audio) for own in recordings[::stride]]
            front_end = replace(front_end, amplitudes=np.nanmean(np.concatenate(some), 0))
            sample = np.concatenate(front_end._cepstra(some))
        else:
            samples = [np.concatenate([frames[::stride] for frames in own]) for own in speakers]
            if front_end.width > _MOST_FEATURES:
                front_end = replace(front_end, projection=_principal_axes(samples))
            sample = np.concatenate(front_end._projected(samples))
        seen = np.ma.masked_invalid(sample)
        center, scale = seen.mean(0, float).filled(0), seen.std(0, float).filled(0)
        return replace(front_end, center=center, scale=np.where(scale > 0, scale, 1))

    @property
    def names(self) -> tuple[str, ...] | None:
        """Of the features that it gives."""
        if self.amplitudes is not None:
            cepstra = range(self._cosines.shape[1])
            return tuple(f"{'d_' * order}c{index}" for order in range(3) for index in cepstra)
        if self.projection is not None:
            return tuple(f"pc{index}" for index in range(self.projection.shape[1]))
        return self.columns

    def __call__(self, recordings: Sequence[Frames], audio: AudioFeatures | None) -> list[Frames]:
        """The features of one speaker's recordings."""
        if self.amplitudes is None or audio is None:
            return self._standardized(self._projected(recordings))
        assert self.center is not None
        pause = (-_FLOOR * self._cosines.sum(0) - self.center) / self.scale
        features = []
        for own in self._standardized(self._cepstra([_amplitudes(r, audio) for r in recordings])):
            cepstra = np.where(np.isnan(own), pause, own)
            slopes = differences(cepstra)
            features.append(np.hstack([cepstra, slopes, differences(slopes)], dtype=np.float32))
        return features

    @property
    def _cosines(self) -> Float[np.ndarray, "bands cepstra"]:
        assert self.amplitudes is not None
        bands = np.arange(len(self.amplitudes))
        return np.cos(np.pi * np.outer(bands + 0.5, bands[:_CEPSTRA]) / len(bands))

    def _cepstra(self, amplitudes: Sequence[Frames]) -> list[Frames]:
        assert self.amplitudes is not None
        total = sum(np.nansum(own, 0) for own in amplitudes) + _PRIOR_FRAMES * self.amplitudes
        average = total / _count(amplitudes)
        return [
            np.log((own / average) ** 2 + np.exp(-_FLOOR)) @ self._cosines for own in amplitudes
        ]

    def _projected(self, recordings: Sequence[Frames]) -> list[Frames]:
        return [own if self.projection is None else own @ self.projection for own in recordings]

    def _standardized(self, recordings: Sequence[Frames]) -> list[Frames]:
        standard = [(own - self.center) / self.scale for own in recordings]
        count = _count(standard)
        mean = sum(np.nansum(own, 0) for own in standard) / count
        squares = sum(np.nansum((own - mean) ** 2, 0) for own in standard) + _PRIOR_FRAMES
        return [((own - mean) / np.sqrt(squares / count)).astype(np.float32) for own in standard]


def _count(recordings: Sequence[Frames]) -> Float[np.ndarray, " features"]:
    """Of the values that are there, and the prior's."""
    return np.sum([(~np.isnan(own)).sum(0) for own in recordings], 0) + _PRIOR_FRAMES


def _amplitudes(frames: Frames, audio: AudioFeatures) -> Float[np.ndarray, "frames bands"]:
    """Of the mel bands without the recording's background, and NaN in pauses."""
    logs = audio.log_powers(frames.astype(float))
    power, sounding = np.exp(logs[:, 1:]), is_sounding(logs, audio.hop_seconds)
    # Closures and nasals dip as low, but are short.
    reach = round(_SHORTEST_PAUSE_SECONDS / 2 / audio.hop_seconds)
    sounding = ~widened(~widened(sounding, reach), reach)
    background = _OVERSUBTRACTION * power[~sounding].sum(0) / max((~sounding).sum(), 1)
    amplitudes = np.sqrt(np.maximum(power - background, _LEAST_LEFT * power), dtype=np.float32)
    return np.where(sounding[:, None], amplitudes, np.nan)


def _principal_axes(speakers: Sequence[Frames]) -> Float[np.ndarray, "features components"]:
    """Those of the variation within speakers."""
    complete = [own[~np.isnan(own).any(1)].astype(float) for own in speakers]
    if not any(map(len, complete)):
        raise ValueError("every frame lacks a value, so no principal components can be found")
    offsets = np.concatenate([own - own.mean(0) for own in complete if len(own)])
    return np.linalg.eigh(offsets.T @ offsets)[1][:, ::-1][:, :_MOST_FEATURES].astype(np.float32)
