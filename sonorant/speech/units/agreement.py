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
    """How well discovered units match reference phones, over the labelled frames.

    Normalised mutual information (NMI) is twice the mutual information over the sum of the two
    entropies, so 1 is a perfect match and 0 is none. A phone's boundary is found if a change of
    unit lies within 20 ms of it, and each change counts once.

    Attributes:
        units: The number of units that occur.
        phone_nmi: The NMI of units and phones.
        speaker_nmi: The NMI of units and speakers, which is better low. It is None unless the data
            has groups.
        boundary_precision: The share of the changes of unit that find a boundary.
        boundary_recall: The share of the boundaries that are found.
        boundary_f: The harmonic mean of those two.
        segments_per_phone: The number of changes of unit for each change of phone.
        table: Counts of frames, with a row for each unit and a column for each phone.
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
        """Every field but the `table`, by name."""
        return {name: value for name, value in self._asdict().items() if name != "table"}

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the `table` as CSV.

        Args:
            path: The file.
            overwrite: Whether to replace a file that is there.
        """
        check_files_free([Path(path)], overwrite)
        rows = self.table.reset_index(allow_duplicates=True).to_numpy().tolist()
        write_csv(Path(path), ["unit", *self.table.columns], rows)


def reference_labels(
    folder: str | Path, data: Dataset, tier: str | None = None
) -> list[list[Label] | None]:
    """Read the phone labels of a data set's recordings, for `agreement`.

    Stress is dropped, every name for silence becomes "sil", and TIMIT's phones are folded into the
    classes of Lee and Hon (1989).

    Args:
        folder: A folder with a `.TextGrid`, `.phn`, `.lab` or `.txt` file for each sequence, at the
            path that is the sequence's name.
        data: The sequences.
        tier: The TextGrids' tier. By default it is the only one, or that of the phones.

    Returns:
        For each sequence, its intervals as (start, end, phone) in seconds, or None if it has no
            file.
    """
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
    """Score the units that a fit has found against reference phones.

    Args:
        data: The sequences, which must have times.
        states: For each sequence, the unit of each frame, as from `fit.states(data)`.
        labels: For each sequence, its intervals as (start, end, phone) in seconds, or None to leave
            it out. `reference_labels` reads them.

    Returns:
        The mutual information of units and phones, and the accuracy of the boundaries.

    Example:
        ```python
        import numpy as np
        import sonorant
        from sonorant.speech.units import agreement

        data = sonorant.load(np.random.default_rng(0).normal(size=(100, 2)), frame_rate=100)
        states = [np.repeat([7, 3], 50)]
        labels = [[(0.0, 0.51, "a"), (0.51, 1.0, "s")]]
        print(agreement(data, states, labels).figures())
        ```
    """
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
