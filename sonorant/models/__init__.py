"""The models, and the parts from which they are built."""

from sonorant.models.emissions import Autoregressive, Categorical, Gaussian, GaussianMixture
from sonorant.models.hmm import GaussianHMM, StickBreakingHMM, StickyHDPHMM
from sonorant.models.transitions import (
    DirichletTransitions,
    HDPTransitions,
    StickBreakingTransitions,
)

__all__ = [
    "Autoregressive",
    "Categorical",
    "DirichletTransitions",
    "Gaussian",
    "GaussianHMM",
    "GaussianMixture",
    "HDPTransitions",
    "StickBreakingHMM",
    "StickBreakingTransitions",
    "StickyHDPHMM",
]
