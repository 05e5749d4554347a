from .factor_density import FactorDensity
from .factors import MixtureOfFactorAnalyzers, ProbabilisticPCA
from .hmm import GaussianHMM, StickBreakingHMM, StickyHDPHMM
from .lattice import Lattice, LatticeHMM
from .lds import LDS, FactorAnalyzer
from .parts.emissions import Autoregressive, Categorical, Gaussian, GaussianMixture
from .parts.transitions import (
    DirichletTransitions,
    ExplicitDurations,
    HDPTransitions,
    StickBreakingTransitions,
)
from .slds import SwitchingLDS
from .source_filter import SourceFilterNMF
from .supervector import SupervectorHMM
from .supervector_posterior import ivectors
from .tube.model import AcousticTube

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
