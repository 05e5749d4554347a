from .factor_density import FactorDensity
from .factors import MixtureOfFactorAnalyzers, ProbabilisticPCA
from .hmm import HMM, GaussianHMM, StickBreakingHMM, StickyHDPHMM
from .lattice import Lattice, LatticeHMM
from .lds import LDS, FactorAnalyzer
from .parts.durations import Durations
from .parts.emissions import Autoregressive, Categorical, Gaussian, GaussianMixture
from .parts.families import (
    Bernoulli,
    Beta,
    Binomial,
    Gamma,
    LogNormal,
    NegativeBinomial,
    Poisson,
    StudentT,
    VonMises,
)
from .parts.family import Family
from .parts.groups import GroupVector
from .parts.transitions import (
    DirichletTransitions,
    ExplicitDurations,
    HDPTransitions,
    RecurrentTransitions,
    StationaryTransitions,
    StickBreakingTransitions,
)
from .phone_loop import PhoneLoop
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
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "DirichletTransitions",
    "Durations",
    "ExplicitDurations",
    "FactorAnalyzer",
    "FactorDensity",
    "Family",
    "Gamma",
    "Gaussian",
    "GaussianHMM",
    "GaussianMixture",
    "GroupVector",
    "HDPTransitions",
    "Lattice",
    "LatticeHMM",
    "LogNormal",
    "MixtureOfFactorAnalyzers",
    "NegativeBinomial",
    "PhoneLoop",
    "Poisson",
    "ProbabilisticPCA",
    "RecurrentTransitions",
    "SourceFilterNMF",
    "StationaryTransitions",
    "StickBreakingHMM",
    "StickBreakingTransitions",
    "StickyHDPHMM",
    "StudentT",
    "SupervectorHMM",
    "SwitchingLDS",
    "VonMises",
    "ivectors",
]
