"""Models by the names that the command line uses."""

import dataclasses
from typing import Any

from sonorant.inference.model import AbstractModel
from sonorant.models import lattice  # noqa: F401 (only for Python, but its fits must open)
from sonorant.models.factors import MixtureOfFactorAnalyzers, ProbabilisticPCA
from sonorant.models.hmm import GaussianHMM, StickBreakingHMM, StickyHDPHMM
from sonorant.models.lds import LDS, FactorAnalyzer
from sonorant.models.phone_loop import PhoneLoop
from sonorant.models.slds import SwitchingLDS
from sonorant.models.supervector import SupervectorHMM
from sonorant.models.tube import stretch  # noqa: F401 (likewise)
from sonorant.runtime.notices import notify

MODELS: dict[str, Any] = {
    model.name: model
    for model in (
        GaussianHMM,
        StickBreakingHMM,
        StickyHDPHMM,
        PhoneLoop,
        LDS,
        FactorAnalyzer,
        ProbabilisticPCA,
        MixtureOfFactorAnalyzers,
        SwitchingLDS,
        SupervectorHMM,
    )
}
_SIZES = {"num_states": 4, "state_dim": 2}


def options_of(name: str) -> dict[str, str]:
    """The options of the model called `name`, and its keyword for each."""
    if name not in MODELS:
        raise ValueError(f"there is no model {name!r}; choose from {', '.join(MODELS)}")
    keywords = {field.name: field.name for field in dataclasses.fields(MODELS[name])}
    for size in ("num_states", "max_states"):
        if size in keywords:
            keywords["states"] = size
    if "groups" in keywords:
        keywords["rank"] = keywords.pop("groups")
    if "priors" in keywords:
        keywords["prior"] = "priors"
    return keywords


def build_model(name: str, **options: Any) -> AbstractModel:
    """The model called `name`. Options that are None keep its defaults.

    `states` is the number of states, or the limit on it if the model has one.
    """
    keywords = options_of(name)
    fields = {field.name: field for field in dataclasses.fields(MODELS[name])}
    given = {option: value for option, value in options.items() if value is not None}
    for option in given:
        if option not in keywords:
            raise ValueError(f"{name} does not take {_flag(option)}")
    arguments = {keywords[option]: value for option, value in given.items()}
    for keyword, field in fields.items():
        if field.default is dataclasses.MISSING and keyword not in arguments:
            arguments[keyword] = _SIZES[keyword]
            notify(f"By default, using {_flag(keyword.removeprefix('num_'))} {_SIZES[keyword]}.")
    return MODELS[name](**arguments)


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")
