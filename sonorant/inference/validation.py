"""Cross-validation: what each fold trains on, and which frames it scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sonorant.data.dataset import Dataset
from sonorant.inference.jobs import Job
from sonorant.inference.result import Fit

# With fewer independent terms than this, a standard error needs sequences cut into stretches.
LEAST_UNITS = 10
_STRETCHES = 20

# Scores summed over long stretches of each sequence or group.
type Terms = Float[np.ndarray, "units stretches"]


def summed(data: Dataset, steps: Sequence[np.ndarray]) -> Terms:
    units = len(data.group_names)
    if units >= LEAST_UNITS:
        return np.bincount(data.group_index, [frames.sum() for frames in steps])[:, None]
    members = (np.flatnonzero(data.group_index == unit).tolist() for unit in range(units))
    scores = [np.concatenate([steps[index] for index in own]) for own in members]
    count = min(-(-_STRETCHES // units), max(map(len, scores)))
    return np.array([[part.sum() for part in np.array_split(own, count)] for own in scores])


def standard_error(terms: Terms) -> float:
    """Of the total. A few whole units can agree by chance, so stretches set a lower limit."""
    samples = [values for values in (terms.sum(1), terms.ravel()) if len(values) > 1]
    return max((float(own.std(ddof=1) * len(own) ** 0.5) for own in samples), default=np.inf)


class Validation(NamedTuple):
    """Fold k scores the frames of each sequence from `cuts[k]` up to `cuts[k + 1]`.

    "k-fold" gives each sequence whole to one fold, which trains on the others. "forward" shares
    out each sequence's second half, and trains on what comes before.
    """

    data: Dataset
    method: str
    cuts: Int[np.ndarray, "folds+1 sequences"]

    @staticmethod
    def of(data: Dataset, method: str, folds: int) -> "Validation":
        """`method` may be "auto", which is "k-fold" if there are sequences or groups enough."""
        units = len(data.group_names)
        if method == "forward" or (method == "auto" and units < folds):
            cuts = np.ceil(np.linspace(0.5, 1, folds + 1)[:, None] * data.lengths).astype(int)
            if (cuts[0] == cuts[-1]).all():
                raise ValueError("the sequences are too short for forward validation")
            return Validation(data, "forward", cuts)
        if units < folds:
            raise ValueError(
                f"{folds} folds need as many sequences or groups, but there are {units}"
            )
        fold = (np.random.default_rng(0).permutation(units) % folds)[data.group_index]
        return Validation(data, "k-fold", (np.arange(folds + 1)[:, None] > fold) * data.lengths)

    @property
    def folds(self) -> int:
        return len(self.cuts) - 1

    @property
    def frames(self) -> int:
        scored = (frames[first:] for frames, first in zip(self.data, self.cuts[0], strict=True))
        return sum(int((~np.isnan(frames).all(1)).sum()) for frames in scored)

    def training(self, job: Job, fold: int) -> Job:
        if self.method == "k-fold":
            rows = np.flatnonzero(self.cuts[fold] == self.cuts[fold + 1])
            return job.subset(self.data[rows], job.labels and [job.labels[row] for row in rows])

        ends = self.cuts[fold]
        labels = job.labels and [own[:end] for own, end in zip(job.labels, ends, strict=True)]
        return job.subset(self.data.beginnings(ends), labels)

    def terms(self, fit: Fit, fold: int) -> Terms:
        """What a fold's fit adds to the terms of all the folds."""
        steps = []
        # Scoring everything keeps one shape, and so one compiled program, for all folds.
        for scores, cuts in zip(fit.log_predictive(self.data), self.cuts.T, strict=True):
            own, window = np.zeros_like(scores), slice(cuts[fold], cuts[fold + 1])
            own[window] = scores[window]
            steps.append(own[cuts[0] :])
        return summed(self.data, steps)
