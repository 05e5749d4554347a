from .dataset import Dataset
from .features import AudioFeatures
from .loading import load

__all__ = ["AudioFeatures", "Dataset", "load"]
