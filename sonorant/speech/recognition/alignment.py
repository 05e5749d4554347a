"""The times of words and phones, and their TextGrids."""

import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sonorant.data.batch import runs
from sonorant.data.features import AudioFeatures
from sonorant.data.formats.writers import write_textgrid
from sonorant.data.utterances import Manifest, Utterance
from sonorant.runtime.destinations import check_files_free
from sonorant.speech.recognition.decoding import Route
from sonorant.speech.recognition.networks import Network

type Tier = list[tuple[float, float, str]]


class Alignment(NamedTuple):
    """Intervals of (start, end, label) in seconds of the recording. Silence has no label."""

    words: Tier
    phones: Tier

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        check_files_free([Path(path)], overwrite)
        write_textgrid(Path(path), self._asdict())


def to_alignment(
    route: Route, network: Network, utterance: Utterance, features: AudioFeatures
) -> Alignment:
    """Boundaries fall halfway between the centres of frames. What was left out is silence."""
    centers, origin = utterance.times(features), utterance.span[0] if utterance.span else 0
    first, last = origin, round(origin + utterance.seconds, 9)
    hop = float(np.diff(features.times(2, features.rate or 1))[0])
    starts, ends = (centers - hop / 2).round(9), (centers + hop / 2).round(9)
    # The recording's outermost frames answer for its very ends.
    if centers[0] - first < features.window_seconds / 2 + hop / 2:
        starts[0] = first
    if last - centers[-1] < features.window_seconds / 2 + hop * 1.01:
        ends[-1] = last

    def tier(onsets: list[int], labels: list[str]) -> Tier:
        intervals, reached = [], float(first)
        for onset, after, label in zip(onsets, [*onsets[1:], len(centers)], labels, strict=True):
            if not label:
                continue
            if starts[onset] > reached + hop / 2:
                intervals.append((reached, float(starts[onset]), ""))
                reached = float(starts[onset])
            intervals.append((reached, float(ends[after - 1]), label))
            reached = intervals[-1][1]
        return intervals + [(reached, last, "")] * (reached < last)

    onsets = [frame for frame in runs(route.nodes)[0] if route.nodes[frame] in network.phones]
    phones = [network.phones[route.nodes[frame]] for frame in onsets]
    return Alignment(tier(list(route.onsets), list(route.labels)), tier(onsets, phones))


def textgrid_paths(folder: Path, manifest: Manifest) -> list[Path]:
    """A file for each utterance, in its recording's subfolder below those that all share."""
    files = [Path(os.path.abspath(utterance.file)) for utterance in manifest]  # noqa: PTH100
    root = os.path.commonpath([file.parent for file in files])
    names = [
        file.relative_to(root).with_name(u.name.replace("/", "_") if u.span else file.stem)
        for u, file in zip(manifest, files, strict=True)
    ]
    name, count = Counter(str(name).casefold() for name in names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} utterances would be written to {folder / name}.TextGrid")
    return [folder / f"{name}.TextGrid" for name in names]
