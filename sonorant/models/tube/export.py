"""A tube's fit to one recording as ArviZ's DataTree."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sonorant.models.tube.checking import Check
from sonorant.models.tube.result import Analysis
from sonorant.models.tube.stretch import QUANTITIES

if TYPE_CHECKING:
    import xarray

_MOST_VALUES = 10_000_000


def staged_tree(analysis: Analysis, draws: int, seed: int) -> "xarray.DataTree":
    """The staged fit knows each frame's marginals, so its draws are independent across frames and
    quantities. They are log-normal on each side of the estimate, and keep its 90% interval.
    """
    from scipy.special import ndtri

    rng, columns = np.random.default_rng(seed), analysis.columns
    names = [name for name in columns if f"{name}_low" in columns]
    draws = int(np.clip(_MOST_VALUES // (len(names) * len(analysis.time)), 1, draws))
    voiced = rng.random((1, draws, len(analysis.time))) < columns["voiced_probability"]
    posterior = {"voiced": voiced}
    for name in names:
        steps = rng.normal(size=voiced.shape) / ndtri(0.95)
        edge = np.where(steps > 0, columns[f"{name}_high"], columns[f"{name}_low"])
        posterior[name] = columns[name] * (edge / columns[name]) ** abs(steps)
    return _tree({"posterior": posterior}, analysis.time)


def sampled_tree(check: Check) -> "xarray.DataTree":
    """The shared export, with each frame's time on the axes that run over frames."""
    if check.fit is None:
        return _recorded_tree(check)
    tree, time = check.fit.to_arviz(), check.analysis.time[check.frames]
    for name in ("posterior", "prior"):
        group = tree[name].to_dataset()
        tracks = {own: (("chain", "draw", "time"), group[own].data) for own in QUANTITIES}
        group = group.drop_dims([group[own].dims[-1] for own in QUANTITIES])
        tree[name] = group.assign(tracks).assign_coords(time=time)
    return tree


def _recorded_tree(check: Check) -> "xarray.DataTree":
    """An earlier release observed the samples of separate frames, at 12 kHz and unit power."""
    records = check.records
    groups = {
        "posterior": check.draws,
        "prior": {name: records["prior"][..., n] for n, name in enumerate(QUANTITIES)},
        "sample_stats": {"diverging": records["diverging"].any(-1)},
        "log_likelihood": {"samples": records["log_likelihood"]},
        "posterior_predictive": {"samples": records["replica"]},
        "prior_predictive": {"samples": records["prior_replica"]},
        "observed_data": {"samples": records["observed"]},
    }
    return _tree(groups, check.analysis.time[check.frames])


def _tree(groups: dict[str, dict[str, np.ndarray]], time: np.ndarray) -> "xarray.DataTree":
    import xarray

    def dataset(group: str, arrays: dict[str, np.ndarray]) -> Any:
        axes: tuple[str, ...] = ("time", "sample")
        if group != "observed_data":
            axes = ("chain", "draw", *axes)
        made = xarray.Dataset({name: (axes[: v.ndim], v) for name, v in arrays.items()})
        coords = {axis: time if axis == "time" else np.arange(n) for axis, n in made.sizes.items()}
        return made.assign_coords(coords)

    tree = xarray.DataTree.from_dict({name: dataset(name, one) for name, one in groups.items()})
    tree.attrs |= {"inference_library": "sonorant", "model": "acoustic-tube"}
    return tree
