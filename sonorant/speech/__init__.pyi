from . import articulation, recognition, separation, structure
from .analysis import analyze
from .enhancement import enhance
from .resynthesis import resynthesize
from .separation import separate

__all__ = [
    "analyze",
    "articulation",
    "enhance",
    "recognition",
    "resynthesize",
    "separate",
    "separation",
    "structure",
]
