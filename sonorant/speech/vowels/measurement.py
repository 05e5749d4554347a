"""One row for each vowel: its pitch and formants, their normalised values, and any doubts."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sonorant.data.formats.writers import as_text, write_csv
from sonorant.models.tube.model import AcousticTube
from sonorant.models.tube.result import Analysis
from sonorant.models.tube.stages import TRANSITION, frames_within
from sonorant.runtime.progress import progress_bar
from sonorant.speech.analysis import recordings_beside_labels
from sonorant.speech.vowels.aligned import AlignerNotes
from sonorant.speech.vowels.summaries import ENDS, mean_over, value_at
from sonorant.speech.vowels.tokens import Token, Turns, read_turns

FORMANTS = ["f1", "f2", "f3"]
_TRACKS = ("f0", *FORMANTS)
_RIVAL_SHARE, _SHORTEST = 0.05, 0.05
# A speaker is normalised from at least so many tokens of so many phones.
_LEAST_TOKENS, _LEAST_PHONES = 10, 3
# Among so many tokens of a speaker's phone, one is an outlier at so many robust deviations, each
# of which is taken to be at least the last.
_LEAST_FOR_OUTLIERS, _OUTLYING, _LEAST_DEVIATION = 6, 4.0, 0.06


def measure(
    audio: Any,
    textgrids: str | Path | None = None,
    *,
    tier: str | None = None,
    phones: Collection[str] | None = None,
    at: float | Sequence[float] = (),
    speakers: str | int | None = None,
    model: AcousticTube | None = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Measure the pitch, formants and duration of every vowel in a set of TextGrids.

    Each speaker's recordings are analysed together by the acoustic tube. Tokens that deserve a look
    are marked.

    Args:
        audio: A file or a folder of recordings, or a list of them.
        textgrids: The folder of the TextGrids, if they are not beside the audio. Each has its
            recording's name.
        tier: The tier of phones. By default it is the only one, or the one called "phones".
        phones: The labels to measure, or patterns such as `"*1"`. By default they are the vowels of
            ARPAbet, IPA or SAMPA.
        at: Further points to measure, in percent of each vowel. Its middle always is.
        speakers: Who speaks in a recording: its "folder", the "file" alone, "one" for all, or a
            number of the name's first characters. By default it is the name in the tier, or else
            the subfolder, or else the file.
        model: An `AcousticTube`, to set the range of pitch.
        progress: Whether to show a progress bar; by default only in a terminal or notebook.

    Returns:
        A row for each vowel, in seconds and Hz. It has `file`, `speaker`, `word`, `phone`, `start`
            and `end`; `f0` to `f3` at the middle, with 90% intervals in `_low` and `_high`; their
            means and normalised values; and `doubtful`, with the reasons in `doubts`.

    Example:
        ```py
        from sonorant.speech import measure

        table = measure("corpus/", textgrids="aligned/", at=[20, 80])
        print(table[~table.doubtful].groupby("phone")[["f1", "f2"]].median())
        ```
    """
    points = np.atleast_1d(at).tolist()
    study = Study.of(audio, textgrids, tier, phones, points, speakers)
    return study.measure(model or AcousticTube(), progress)


class Study(NamedTuple):
    """What is to be measured, with all but the audio read and checked."""

    turns: list[Turns]
    notes: AlignerNotes
    points: Sequence[float]

    @classmethod
    def of(
        cls,
        audio: Any,
        textgrids: str | Path | None,
        tier: str | None,
        phones: Collection[str] | None,
        points: Sequence[float],
        speakers: str | int | None,
    ) -> "Study":
        for point in points:
            if not 0 <= point <= 100 or 0 < point < 1:
                raise ValueError(f"a point is a percentage of the vowel, such as 20, not {point:g}")
        folder = None if textgrids is None else Path(textgrids)
        wanted = [phones] if isinstance(phones, str) else phones
        rule = None if speakers is None else str(speakers)
        turns = read_turns(recordings_beside_labels(audio), folder, tier, wanted, rule)
        return cls(turns, AlignerNotes(folder), points)

    def measure(self, model: AcousticTube, progress: bool | None = None) -> pd.DataFrame:
        # A speaker's recordings are analysed together, and the table keeps the files' order.
        order = sorted(range(len(self.turns)), key=lambda index: self.turns[index].speaker)
        turns, rows = [self.turns[index] for index in order], {}
        analyses = model.analyze(
            [own.recording for own in turns],
            speakers=[own.speaker for own in turns],
            vowels=[[token.label for token in own.tokens] for own in turns],
        )
        counted = progress_bar(progress, analyses, total=len(turns), unit="file")
        for index, own, analysis in zip(order, turns, counted, strict=True):
            rows[index] = [_row(analysis, own, one, self.points, self.notes) for one in own.tokens]
        table = pd.DataFrame([row for index in sorted(rows) for row in rows[index]])
        pairs = zip(table.pop("doubts"), _outliers(table), strict=True)
        doubts = [[*own, "outlier"] if odd else own for own, odd in pairs]
        flags = {"doubtful": [*map(bool, doubts)], "doubts": [*map(" ".join, doubts)]}
        return pd.concat([table, _normalized(table), pd.DataFrame(flags)], axis=1)


