"""Each parameter with its interval, under the names of the data's columns."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from sonorant.distributions.blocks import STATE_AXES
from sonorant.inference.draws import in_use
from sonorant.inference.drivers.convergence import effective_draws, r_hat
from sonorant.inference.drivers.gibbs import Gibbs
from sonorant.inference.drivers.nuts import NUTS
from sonorant.inference.model import Draws, Features
from sonorant.inference.posterior import Posterior
from sonorant.inference.problem import Problem
from sonorant.inference.resources import Resources
from sonorant.inference.stream import bind
from sonorant.runtime.notices import notify

_SHORT_GIBBS = Gibbs(chains=1, warmup=100, draws=600, restarts=1, split_merge=0)
_SHORT_NUTS = NUTS(chains=1, warmup=150, draws=400, restarts=1)
_LEAST_EFFECTIVE_DRAWS = 50
_MOST_ROWS_DIAGNOSED = 2000


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, not {level}")


def parameter_table(
    fit: Posterior, typical: Features, level: float, most_rows: int | None = None
) -> Any:
    import pandas as pd

    check_level(level)
    estimates = _quantities(fit, fit.outcome.features)
    entries = list(islice(_entries(fit, estimates), most_rows))
    if not entries:
        raise ValueError(f"{fit.model.title} identifies no parameter by itself; see fit.parameters")
    draws = estimates if fit.sampled else _quantities(fit, posterior_features(fit, typical))
    own, drawn = (
        np.stack(
            [np.moveaxis(source[name], (0, 1), (-2, -1))[place] for _, name, place in entries], -1
        )
        for source in (estimates, draws)
    )
    mean = own.mean((0, 1))
    for row, (_, name, _) in enumerate(entries):
        if name.endswith("mean_angles"):
            drawn[..., row] = mean[row] + np.angle(np.exp(1j * (drawn[..., row] - mean[row])))
    low, high = np.quantile(drawn, [(1 - level) / 2, (1 + level) / 2], (0, 1))
    # A mode on the edge of its range lies beyond every central interval.
    low, high = np.minimum(low, mean), np.maximum(high, mean)
    table = pd.DataFrame(
        {"name": [row[0] for row in entries], "mean": mean, "low": low, "high": high}
    )
    varying = np.flatnonzero(high > low)[:_MOST_ROWS_DIAGNOSED]
    sizes = pd.Series([effective_draws(drawn[..., [row]]) for row in varying], varying, float)
    if fit.sampled:
        table["r_hat"] = pd.Series([r_hat(drawn[..., [row]]) for row in varying], varying, float)
        table["effective_draws"] = sizes
    elif (slow := sizes < _LEAST_EFFECTIVE_DRAWS).any():
        notify(
            f"The intervals of {slow.sum()} parameters, such as {table.name[sizes.idxmin()]}, rest "
            f"on under {_LEAST_EFFECTIVE_DRAWS} effective draws; fit by gibbs or nuts for those."
        )
    return table


def estimate_table(fit: Posterior, most_rows: int) -> tuple[Any, int]:
    """The first rows with no intervals, which costs no sampling, and how many rows there are."""
    import pandas as pd

    estimates = _quantities(fit, fit.outcome.features)
    entries = list(_entries(fit, estimates))
    means = {name: draws.mean((0, 1)) for name, draws in estimates.items()}
    rows = [(title, means[name][place]) for title, name, place in entries[:most_rows]]
    return pd.DataFrame(rows, columns=["name", "mean"]), len(entries)


def posterior_features(fit: Posterior, start: Features) -> dict[str, np.ndarray]:
    """An optimiser has no intervals or too narrow ones, so a short chain from it gives them."""
    if fit.sampled:
        return fit.outcome.features
    free = {name: own for name, own in start.items() if name not in fit.frozen}
    # Gibbs moves joint sites by untuned steps, but NUTS struggles with unused states.
    structure = fit.program.structure
    sampler = (
        _SHORT_NUTS if structure.updated("joint") and not structure.truncated else _SHORT_GIBBS
    )
    with jax.enable_x64(True):
        template = Problem(fit.program, None, fit.frozen, free)
        problem = bind(template, fit.data, float, Resources(), fit.labels)
        return sampler.run(problem, np.random.default_rng(0), tqdm(disable=True)).features


def _quantities(fit: Posterior, features: dict[str, np.ndarray]) -> Draws:
    """What is identified, with a plain Markov chain's dwell times and long-run shares."""
    draws = fit.model.identified_quantities(fit.describe(features))
    if "transition" not in draws or draws.keys() & {"durations", "transition_slopes"}:
        return draws
    transition = draws["transition"]
    leaving = 1 - np.diagonal(transition, axis1=-2, axis2=-1)
    if not (leaving > 0).all():
        return draws
    return draws | {"dwell_times": 1 / leaving, "stationary": stationary_of(transition)}


def stationary_of(transition: np.ndarray) -> np.ndarray:
    """The least-squares form also answers for a chain whose states cannot all reach each other."""
    return np.linalg.pinv(transition.mT - np.eye(transition.shape[-1]) + 1).sum(-1)


def _entries(fit: Posterior, draws: Draws) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """The title, parameter and index of each row. Unused states and mirrored entries have none."""
    dims, count = fit.program.dims(), fit.program.structure.num_states
    used = np.ones(count or 1, bool)
    if fit.program.structure.truncated:
        used = in_use(fit.outcome.per_draw["occupancy"].mean((0, 1)))
    for name, values in draws.items():
        shape = values.shape[2:]
        by_state = ("state",) if shape[:1] == (count,) else ()
        axes = dims.get(name, (*by_state, *[""] * len(shape))[: len(shape)])
        labels = [_labels(fit, axis, size) for axis, size in zip(axes, shape, strict=True)]
        for place in np.ndindex(shape):
            at = dict(zip(axes, place, strict=True))
            unused = not all(used[at[axis]] for axis in STATE_AXES if axis in at)
            mirrored = "covariance" in name and len(place) > 1 and place[-1] < place[-2]
            reference = name == "transition_slopes" and place[0] == place[1]
            shown_by_group = "group" in at and name.endswith("effects")
            shown_as_angles = name.replace("vectors", "mean_angles") in draws.keys() - {name}
            if not (unused or mirrored or reference or shown_by_group or shown_as_angles):
                shown = [own[index] for own, index in zip(labels, place, strict=True) if own]
                yield f"{name}[{', '.join(shown)}]" if shown else name, name, place


def _labels(fit: Posterior, axis: str, size: int) -> list[str]:
    """Those along an axis; none for one that only repeats the name of a single column."""
    data, (column, _, kind) = fit.data, axis.rpartition(".")
    if kind in ("feature", "other_feature"):
        return [] if column else list(data.feature_names)
    if kind == "group":
        return [*data.group_names, "new"][:size]
    if kind.endswith("input"):
        return [data.input_names[index] for index in fit.model.inputs_along(kind)]
    if kind == "symbol" and fit.encoding.symbols is not None and (column or data.num_features == 1):
        index = data.feature_names.index(column) if column else 0
        names, symbols = data.settings.labels_of(data.feature_names[index]), fit.encoding.symbols
        return [names[int(own)] if names else f"{own:g}" for own in symbols[index, :size]]
    return list(map(str, range(size))) if size > 1 or kind else []
