"""Tasks built on the models. Recognition is in `sonorant.speech.recognition`."""

from sonorant.speech.analysis import analyze
from sonorant.speech.enhancement import enhance
from sonorant.speech.resynthesis import resynthesize
from sonorant.speech.separation import separate

__all__ = ["analyze", "enhance", "resynthesize", "separate"]
