"""Emissions by the names that models and the command line take."""

from collections.abc import Mapping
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


def as_emission(value: Any) -> AbstractEmission:
    """From a part, a name, a dict of those by column, or "COLUMN=NAME,..."."""
    if isinstance(value, AbstractEmission):
        return value
    if isinstance(value, str) and "=" in value:
        pairs = [[word.strip() for word in own.rpartition("=")[::2]] for own in value.split(",")]
        value = {column: family for column, family in pairs if column}
        if len(value) < len(pairs):
            raise ValueError("write the emission as COLUMN=FAMILY,..., with each column once")
    if isinstance(value, Mapping):
        return ByColumn(tuple(map(str, value)), tuple(map(as_emission, value.values())))
    if not isinstance(value, str) or value not in EMISSIONS:
        raise ValueError(f"emission must be one of {', '.join(EMISSIONS)}, not {value!r}")
    return EMISSIONS[value]
