"""Multiplicative steps to the mode of a non-negative factorisation (Févotte et al., 2009).

The program's sites have gamma priors, and it observes exponential values. Their mean is its site
"mean", and is linear in each group of sites as a whole.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import Array
from numpyro import handlers

from sonorant.distributions.families import unwrapped
from sonorant.runtime.parallel import HANDLER_STACK


def multiplicative_sweep(
    program: Callable[[], None],
    factors: dict[str, Array],
    groups: Sequence[Sequence[str]],
    weights: Array,
) -> dict[str, Array]:
    """Each group of factors in turn, where `weights` is zero for the values to ignore.

    An entry is multiplied by the ratio of the two parts of its gradient, which are the transposed
    model applied to value / mean² and to 1 / mean.
    """

    def run(group: dict[str, Array]) -> tuple[Array, Any]:
        with HANDLER_STACK, handlers.block():
            sites = handlers.trace(handlers.substitute(program, factors | group)).get_trace()
        (observed,) = (site["value"] for site in sites.values() if site.get("is_observed"))
        priors = {name: unwrapped(sites[name]["fn"]) for name in group}
        shapes = {name: (prior.concentration, prior.rate) for name, prior in priors.items()}
        return sites["mean"]["value"], (observed, shapes)

    for names in groups:
        group = {name: factors[name] for name in names}
        mean, transposed, about = jax.vjp(run, group, has_aux=True)
        observed, priors = about
        (up,), (down,) = transposed(observed / mean * (weights / mean)), transposed(weights / mean)
        factors = factors | {
            name: (group[name] * up[name] + (concentration - 1)) / (down[name] + rate)
            for name, (concentration, rate) in priors.items()
        }
    return factors
