"""A fit as ArviZ's DataTree."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from sonorant.inference import prediction
from sonorant.inference.draws import in_use, spread
from sonorant.inference.posterior import Posterior

if TYPE_CHECKING:
    import xarray

# Groups with a value per frame keep only as many draws as fit in this many numbers.
_MOST_VALUES = 30_000_000
_MOST_PRIOR_SIMULATIONS = 100


def to_arviz(fit: Posterior, count: int, seed: int, by_value: bool) -> "xarray.DataTree":
    import arviz_base
    import xarray

    data, rng = fit.data, np.random.default_rng(seed)
    features = fit.feature_draws(count, seed)
    chains, draws = next(iter(features.values())).shape[:2]

    def affordable(most: int) -> np.ndarray:
        return np.arange(0, draws, math.ceil(draws / np.clip(most // chains, 1, draws)))

    # Leave-one-out checks pair each draw's likelihood with its simulation.
    simulations = max(1, _MOST_VALUES // (data.num_frames * data.num_features))
    simulated = affordable(simulations)
    stepwise = simulated if by_value else affordable(_MOST_VALUES // data.num_frames)
    totals, steps, kept_steps = [], [], set(stepwise.tolist())
    for index, scores in enumerate(fit.log_likelihoods(None, spread(features, chains * draws))):
        totals.append(np.bincount(data.group_index, [frames.sum() for frames in scores]))
        if index % draws in kept_steps:
            steps.append(np.concatenate(scores))

    picked = {name: values[:, simulated] for name, values in features.items()}
    prior = fit.feature_draws(min(simulations, _MOST_PRIOR_SIMULATIONS), seed + 1, prior=True)
    posterior, sample_stats = fit.describe(features), dict(fit.outcome.per_draw)
    log_likelihood = np.reshape(totals, (chains, draws, -1))
    posterior["log_likelihood_total"] = log_likelihood.sum(-1)
    occupancy = sample_stats.pop("occupancy", None)
    if occupancy is not None and fit.outcome.statistics is None:
        posterior["occupancy"], posterior["states_used"] = occupancy, in_use(occupancy).sum(-1)
        posterior["sorted_occupancy"] = -np.sort(-occupancy)

    unit = "group" if data.groups else "sequence"
    dims: dict[str, Any] = {"occupancy": ["state"], "sorted_occupancy": ["rank"]}
    dims |= {name: list(axes) for name, axes in fit.program.dims().items()}
    framewise, names = ["frame", "feature"], list(data.feature_names)
    coords = {unit: list(data.group_names), "feature": names, "other_feature": names}

    if (
        fit.encoding.symbols is not None
        and len(fit.encoding.symbols) == 1
        and "probabilities" in dims
    ):
        coords["symbol"] = fit.encoding.symbols[0].astype(int).tolist()

    def group(
        values: dict[str, Any], axes: list[str] | None = None, **options: Any
    ) -> "xarray.Dataset":
        kept = {"draw": options.pop("draw")} if "draw" in options else {}
        named: Any = dims | ({"observations": axes} if axes else {})
        dataset = arviz_base.dict_to_dataset(
            values,
            dims=named,
            coords=coords | kept,
            inference_library=None,
            check_conventions=False,
            **options,
        )
        if "frame" not in dataset.dims:
            return dataset
        return dataset.assign_coords(frame_sequence=("frame", np.repeat(data.names, data.lengths)))

    groups = {
        "posterior": group(posterior),
        "prior": group(fit.describe(prior)),
        "log_likelihood": group({"observations": log_likelihood}, [unit]),
        "one_step_log_likelihood": group(
            {"observations": np.reshape(steps, (chains, len(stepwise), -1))},
            ["frame"],
            draw=stepwise,
        ),
        "observed_data": group(
            {"observations": np.concatenate(data.sequences)}, framewise, sample_dims=[]
        ),
    }
    if not fit.program.structure.reads_values:
        groups["posterior_predictive"] = group(
            {"observations": prediction.replicate(fit, picked, rng)}, framewise, draw=simulated
        )
        groups["prior_predictive"] = group(
            {"observations": prediction.replicate(fit, prior, rng)}, framewise
        )
    if by_value:
        seen = groups["observed_data"].notnull()
        shares = seen / seen.sum("feature").clip(min=1)
        groups["log_likelihood"] = groups["one_step_log_likelihood"] * shares
    if sample_stats:
        groups["sample_stats"] = group(sample_stats)
    tree = xarray.DataTree.from_dict(groups)
    tree.attrs |= {"inference_library": "sonorant", "model": fit.model.name, "method": fit.method}
    return tree
