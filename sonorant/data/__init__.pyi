from .dataset import Dataset
from .features import AudioFeatures
from .loading import load
from .notices import SonorantWarning

__all__ = ["AudioFeatures", "Dataset", "SonorantWarning", "load"]
