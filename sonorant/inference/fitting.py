"""`fit`: from a model and data to a posterior, by any driver."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from sonorant.data.batch import Packing
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding
from sonorant.data.loading import as_dataset
from sonorant.data.notices import listing, notify
from sonorant.inference.driver import AbstractDriver
from sonorant.inference.guide import Guide
from sonorant.inference.mcmc import NUTS, Gibbs
from sonorant.inference.model import AbstractModel, AbstractStagedModel, Features
from sonorant.inference.optimizers import EM, VI
from sonorant.inference.parts import check_count
from sonorant.inference.problem import (
    NonFiniteError,
    Outcome,
    PrecisionError,
    Problem,
    encode_parameters,
    log_predictive,
)
from sonorant.inference.result import Fit
from sonorant.inference.stochastic import SVI

DRIVERS: dict[str, Any] = {driver.name: driver for driver in (EM, VI, SVI, Gibbs, NUTS, Guide)}
_MOST_VALUES_IN_FLOAT64 = 100_000


def fit(
    model: AbstractModel | AbstractStagedModel,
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
    """Fit `model` to `data`, which is anything that `sonorant.load` takes or returns.

    Args:
        method: "em", "vi", "svi", "gibbs", "nuts" or "guide"; by default the model's own.
        frozen: Parameters to hold fixed, by the names and in the units of `Fit.parameters`.
        start: Parameters to start from, likewise.
        labels: For each sequence, None or its known states, with -1 where unknown.
        precision: "float32" or "float64" for work on frames. "auto" uses float32 on large data,
            and starts again in float64 if rounding matters. Parameters are always float64.
        progress: Show a bar on standard error; by default only in a terminal or notebook.
        settings: The fields of the method's class in `sonorant.inference`, such as
            `max_iterations`, `tolerance`, `restarts`, `chains`, `warmup` and `draws`.
    """
    check_count("seed", seed, least=0)
    if isinstance(model, AbstractStagedModel):
        given = {"frozen": frozen, "start": start, "labels": labels}
        settings |= {name: value for name, value in given.items() if value is not None}
        return model.fit_in_stages(data, method, seed, **settings)
    if not isinstance(model, AbstractModel):
        raise TypeError(f"model must be a model such as GaussianHMM(3), not {model!r}")
    driver = choose_driver(model, method, settings)
    if precision not in ("auto", "float32", "float64"):
        raise ValueError(f"precision must be 'auto', 'float32' or 'float64', not {precision!r}")
    data = as_dataset(data)
    model, encoding = model.adapt(data)
    model.check(data, encoding)
    with jax.enable_x64(True):
        fixed, first = (encode_parameters(model, encoding, values) for values in (frozen, start))
    job = _Job(model, encoding, fixed, first, driver, int(seed), precision)
    result = _run(job, data, _known_states(labels, data), model.pack(data), progress)
    _report(result)
    return result


def refit(original: Fit, data: Dataset, labels: list[np.ndarray] | None) -> Fit:
    """The same fit, from a fresh start, on a part of its data.

    The encoding and the shape of the batch stay, so scores are comparable and nothing recompiles.
    """
    settings = dict(original.settings)
    model, seed, precision = original.model, settings.pop("seed"), settings.pop("precision")
    driver = choose_driver(model, original.method, settings)
    job = _Job(
        model,
        original.encoding,
        original.frozen,
        {},
        driver,
        seed,
        "auto" if precision == "float32" else precision,
    )
    return _run(job, data, labels, model.pack(data, model.pack(original.data).shape), False)


class _Job(NamedTuple):
    model: AbstractModel
    encoding: Encoding
    frozen: Features
    start: Features
    driver: AbstractDriver
    seed: int
    precision: str


def _run(
    job: _Job,
    data: Dataset,
    labels: list[np.ndarray] | None,
    packing: Packing,
    progress: bool | None,
) -> Fit:
    model, encoding, driver = job.model, job.encoding, job.driver
    sequences = [encoding.apply(frames) for frames in data]
    large = data.num_frames * data.num_features > _MOST_VALUES_IN_FLOAT64 and model.single_precision
    dtypes = {"auto": ["float32"] * large + ["float64"]}.get(job.precision, [job.precision])
    hidden = None if progress is None else not progress
    with jax.enable_x64(True), tqdm(disable=hidden, leave=False) as bar:
        for dtype in dtypes:
            batch = jax.device_put(packing.batch(sequences, dtype, labels))
            problem = Problem(model, encoding, batch, job.frozen, job.start)
            _check_label_range(problem)
            try:
                outcome = driver.run(problem, np.random.default_rng(job.seed), bar)
                break
            except PrecisionError as error:
                if dtype == dtypes[-1]:
                    raise PrecisionError(f"{error}; use precision='auto' or 'float64'") from None
            except NonFiniteError as error:
                if dtype == dtypes[-1]:
                    place = _locate(error, problem, data, packing)
                    raise NonFiniteError(f"{driver.name} stopped: {error}{place}") from None
    outcome = _in_data_units(outcome, sum(encoding.log_jacobian(frames).sum() for frames in data))
    record = dataclasses.asdict(driver) | {"seed": job.seed, "precision": dtype}
    return Fit(
        model, driver.name, record, encoding, data, jax.device_get(job.frozen), outcome, labels
    )


def choose_driver(
    model: AbstractModel, method: str | None, settings: dict[str, Any]
) -> AbstractDriver:
    method = method or model.default_method
    if method not in model.methods:
        raise ValueError(
            f"{type(model).__name__} cannot be fitted by {method!r}; use {listing(model.methods)}"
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


def _check_label_range(problem: Problem) -> None:
    if problem.batch.labels is not None:
        occupancy = jax.eval_shape(lambda: problem.model.occupancy(problem.prior_mean()))
        count, highest = 1 if occupancy is None else len(occupancy), int(problem.batch.labels.max())
        if highest >= count:
            raise ValueError(f"a label is {highest}, but the states are 0 to {count - 1}")


def _locate(error: NonFiniteError, problem: Problem, data: Dataset, packing: Packing) -> str:
    """The first parameter or frame at fault."""
    if error.features is None:
        return ""
    for name, values in error.features.items():
        broken = np.argwhere(np.isnan(np.asarray(values)))
        if len(broken):
            return f", in the parameters {name!r} at index {broken[0, 0]}"
    scores = packing.gather(log_predictive(problem.model, error.features, problem.batch))
    for name, frames in zip(data.names, scores, strict=True):
        if not np.isfinite(frames).all():
            return (
                f": no allowed state explains frame {np.isfinite(frames).argmin()} of {name}; "
                "check the labels, topology and frozen parameters"
            )
    return ""


def _in_data_units(outcome: Outcome, log_jacobian: float) -> Outcome:
    return outcome._replace(
        objective=float(outcome.objective + log_jacobian), trace=outcome.trace + log_jacobian
    )


def _report(result: Fit) -> None:
    details = result.diagnostics
    if not result.converged and "r_hat" in details:
        notify(
            f"{result.method} did not converge: R-hat is {details['r_hat']:.2f}, with "
            f"{details.get('divergences', 0)} divergences. Use more warmup and draws."
        )
    elif not result.converged:
        notify(f"{result.method} did not converge in {details['iterations']} iterations.")
    if result.model.truncated and result.states_used == len(result.occupancy):
        notify(
            f"All {result.states_used} states are in use, so the data may support more. "
            "Raise max_states (--states) to find out."
        )
