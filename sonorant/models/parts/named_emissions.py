"""Emissions by the names that models and the command line take."""

from collections.abc import Collection, Mapping
from typing import Any

from sonorant.models.parts.by_column import ByColumn
from sonorant.models.parts.emissions import (
    AbstractEmission,
    Autoregressive,
    Categorical,
    Gaussian,
    GaussianMixture,
)
from sonorant.models.parts.families import (
    Bernoulli,
    Beta,
    Gamma,
    LogNormal,
    NegativeBinomial,
    Poisson,
    StudentT,
    VonMises,
)
from sonorant.models.parts.named_gaussians import MultivariateNormal, Normal

EMISSIONS: dict[str, AbstractEmission] = {
    "diagonal": Gaussian("diagonal"),
    "full": Gaussian("full"),
    "mixture": GaussianMixture(),
    "stick-breaking-mixture": GaussianMixture(concentration=0.1, stick_breaking=True),
    "categorical": Categorical(),
    "ar": Autoregressive(),
    "gaussian": Gaussian("full"),
    "student-t": StudentT(),
    "poisson": Poisson(),
    "negative-binomial": NegativeBinomial(),
    "bernoulli": Bernoulli(),
    "gamma": Gamma(),
    "lognormal": LogNormal(),
    "beta": Beta(),
    "von-mises": VonMises(),
}
_GAUSSIAN_PARAMETERS = frozenset({"means", "variances", "covariances", "slopes"})


def as_emission(value: Any) -> AbstractEmission:
    """From a part, a name, a dict of those by column, or "COLUMN=NAME,..."."""
    if isinstance(value, AbstractEmission):
        return value
    if isinstance(value, str) and "=" in value:
        pairs = [own.rpartition("=") for own in value.split(",")]
        value = {column.strip(): family.strip() for column, _, family in pairs if column.strip()}
        if len(value) < len(pairs):
            raise ValueError("write the emission as COLUMN=FAMILY,..., with each column once")
    if isinstance(value, Mapping):
        return ByColumn(tuple(map(str, value)), tuple(map(as_emission, value.values())))
    if not isinstance(value, str) or value not in EMISSIONS:
        raise ValueError(f"emission must be one of {', '.join(EMISSIONS)}, not {value!r}")
    return EMISSIONS[value]


def with_sites_named(emission: AbstractEmission, names: Collection[str]) -> AbstractEmission:
    """The emission, in a form that has a site for any of its parameters among the `names`."""
    if isinstance(emission, ByColumn):
        parts = (
            with_sites_named(part, [n.removeprefix(f"{column}.") for n in names])
            for column, part in zip(emission.columns, emission.parts, strict=True)
        )
        return ByColumn(emission.columns, tuple(parts))
    if isinstance(emission, Gaussian) and _GAUSSIAN_PARAMETERS.intersection(names):
        diagonal = emission.covariance == "diagonal" or "variances" in names
        return Normal() if diagonal else MultivariateNormal()
    return emission
