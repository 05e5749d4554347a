"""The fits of a sweep, and how each is scored."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sonorant.data.dataset import Dataset
from sonorant.data.loading import conforming, load
from sonorant.inference.comparison import check_comparable, check_unseen
from sonorant.inference.fitting import make_job
from sonorant.inference.jobs import Job, sharing_programs
from sonorant.inference.result import Fit
from sonorant.inference.validation import Terms, Validation, summed
from sonorant.sweeps.spec import Spec


class Task(NamedTuple):
    """A candidate's fit to all the data, or with `fold` to a part. `key` names its scores."""

    name: str
    fold: int | None
    key: str | None

    def __str__(self) -> str:
        return self.name + ("" if self.fold is None else f", fold {self.fold + 1}")


@dataclass(frozen=True)
class Plan:
    """`jobs` has each candidate's fit to all the data, and `refused` says why any has none."""

    jobs: dict[str, Job]
    refused: dict[str, str]
    test: Dataset | Validation

    @staticmethod
    def of(spec: Spec, cache: str | None) -> "Plan":
        data, jobs, refused = load(spec.inputs, **spec.loading, cache=cache), {}, {}
        for name, model, method, seed, settings in spec.candidates:
            try:
                jobs[name] = make_job(model, data, method, seed, **settings)
            except ValueError as error:
                refused[name] = str(error)
        if not jobs:
            raise ValueError(f"no model can be fitted: {next(iter(refused.values()))}")
        check_comparable(jobs)
        if not spec.held_out:
            return Plan(jobs, refused, Validation.of(data, "auto", spec.folds))
        unseen = conforming(spec.held_out, data)
        check_unseen(data, unseen)
        return Plan(jobs, refused, unseen)

    @property
    def method(self) -> str:
        return self.test.method if isinstance(self.test, Validation) else "held-out"

    @property
    def frames(self) -> int:
        if isinstance(self.test, Validation):
            return self.test.frames
        return int(self.test.observed_lengths.sum())

    @cached_property
    def tasks(self) -> list[Task]:
        test, tasks = self.test, []
        for name, job in self.jobs.items():
            if isinstance(test, Dataset):
                both = hashlib.sha256((job.digest + test.digest).encode()).hexdigest()[:24]
                tasks.append(Task(name, None, f"{both}-held-out"))
            else:
                keys = (f"{job.digest}-{n + 1}-of-{test.folds}" for n in range(test.folds))
                tasks += [Task(name, None, None), *(Task(name, *each) for each in enumerate(keys))]
        return tasks

    @cached_property
    def task_jobs(self) -> list[Job]:
        """A candidate's folds share its shape. Other candidates have no say, so that adding one
        changes no result.
        """
        jobs = []
        for job in self.jobs.values():
            folds = range(self.test.folds if isinstance(self.test, Validation) else 0)
            jobs += sharing_programs([job, *(self.test.training(job, n) for n in folds)])  # type: ignore[union-attr]
        return jobs

    def terms(self, index: int, fit: Fit) -> Terms | None:
        fold = self.tasks[index].fold
        if isinstance(self.test, Dataset):
            return summed(self.test, fit.log_predictive(self.test))
        return None if fold is None else self.test.terms(fit, fold)
