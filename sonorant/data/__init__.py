"""Audio, features, tables and ragged batches. Nothing here knows a model."""

from sonorant.data.dataset import Dataset
from sonorant.data.features import AudioFeatures
from sonorant.data.loading import load
from sonorant.data.notices import SonorantWarning

__all__ = ["AudioFeatures", "Dataset", "SonorantWarning", "load"]