def _row(
    analysis: Analysis, turns: Turns, token: Token, at: Sequence[float], notes: AlignerNotes
) -> dict[str, Any]:
    start, end, phone = token.label
    row: dict[str, Any] = {"file": turns.recording.name, "speaker": turns.speaker}
    row |= {"word": token.word, "phone": phone, "start": start, "end": end}

    def add(name: str, estimate: Any) -> None:
        row.update({name + side: value for side, value in zip(ENDS, estimate, strict=True)})

    for suffix, point in {"": 50, **{f"_{point:g}": point for point in at}}.items():
        for name in _TRACKS:
            add(name + suffix, value_at(analysis, name, start + (end - start) * point / 100))
    first, last = (min(n, len(analysis.time) - 1) for n in frames_within(token.label, TRANSITION))
    for name in _TRACKS:
        add(f"{name}_mean", mean_over(analysis, name, first, last))
    add("duration", (end - start, *notes.duration_interval(turns.grid, token.label)))
    row |= {"previous": token.previous, "following": token.following}
    row["creak"] = float(analysis["creak"][first : last + 1].mean())
    doubts = {
        "unmeasured": np.isnan([row[name] for name in FORMANTS]).any(),
        "numbering": (analysis["numbering_doubt"][first : last + 1] >= _RIVAL_SHARE).any(),
        "short": end - start < _SHORTEST - 1e-9,
        "high-pitch": row["f0"] > row["f1"],
        "alignment": notes.is_doubtful(turns.grid, token.label),
    }
    return row | {"doubts": [name for name, holds in doubts.items() if holds]}


def _outliers(table: pd.DataFrame) -> list[bool]:
    logs, keys = np.log(table[FORMANTS]), [table["speaker"], table["phone"]]
    gaps = (logs - logs.groupby(keys).transform("median")).abs()
    deviation = (1.4826 * gaps.groupby(keys).transform("median")).clip(lower=_LEAST_DEVIATION)
    enough = logs.groupby(keys).transform("count") >= _LEAST_FOR_OUTLIERS
    return ((gaps > _OUTLYING * deviation) & enough).any(axis=1).tolist()


def _normalized(table: pd.DataFrame) -> pd.DataFrame:
    """Lobanov's z-scores, and Nearey's ratios to the speaker's geometric mean of F1 to F3."""
    hertz, speaker = table[FORMANTS], table["speaker"]
    each, logs = hertz.groupby(speaker), np.log(hertz).groupby(speaker)
    lobanov = (hertz - each.transform("mean")) / each.transform("std")
    nearey = hertz.div(np.exp(logs.transform("mean").mean(axis=1, skipna=False)), axis=0)
    qualities = table["phone"].str.rstrip("012").groupby(speaker).transform("nunique")
    enough = (each.transform("count")["f1"] >= _LEAST_TOKENS) & (qualities >= _LEAST_PHONES)
    both = pd.concat([lobanov.add_suffix("_lobanov"), nearey.add_suffix("_nearey")], axis=1)
    return both.where(enough, axis=0)


def write_vowels(path: Path, table: pd.DataFrame) -> None:
    """A CSV file, with empty cells for NaN."""

    def cell(name: str, value: Any) -> str:
        if isinstance(value, str):
            return as_text(value)
        if isinstance(value, bool):
            return str(value).lower()
        digits = 10 if name in ("start", "end") else 6
        return "" if np.isnan(value) else f"{value:.{digits}g}"

    rows = table.itertuples(index=False)
    write_csv(path, list(table), ([*map(cell, table.columns, row)] for row in rows))
