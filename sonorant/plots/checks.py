"""Pictures of how a fit went, how well it reproduces its data, and how it compares."""

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes

from sonorant.inference import Fit
from sonorant.inference.comparison import Comparison
from sonorant.inference.misfit import autocorrelations

_INK, _BAND = "#1f3b57", "#9db8d2"


def objective_trace(axes: Axes, fit: Fit) -> None:
    """An optimiser's objective at each iteration, or each chain's log-likelihood at each draw."""
    for chain in fit.trace:
        axes.plot(np.arange(1, len(chain) + 1), chain, linewidth=0.6 if len(chain) > 200 else 1.5)
    sampled = fit.sampled
    name = "log-likelihood" if sampled else "log posterior" if fit.method == "em" else "ELBO"
    axes.set(xlabel="draw" if sampled else "iteration", ylabel=name)
    axes.locator_params("x", integer=True)


def states_used(axes: Axes, fit: Fit) -> None:
    """The posterior of the number of states in use."""
    if not fit.states_used_posterior:
        raise ValueError(f"no chains agree on the number of states; it is {fit.state_count}")
    numbers, shares = zip(*fit.states_used_posterior.items(), strict=True)
    axes.bar(numbers, shares, color=_INK)
    axes.set(
        xlabel="states in use", ylabel="probability", xlim=(min(numbers) - 1.5, max(numbers) + 1.5)
    )
    axes.locator_params("x", integer=True)


def distribution_check(
    axes: Axes, fit: Fit, replicas: Float[np.ndarray, "draws frames features"], feature: int = 0
) -> None:
    """A feature's histogram, against the 90% band of those of simulated data.

    Args:
        axes: Where to draw.
        fit: The fit to check.
        replicas: Its simulations, as `fit.simulate(count)` gives them.
        feature: The position of the feature to draw.
    """
    observed = np.concatenate(fit.data.sequences)[:, feature]
    seen = ~np.isnan(observed)
    edges = np.histogram_bin_edges(observed[seen], 30)
    counts = np.array(
        [np.histogram(values[seen], edges)[0] for values in (observed, *replicas[..., feature])]
    )
    _against_band(axes, (edges[1:] + edges[:-1]) / 2, counts / max(1, int(seen.sum())))
    axes.set_xlabel(fit.data.feature_names[feature], parse_math=False)
    axes.set_ylabel("share of frames")


def autocorrelation_check(
    axes: Axes, fit: Fit, replicas: Float[np.ndarray, "draws frames features"], feature: int = 0
) -> None:
    """A feature's correlation within sequences, against the 90% band of those of simulated data.

    Args:
        axes: Where to draw.
        fit: The fit to check.
        replicas: Its simulations, as `fit.simulate(count)` gives them.
        feature: The position of the feature to draw.
    """
    lags = np.arange(min(31, max(1, fit.data.lengths.max() // 2)))
    _against_band(axes, lags, autocorrelations(fit.data, replicas, feature, lags))
    axes.set_xlabel("lag (frames)")
    axes.set_ylabel(f"autocorrelation of {fit.data.feature_names[feature]}", parse_math=False)


def residual_quantiles(axes: Axes, fit: Fit, feature: int = 0) -> None:
    """A feature's pseudo-residuals against the normal's quantiles, with a 90% band for each.

    Args:
        axes: Where to draw.
        fit: A fit of a plain HMM.
        feature: The position of the feature to draw.
    """
    from scipy import stats

    residuals = np.concatenate(fit.residuals())[:, feature]
    residuals = np.sort(residuals[~np.isnan(residuals)])
    ranks = np.arange(1, len(residuals) + 1)
    low, middle, high = stats.norm.ppf(stats.beta.ppf([[0.05], [0.5], [0.95]], ranks, ranks[::-1]))
    axes.fill_between(middle, low, high, color=_BAND)
    axes.plot(middle, residuals, ".", color=_INK, markersize=3)
    axes.set_xlabel("normal quantile")
    axes.set_ylabel(f"residual of {fit.data.feature_names[feature]}", parse_math=False)


def effect_curves(axes: Axes, fit: Fit, name: str, kind: str = "stationary") -> None:
    """How a covariate acts on an HMM, as curves with 90% bands.

    Args:
        axes: Where to draw.
        fit: A fit with covariates.
        name: The input to vary.
        kind: Which curves of `fit.effect(name)` to draw: "stationary" for the states' long-run
            shares, "transition" for the moves, or "mean".

    Example:
        ```py
        figure, axes = plt.subplots()
        effect_curves(axes, fit, "dose", "transition")
        ```
    """
    table = fit.effect(name)
    curves = table[table.name.str.startswith(f"{kind}[")]
    if curves.empty:
        raise ValueError(f"{name} acts on nothing of the kind {kind!r}")
    for title, curve in curves.groupby("name", sort=False):
        axes.fill_between(curve.value, curve.low, curve.high, alpha=0.25, linewidth=0)
        axes.plot(curve.value, curve["mean"], label=title)
    axes.set_xlabel(name, parse_math=False)
    for text in axes.legend(frameon=False).get_texts():
        text.set_parse_math(False)


def _against_band(axes: Axes, positions: np.ndarray, curves: np.ndarray) -> None:
    low, high = np.quantile(curves[1:], [0.05, 0.95], 0)
    axes.fill_between(positions, low, high, color=_BAND, label="simulated")
    axes.plot(positions, curves[0], color=_INK, label="observed")
    axes.legend(frameon=False)


def comparison(axes: Axes, result: Comparison) -> None:
    """Each fit's shortfall from the best, with two standard errors of that difference."""
    places = np.arange(len(result))
    gaps, errors = np.transpose([(ranking.elpd_diff, 2 * ranking.se_diff) for ranking in result])
    axes.axvline(0, color=_BAND)
    axes.errorbar(gaps, places, xerr=errors, fmt="o", color=_INK, capsize=3)
    axes.set_yticks(places, [ranking.run for ranking in result], parse_math=False)
    axes.set(
        xlabel=f"log predictive density against the best ({result.method})",
        ylim=(len(result) - 0.5, -0.5),
    )
