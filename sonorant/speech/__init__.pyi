from . import articulation, recognition, separation, structure, units
from .analysis import analyze
from .enhancement import enhance
from .resynthesis import resynthesize
from .separation import separate
from .vowels.measurement import measure

__all__ = [
    "analyze",
    "articulation",
    "enhance",
    "measure",
    "recognition",
    "resynthesize",
    "separate",
    "separation",
    "structure",
    "units",
]
