"""A fit as ArviZ's DataTree."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sonorant.inference.draws import in_use, spread
from sonorant.inference.model import outline
from sonorant.inference.result import Fit

if TYPE_CHECKING:
    import xarray


def to_arviz(fit: Fit, count: int, seed: int) -> "xarray.DataTree":
    import arviz_base

    features = fit.feature_draws(count, seed)
    shape = next(iter(features.values())).shape[:2]
    scores = fit.log_likelihoods(None, spread(features, int(np.prod(shape))))
    totals = np.array([[frames.sum() for frames in draw] for draw in scores])
    posterior, sample_stats = fit.draws(count, seed), dict(fit.outcome.per_draw)
    occupancy = sample_stats.pop("occupancy", None)
    if occupancy is not None and fit.outcome.statistics is None:
        posterior |= {"occupancy": occupancy, "states_used": in_use(occupancy).sum(-1)}
    dims: dict[str, Any] = {"occupancy": ["state"], "observations": ["sequence"]}
    for block in outline(fit.model, fit.encoding).values():
        dims |= {name: list(axes) for name, axes in block.dims.items()}
    groups = {
        "posterior": posterior,
        "log_likelihood": {"observations": totals.reshape(*shape, -1)},
    }
    names = list(fit.data.feature_names)
    return arviz_base.from_dict(
        groups | ({"sample_stats": sample_stats} if sample_stats else {}),
        coords={"sequence": list(fit.data.names), "feature": names, "other_feature": names},
        dims=dims,
        attrs={"/": {"inference_library": "sonorant", "method": fit.method}},
    )
