"""Forced alignment, and recognition by supervector HMMs, segment models or structures."""

from sonorant.data.formats.lexicons import read_lexicon
from sonorant.data.formats.manifests import read_manifest
from sonorant.data.utterances import Manifest, Utterance
from sonorant.speech.recognition.aligner.model import Aligner
from sonorant.speech.recognition.aligner.output import AlignmentFolder
from sonorant.speech.recognition.alignment import Alignment
from sonorant.speech.recognition.catalog import train, train_aligner
from sonorant.speech.recognition.ldm.recognizer import SegmentRecognizer
from sonorant.speech.recognition.ldm.settings import SegmentDecoding, SegmentTraining
from sonorant.speech.recognition.opening import load_recognizer
from sonorant.speech.recognition.recognizer import Recognizer
from sonorant.speech.recognition.scoring import WordErrors, word_errors
from sonorant.speech.recognition.settings import Decoding, Training
from sonorant.speech.recognition.structural import StructureRecognizer, StructureTraining

__all__ = [
    "Aligner",
    "Alignment",
    "AlignmentFolder",
    "Decoding",
    "Manifest",
    "Recognizer",
    "SegmentDecoding",
    "SegmentRecognizer",
    "SegmentTraining",
    "StructureRecognizer",
    "StructureTraining",
    "Training",
    "Utterance",
    "WordErrors",
    "load_recognizer",
    "read_lexicon",
    "read_manifest",
    "train",
    "train_aligner",
    "word_errors",
]
