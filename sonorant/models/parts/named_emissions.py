"""Emissions by the names that models and the command line take."""

from typing import Any

from sonorant.models.parts.emissions import (
    AbstractEmission,
    Autoregressive,
    Categorical,
    Gaussian,
    GaussianMixture,
)
from sonorant.models.parts.families import StudentT

EMISSIONS: dict[str, AbstractEmission] = {
    "diagonal": Gaussian("diagonal"),
    "full": Gaussian("full"),
    "mixture": GaussianMixture(),
    "stick-breaking-mixture": GaussianMixture(concentration=0.1, stick_breaking=True),
    "categorical": Categorical(),
    "ar": Autoregressive(),
    "student-t": StudentT(),
}


def as_emission(value: Any) -> AbstractEmission:
    if isinstance(value, AbstractEmission):
        return value
    if not isinstance(value, str) or value not in EMISSIONS:
        raise ValueError(f"emission must be one of {', '.join(EMISSIONS)}, not {value!r}")
    return EMISSIONS[value]
