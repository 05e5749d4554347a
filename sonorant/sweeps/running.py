"""`sweep`: run what a spec asks for and is not yet done, then rank the results."""

import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sonorant.inference.comparison import Comparison, rank
from sonorant.inference.fitting import run_all
from sonorant.inference.resources import Resources
from sonorant.inference.result import Fit
from sonorant.inference.validation import Terms
from sonorant.runtime.checkpoint import discard
from sonorant.runtime.notices import listing, notify
from sonorant.runtime.progress import progress_bar
from sonorant.sweeps import cluster
from sonorant.sweeps.folder import SweepFolder
from sonorant.sweeps.plan import Plan
from sonorant.sweeps.spec import read_spec

type Scored = tuple[Fit, Terms | None]


class SweepResult(NamedTuple):
    """What a sweep found.

    Attributes:
        comparison: The runs, ranked by how well they predict data that they were not fitted to.
        fits: The folder of each run's fit to all the data, by the run's name. `sonorant.load_fit`
            opens it.
        failures: The cause of each failed fit, by its name.
    """

    comparison: Comparison
    fits: dict[str, Path]
    failures: dict[str, str]


def sweep(
    spec: str | Path,
    out: str | Path,
    *,
    scheduler: str | None = None,
    cache: str | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
    **resources: Any,
) -> SweepResult:
    """Fit a grid of models and settings, and rank the results.

    Every finished fit is saved, so calling it again does only what is missing or has failed. A fit
    that fails does not stop the others.

    Args:
        spec: A TOML file that names the data and has a `[[models]]` table for each kind of model.
            Every combination of a table's lists is fitted with every seed.
        out: The folder for the fits and their comparison.
        scheduler: The address of a Dask scheduler. By default the fits run in this process.
        cache: A folder that keeps the frames for reuse, as for `sonorant.load`.
        overwrite: Whether to replace fits in `out` that were made from other data or settings.
        progress: Whether to show a progress bar; by default only in a terminal or notebook.
        **resources: The fields of `sonorant.inference.Resources`, such as `memory` and `devices`.

    Returns:
        The ranking, the folder of each fit, and the cause of any failure.

    Example:
        ```toml
        inputs = ["recordings/"]
        folds = 5

        [[models]]
        model = "hmm"
        states = [4, 8, 16]
        ```

        ```py
        import sonorant

        result = sonorant.sweep("spec.toml", "results")
        best = sonorant.load_fit(result.fits[result.comparison[0].run])
        ```
    """
    parsed, folder = read_spec(Path(spec)), SweepFolder(Path(out))
    resources.setdefault("checkpoint", folder.checkpoints.resolve())
    limits = Resources(**resources)
    with ExitStack() as stack:
        client = scheduler and stack.enter_context(closing(cluster.connect(scheduler)))
        plan = Plan.of(parsed, cache)
        folder.begin(plan.jobs, overwrite)
        work = _Work(plan, folder, limits)
        if client:
            work.remotely(client, progress)
        else:
            work.here(progress)
    return work.result()


class _Work:
    def __init__(self, plan: Plan, folder: SweepFolder, resources: Resources) -> None:
        self.plan, self.folder, self.resources = plan, folder, resources
        self.failures, self.lock = dict(plan.refused), threading.Lock()
        self.missing = [index for index in range(len(plan.tasks)) if not self._done(index)]
        folder.write_failures(self.failures)

    def _done(self, index: int) -> bool:
        name, fold, key = self.plan.tasks[index]
        saved = fold is not None or self.folder.has_fit(name, self.plan.jobs[name])
        return saved and (key is None or self.folder.has_scores(key))

    def here(self, progress: bool | None) -> None:
        def finish(position: int, fitted: Callable[[], Fit]) -> None:
            index = self.missing[position]
            self._record(index, lambda: _scored(self.plan, index, fitted()))

        jobs = [self.plan.task_jobs[index] for index in self.missing]
        run_all(jobs, self.resources, finish, progress)

    def remotely(self, client: Any, progress: bool | None) -> None:
        tasks = [partial(_on_worker, index, self.resources) for index in self.missing]
        with progress_bar(progress, total=len(tasks), unit="fit") as bar:
            for position, result in cluster.run_remotely(client, self.plan, tasks):
                self._record(self.missing[position], result)
                bar.update()

    def _record(self, index: int, outcome: Callable[[], Scored]) -> None:
        task, job = self.plan.tasks[index], self.plan.task_jobs[index]
        try:
            fit, terms = outcome()
        except CancelledError:
            raise ConnectionError("the scheduler was lost; run the sweep again to resume") from None
        except Exception as error:
            with self.lock:
                self.failures[str(task)] = f"{type(error).__name__}: {error}"
                self.folder.write_failures(self.failures)
            return
        if task.fold is None and not self.folder.has_fit(task.name, job):
            replace(fit, data=job.data).save(self.folder.fit_path(task.name), overwrite=True)
        if task.key and terms is not None:
            self.folder.write_scores(task.key, terms, fit.outcome.converged)
        discard(self.resources.checkpoint, job.digest)

    def result(self) -> SweepResult:
        tasks, scores = self.plan.tasks, defaultdict(list)
        failed = {task.name for task in tasks if str(task) in self.failures}
        for name, _, key in tasks:
            if key and name not in failed:
                scores[name].append(self.folder.read_scores(key))
        if self.failures:
            name, cause = min(self.failures.items())
            summary = (
                f"{len(self.failures)} fits failed (see failures.json), such as {name}: {cause}"
            )
            if not scores:
                raise ValueError(f"{self.folder.path}: nothing can be ranked, since {summary}")
            notify(summary)
        if unsettled := [name for name, parts in scores.items() if not all(c for _, c in parts)]:
            notify(f"Scored by a fit that did not converge: {listing(unsettled)}.")
        terms = {name: np.sum([own for own, _ in parts], 0) for name, parts in scores.items()}
        comparison = rank(terms, self.plan.frames, self.plan.method, "The spec chose it.")
        self.folder.write_comparison(comparison)
        saved = (name for name, job in self.plan.jobs.items() if self.folder.has_fit(name, job))
        paths = {name: self.folder.fit_path(name) for name in saved}
        return SweepResult(comparison, paths, self.failures)


def _scored(plan: Plan, index: int, fit: Fit) -> Scored:
    """The fit without its data, which need not travel back from a worker, and its scores."""
    return replace(fit, data=None), plan.terms(index, fit)  # type: ignore[arg-type]


def _on_worker(index: int, resources: Resources, plan: Plan) -> Scored:
    return _scored(plan, index, cluster.run_on_worker(plan.task_jobs[index], resources))
