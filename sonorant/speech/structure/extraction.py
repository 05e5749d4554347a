"""The events of recordings: found in each utterance alone, or pooled by phone labels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.data.dataset import as_frames
from sonorant.data.features import AudioFeatures
from sonorant.data.formats.manifests import read_manifest
from sonorant.data.labels import Label, phone_name
from sonorant.data.utterances import Manifest, Utterance
from sonorant.inference.part import check_count
from sonorant.speech.structure.events import Events, covariance_of

# Events are shorter than phones, so frames come twice as often as usual.
FEATURES = AudioFeatures(hop_seconds=0.005, deltas=0)
MAX_FRAMES, MAX_EVENTS, MAX_FEATURES = 16_384, 100, 64
# In nats of energy, about 35 dB: frames this far below the loudest are silence at either end.
_DEPTH = 8.0
# Silence also lies within this of the quietest frames, provided that they are well below speech.
_ABOVE_FLOOR, _LEAST_DEPTH = 1.0, 4.5


class Speech(NamedTuple):
    """Frames without their energy, and the times at which they begin and the last one ends."""

    frames: Float[np.ndarray, "frames features"]
    levels: Float[np.ndarray, " frames"] | None
    edges: Float[np.ndarray, " frames+1"]

    def stretched(self, least: int) -> "Speech":
        """At least `least` frames, by interpolation, which commutes with affine maps."""
        if len(self.frames) >= least:
            return self

        def resample(values: np.ndarray, count: int = least) -> np.ndarray:
            return np.interp(np.linspace(0, len(values) - 1, count), range(len(values)), values)

        levels = None if self.levels is None else resample(self.levels)
        frames = np.apply_along_axis(resample, 0, self.frames)
        return Speech(frames, levels, resample(self.edges, least + 1))


def check_features(features: AudioFeatures) -> None:
    if features.kind == "log-mel" or features.deltas != 0:
        raise ValueError("a structure needs 'mfcc' or 'plp' features with deltas=0")


def speech_in(utterance: Utterance, features: AudioFeatures) -> Speech:
    """The cepstra between the silences at either end. It raises if they cannot have a structure."""
    assert utterance.frames is not None and features.rate
    frames = utterance.frames.astype(float)
    levels, floor = frames[:, 0], np.quantile(frames[:, 0], 0.05) + _ABOVE_FLOOR
    least = levels.max() - _DEPTH
    loud = np.flatnonzero(
        levels >= (max(least, floor) if floor < levels.max() - _LEAST_DEPTH else least)
    )
    centers = utterance.times(features)
    edges = np.r_[centers, centers[-1] + features.hop_seconds] - features.hop_seconds / 2
    kept = slice(loud[0], loud[-1] + 1)
    return _checked(
        Speech(frames[kept, 1:], levels[kept], edges[loud[0] : loud[-1] + 2]), utterance.name
    )


def _checked(speech: Speech, name: str) -> Speech:
    if len(speech.frames) > MAX_FRAMES or speech.frames.shape[1] > MAX_FEATURES:
        raise ValueError(
            f"{name}: has {speech.frames.shape} frames by features, but a structure takes at most "
            f"{MAX_FRAMES} by {MAX_FEATURES}"
        )
    covariance_of(speech.frames, name)
    return speech


def find_events(
    source: Any, count: int = 20, *, features: AudioFeatures = FEATURES, iterations: int = 10
) -> Events:
    """Cut one utterance into events, by fitting a left-to-right HMM to it alone.

    Args:
        source: An audio file, whose silence at either end is left out; or an array of shape
            (frames, features).
        count: The number of events, from 2 to 100.
        features: For audio, "mfcc" or "plp" features with `deltas=0`. By default they are 12
            cepstra every 5 ms. The energy is not part of an event's Gaussian.
        iterations: The number of EM steps.

    Returns:
        The events in order, named "1", "2" and so on. Their `timing` is in seconds, or for an array
            in frames.

    Example:
        ```py
        from sonorant.speech.structure import find_events

        events = find_events("word.wav", count=12)
        print(events.structure().shape)  # (12, 12)
        ```
    """
    check_count("count", count, 2, MAX_EVENTS)
    check_count("iterations", iterations)
    if isinstance(source, str | Path):
        check_features(features)
        manifest = Manifest((Utterance(str(source), Path(source)),)).analyzed(features)
        speech = speech_in(manifest.utterances[0], manifest.features or features)
    else:
        frames = as_frames(source, "the frames").astype(float)
        speech = _checked(Speech(frames, None, np.arange(len(frames) + 1.0)), "the frames")
    ((speech, shares),) = aligned([speech], count, iterations)
    events = _events([str(index + 1) for index in range(count)], speech, shares, "the frames")
    edges = np.interp(np.r_[0, events.counts.cumsum()], range(len(speech.edges)), speech.edges)
    return replace(
        events, timing=tuple(map(Label, edges.tolist(), edges[1:].tolist(), events.names))
    )


def aligned(
    utterances: Sequence[Speech], count: int, iterations: int, progress: bool | None = False
) -> Iterator[tuple[Speech, Float[np.ndarray, "frames events"]]]:
    """Each utterance with at least two frames for an event, and the events' shares of them."""
    utterances = [speech.stretched(2 * count) for speech in utterances]
    # It runs a program, and the other recognisers should not wait for NumPyro to be imported.
    from sonorant.speech.structure.alignment import event_shares

    shares = event_shares([speech.frames for speech in utterances], count, iterations, progress)
    return zip(utterances, shares, strict=True)


