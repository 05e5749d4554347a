"""Separating a singing voice from its accompaniment, and tracking its melody."""

from sonorant.speech.separation.baseline import nmf_melody
from sonorant.speech.separation.melodies import Melody, read_melody, write_melody
from sonorant.speech.separation.melody.tracker import load_tracker, save_tracker
from sonorant.speech.separation.separator import Separation, separate, track_melody
from sonorant.speech.separation.songs import Song
from sonorant.speech.separation.training import train_separation

__all__ = [
    "Melody",
    "Separation",
    "Song",
    "load_tracker",
    "nmf_melody",
    "read_melody",
    "save_tracker",
    "separate",
    "track_melody",
    "train_separation",
    "write_melody",
]
