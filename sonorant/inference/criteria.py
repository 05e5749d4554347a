"""The number of free parameters, which information criteria charge for."""

import equinox as eqx
import jax
import numpy as np

from sonorant.distributions.gradient_sites import JOINT_SITES
from sonorant.inference.posterior import Posterior
from sonorant.inference.problem import Problem


def free_parameters(fit: Posterior) -> int:
    """It raises where a count would mislead: where coordinates or states may be redundant."""
    structure = fit.program.structure
    if fit.method != "em":
        raise ValueError(f"AIC and BIC are of a maximum, so they need em, not {fit.method}")
    redundant = structure.truncated or structure.growing_mixtures or structure.fitted_locally
    if redundant or structure.state_dim or structure.grouped or structure.reads_groups:
        raise ValueError(
            f"the parameters of {fit.model.title} cannot simply be counted; use sonorant.compare"
        )
    with jax.enable_x64(True):
        priors = eqx.filter_eval_shape(Problem.priors, Problem(fit.program, frozen=fit.frozen))
    count = 0
    for name, prior in priors.items():
        site = next((own for own in structure.sites if own.name == name), None)
        if site and site.probabilities and name not in fit.frozen:
            # Settings of the prior are no parameters of the likelihood.
            count += int((np.isfinite(fit.outcome.features[name][0, 0]).sum(-1) - 1).sum())
        else:
            count += int(np.prod(prior.point_shape))
    for site in structure.sites:
        if site.axes[-1:] == ("move_input",) and JOINT_SITES not in fit.frozen:
            # The slopes for staying are held at zero.
            states, _, inputs = site.shape
            count -= states * inputs
    return count
