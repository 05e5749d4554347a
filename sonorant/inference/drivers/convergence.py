"""Whether chains have converged, by the standard of ArviZ (Vehtari et al., 2021).

Its diagnostics are built here on NumPyro's, since importing it takes longer than a small fit.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.special import ndtri

from sonorant.distributions.blocks import state_axes
from sonorant.inference.draws import describe_draws, in_use
from sonorant.inference.program.program import Program

MOST_R_HAT = 1.01
LEAST_EFFECTIVE_DRAWS = 400
MOST_DIVERGENT_SHARE = 0.01
# Each costs about a millisecond. Past this, evenly spaced ones stand for the rest.
_MOST_QUANTITIES = 2000

type Quantities = Float[np.ndarray, "chains draws quantities"]


def watched(
    program: Program,
    features: dict[str, np.ndarray],
    trace: Float[np.ndarray, "chains draws"],
    occupancy: np.ndarray | None,
) -> Quantities:
    """The log-likelihood, the states' occupancy, and whatever the parameters identify."""
    named = program.model.identified_quantities(describe_draws(program, features))
    dims = program.dims()
    if occupancy is not None:
        named["occupancy"], dims["occupancy"] = occupancy, ("state",)
    arrays = list(named.values())
    if occupancy is not None and (
        program.structure.truncated or program.structure.growing_mixtures
    ):
        used = in_use(occupancy)
        arrays = [used.sum(-1), *_of_states(named, dims, used.mean((0, 1)) > 0.95)]
    flat = np.concatenate([a.reshape(*trace.shape, -1) for a in [trace, *arrays]], -1, dtype=float)
    varies = np.ptp(flat, (0, 1)) > 1e-12 * abs(flat).max((0, 1))
    return flat[..., varies][..., :: 1 + varies.sum() // _MOST_QUANTITIES]


def _of_states(
    named: dict[str, np.ndarray], dims: dict[str, tuple[str, ...]], lasting: np.ndarray
) -> Iterator[np.ndarray]:
    """Under a nonparametric prior, components and states that come and go have no identity."""
    for name, values in named.items():
        by_state = values.shape[2:3] == lasting.shape
        axes = dims.get(name, ("state",) if by_state else ())
        if "component" not in axes:
            for axis in state_axes(axes):
                values = values.compress(lasting, 2 + axis)
            yield values


def r_hat(quantities: Quantities) -> float | None:
    """The largest rank-normalised split R-hat, in the bulk or the tails. One chain has none."""
    if len(quantities) < 2:
        return None
    halves = _halves(quantities)
    folded = abs(halves - np.median(halves, (0, 1)))
    each = [gelman_rubin(_normal_scores(own)) for own in (halves, folded)]
    # Chains that never move have an infinite one, which JSON cannot hold.
    return float(min(np.fmax.reduce(each, None, initial=1), 1e6))


def effective_draws(quantities: Quantities) -> float:
    """The least effective sample size, in the bulk or the tails."""
    count = np.prod(quantities.shape[:2])
    if not quantities.size:
        return float(count)
    halves = _halves(quantities)
    tails = [1.0 * (halves <= edge) for edge in np.quantile(quantities, [0.05, 0.95], (0, 1))]
    with np.errstate(invalid="ignore", divide="ignore"):
        each = np.array([effective_sample_size(own) for own in (_normal_scores(halves), *tails)])
    return float(each.min(initial=count, where=each > 0))


def _halves(quantities: Quantities) -> Quantities:
    half = quantities.shape[1] // 2
    return np.concatenate([quantities[:, :half], quantities[:, -half:]])


def _normal_scores(quantities: Quantities) -> Quantities:
    """Each draw's rank among all, as a normal quantile. Ties share their mean rank."""
    flat = np.concatenate(quantities)
    ranks = np.empty(flat.shape)
    for place, values in enumerate(flat.T):
        _, which, ties = np.unique(values, return_inverse=True, return_counts=True)
        ranks[:, place] = (ties.cumsum() - (ties - 1) / 2)[which]
    return ndtri((ranks - 3 / 8) / (len(flat) + 1 / 4)).reshape(quantities.shape)


def chains_by_mode(quantities: Quantities) -> list[list[int]]:
    """Chains are in different modes if the central 95% of some quantity do not overlap."""
    low, high = np.quantile(quantities, [0.025, 0.975], axis=1)
    modes: list[list[int]] = []
    for chain in range(len(quantities)):
        for mode in modes:
            pair = [mode[0], chain]
            if (low[pair].max(0) <= high[pair].min(0)).all():
                mode.append(chain)
                break
        else:
            modes.append([chain])
    return modes


def diagnose(quantities: Quantities, per_draw: dict[str, np.ndarray]) -> dict[str, Any]:
    report: dict[str, Any] = {
        "r_hat": r_hat(quantities),
        "effective_draws": effective_draws(quantities),
        "draws": quantities.shape[1],
    }
    if (report["r_hat"] or 1) > 1.2 and quantities.shape[1] >= 100:
        modes = chains_by_mode(quantities)
        if len(modes) > 1:
            report["chains_by_mode"] = modes
    if "diverging" in per_draw:
        report["divergences"] = int(per_draw["diverging"].sum())
        report["reached_max_treedepth"] = int(per_draw["reached_max_treedepth"].sum())
    return report


def has_mixed(report: dict[str, Any]) -> bool:
    """Whether more draws are unneeded. One chain can show no more than its effective size."""
    agree = (report["r_hat"] or 1) <= MOST_R_HAT
    return agree and report["effective_draws"] >= LEAST_EFFECTIVE_DRAWS


def has_converged(report: dict[str, Any], chains: int) -> bool:
    few_diverged = report.get("divergences", 0) <= MOST_DIVERGENT_SHARE * chains * report["draws"]
    return chains > 1 and has_mixed(report) and few_diverged


def shortfall(report: dict[str, Any]) -> str:
    """Why a sampler has not converged, and what to do."""
    if report["r_hat"] is None:
        return "one chain cannot show it; use several (--chains)"
    figures = (
        f"R-hat is {report['r_hat']:.3f} (at most {MOST_R_HAT}), with "
        f"{report['effective_draws']:.0f} effective draws (at least {LEAST_EFFECTIVE_DRAWS})"
    )
    if modes := report.get("chains_by_mode"):
        return (
            f"{figures}. The chains stay in {len(modes)} modes of comparable mass, {modes}, so "
            "their average means little; look at each chain's draws"
        )
    if has_mixed(report):
        return f"{report['divergences']} draws diverged; raise target_accept_prob, or use gibbs"
    return f"{figures}; ask for more (--draws)"
