"""Opening a saved recogniser. The format is described in docs/recognition.md."""

from pathlib import Path
from typing import Any

import numpy as np

from sonorant.data.encoding import Encoding
from sonorant.data.features import AudioFeatures
from sonorant.kernels import LinearGaussian
from sonorant.kernels.kalman.linear_gaussian import own_shapes
from sonorant.runtime.store import RECOGNIZER
from sonorant.speech.recognition.acoustics import Acoustics
from sonorant.speech.recognition.aligner.boundaries import BoundaryModel
from sonorant.speech.recognition.aligner.phones import PhoneModels
from sonorant.speech.recognition.language import NGram
from sonorant.speech.recognition.ldm.recognizer import SegmentRecognizer
from sonorant.speech.recognition.ldm.search import SegmentAcoustics
from sonorant.speech.recognition.ldm.settings import SegmentTraining
from sonorant.speech.recognition.perceptron import Perceptron
from sonorant.speech.recognition.projection import Projection
from sonorant.speech.recognition.recognizer import Recognizer
from sonorant.speech.recognition.settings import Training
from sonorant.speech.recognition.structural import (
    Classifier,
    StructureRecognizer,
    StructureTraining,
)
from sonorant.speech.recognition.units import Units

_MODELS = ("independent", "supervector", "canonical", "eigenvoices")
type Arrays = dict[str, np.ndarray]


def load_recognizer(path: str | Path) -> Any:
    """Open a recogniser that its `save` method or `sonorant train` wrote.

    Args:
        path: Its folder.

    Returns:
        A `Recognizer`, a `SegmentRecognizer` or a `StructureRecognizer`, whichever was saved.

    Example:
        ```py
        from sonorant.speech.recognition import load_recognizer

        texts = load_recognizer("run").recognize("test.csv")
        ```
    """
    with RECOGNIZER.opening_arrays(Path(path)) as (description, arrays):
        if broken := [name for name, values in arrays.items() if not np.isfinite(values).all()]:
            raise ValueError(f"{broken[0]} is not finite")
        if description["model"] not in _ASSEMBLERS:
            raise ValueError(f"there is no model {description['model']!r}; upgrade sonorant")
        return _ASSEMBLERS[description["model"]](description, arrays)


def _group(kind: Any, name: str, arrays: Arrays) -> Any:
    return kind(*(arrays[f"{name}/{part}"] for part in kind._fields))


def _search_parts(description: dict[str, Any], arrays: Arrays) -> dict[str, Any]:
    return {
        "features": AudioFeatures.saved(description["features"]),
        "encoding": Encoding(*(arrays[f"encoding/{n}"] for n in ("center", "scale", "noise"))),
        "units": Units.saved(description["units"]),
        "spellings": description["spellings"],
        "bigram": NGram(**description["bigram"]),
        "traces": description["traces"],
    }


def _supervector(description: dict[str, Any], arrays: Arrays) -> Recognizer:
    parts = _search_parts(description, arrays)
    parents = parts["units"].parents
    if description["format_version"] == 1:
        arrays = _from_format_1(arrays, parents)
    for name in _MODELS:
        parts[name] = _group(Acoustics, name, arrays)
        if any(len(part) != len(parents) for part in parts[name]):
            raise ValueError(f"the arrays of its {name} model do not fit its units")
    parts["projection"] = _group(Projection, "projection", arrays)
    parts["phones"] = _group(PhoneModels, "phones", arrays)
    if any(len(part) != parents.max() + 1 for part in parts["phones"]):
        raise ValueError("the arrays of its phones do not fit its units")
    trained = "perceptron/last" in arrays
    parts["perceptron"] = _group(Perceptron, "perceptron", arrays) if trained else None
    if trained and parts["perceptron"].last.shape[-1] != len(parents):
        raise ValueError("its perceptron does not fit its units")
    placed = "boundaries/means" in arrays
    parts["boundaries"] = _group(BoundaryModel, "boundaries", arrays) if placed else None
    return Recognizer(Training(**description["settings"]), **parts)


def _from_format_1(saved: Arrays, parents: np.ndarray) -> Arrays:
    """Its Gaussians were diagonal, on the features themselves, and did the aligning too."""
    arrays, identity = dict(saved), np.eye(len(saved["encoding/scale"]), dtype=np.float32)
    for name in ("independent", "supervector", "eigenvoices"):
        arrays[f"{name}/precisions"] = identity / saved[f"{name}/variances"][..., None]
    arrays |= {f"canonical/{part}": arrays[f"supervector/{part}"] for part in Acoustics._fields}
    phones = PhoneModels.pooled_from(_group(Acoustics, "independent", arrays), parents)
    arrays |= {f"phones/{part}": values for part, values in phones._asdict().items()}
    return arrays | {"projection/weights": identity[None]}


def _segments(description: dict[str, Any], arrays: Arrays) -> SegmentRecognizer:
    parts, settings = _search_parts(description, arrays), SegmentTraining(**description["settings"])
    systems = _group(LinearGaussian, "acoustics/systems", arrays)
    regions, durations = arrays["acoustics/regions"], arrays["acoustics/log_durations"]
    shapes = own_shapes(settings.state_dim, len(parts["features"].columns))
    if not len(regions) == len(durations) == len(parts["units"].parents) or any(
        part.shape != (regions.sum(), *shape) for part, shape in zip(systems, shapes, strict=True)
    ):
        raise ValueError("its systems do not fit its units")
    acoustics = SegmentAcoustics(systems, regions, durations)
    return SegmentRecognizer(
        settings, acoustics=acoustics, of_phones=description["of_phones"], **parts
    )


def _structures(description: dict[str, Any], arrays: Arrays) -> StructureRecognizer:
    settings, texts = StructureTraining(**description["settings"]), description["texts"]
    features = AudioFeatures.saved(description["features"])
    classifier = _group(Classifier, "classifier", arrays)
    size, count = settings.vector_size(features), len(classifier.examples)
    shapes = [(size,), (size,), (count, size), (count, len(texts))]
    if [part.shape for part in classifier] != shapes:
        raise ValueError("its weights do not fit its words")
    return StructureRecognizer(settings, features, texts, classifier)


_ASSEMBLERS: dict[str, Any] = {
    Recognizer.model: _supervector,
    SegmentRecognizer.model: _segments,
    StructureRecognizer.model: _structures,
}
