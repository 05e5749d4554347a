"""Gaussian emissions with a site for each parameter, so that one can be changed without the others.

The conjugate `Gaussian` is much faster, but its means and covariances are one site.
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from sonorant.distributions.blocks import Regressor
from sonorant.distributions.families import DistributionEmission
from sonorant.distributions.regressed import Inputs
from sonorant.distributions.sequences import ProgramData
from sonorant.models.parts.family import Column, Family

_SPREAD_OF_MEANS = 4


class Normal(Family):
    """Independent features, with `means` and `variances`."""

    def distribution(self, column: Column) -> dist.Distribution:
        means = numpyro.sample(
            "means", dist.Normal(column.mean, _SPREAD_OF_MEANS * column.deviation)
        )
        variances = numpyro.sample("variances", dist.InverseGamma(1.5, column.width**2 / 2))
        return dist.Normal(means + column.effect(column.deviation), jnp.sqrt(variances))

    def allows(self, values: np.ndarray) -> np.ndarray:
        return np.isfinite(values)


class MultivariateNormal(Normal):
    """With `means` and full `covariances`."""

    def sample(
        self,
        shape: dict[str, int],
        data: ProgramData,
        *regressors: Regressor,
        inputs: Inputs | None = None,
    ) -> DistributionEmission:
        column, size = Column.of(data, inputs), data.encoding.num_features
        around = dist.Normal(column.mean, _SPREAD_OF_MEANS * column.deviation).to_event(1)
        scatter = dist.InverseWishart(size + 2.0, jnp.diag(column.width**2))
        with numpyro.plate("state", shape["state"]):
            means = numpyro.sample("means", around, infer={"axes": ("feature",)})
            covariances = numpyro.sample(
                "covariances", scatter, infer={"axes": ("feature", "other_feature")}
            )
            means = means + column.effect(column.deviation, ("feature", "input"))
        return DistributionEmission(dist.MultivariateNormal(means, covariances))
