"""The models, and the parts from which they are built."""

from sonorant.models.emissions import Autoregressive, Categorical, Gaussian, GaussianMixture
from sonorant.models.hmm import GaussianHMM, StickBreakingHMM, StickyHDPHMM
from sonorant.models.lds import LDS, FactorAnalyzer
from sonorant.models.slds import SwitchingLDS
from sonorant.models.transitions import (
    DirichletTransitions,
    HDPTransitions,
    StickBreakingTransitions,
)

__all__ = [
    "LDS",
    "Autoregressive",
    "Categorical",
    "DirichletTransitions",
    "FactorAnalyzer",
    "Gaussian",
    "GaussianHMM",
    "GaussianMixture",
    "HDPTransitions",
    "StickBreakingHMM",
    "StickBreakingTransitions",
    "StickyHDPHMM",
    "SwitchingLDS",
]
