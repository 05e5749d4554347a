"""Speech structure (Minematsu): an utterance described only by the contrasts among its sounds."""

from sonorant.speech.structure.comparison import Assessment, SpeakerTree, assess, cluster_speakers
from sonorant.speech.structure.events import Events, bhattacharyya
from sonorant.speech.structure.extraction import find_events, phone_events
from sonorant.speech.structure.imitation import Imitation, imitate
from sonorant.speech.structure.sound import synthesize, warp_audio, warp_frequency

__all__ = [
    "Assessment",
    "Events",
    "Imitation",
    "SpeakerTree",
    "assess",
    "bhattacharyya",
    "cluster_speakers",
    "find_events",
    "imitate",
    "phone_events",
    "synthesize",
    "warp_audio",
    "warp_frequency",
]
