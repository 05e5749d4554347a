"""Where segments lie, how they are cut into regions, and how long they last."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, Int

from sonorant.data.formats.lexicons import unstressed
from sonorant.speech.recognition.units import Units

# Rows of a model's number, a first frame, and the frame after the last.
type Segments = Int[np.ndarray, "segments 3"]

_ONE_REGION = "f v th dh s z sh zh hh hv bcl dcl gcl pcl tcl kcl"
_TWO_REGIONS = "ch jh m n ng em en eng nx l el r w y dx"
_REGIONS = dict.fromkeys(_ONE_REGION.split(), 1) | dict.fromkeys(_TWO_REGIONS.split(), 2)
_GAMMA_COUNTS = 10
_POOLED_COUNTS = 2


def region_counts(units: Units, regions: int | None) -> Int[np.ndarray, " models"]:
    """Silence has one region. By default so have fricatives and closures; affricates, nasals and
    glides have two; and vowels, stops and any name that is not ARPAbet have three.
    """
    counts = [regions or _REGIONS.get(unstressed(p.upper()).lower(), 3) for p in units.phones]
    return np.r_[1, np.repeat(counts, units.states_per_unit)]


def region_starts(region: np.ndarray, count: np.ndarray, length: np.ndarray) -> np.ndarray:
    """Offset o of a segment lies in region ⌊o · count / length⌋, so short ones skip some."""
    return np.minimum(-(-region * length // count), length)


def divided(spans: Iterable[tuple[Iterable[int], int, int]], longest: int) -> Segments:
    """Share each span of frames equally among its models, which repeat if it is too long."""
    rows: list[tuple[int, int, int]] = []
    for models, start, end in spans:
        models = list(models)
        repeats = -(-(end - start) // (longest * len(models)))
        edges = np.linspace(start, end, len(models) * repeats + 1).round().astype(int)
        rows += zip(np.repeat(models, repeats), edges, edges[1:], strict=False)
    segments = np.array(rows, int).reshape(-1, 3)
    return segments[segments[:, 2] > segments[:, 1]]


def log_durations(
    segments: Segments, num_models: int, longest: int, kind: str
) -> Float[np.ndarray, "models durations"]:
    """A gamma fitted by moments, or a histogram that it smooths. Rare models lean on the rest."""
    counts, lengths = np.zeros((num_models, longest)), np.arange(1, longest + 1)
    np.add.at(counts, (segments[:, 0], segments[:, 2] - segments[:, 1] - 1), 1)
    shares = counts + _POOLED_COUNTS * counts.sum(0) / counts.sum()
    shares /= shares.sum(1, keepdims=True)
    mean = (shares @ lengths)[:, None]
    variance = np.maximum((shares @ lengths**2)[:, None] - mean**2, 1)
    logs = (mean**2 / variance - 1) * np.log(lengths) - mean / variance * lengths
    logs -= np.logaddexp.reduce(logs, 1, keepdims=True)
    if kind == "histogram":
        with np.errstate(divide="ignore"):
            logs = np.logaddexp(np.log(counts), np.log(_GAMMA_COUNTS) + logs)
    return logs - np.logaddexp.reduce(logs, 1, keepdims=True)
