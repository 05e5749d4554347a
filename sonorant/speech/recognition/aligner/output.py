"""A corpus's alignments as a folder: TextGrids, and tables of scores and boundaries."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from sonorant.data.formats.audio import audio_shape
from sonorant.data.formats.manifests import read_manifest
from sonorant.data.formats.writers import as_text, write_csv, write_textgrid
from sonorant.data.utterances import Manifest, Utterance
from sonorant.runtime.destinations import check_files_free
from sonorant.speech.recognition.alignment import Alignment, Tier
from sonorant.speech.recognition.units import GARBAGE

_TABLES = {
    "scores.csv": "path,score,doubtful,file,speaker,start,end",
    "words.csv": "file,speaker,word,start,end,score,unknown",
    "boundaries.csv": "file,speaker,word,phone,start,end,start_low,start_high,end_low,end_high",
}


class AlignmentFolder:
    """A folder for a corpus's alignments, laid out as `sonorant align` writes it.

    It gets a TextGrid for each recording, and the tables `scores.csv`, `words.csv` and
    `boundaries.csv`. Making one checks that those may be written, so make it before aligning.

    Args:
        path: The folder.
        manifest: The utterances, as a `Manifest` or anything that `read_manifest` takes.
        overwrite: Whether to replace files that are there.

    Example:
        ```py
        from sonorant.speech.recognition import AlignmentFolder, train_aligner

        folder = AlignmentFolder("aligned", "corpus/")
        folder.write(train_aligner("corpus/", "words.dict").align("corpus/"))
        ```
    """

    def __init__(
        self, path: str | Path, manifest: str | Path | Manifest, overwrite: bool = False
    ) -> None:
        self.path, self.manifest = Path(path), read_manifest(manifest, "test")
        self.names = _names(self.path, self.manifest)
        pairs = zip(self.names, self.manifest, strict=True)
        names = [name for name, utterance in pairs if utterance.words is not None]
        grids = (f"{name}.TextGrid" for name in dict.fromkeys(names))
        check_files_free((self.path / name for name in (*grids, *_TABLES)), overwrite)

    def write(self, alignments: Sequence[Alignment | None]) -> int:
        """Write the TextGrids and the tables.

        Args:
            alignments: An alignment or None for each utterance of the manifest, as from `align`.

        Returns:
            The number of TextGrids.
        """
        grids: dict[str, dict[str, Tier]] = {}
        tables: dict[str, list[list[object]]] = {name: [] for name in _TABLES}
        for name, utterance, found in zip(self.names, self.manifest, alignments, strict=True):
            if utterance.words is not None:
                tables["scores.csv"].append(_score(name, utterance, found))
            if not found:
                continue
            prefix = f"{utterance.tier} - " if utterance.tier else ""
            tiers = grids.setdefault(name, {})
            for tier, intervals in (("words", found.words), ("phones", found.phones)):
                tiers.setdefault(prefix + tier, []).extend(intervals)
            about = [as_text(name), as_text(utterance.speaker or "")]
            tables["words.csv"] += ([*about, *row] for row in _words(found))
            tables["boundaries.csv"] += ([*about, *row] for row in _phones(found))
        files = dict(zip(self.names, self.manifest, strict=True))
        for name, tiers in grids.items():
            write_textgrid(self.path / f"{name}.TextGrid", _spanning(tiers, files[name]))
        for table, rows in tables.items():
            write_csv(self.path / table, _TABLES[table].split(","), rows)
        return len(grids)


def _names(folder: Path, manifest: Manifest) -> list[str]:
    """Each utterance's TextGrid, in its recording's subfolder, without the suffix."""
    files = [Path(os.path.abspath(utterance.file)) for utterance in manifest]  # noqa: PTH100
    root = os.path.commonpath([file.parent for file in files])
    names, sources = [], set()
    for index, (utterance, file) in enumerate(zip(manifest, files, strict=True)):
        if utterance.recording:
            name = PurePosixPath(utterance.recording).with_suffix("").as_posix()
        else:
            stem = utterance.name.replace("/", "_") if utterance.span else file.stem
            name = file.relative_to(root).with_name(stem).as_posix()
        names.append(name)
        sources.add((name.casefold(), utterance.recording or index))
    name, count = Counter(name for name, _ in sources).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} utterances would be written to {folder / name}.TextGrid")
    return names


def _spanning(tiers: dict[str, Tier], utterance: Utterance) -> dict[str, Tier]:
    """The tiers of a recording's utterances, without their own pauses and as long as its audio."""
    if not (utterance.recording and utterance.span):
        return tiers
    rate, length, _ = audio_shape(utterance.file)
    end = max(length / rate, *(intervals[-1][1] for intervals in tiers.values()))
    spanning: dict[str, list[tuple[float, float, str]]] = {}
    for name, intervals in tiers.items():
        spanning[name], reached = [], 0.0
        for start, stop, label in intervals:
            if label:
                # An utterance is cut at a sample, and may reach a little into the next.
                spanning[name].append((max(start, reached), stop, label))
                reached = stop
        if reached < end:
            spanning[name].append((reached, end, ""))
    return spanning


def _score(name: str, utterance: Utterance, found: Alignment | None) -> list[object]:
    verdict = found and found.verdict
    score, doubtful = (round(verdict.score, 3), verdict.doubtful) if verdict else ("", not found)
    span = (found.words[0][0], found.words[-1][1]) if found else utterance.span or ("", "")
    path, speaker = utterance.recording or utterance.name, utterance.speaker or ""
    return [as_text(path), score, str(doubtful).lower(), as_text(name), as_text(speaker), *span]


def _words(found: Alignment) -> Iterator[list[object]]:
    words = [interval for interval in found.words if interval[2]]
    garbage = {start for start, _, phone in found.phones if phone == GARBAGE}
    scores = found.verdict.words.round(3).tolist() if found.verdict else [""] * len(words)
    for (start, end, word), score in zip(words, scores, strict=True):
        unknown = start in garbage
        yield [as_text(word), start, end, "" if unknown else score, str(unknown).lower()]


def _phones(found: Alignment) -> Iterator[list[object]]:
    words = iter(found.words)
    word = next(words)
    edges = (
        [["", ""]] * (len(found.phones) + 1)
        if found.intervals is None
        else found.intervals.tolist()
    )
    for index, (start, end, phone) in enumerate(found.phones):
        while word[1] <= start:
            word = next(words)
        if phone:
            yield [as_text(word[2]), as_text(phone), start, end, *edges[index], *edges[index + 1]]
