from .factor_density import FactorDensity
from .factors import MixtureOfFactorAnalyzers, ProbabilisticPCA
from .hmm import HMM, GaussianHMM, StickBreakingHMM, StickyHDPHMM
from .lattice import Lattice, LatticeHMM
from .lds import LDS, FactorAnalyzer
from .parts.durations import Durations
from .parts.emissions import Autoregressive, Categorical, Gaussian, GaussianMixture
from .parts.families import Family, StudentT
from .parts.groups import GroupVector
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
    "HMM",
    "LDS",
    "AcousticTube",
    "Autoregressive",
    "Categorical",
    "DirichletTransitions",
    "Durations",
    "ExplicitDurations",
    "FactorAnalyzer",
    "FactorDensity",
    "Family",
    "Gaussian",
    "GaussianHMM",
    "GaussianMixture",
    "GroupVector",
    "HDPTransitions",
    "Lattice",
    "LatticeHMM",
    "MixtureOfFactorAnalyzers",
    "ProbabilisticPCA",
    "SourceFilterNMF",
    "StickBreakingHMM",
    "StickBreakingTransitions",
    "StickyHDPHMM",
    "StudentT",
    "SupervectorHMM",
    "SwitchingLDS",
    "ivectors",
]
