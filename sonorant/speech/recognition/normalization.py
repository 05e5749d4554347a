"""Taking the channel out of the frames, and bringing them to standard units."""

from dataclasses import replace

import numpy as np

from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding, standardize
from sonorant.data.pauses import is_prominent
from sonorant.data.utterances import Manifest, Utterance

# The training data's moments count as this many frames of each speaker, so one word is enough.
_PRIOR_FRAMES = 100
_LEAST_SPREAD = 1e-3


def _centered(manifest: Manifest, by: str | None) -> list[np.ndarray]:
    assert manifest.features
    frames = [np.array(utterance.frames) for utterance in manifest]
    static = len(replace(manifest.features, deltas=0).columns)
    if by == "utterance":
        # A few words are a biased sample of sounds, and the edges of their pauses steady the mean.
        for values in frames:
            values[:, :static] -= values[:, :static].mean(0)
    return frames


def _prominent(utterance: Utterance, frames: np.ndarray) -> np.ndarray:
    """A speaker's moments are of the speech alone, since single words may be cut close or not."""
    return frames if utterance.prominent is None else frames[utterance.prominent]


def find_encoding(manifest: Manifest, by: str | None) -> Encoding:
    frames = _centered(manifest, by)
    if by == "speaker":
        frames = list(map(_prominent, manifest, frames))
    return standardize(Dataset(tuple(frames), tuple(u.name for u in manifest)))


def normalized(manifest: Manifest, by: str | None, encoding: Encoding) -> list[np.ndarray]:
    """Frames less each "utterance"'s mean, or with each "speaker"'s mean and variance removed."""
    frames = [encoding.apply(values) for values in _centered(manifest, by)]
    speakers = manifest.groups("speaker") if by == "speaker" else []
    for members in speakers:
        own = np.concatenate([_prominent(manifest.utterances[i], frames[i]) for i in members])
        count = len(own) + _PRIOR_FRAMES
        mean = own.sum(0) / count
        spread = np.sqrt((np.square(own).sum(0) + _PRIOR_FRAMES) / count - mean**2)
        for index in members:
            frames[index] = (frames[index] - mean) / spread
    return [values.astype(np.float32) for values in frames]


def normalized_detail(manifest: Manifest) -> list[np.ndarray]:
    """Each utterance's short frames, in the standard units of its speaker's clear sound."""
    detail = [np.asarray(utterance.detail) for utterance in manifest]
    for members in manifest.groups("speaker"):
        own = np.concatenate([detail[i][is_prominent(detail[i][:, 0])] for i in members])
        mean, spread = own.mean(0, float), own.std(0, float) + _LEAST_SPREAD
        for index in members:
            detail[index] = (detail[index] - mean.astype(np.float32)) / spread.astype(np.float32)
    return detail
