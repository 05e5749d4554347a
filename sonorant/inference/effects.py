"""How a covariate acts on an HMM, as curves with bands."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from sonorant.data.batch import Batch, one_per_row
from sonorant.distributions.process import blank
from sonorant.inference.draws import spread
from sonorant.inference.model import Features
from sonorant.inference.posterior import Posterior
from sonorant.inference.program.program import Program
from sonorant.inference.residuals import plain_chain
from sonorant.inference.table import check_level, posterior_features, stationary_of
from sonorant.runtime.compiled import compiled
from sonorant.runtime.notices import listing

_POINTS, _DRAWS = 41, 300


@compiled
def _along(program: Program, features: Features, batch: Batch) -> dict[str, Array]:
    process = plain_chain(program, features, batch)
    count, frames = process.num_states, batch.starts.shape[1]
    steps = jnp.broadcast_to(jnp.exp(process.chain.log_transition), (1, frames, count, count))
    certain = jnp.broadcast_to(jnp.eye(count)[:, None, None], (count, 1, frames, count))
    means = [process.emission.expected(blank(batch), own, None) for own in certain]
    return {"transition": steps[0]} | ({} if means[0] is None else {"mean": jnp.stack(means, 2)[0]})


def effect_table(fit: Posterior, typical: Features, name: str, level: float) -> Any:
    import pandas as pd

    check_level(level)
    data = fit.data
    if name not in data.input_names:
        raise ValueError(
            f"there is no input {name!r}; the fit has {listing(data.input_names) or 'none'}"
        )
    known, column = np.concatenate(data.inputs or ()), data.input_names.index(name)
    grid = np.unique(known[:, column])
    grid = grid if len(grid) == 2 else np.linspace(grid[0], grid[-1], _POINTS)
    inputs = np.tile(known.mean(0), (len(grid), 1))
    inputs[:, column] = grid
    # With random effects, the last group stands for a new one.
    group = np.array([len(data.group_names) if fit.model.takes_new_groups else 0])
    frames = [np.zeros((len(grid), data.num_features))]
    batch = one_per_row(np.array([len(grid)])).batch(frames, float, inputs=[inputs], groups=group)
    with jax.enable_x64(True):
        draws = spread(posterior_features(fit, typical), _DRAWS)
        found = jax.device_get([_along(fit.program, own, batch) for own in draws])
    curves = {key: np.array([own[key] for own in found]) for key in found[0]}
    curves["stationary"] = stationary_of(curves["transition"])
    if "mean" in curves:
        curves["mean"] = fit.encoding.invert(curves["mean"])
    tables = []
    for key, values in curves.items():
        for place in np.ndindex(values.shape[2:]):
            own = values[:, :, *place]
            # What the input does not act on is flat, and what has no closed form is NaN.
            if np.ptp(own, 1).max() > 1e-9 * abs(own).max():
                labels = (place[0], data.feature_names[place[1]]) if key == "mean" else place
                low, high = np.quantile(own, [(1 - level) / 2, (1 + level) / 2], 0)
                title = f"{key}[{', '.join(map(str, labels))}]"
                columns = {
                    "name": title,
                    "value": grid,
                    "mean": own.mean(0),
                    "low": low,
                    "high": high,
                }
                tables.append(pd.DataFrame(columns))
    if not tables:
        raise ValueError(f"{name} acts on no move, and on no mean that has a closed form")
    return pd.concat(tables, ignore_index=True)
