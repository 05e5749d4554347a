from .calibration import calibrate, calibrate_like
from .comparison import Comparison, Ranking, compare
from .drivers.gibbs import Gibbs
from .drivers.guide import Guide
from .drivers.nuts import NUTS
from .drivers.optimizers import EM, VI
from .drivers.stochastic import SVI
from .fitting import fit, fit_many
from .model import AbstractModel
from .problem import NonFiniteError
from .resources import Resources
from .result import Fit
from .state_count import StateCount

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
    "Ranking",
    "Resources",
    "StateCount",
    "calibrate",
    "calibrate_like",
    "compare",
    "fit",
    "fit_many",
]
