"""What a fit can honestly say about its number of states."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from sonorant.inference.draws import in_use
from sonorant.inference.drivers.convergence import r_hat
from sonorant.inference.posterior import Posterior

_MOST_R_HAT = 1.05
# Chains begin at the best of the starts, so they agree in earnest only if most of the others do.
_LEAST_SHARE_OF_STARTS = 0.6
# A truncation this full leaves the data no room.
_FULL = 0.9
_LEVEL = 0.9


class StateCount(NamedTuple):
    """What a fit can say of the number of states in use. It prints as a phrase.

    Attributes:
        low: The least number that the fit supports.
        high: The greatest. With `probabilities`, the two span a 90% set of the posterior, and
            without them, the range over independent fits.
        probabilities: The posterior probability of each number, if several chains agree.
        num_fits: How many independent starts there were.
        at_limit: Whether the truncation is so full that it may be what set the number.
    """

    low: int
    high: int
    probabilities: dict[int, float]
    num_fits: int
    at_limit: bool

    def __str__(self) -> str:
        if self.at_limit:
            return f"at least {self.low}, which is near the limit"
        span = f"{self.low} to {self.high}" if self.low < self.high else str(self.low)
        if self.probabilities:
            return f"{span}, with posterior probability of 90% or more"
        if self.num_fits == 1:
            return f"{span}, in one fit"
        return f"{span}, the range over {self.num_fits} independent fits"


def counts_of_draws(fit: Posterior) -> Int[np.ndarray, "chains draws"]:
    return in_use(fit.outcome.per_draw.get("occupancy", np.ones((1, 1, 1)))).sum(-1)


def state_count(fit: Posterior) -> StateCount:
    counts, structure = counts_of_draws(fit), fit.program.structure
    starts = np.array(fit.outcome.diagnostics.get("states_by_start", []), int)
    chances: dict[int, float] = {}
    if fit.sampled and _chains_agree(counts, fit.outcome.trace, starts):
        numbers, sizes = np.unique(counts, return_counts=True)
        chances = dict(zip(numbers.tolist(), (sizes / counts.size).tolist(), strict=True))
        likeliest = np.argsort(-sizes, kind="stable")
        found = numbers[
            likeliest[: np.searchsorted(sizes[likeliest].cumsum(), _LEVEL * counts.size) + 1]
        ]
    else:
        found = np.r_[starts, np.median(counts, 1).round()]
    at_limit = structure.truncated and found.max() > _FULL * (structure.num_states or 1)
    return StateCount(int(found.min()), int(found.max()), chances, len(starts) or 1, bool(at_limit))


def _chains_agree(counts: np.ndarray, trace: np.ndarray, starts: np.ndarray) -> bool:
    if len(counts) < 2:
        return False
    reached = (counts.min() <= starts) & (starts <= counts.max())
    apart = counts.min(1).max() > counts.max(1).min()
    mixed = (r_hat(np.stack([counts, trace], -1)) or 1) <= _MOST_R_HAT
    return mixed and not apart and reached.sum() >= _LEAST_SHARE_OF_STARTS * len(starts)
