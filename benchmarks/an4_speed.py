"""Training time and memory on AN4, and decoding speed beside PocketSphinx's stock model."""

import tempfile
import time
import warnings
from pathlib import Path

import soundfile
from common import corpus, header, row, whole_process
from pocketsphinx import Decoder

from sonorant.data.corpora import load_an4
from sonorant.speech.recognition import load_recognizer, word_errors


def train_cold(an4, folder):
    """The whole command, with features and an empty compilation cache."""
    command = "-m", "sonorant", "train", corpus("an4"), "--lexicon", an4.lexicon
    header("training, s", "peak memory, GB")
    row(*whole_process(*command, "--out", folder / "run"))
    return load_recognizer(folder / "run")


def sphinx_texts(decoder, manifest):
    texts = []
    for utterance in manifest:
        decoder.start_utt()
        decoder.process_raw(soundfile.read(utterance.file, dtype="int16")[0].tobytes(), False, True)
        decoder.end_utt()
        texts.append(decoder.hyp().hypstr if decoder.hyp() else "")
    return texts


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "In the language model")
    an4 = load_an4(corpus("an4"))
    with tempfile.TemporaryDirectory() as scratch:
        recognizer = train_cold(an4, Path(scratch))
    decoder = Decoder(lm=str(an4.language_model), dict=str(an4.lexicon), loglevel="FATAL")
    audio = sum(soundfile.info(utterance.file).duration for utterance in an4.test)

    def adapting():
        return recognizer.recognize(an4.test, lm=an4.language_model, adapt="utterance")

    header("from audio files to text", "s", "CPU s", "times real time", "word error")
    for name, decode in (
        ("PocketSphinx", lambda: sphinx_texts(decoder, an4.test)),
        ("sonorant, adapting, first call", adapting),
        ("sonorant, adapting, compiled", adapting),
    ):
        began, used = time.perf_counter(), time.process_time()
        texts = decode()
        seconds, used = time.perf_counter() - began, time.process_time() - used
        row(name, seconds, used, audio / seconds, f"{word_errors(an4.test, texts).rate:.1%}")
