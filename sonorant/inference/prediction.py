"""Filled-in values and forecasts from the posterior predictive distribution."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.data.arrays import as_sequences
from sonorant.data.batch import Batch, Packing
from sonorant.data.dataset import Dataset
from sonorant.distributions.sequences import ProgramError
from sonorant.inference.draws import spread
from sonorant.inference.model import Features
from sonorant.inference.new_groups import at_their_mode, given_their_frames
from sonorant.inference.part import check_count
from sonorant.inference.posterior import Posterior
from sonorant.inference.program.program import Program
from sonorant.inference.stream import in_parts
from sonorant.inference.table import check_level
from sonorant.kernels.keys import new_key
from sonorant.runtime.compiled import compiled
from sonorant.runtime.spool import Spool

_MOST_PARAMETER_DRAWS = 40
_MOST_VALUES_AT_ONCE = 20_000_000


class Prediction(NamedTuple):
    """A predictive mean and a central interval, in the data's units.

    Attributes:
        mean: Shape (frames, features).
        low: The interval's lower end, likewise.
        high: Its upper end.
    """

    mean: Float[np.ndarray, "frames features"]
    low: Float[np.ndarray, "frames features"]
    high: Float[np.ndarray, "frames features"]


class Trajectory(NamedTuple):
    """The posterior of one sequence's continuous state.

    Attributes:
        means: Shape (frames, state_dim).
        covariances: Shape (frames, state_dim, state_dim).
    """

    means: Float[np.ndarray, "frames state"]
    covariances: Float[np.ndarray, "frames state state"]


def trajectories(
    fit: Posterior, features: Features, data: Dataset, packing: Packing
) -> list[Trajectory]:
    _, batch = fit.pack(data, packing)
    features = at_their_mode(fit.program, features, batch)
    with jax.enable_x64(True):
        belief = _latent(fit.program, features, batch)
    parts = (packing.gather(belief[name]) for name in ("latent", "covariances"))
    return [Trajectory(*moments) for moments in zip(*parts, strict=True)]


@compiled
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


@compiled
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
    if data.inputs is None:
        if future:
            raise ValueError("the forecast was given inputs, but the data has none")
        return None
    shape = steps, data.num_inputs
    if len(future) not in (1, len(data)) or any(own.shape != shape for own in future):
        raise ValueError(f"the forecast needs inputs of shape {shape}")
    if len(future) == 1:
        future = future * len(data)
    return tuple(np.vstack(pair) for pair in zip(data.inputs, future, strict=True))


@compiled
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


@compiled
def _expected(program: Program, features: Features, batch: Batch, places: tuple) -> Array | None:
    values = program.process(features, batch).expected(batch)
    return None if values is None else values[places]


def _exact_mean(fit: Posterior, batch: Batch, places: tuple) -> np.ndarray | None:
    """In the data's units, with NaN wherever there is no closed form."""
    parameters, total = given_their_frames(fit.program, fit.thinned(), batch), np.zeros(())
    for features in parameters:
        if (values := _expected(fit.program, features, batch, places)) is None:
            return None
        total = total + np.asarray(values)
    return fit.encoding.invert(total / len(parameters))


def _predict(
    fit: Posterior, data: Dataset, wanted: list[np.ndarray], level: float, draws: int, seed: int
) -> list[Prediction]:
    """The sequences, with what is missing from the `wanted` frames summarised over draws."""
    check_count("draws", draws, least=2)
    check_level(level)
    rng, most = np.random.default_rng(seed), min(draws, _MOST_PARAMETER_DRAWS)
    parameters = spread(fit.feature_draws(most, seed), most)
    found: dict[int, Prediction] = {}
    for indices, packing in in_parts(fit.program, data):
        places = np.nonzero(packing.scatter([wanted[index] for index in indices], bool, False))
        summaries = np.stack([packing.scatter(data[indices].sequences, float, 0)] * 3)
        if len(places[0]):
            _check_generative(fit.program)
            batch, frames = fit.pack(data[indices], packing)[1], summaries[:, *places]
            missing = np.isnan(frames[0])
            own = given_their_frames(fit.program, parameters, batch)[:most]
            with jax.enable_x64(True):
                drawn = _draw_missing(fit, own, batch, places, missing, draws, rng)
                exact = _exact_mean(fit, batch, places)
            frames[:, missing] = _summarized(drawn, level)
            if exact is not None:
                frames[0] = np.where(missing & ~np.isnan(exact), exact, frames[0])
            summaries[:, *places] = frames
        parts = zip(*map(packing.gather, summaries), strict=True)
        found.update(zip(indices, map(Prediction._make, parts), strict=True))
    return [found[index] for index in range(len(data))]


def _draw_missing(
    fit: Posterior,
    parameters: list[Features],
    batch: Batch,
    places: tuple,
    missing: np.ndarray,
    draws: int,
    rng: np.random.Generator,
) -> list[Float[np.ndarray, "draws values"]] | Spool:
    """Draws of the `missing` values, a few at a time. If they are many, they wait on disk."""
    each = -(-draws // len(parameters))
    count = int(np.clip(_MOST_VALUES_AT_ONCE // missing.size, 1, each))
    drawn: Any = [] if draws * missing.sum() <= _MOST_VALUES_AT_ONCE else Spool()
    for features in parameters:
        for _ in range(-(-each // count)):
            values = _complete(fit.program, features, batch, places, new_key(rng), count)
            drawn.append(fit.encoding.invert(np.asarray(values))[:, missing])
    return drawn


def _summarized(drawn: Any, level: float) -> Float[np.ndarray, "3 values"]:
    """The mean and the interval's ends, for as many values at a time as fit in memory."""
    draws, values = len(drawn) * len(drawn[0]), drawn[0].shape[1]
    size, pieces = max(1, _MOST_VALUES_AT_ONCE // draws), []
    for first in range(0, values, size):
        own = np.concatenate([block[:, first : first + size].copy() for block in drawn])
        pieces.append([own.mean(0), *np.quantile(own, [(1 - level) / 2, (1 + level) / 2], 0)])
    return np.concatenate(pieces, -1)
