"""The models, and the parts from which they are built."""

from sonorant.models.emissions import Autoregressive, Categorical, Gaussian, GaussianMixture
from sonorant.models.factor_density import FactorDensity
from sonorant.models.factors import MixtureOfFactorAnalyzers, ProbabilisticPCA
from sonorant.models.hmm import GaussianHMM, StickBreakingHMM, StickyHDPHMM
from sonorant.models.lattice import Lattice, LatticeHMM
from sonorant.models.lds import LDS, FactorAnalyzer
from sonorant.models.slds import SwitchingLDS
from sonorant.models.source_filter import SourceFilterNMF
from sonorant.models.supervector import SupervectorHMM
from sonorant.models.supervector_posterior import ivectors
from sonorant.models.transitions import (
    DirichletTransitions,
    ExplicitDurations,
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
    "ExplicitDurations",
    "FactorAnalyzer",
    "FactorDensity",
    "Gaussian",
    "GaussianHMM",
    "GaussianMixture",
    "HDPTransitions",
    "Lattice",
    "LatticeHMM",
    "MixtureOfFactorAnalyzers",
    "ProbabilisticPCA",
    "SourceFilterNMF",
    "StickBreakingHMM",
    "StickBreakingTransitions",
    "StickyHDPHMM",
    "SupervectorHMM",
    "SwitchingLDS",
    "ivectors",
]
