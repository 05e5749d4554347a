"""Refusing Gaussian states that would shrink onto tied values.

Such a state's density grows without bound, so the fit and any comparison reward it, though it
says nothing about the series.
"""

import shlex
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from sonorant.data.dataset import Dataset
from sonorant.distributions.count_readout import READOUT_WEIGHTS
from sonorant.inference.program.program import Program
from sonorant.inference.result import Fit
from sonorant.runtime.notices import listing

_SAMPLE_FRAMES = 20_000
_FEW_VALUES = 10
_LEAST_TIES = 20


class Tally(NamedTuple):
    """A column's distinct values in order, and how often each occurs."""

    column: int
    values: np.ndarray
    counts: np.ndarray


def _prefixes(program: Program, data: Dataset) -> dict[int, str]:
    """The columns on which a state's density could shrink, and the prefix of their parameters."""
    structure, found = program.structure, dict[int, str]()
    if (structure.num_states or 1) == 1 or READOUT_WEIGHTS in structure.fitted_locally:
        return found
    # An array's columns have only the names that the model gives them.
    names = program.model.loading.get("columns") or data.feature_names
    for site in structure.sites:
        column, dot, name = site.name.rpartition(".")
        gaussian = site.update == "conjugate" and not site.probabilities
        if gaussian or (program.model.built_in and name == "scales"):
            own = [names.index(column)] if column else range(data.num_features)
            found |= dict.fromkeys(own, column + dot)
    return found


def _tied_columns(data: Dataset, columns: Collection[int]) -> Iterator[Tally]:
    """Those that vary, but in which some value is repeated often. Audio features have none."""
    if data.settings.audio or not columns:
        return
    # Even steps would see only a few values of data that repeats.
    rng, share = np.random.default_rng(0), _SAMPLE_FRAMES / data.num_frames
    sample = np.concatenate([frames[rng.random(len(frames)) < share] for frames in data])
    for column in columns:
        own = sample[:, column]
        values, counts = np.unique(own[~np.isnan(own)], return_counts=True)
        if len(values) > 1 and counts.max() >= _LEAST_TIES:
            yield Tally(column, values, counts)


def check_not_discrete(program: Program, data: Dataset) -> None:
    for tally in _tied_columns(data, _prefixes(program, data)):
        if len(tally.values) <= _FEW_VALUES:
            shown = listing([f"{value:g}" for value in tally.values], 4)
            raise _refusal(
                data,
                tally.column,
                f"takes only the values {shown}, so each would get a Gaussian state of its own",
            )


def check_no_spike(fit: Fit) -> None:
    """Raise if nearly all of the data within reach of some Gaussian has one value."""
    data, prefixes = fit.data, _prefixes(fit.program, fit.data)
    for column, values, counts in _tied_columns(data, prefixes):
        for mean, variance in _gaussians(fit, column, prefixes[column]):
            within = counts * (abs(values - mean) <= 2.5 * variance**0.5)
            if within.max() >= max(_LEAST_TIES, 0.9 * within.sum()):
                value = values[within.argmax()]
                raise _refusal(
                    data,
                    column,
                    f"is exactly {value:g} so often that a Gaussian state shrank onto that value",
                    f"say that it marks a missing value (--missing {value:g})",
                    "use fewer states",
                )


def _gaussians(fit: Fit, column: int, prefix: str) -> Iterator[tuple[float, float]]:
    """The mean and variance in one column of every state or component that has them."""
    parameters = {name.removeprefix(prefix): own for name, own in fit.parameters.items()}
    column = 0 if prefix else column
    if "locations" in parameters:
        parameters = {"means": parameters["locations"], "variances": parameters["scales"] ** 2}
    if "means" not in parameters:
        return iter(())
    if "variances" in parameters:
        variances = parameters["variances"][..., column]
    else:
        variances = parameters["covariances"][..., column, column]
    frames = fit.occupancy[:, None] * parameters.get("weights", 1)
    # One that holds no frames has its prior's moments, wherever the data's ties may be.
    used = frames.reshape(variances.shape) >= _LEAST_TIES / 2
    return zip(parameters["means"][..., column][used], variances[used], strict=True)


def _refusal(data: Dataset, column: int, cause: str, *more: str) -> ValueError:
    options = [
        "model counts or symbols with an HMM (--emission poisson, --emission categorical)",
        *more,
    ]
    names = data.columns or data.settings.columns or tuple(map(str, range(data.num_features)))
    if others := [name for index, name in enumerate(names) if index != column]:
        shown = shlex.quote(",".join(others)) if len(others) <= 12 else "A,B"
        options.insert(0, f"leave it out (--columns {shown})")
    return ValueError(f"{data.feature_names[column]} {cause}; {', or '.join(options)}")
