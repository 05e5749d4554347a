"""How well discovered units agree with reference phones."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Int

from sonorant.data.dataset import Dataset
from sonorant.data.formats.writers import write_csv
from sonorant.data.labels import Label, phone_name, read_labels
from sonorant.runtime.destinations import check_files_free
from sonorant.runtime.notices import listing, notify

if TYPE_CHECKING:
    import pandas

_SUFFIXES = (".textgrid", ".phn", ".lab", ".txt")
_TOLERANCE_SECONDS = 0.02
# TIMIT's labels that Lee & Hon (1989) count as one, after the first of each line.
_TIMIT_CLASSES = (
    "sil bcl dcl gcl kcl pcl tcl", "ah ax ax-h", "ih ix", "er axr", "uw ux", "hh hv", "n nx en",
    "ng eng", "l el", "m em", "aa ao", "sh zh",
)  # fmt: skip
_FOLDED = {phone: line.split()[0] for line in _TIMIT_CLASSES for phone in line.split()}


class Agreement(NamedTuple):
    """Over the labelled frames. NMI is 2 I / (H + H), so 1 is a perfect match and 0 none.

    A phone's boundary is found if a change of unit lies within 20 ms, and each counts once.
    `speaker_nmi` is None unless the data has groups. `table` has each unit's frames by phone.
    """

    units: int
    phone_nmi: float
    speaker_nmi: float | None
    boundary_precision: float
    boundary_recall: float
    boundary_f: float
    segments_per_phone: float
    table: "pandas.DataFrame"

    def figures(self) -> dict[str, float | None]:
        return {name: value for name, value in self._asdict().items() if name != "table"}

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the table, with a row for each unit and a column for each phone."""
        check_files_free([Path(path)], overwrite)
        rows = self.table.reset_index(allow_duplicates=True).to_numpy().tolist()
        write_csv(Path(path), ["unit", *self.table.columns], rows)


def reference_labels(
    folder: str | Path, data: Dataset, tier: str | None = None
) -> list[list[Label] | None]:
    """Each sequence's labels, from the file under `folder` that has its name, or else None."""
    if not Path(folder).is_dir():
        raise NotADirectoryError(f"{folder}: is not a folder of labels")
    files = [own for own in sorted(Path(folder).rglob("*")) if own.suffix.lower() in _SUFFIXES]
    # Beside a TextGrid, a .lab or .txt file is a transcript.
    files.sort(key=lambda own: -_SUFFIXES.index(own.suffix.lower()))
    by_name = {own.relative_to(folder).with_suffix("").as_posix(): own for own in files}
    paths = [by_name.get(name) for name in data.names]
    lacking = [name for name, path in zip(data.names, paths, strict=True) if path is None]
    if len(lacking) == len(data):
        raise ValueError(
            f"{folder}: has no label file named as a recording is, such as {lacking[0]}"
        )
    if lacking:
        notify(f"Left out {len(lacking)} recordings that have no labels: {listing(lacking, 3)}.")
    return [None if path is None else _phones(path, tier) for path in paths]


def _phones(path: Path, tier: str | None) -> list[Label]:
    folded = _FOLDED if path.suffix.lower() == ".phn" else {}
    labels = read_labels(path, tier)
    return [
        own._replace(text=phone_name(folded.get(own.text, own.text)) or "sil") for own in labels
    ]


def agreement(
    data: Dataset,
    states: Sequence[Int[np.ndarray, " _frames"]],
    labels: Sequence[Sequence[Label] | None],
) -> Agreement:
    """Compare each sequence's `states`, as from `fit.states(data)`, with its `labels`."""
    import pandas as pd

    period = data.period
    if not period or not data.times or any(times is None for times in data.times):
        raise ValueError(f"{data.names[0]}: has no times to match labels by; give its frame rate")
    # Only audio is timed at the centres of its frames.
    shift, reach = 0 if data.settings.audio else period / 2, round(_TOLERANCE_SECONDS / period)
    columns, counts = [], np.zeros(3)
    for times, units, own, group in zip(data.times, states, labels, data.group_index, strict=True):
        assert times is not None
        phones = np.full(len(times), None)
        for start, end, text in own or ():
            phones[slice(*np.searchsorted(times + shift, [start, end]))] = text
        labelled = phones.astype(bool)
        columns.append((units[labelled], phones[labelled], np.full(labelled.sum(), group)))
        counts += _boundary_counts(units[labelled], phones[labelled], reach)
    unit, phone, speaker = map(np.concatenate, zip(*columns, strict=True))
    hits, proposed, real = counts.tolist()
    if not real:
        raise ValueError("the labels have no boundary within the recordings")
    table = pd.crosstab(unit, phone, rownames=["unit"], colnames=["phone"])
    return Agreement(
        len(table),
        _nmi(table.to_numpy()),
        _nmi(pd.crosstab(unit, speaker).to_numpy()) if data.groups else None,
        hits / max(proposed, 1),
        hits / real,
        2 * hits / (proposed + real),
        proposed / real,
        table,
    )


def _boundary_counts(units: np.ndarray, phones: np.ndarray, reach: int) -> tuple[int, int, int]:
    """The boundaries that were found, those proposed, and the real ones."""
    proposed, real = (np.flatnonzero(own[1:] != own[:-1]) for own in (units, phones))
    free = np.ones(len(real), bool)
    for frame in proposed:
        near = np.arange(*np.searchsorted(real, [frame - reach, frame + reach + 1]))
        if len(near := near[free[near]]):
            free[near[abs(real[near] - frame).argmin()]] = False
    return int((~free).sum()), len(proposed), len(real)


def _nmi(counts: np.ndarray) -> float:
    from scipy.stats import entropy

    apart = entropy(counts.sum(0)) + entropy(counts.sum(1))
    return float(2 * (apart - entropy(counts.ravel())) / apart) if apart else 0.0
