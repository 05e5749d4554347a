"""What `sonorant align` leaves beside its TextGrids: boundaries' intervals, and doubtful files."""

from pathlib import Path

import numpy as np

from sonorant.data.formats.tables.delimited import read_table
from sonorant.data.formats.writers import as_text
from sonorant.data.labels import Label

_BOUNDS = ["start", "end", "start_low", "start_high", "end_low", "end_high"]
# A boundary that differs by more than this many seconds has been moved since.
_SAME_TIME = 0.0006


class AlignerNotes:
    """Both tables are optional. Files are named as their TextGrids are under the folder."""

    def __init__(self, folder: Path | None) -> None:
        self.boundaries: dict[str, np.ndarray] = {}
        self.doubtful: dict[str, list[np.ndarray]] = {}
        if folder and (folder / "boundaries.csv").is_file():
            table = read_table(folder / "boundaries.csv").without_blank_rows()
            times = table.numbers([table.find(name) for name in _BOUNDS])
            rows = table.cells.groupby(table.find("file")).indices
            self.boundaries = {as_text(str(name)): times[own] for name, own in rows.items()}
        if folder and (folder / "scores.csv").is_file():
            table = read_table(folder / "scores.csv").without_blank_rows()
            marks = table.cells[table.find("doubtful")].str.casefold()
            # A long recording has a row for each utterance, with its times.
            spans = np.full((len(marks), 2), np.nan)
            if table.has("start") and table.has("end"):
                spans = table.numbers([table.find("start"), table.find("end")])
            for name, mark, span in zip(table.cells[table.find("file")], marks, spans, strict=True):
                if mark in ("true", "1", "yes"):
                    self.doubtful.setdefault(as_text(name), []).append(span)

    def is_doubtful(self, grid: str, label: Label) -> bool:
        spans = self.doubtful.get(as_text(grid), [])
        return any(not (label.end <= start or label.start >= end) for start, end in spans)

    def duration_interval(self, grid: str, label: Label) -> tuple[float, float]:
        """The two boundaries' errors are taken as independent. An edited phone has no interval."""
        rows = self.boundaries.get(as_text(grid), np.zeros((0, len(_BOUNDS))))
        found = rows[(abs(rows[:, :2] - label[:2]) < _SAME_TIME).all(1)]
        if not len(found):
            return np.nan, np.nan
        start, end, start_low, start_high, end_low, end_high = found[0]
        shorter = np.hypot(max(start_high - start, 0), max(end - end_low, 0))
        longer = np.hypot(max(start - start_low, 0), max(end_high - end, 0))
        return max(label.end - label.start - shorter, 0), label.end - label.start + longer
