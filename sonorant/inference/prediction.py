"""Filled-in values and forecasts from the posterior predictive distribution."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.data.arrays import as_sequences
from sonorant.data.batch import Batch, Packing
from sonorant.data.dataset import Dataset
from sonorant.distributions.sequences import ProgramError
from sonorant.inference.draws import spread
from sonorant.inference.drivers.driver import new_key
from sonorant.inference.model import Features
from sonorant.inference.part import check_count
from sonorant.inference.posterior import Posterior
from sonorant.inference.program.program import Program

_MOST_PARAMETER_DRAWS = 40


class Prediction(NamedTuple):
    """A predictive mean and a central interval, in the data's units."""

    mean: Float[np.ndarray, "frames features"]
    low: Float[np.ndarray, "frames features"]
    high: Float[np.ndarray, "frames features"]


class Trajectory(NamedTuple):
    means: Float[np.ndarray, "frames state"]
    covariances: Float[np.ndarray, "frames state state"]


def trajectories(
    fit: Posterior, features: Features, data: Dataset, packing: Packing
) -> list[Trajectory]:
    _, batch = fit.pack(data, packing)
    with jax.enable_x64(True):
        belief = _latent(fit.program, features, batch)
    parts = (packing.gather(belief[name]) for name in ("latent", "covariances"))
    return [Trajectory(*moments) for moments in zip(*parts, strict=True)]


@eqx.filter_jit
def _latent(program: Program, features: Features, batch: Batch) -> dict[str, Array]:
    return program.process(features, batch).latent(batch)


def _check_generative(program: Program) -> None:
    if program.structure.reads_values:
        raise ProgramError(
            "the program's chain depends on data.values, which are unknown where they would be "
            "predicted; give covariates as inputs, or use the emission 'ar'"
        )


def replicate(
    fit: Posterior, features: dict[str, np.ndarray], rng: np.random.Generator
) -> Float[np.ndarray, "chains draws frames features"]:
    """For each of (chains, draws) of features, new data with the training data's lengths."""
    _check_generative(fit.program)
    packing, batch = fit.pack(fit.data)
    shape = next(iter(features.values())).shape[:2]
    with jax.enable_x64(True):
        drawn = (
            _simulate(fit.program, one, batch, new_key(rng))
            for one in spread(features, shape[0] * shape[1])
        )
        copies = [fit.encoding.invert(np.concatenate(packing.gather(values))) for values in drawn]
    return np.reshape(copies, (*shape, *copies[0].shape))


@eqx.filter_jit
def _simulate(program: Program, features: Features, batch: Batch, key: PRNGKeyArray) -> Array:
    return program.process(features, batch).simulate(key, batch)


def fill(fit: Posterior, data: Dataset, level: float, draws: int, seed: int) -> list[Prediction]:
    return _predict(fit, data, [np.isnan(frames).any(1) for frames in data], level, draws, seed)


def forecast(
    fit: Posterior, data: Dataset, steps: int, inputs: Any, level: float, draws: int, seed: int
) -> list[Prediction]:
    check_count("steps", steps)
    future = np.full((steps, data.num_features), np.nan)
    sequences = tuple(np.vstack([frames, future]) for frames in data)
    longer = replace(
        data, sequences=sequences, times=None, inputs=_with_future(data, inputs, steps)
    )
    fit.program.check(longer)
    wanted = [np.arange(length + steps) >= length for length in data.lengths]
    whole = _predict(fit, longer, wanted, level, draws, seed)
    return [Prediction(*(part[-steps:] for part in prediction)) for prediction in whole]


def _with_future(data: Dataset, inputs: Any, steps: int) -> tuple[np.ndarray, ...] | None:
    """Each sequence's inputs and then the future ones, of which one array may serve all."""
    future = () if inputs is None else as_sequences(inputs)
    if data.inputs is None and not future:
        return None
    if len(future) not in (1, len(data)) or {own.shape for own in future} != {
        (steps, data.num_inputs)
    }:
        raise ValueError(f"the forecast needs inputs of shape {(steps, data.num_inputs)}")
    return tuple(
        map(np.vstack, zip(data.inputs or (), future * (len(data) // len(future)), strict=True))
    )


@eqx.filter_jit
def _complete(
    program: Program,
    features: Features,
    batch: Batch,
    places: tuple,
    key: PRNGKeyArray,
    count: int,
) -> Array:
    return program.process(features, batch).completions(
        key, batch, count, lambda values: values[places]
    )


@eqx.filter_jit
def _expected(program: Program, features: Features, batch: Batch, places: tuple) -> Array | None:
    values = program.process(features, batch).expected(batch)
    return None if values is None else values[places]


def _mean(fit: Posterior, batch: Batch, places: tuple, drawn: np.ndarray) -> np.ndarray:
    """Exact where there is a closed form, and elsewhere that of the `drawn` values."""
    parameters, total = fit.thinned(), np.zeros(())
    for features in parameters:
        if (values := _expected(fit.program, features, batch, places)) is None:
            return drawn.mean(0)
        total = total + np.asarray(values)
    return np.where(np.isnan(total), drawn.mean(0), fit.encoding.invert(total / len(parameters)))


def _predict(
    fit: Posterior, data: Dataset, wanted: list[np.ndarray], level: float, draws: int, seed: int
) -> list[Prediction]:
    """The sequences, with what is missing from the `wanted` frames summarised over draws."""
    check_count("draws", draws, least=2)
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, not {level}")
    packing, batch = fit.pack(data)
    places = np.nonzero(packing.scatter(wanted, bool, False))
    known = packing.scatter(data.sequences, float, 0)
    summaries = np.stack([known] * 3)
    if len(places[0]):
        _check_generative(fit.program)
        rng, most = np.random.default_rng(seed), min(draws, _MOST_PARAMETER_DRAWS)
        parameters = spread(fit.feature_draws(most, seed), most)
        each = -(-draws // len(parameters))
        with jax.enable_x64(True):
            drawn = [
                _complete(fit.program, one, batch, places, new_key(rng), each) for one in parameters
            ]
            values = fit.encoding.invert(np.concatenate(drawn))
            mean = _mean(fit, batch, places, values)
        estimates = [mean, *np.quantile(values, [(1 - level) / 2, (1 + level) / 2], 0)]
        given = known[places]
        summaries[:, *places] = np.where(np.isnan(given), estimates, given)
    return [Prediction(*parts) for parts in zip(*map(packing.gather, summaries), strict=True)]
