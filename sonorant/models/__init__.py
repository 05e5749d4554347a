"""The models, and the parts from which they are built."""

from sonorant.models.emissions import Autoregressive, Categorical, Gaussian, GaussianMixture
from sonorant.models.hmm import GaussianHMM, StickBreakingHMM, StickyHDPHMM
from sonorant.models.lds import LDS, FactorAnalyzer
from sonorant.models.slds import SwitchingLDS
from sonorant.models.supervector import SupervectorHMM
from sonorant.models.supervector_posterior import ivectors
from sonorant.models.transitions import (
    DirichletTransitions,
    HDPTransitions,
    StickBreakingTransitions,
)
from sonorant.models.tube.model import AcousticTube

__all__ = [
    "LDS",
    "AcousticTube",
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
    "SupervectorHMM",
    "SwitchingLDS",
    "ivectors",
]
