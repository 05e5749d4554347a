"""Speech as movement: inversion, the forward map, repair, the palate, speakers and spotting."""

from sonorant.data.formats.est import Track
from sonorant.speech.articulation.inversion import Accuracy, Inverter, Movement, load_inverter
from sonorant.speech.articulation.palate import palate_outline
from sonorant.speech.articulation.repair import Repair, Shapes, learn_shapes
from sonorant.speech.articulation.speakers import Speakers, enroll_speakers
from sonorant.speech.articulation.spotting import Match, spot
from sonorant.speech.articulation.tracks import load_articulation, read_articulation
from sonorant.speech.articulation.training import train_inversion

__all__ = [
    "Accuracy",
    "Inverter",
    "Match",
    "Movement",
    "Repair",
    "Shapes",
    "Speakers",
    "Track",
    "enroll_speakers",
    "learn_shapes",
    "load_articulation",
    "load_inverter",
    "palate_outline",
    "read_articulation",
    "spot",
    "train_inversion",
]
