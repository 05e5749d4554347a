"""Recognisers by the names that the command line uses."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sonorant.data.features import AudioFeatures
from sonorant.data.formats.lexicons import Lexicon
from sonorant.speech.recognition.aligner.model import Aligner
from sonorant.speech.recognition.base import Source
from sonorant.speech.recognition.settings import check_choice


def train(
    manifest: Source,
    lexicon: str | Path | Lexicon | None = None,
    *,
    model: str = "supervector-hmm",
    features: AudioFeatures | str | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> Any:
    """Train a speech recogniser from recordings and their transcripts.

    Args:
        manifest: The utterances, as a `Manifest` or anything that `read_manifest` takes.
        lexicon: A pronouncing dictionary, as a file or as from `read_lexicon`. Without one, a small
            vocabulary gets a model for each word, and the supervector HMM spells out a large one.
        model: "supervector-hmm", which adapts to each speaker; "ldm", the segment model; or
            "structure", for isolated words.
        features: "mfcc" (the default), "plp", "log-mel" or an `AudioFeatures`.
        progress: Whether to show a progress bar; by default only in a terminal or notebook.
        **settings: The fields of `Training`, `SegmentTraining` or `StructureTraining`, by the
            model. The supervector HMM also takes those of `Resources`, such as `memory` and
            `checkpoint`.

    Returns:
        A `Recognizer`, a `SegmentRecognizer` or a `StructureRecognizer`, by the model.

    Example:
        ```py
        from sonorant.speech.recognition import train

        recognizer = train("train.csv", "words.dict", components=2)
        texts = recognizer.recognize("test.csv")
        print(recognizer.errors("test.csv", texts))
        recognizer.save("run")
        ```
    """
    # Training runs programs, and recognising should not wait for NumPyro to be imported.
    from sonorant.speech.recognition.ldm.training import train_ldm
    from sonorant.speech.recognition.structural import train_structure
    from sonorant.speech.recognition.training import train_supervector

    trainers: dict[str, Callable[..., Any]] = {
        "supervector-hmm": train_supervector,
        "ldm": train_ldm,
        "structure": train_structure,
    }
    check_choice("model", model, tuple(trainers))
    return trainers[model](manifest, lexicon, features=features, progress=progress, **settings)


def train_aligner(
    manifest: Source,
    lexicon: str | Path | Lexicon | None = None,
    *,
    features: AudioFeatures | str | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> Aligner:
    """Train a forced aligner from a flat start, which is quicker than training a recogniser.

    An aligner is not saved by itself. For one to keep, `train` a recogniser, which holds the same.

    Args:
        manifest: The utterances, as a `Manifest` or anything that `read_manifest` takes.
        lexicon: A pronouncing dictionary, as a file or as from `read_lexicon`. Without one, the
            phones are the words' letters.
        features: "mfcc" (the default), "plp", "log-mel" or an `AudioFeatures`.
        progress: Whether to show a progress bar; by default only in a terminal or notebook.
        **settings: `states`, `normalize`, `units` and `iterations`, as in `Training`, and the
            fields of `Resources`. Here `normalize` is "speaker" by default.

    Returns:
        The aligner, which can align this corpus or others.

    Example:
        ```py
        from sonorant.speech.recognition import train_aligner

        aligner = train_aligner("corpus/", "words.dict")
        first = aligner.align("corpus/")[0]
        print(first.words, first.verdict.doubtful)
        ```
    """
    from sonorant.speech.recognition.aligner.training import train_phones

    return train_phones(manifest, lexicon, features=features, progress=progress, **settings)
