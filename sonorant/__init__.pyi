from . import data as data
from . import distributions as distributions
from . import inference as inference
from . import kernels as kernels
from . import models as models
from . import plots as plots
from . import speech as speech
from .data import Dataset, load
from .inference import Fit, compare, fit, fit_many
from .models.opening import load_fit
from .runtime.notices import SonorantWarning
from .sweeps import sweep

__all__ = [
    "Dataset",
    "Fit",
    "SonorantWarning",
    "compare",
    "fit",
    "fit_many",
    "load",
    "load_fit",
    "sweep",
]
