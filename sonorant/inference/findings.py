"""What a fit found and how far to trust it, in plain sentences."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from sonorant.inference.draws import in_use
from sonorant.inference.drivers.convergence import shortfall
from sonorant.inference.posterior import Posterior
from sonorant.inference.state_count import state_count
from sonorant.runtime.notices import listing

_METHODS = {
    "em": "expectation maximisation",
    "vi": "variational Bayes",
    "svi": "stochastic variational Bayes",
    "gibbs": "Gibbs sampling",
    "nuts": "the No-U-Turn sampler",
    "guide": "a variational guide",
}


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def occupancy_of(fit: Posterior) -> Float[np.ndarray, " states"]:
    """The expected number of frames in each state. A model with no chain has one state."""
    per_draw = fit.outcome.per_draw
    if "occupancy" not in per_draw:
        return np.array([float(fit.data.num_frames)])
    return per_draw["occupancy"].mean((0, 1))


def what_was_found(fit: Posterior) -> Iterator[str]:
    data, structure = fit.data, fit.program.structure
    names = [data.feature_names[column] for column in structure.columns]
    features = " and ".join(names) if len(names) <= 2 else listing(names, 4)
    if data.settings.audio:
        features = f"{_counted(data.num_features, 'feature')} of audio"
    groups = f" from {_counted(len(data.group_names), 'group')}" if data.groups else ""
    yield f"{fit.model.title} was fitted by {_METHODS[fit.method]} to {features}."
    yield (
        f"The data has {_counted(data.num_frames, 'frame')}, in "
        f"{_counted(len(data), 'sequence')}{groups}."
    )
    if structure.state_dim:
        yield f"The fit follows a hidden state of {_counted(structure.state_dim, 'dimension')}."
    occupancy = occupancy_of(fit)
    if len(occupancy) == 1:
        return
    used = np.flatnonzero(in_use(occupancy))
    if structure.truncated:
        yield f"Of the {len(occupancy)} states allowed, the number in use is {state_count(fit)}."
    else:
        yield f"Of the {len(occupancy)} states, the fit uses {len(used)}."
    if len(used) > 1:
        shares = occupancy / occupancy.sum()
        ordered = used[np.argsort(-shares[used], kind="stable")]
        commonest, rarest = ordered[0], ordered[-1]
        yield (
            f"The commonest is state {commonest}, with {shares[commonest]:.1%} of the frames, and "
            f"the rarest is state {rarest}, with {shares[rarest]:.1%}."
        )


def how_it_went(fit: Posterior) -> Iterator[str]:
    """What convergence does and does not show under the fit's method."""
    details = fit.outcome.diagnostics
    if not fit.outcome.converged:
        yield "The fit did not converge, so do not rely on it."
    elif details.get("r_hat"):
        yield (
            f"The {len(fit.outcome.trace)} chains agree: R-hat is at most {details['r_hat']:.3f}, "
            f"with at least {details['effective_draws']:.0f} effective draws. That cannot reveal a "
            "mode which every chain missed."
        )
    elif details.get("restarts", 1) > 1:
        yield (
            f"The fit converged, and is the best of {details['restarts']} starts. It is a local "
            "optimum, so a better one may exist."
        )
    else:
        yield "The fit converged, from one start. More restarts may find a better optimum."


def notices_of_result(fit: Posterior) -> Iterator[str]:
    details = fit.outcome.diagnostics
    if not fit.outcome.converged:
        yield f"{fit.method} did not converge {_why_not_converged(details)}."
    if capped := details.get("reached_max_treedepth"):
        yield f"{capped} draws reached max_tree_depth, which slows the chains; try raising it."
    if fit.program.structure.truncated and (count := state_count(fit)).at_limit:
        yield (
            f"There are at least {count.low} states: the limit of {len(occupancy_of(fit))} "
            "leaves the data no room. Raise max_states (--states) to find out more."
        )


def _why_not_converged(details: dict[str, Any]) -> str:
    if "r_hat" in details:
        return f"in {details['draws']} draws a chain: {shortfall(details)}"
    if "objective_fell" in details:
        return (
            f"since the objective fell, by {details['objective_fell']:.3g} in one step, as it can "
            "only if the likelihood is not affine in the model's features"
        )
    if not details.get("search_finished", True):
        return "since the search for better states ran out of sweeps; allow more (--move-sweeps)"
    return f"in {details['iterations']} iterations; allow more (--max-iterations)"
