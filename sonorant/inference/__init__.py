"""The drivers and their result. They know no particular model."""

from sonorant.inference.calibration import calibrate
from sonorant.inference.comparison import Comparison, compare
from sonorant.inference.drivers.guide import Guide
from sonorant.inference.drivers.mcmc import NUTS, Gibbs
from sonorant.inference.drivers.optimizers import EM, VI
from sonorant.inference.drivers.stochastic import SVI
from sonorant.inference.fitting import fit, fit_many
from sonorant.inference.model import AbstractModel
from sonorant.inference.problem import NonFiniteError
from sonorant.inference.resources import Resources
from sonorant.inference.result import Fit

__all__ = [
    "EM",
    "NUTS",
    "SVI",
    "VI",
    "AbstractModel",
    "Comparison",
    "Fit",
    "Gibbs",
    "Guide",
    "NonFiniteError",
    "Resources",
    "calibrate",
    "compare",
    "fit",
    "fit_many",
]
