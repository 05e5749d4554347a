"""Word errors, and how sure a difference between two systems is."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from sonorant.data.formats.lexicons import split_words, word_key
from sonorant.data.formats.manifests import read_manifest
from sonorant.data.utterances import Manifest


class WordErrors(NamedTuple):
    """The word errors of each utterance. Printing it gives the totals.

    Every array has shape (utterances,). An utterance with no transcript counts nothing.

    Attributes:
        words: The number of words in the transcript.
        substitutions: How many of them were recognised as other words.
        deletions: How many were missed.
        insertions: How many words were recognised but not said.
    """

    words: Int[np.ndarray, " utterances"]
    substitutions: Int[np.ndarray, " utterances"]
    deletions: Int[np.ndarray, " utterances"]
    insertions: Int[np.ndarray, " utterances"]

    @property
    def errors(self) -> Int[np.ndarray, " utterances"]:
        """The errors of all three kinds in each utterance."""
        return self.substitutions + self.deletions + self.insertions

    @property
    def rate(self) -> float:
        """The word error rate: all the errors over all the words."""
        return float(self.errors.sum() / max(self.words.sum(), 1))

    def __str__(self) -> str:
        words, substitutions, deletions, insertions = (int(counts.sum()) for counts in self)
        return (
            f"word error {self.rate:.2%} of {words} words ({substitutions} substituted, "
            f"{deletions} deleted, {insertions} inserted)"
        )


def word_errors(
    manifest: str | Path | Manifest, texts: Sequence[str], exact: bool = False
) -> WordErrors:
    """Count the word errors in recognised texts, by edit distance from the transcripts.

    Args:
        manifest: The utterances with their transcripts, as a `Manifest` or anything that
            `read_manifest` takes.
        texts: A recognised text for each utterance.
        exact: Whether case and punctuation count, as they must in phones.

    Returns:
        The substitutions, deletions and insertions in each utterance.

    Example:
        ```python
        from pathlib import Path

        from sonorant.speech.recognition import Manifest, Utterance, word_errors

        said = Utterance("first", Path("first.wav"), words=("one", "two", "three", "four"))
        errors = word_errors(Manifest((said,)), ["One, too, three, four."])
        print(errors.rate)  # 0.25
        ```
    """
    import jiwer

    manifest = read_manifest(manifest, "test")
    if len(texts) != len(manifest):
        raise ValueError(f"there are {len(texts)} texts for {len(manifest)} utterances")
    key, split = (str, str.split) if exact else (word_key, split_words)

    def count(said: tuple[str, ...] | None, heard: Sequence[str]) -> tuple[int, ...]:
        if said is None:
            return 0, 0, 0, 0
        if not said:
            return 0, 0, 0, len(heard)
        found = jiwer.process_words(key(" ".join(said)), key(" ".join(heard)))
        return len(said), found.substitutions, found.deletions, found.insertions

    pairs = zip(manifest, texts, strict=True)
    return WordErrors(*np.array([count(u.words, split(text)) for u, text in pairs]).T)


def errors_removed(
    baseline: Int[np.ndarray, " units"], other: Int[np.ndarray, " units"], draws: int = 10_000
) -> tuple[float, float, float]:
    """The share of the baseline's errors that the other system removes, and its 95% interval.

    The interval is a paired bootstrap over units, which should be independent, as speakers are.
    """
    picks = np.random.default_rng(0).integers(len(baseline), size=(draws, len(baseline)))
    before, after = baseline[picks].sum(1), other[picks].sum(1)
    low, high = np.quantile((before - after) / np.maximum(before, 1), [0.025, 0.975])
    return float((baseline.sum() - other.sum()) / max(baseline.sum(), 1)), float(low), float(high)
