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
    """Train a recogniser. With no `lexicon`, a few words each get a model, and many are spelt out.

    `settings` are the fields of `Training`, `SegmentTraining` ("ldm") or `StructureTraining`.
    The supervector HMM also takes those of `Resources`, such as `memory` and `checkpoint`.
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
    """An aligner alone, which is quicker than a recogniser. With no `lexicon`, phones are letters.

    `settings` are `states`, `normalize`, `units` and `iterations`, and those of `Resources`.
    """
    from sonorant.speech.recognition.aligner.training import train_phones

    return train_phones(manifest, lexicon, features=features, progress=progress, **settings)
