"""Cross-validation: what each fold trains on, and which frames it scores."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sonorant.data.dataset import Dataset
from sonorant.inference.jobs import Job
from sonorant.inference.result import Fit

# With fewer independent terms than this, a standard error needs sequences cut into stretches.
LEAST_UNITS = 10
_STRETCHES = 20

type Terms = Float[np.ndarray, " terms"]


def summed(data: Dataset, steps: Sequence[np.ndarray]) -> Terms:
    """Frames' scores as terms that are nearly independent: one per group, or per long stretch."""
    if len(data.group_names) >= LEAST_UNITS:
        return np.bincount(data.group_index, [frames.sum() for frames in steps])
    flat = np.concatenate(steps)
    return np.array([part.sum() for part in np.array_split(flat, min(_STRETCHES, len(flat)))])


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
        return int((self.cuts[-1] - self.cuts[0]).sum())

    def training(self, job: Job, fold: int) -> Job:
        if self.method == "k-fold":
            rows = np.flatnonzero(self.cuts[fold] == self.cuts[fold + 1])
            return job.subset(self.data[rows], job.labels and [job.labels[row] for row in rows])

        def past(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            return [array[:end] for array, end in zip(arrays, self.cuts[fold], strict=True)]

        data = replace(self.data, sequences=tuple(past(self.data.sequences)), times=None)
        return job.subset(data, job.labels and past(job.labels))

    def terms(self, fit: Fit, fold: int) -> Terms:
        """What a fold's fit adds to the terms of all the folds."""
        steps = []
        # Scoring everything keeps one shape, and so one compiled program, for all folds.
        for scores, cuts in zip(fit.log_predictive(self.data), self.cuts.T, strict=True):
            own, window = np.zeros_like(scores), slice(cuts[fold], cuts[fold + 1])
            own[window] = scores[window]
            steps.append(own[cuts[0] :])
        return summed(self.data, steps)