def phone_events(
    manifest: str | Path | Manifest,
    *,
    features: AudioFeatures = FEATURES,
    tier: str | None = None,
    labels: Sequence[Sequence[Label]] | None = None,
) -> dict[str, Events]:
    """Pool each speaker's labelled recordings into an event for each phone.

    Args:
        manifest: The recordings with their speakers and label files, as a `Manifest` or anything
            that `read_manifest` takes.
        features: "mfcc" or "plp" features with `deltas=0`; by default 12 cepstra every 5 ms.
        tier: The tier of phones, if the label files are TextGrids.
        labels: For each utterance, its intervals as (start, end, phone) in seconds, in place of
            label files.

    Returns:
        Each speaker's events, by name. Silence is left out, and stress is ignored.

    Example:
        ```py
        from sonorant.speech.structure import phone_events

        voices = phone_events("class.csv")  # path,speaker,labels
        print(voices["ann"].only(["iy", "aa", "uw"]).structure())
        ```
    """
    check_features(features)
    manifest = read_manifest(manifest).analyzed(features)
    labels = manifest.read_labels(tier) if labels is None else labels
    if len(labels) != len(manifest):
        raise ValueError(f"there are labels for {len(labels)} of {len(manifest)} utterances")
    speakers = {}
    for members in manifest.groups("speaker"):
        pieces: dict[str, list[np.ndarray]] = {}
        for index in members:
            frames = np.asarray(manifest.utterances[index].frames)
            for label, edges in zip(
                labels[index], manifest.frame_edges(index, labels[index]), strict=True
            ):
                if phone_name(label[2]) and edges[0] < edges[1]:
                    pieces.setdefault(phone_name(label[2]), []).append(frames[slice(*edges)])
        first, names = manifest.utterances[members[0]], sorted(pieces)
        speaker = first.speaker or first.name
        if not names:
            raise ValueError(f"{speaker}: has no labelled phone")
        own = [np.concatenate(pieces[name], dtype=float) for name in names]
        shares, joined = np.eye(len(own), dtype=bool).repeat(list(map(len, own)), 0), np.vstack(own)
        events = _events(names, Speech(joined[:, 1:], joined[:, 0], np.zeros(0)), shares, speaker)
        timing = (Label(start, end, phone_name(text)) for start, end, text in labels[members[0]])
        speakers[speaker] = replace(events, timing=tuple(timing) if len(members) == 1 else ())
    return speakers


def _events(names: Sequence[str], speech: Speech, shares: np.ndarray, source: str) -> Events:
    events = Events.of(names, speech.frames, shares, source)
    levels = None if speech.levels is None else speech.levels @ shares / events.counts
    return replace(events, levels=levels)
