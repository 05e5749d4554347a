"""Small-vocabulary speech recognition that adapts to a speaker from one utterance."""

from sonorant.data.lexicons import read_lexicon
from sonorant.data.manifests import read_manifest
from sonorant.data.utterances import Manifest, Utterance
from sonorant.speech.recognition.alignment import Alignment
from sonorant.speech.recognition.recognizer import Recognizer
from sonorant.speech.recognition.scoring import WordErrors, word_errors
from sonorant.speech.recognition.settings import Decoding, Training
from sonorant.speech.recognition.storage import load_recognizer
from sonorant.speech.recognition.training import train

__all__ = [
    "Alignment",
    "Decoding",
    "Manifest",
    "Recognizer",
    "Training",
    "Utterance",
    "WordErrors",
    "load_recognizer",
    "read_lexicon",
    "read_manifest",
    "train",
    "word_errors",
]
