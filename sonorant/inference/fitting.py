"""`fit`: from a model and data to a posterior, by any driver."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from sonorant.data.dataset import Dataset
from sonorant.data.loading import as_dataset
from sonorant.inference.drivers.driver import AbstractDriver
from sonorant.inference.drivers.gibbs import Gibbs
from sonorant.inference.drivers.guide import Guide
from sonorant.inference.drivers.nuts import NUTS
from sonorant.inference.drivers.optimizers import EM, VI
from sonorant.inference.drivers.stochastic import SVI
from sonorant.inference.findings import notices_of_result
from sonorant.inference.jobs import Job, run, sharing_programs
from sonorant.inference.model import AbstractModel
from sonorant.inference.part import AbstractStagedModel, check_count
from sonorant.inference.problem import encode_parameters
from sonorant.inference.program.program import Program, as_model
from sonorant.inference.resources import Resources
from sonorant.inference.result import Fit
from sonorant.inference.spikes import check_not_discrete
from sonorant.runtime.notices import listing, notify, recorded_notices
from sonorant.runtime.parallel import CAPACITY, side_by_side
from sonorant.runtime.progress import progress_bar
from sonorant.runtime.resumable import setting

DRIVERS: dict[str, Any] = {driver.name: driver for driver in (EM, VI, SVI, Gibbs, NUTS, Guide)}


def fit(
    model: AbstractModel | AbstractStagedModel | Callable,
    data: Any,
    method: str | None = None,
    seed: int = 0,
    *,
    frozen: Mapping[str, Any] | None = None,
    start: Mapping[str, Any] | None = None,
    labels: Sequence[Any] | None = None,
    precision: str = "auto",
    progress: bool | None = None,
    **settings: Any,
) -> Fit:
    """Fit a model to data, by optimising or by sampling its posterior.

    Args:
        model: One of `sonorant.models`, or a NumPyro function of the data that observes it
            through a `HiddenMarkov` or a `LinearStateSpace`.
        data: A `Dataset`, or anything that `sonorant.load` takes: paths, DataFrames, or arrays of
            shape (frames, features) in which NaN is missing.
        method: "em", "vi", "svi", "gibbs", "nuts" or "guide"; by default the model's own.
        seed: Decides every random choice, so the same call gives the same fit.
        frozen: Parameters to hold fixed, by the names and in the units of `Fit.parameters`.
        start: Parameters to start from, likewise.
        labels: For each sequence, None or its known states, with -1 where unknown.
        precision: "float32" or "float64" for work on frames. "auto" uses float32 on large data,
            and starts again in float64 if rounding matters. Parameters are always float64.
        progress: Show a bar on standard error; by default only in a terminal or notebook.
        **settings: The fields of the method's class in `sonorant.inference`, such as
            `max_iterations`, `tolerance`, `restarts`, `chains`, `warmup` and `draws`; and those of
            `Resources`: `memory`, `devices`, `lanes`, `checkpoint` and `checkpoint_seconds`.

    Returns:
        A `Fit`, or a `TubeFit` for the acoustic tube. If it did not converge, a
            `SonorantWarning` says why.

    Example:
        ```py
        fit = sonorant.fit(GaussianHMM(3), "series.csv", method="gibbs")
        print(fit.table())
        ```
    """
    check_count("seed", seed, least=0)
    given = {"frozen": frozen, "start": start, "labels": labels}
    settings |= {name: value for name, value in given.items() if value is not None}
    if isinstance(model, AbstractStagedModel):
        return model.fit_in_stages(data, method, seed, **settings)
    resources = Resources.taken_from(settings)
    job = make_job(model, data, method, seed, precision=precision, **settings)
    return complete(job, resources, progress)


def complete(job: Job, resources: Resources, progress: bool | None = None) -> Fit:
    """Run a job, and say what the user should know of its result."""
    with progress_bar(progress) as bar:
        result = run(job, resources, bar)
    for notice in notices_of_result(result):
        notify(notice)
    return result


def fit_many(
    models: AbstractModel | Callable | Sequence[AbstractModel | Callable],
    datasets: Sequence[Any] | Mapping[str, Any],
    method: str | None = None,
    seeds: int | Sequence[int] = 0,
    *,
    progress: bool | None = None,
    keep_going: bool = False,
    **settings: Any,
) -> Any:
    """Many fits, side by side and in as few compiled programs as their shapes allow.

    Fit i is of `models[i]` to `datasets[i]` from `seeds[i]`, and a single one serves them all.

    Args:
        models: One model, or one for each fit.
        datasets: A list or dict of what `fit` takes as data; for one data set, `[data]`.
        method: As for `fit`.
        seeds: One seed, or one for each fit.
        progress: Show a bar on standard error; by default only in a terminal or notebook.
        keep_going: If a fit fails, leave its error in the result and go on with the others.
        **settings: The other arguments of `fit`.

    Returns:
        A list of `Fit`, or a dict with the keys of `datasets`.

    Example:
        ```py
        fits = sonorant.fit_many([GaussianHMM(count) for count in (2, 3, 4)], [data])
        by_speaker = sonorant.fit_many(GaussianHMM(5), data.by_group())
        ```
    """
    if isinstance(datasets, str | Dataset) or not isinstance(datasets, Sequence | Mapping):
        raise TypeError("datasets must be a list or dict of data sets; for one, pass [data]")
    keys = list(datasets) if isinstance(datasets, Mapping) else None
    columns: dict[str, list] = {
        "models": list(models) if isinstance(models, Sequence) else [models],
        "datasets": list(datasets.values() if isinstance(datasets, Mapping) else datasets),
        "seeds": np.atleast_1d(seeds).tolist(),
    }
    count = len(keys) if keys else max(map(len, columns.values()))
    for name, items in columns.items():
        if len(items) not in (1, count) or not items:
            raise ValueError(f"there are {len(items)} {name} for {count} fits")
    if not any(as_model(model).loading for model in columns["models"]):
        columns["datasets"] = list(map(as_dataset, columns["datasets"]))
    resources = Resources.taken_from(settings)
    names: Sequence[Any] = keys or range(count)
    rows = zip(*(items * (count // len(items)) for items in columns.values()), strict=True)
    jobs = [make_job(model, data, method, seed, **settings) for model, data, seed in rows]

    def finish(index: int, work: Callable[[], Fit]) -> Fit | Exception:
        try:
            return work()
        except (ValueError, FloatingPointError) as error:
            error.add_note(f"This was fit {names[index]!r}.")
            if not keep_going:
                raise
            return error

    results = run_all(sharing_programs(jobs), resources, finish, progress)
    for name, result in zip(names, results, strict=True):
        notices = notices_of_result(result) if isinstance(result, Fit) else [f"It failed: {result}"]
        for notice in notices:
            notify(f"Fit {name!r}: {notice}")
    return dict(zip(keys, results, strict=True)) if keys else results


def run_all[T](
    jobs: Sequence[Job],
    resources: Resources,
    finish: Callable[[int, Callable[[], Fit]], T],
    progress: bool | None = None,
) -> list[T]:
    """`finish(index, work)` for the jobs, side by side, where `work()` returns the fit."""
    capacity = resources.capacity(max((job.bytes for job in jobs), default=1))

    def task(index: int) -> T:
        work = partial(run, jobs[index], resources, tqdm(disable=True), CAPACITY.get())
        result = finish(index, work)
        bar.update()
        return result

    with progress_bar(progress, total=len(jobs), unit="fit") as bar, setting(CAPACITY, capacity):
        return side_by_side([partial(task, index) for index in range(len(jobs))])


def make_job(
    model: AbstractModel | Callable,
    data: Any,
    method: str | None,
    seed: int,
    *,
    frozen: Mapping[str, Any] | None = None,
    start: Mapping[str, Any] | None = None,
    labels: Sequence[Any] | None = None,
    precision: str = "auto",
    **settings: Any,
) -> Job:
    """The arguments of `fit`, checked."""
    check_count("seed", seed, least=0)
    model = as_model(model)
    driver = choose_driver(model, method, settings)
    if precision not in ("auto", "float32", "float64"):
        raise ValueError(f"precision must be 'auto', 'float32' or 'float64', not {precision!r}")
    grows = model.has_default_limit and not (frozen or start)
    with recorded_notices() as given:
        given += data.notices if isinstance(data, Dataset) else ()
        data = model.read(data)
        model, encoding = model.adapt(data)
        model.check(data, encoding)
    program = Program.of(model, encoding, data)
    if driver.name == "em" and not program.structure.has_mode:
        others = listing([name for name in DRIVERS if name != "em"])
        raise ValueError(f"{model.title} cannot be fitted by 'em'; use {others}")
    if data.inputs and model.built_in and encoding.input_mean is None:
        raise ValueError(
            f"{model.title} takes no inputs; name them in an HMM's emission_inputs or "
            "transition_inputs, or write a program that reads data.inputs"
        )
    if not frozen:
        check_not_discrete(program, data)
    with jax.enable_x64(True):
        fixed, first = (jax.device_get(encode_parameters(program, own)) for own in (frozen, start))
    known = _known_states(labels, data)
    _check_label_range(known, program.structure.num_states or 1)
    job = Job(program, data, driver, int(seed), precision, known, fixed, first, grows=grows)
    return dataclasses.replace(job, notices=tuple(dict.fromkeys(given)))


def job_of(original: Fit) -> Job:
    """The job that fits the same model to the same data, from a fresh start."""
    settings = dict(original.settings)
    seed, precision = settings.pop("seed"), settings.pop("precision").replace("float32", "auto")
    driver = choose_driver(original.model, original.method, settings)
    given = original.program, original.data, driver, seed, precision
    return Job(*given, original.labels, original.frozen)


def choose_driver(
    model: AbstractModel, method: str | None, settings: dict[str, Any]
) -> AbstractDriver:
    method = method or model.default_method
    if method not in DRIVERS:
        raise ValueError(
            f"{model.title} cannot be fitted by {method!r}; use {listing(list(DRIVERS))}"
        )
    known = [field.name for field in dataclasses.fields(DRIVERS[method])]
    for name in settings:
        if name not in known:
            raise ValueError(f"{method} has no setting {name!r}; it has {listing(known)}")
    return DRIVERS[method](**settings)


def _known_states(labels: Sequence[Any] | None, data: Dataset) -> list[np.ndarray] | None:
    if labels is None:
        return None
    if len(data) == 1 and len(labels) and np.isscalar(labels[0]):
        labels = [labels]
    if len(labels) != len(data):
        raise ValueError(f"there are labels for {len(labels)} sequences, but {len(data)} sequences")
    known = []
    for name, length, states in zip(data.names, data.lengths, labels, strict=True):
        states = np.full(length, -1) if states is None else np.nan_to_num(states, nan=-1)
        if states.shape != (length,):
            raise ValueError(f"{name}: has {length} frames, but labels of shape {states.shape}")
        if states.dtype.kind not in "iufb" or (states % 1 != 0).any() or (states < -1).any():
            raise ValueError(f"{name}: labels must be state numbers from 0, or -1 if unknown")
        known.append(states)
    return known


def _check_label_range(labels: list[np.ndarray] | None, count: int) -> None:
    if labels is not None and (highest := int(max(map(np.max, labels)))) >= count:
        raise ValueError(f"a label is {highest}, but the states are 0 to {count - 1}")
