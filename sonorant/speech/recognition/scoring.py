"""Word errors, and how sure a difference between two systems is."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from sonorant.data.formats.lexicons import split_words, word_key
from sonorant.data.utterances import Manifest


class WordErrors(NamedTuple):
    """Counts for each utterance. One with no transcript counts nothing."""

    words: Int[np.ndarray, " utterances"]
    substitutions: Int[np.ndarray, " utterances"]
    deletions: Int[np.ndarray, " utterances"]
    insertions: Int[np.ndarray, " utterances"]

    @property
    def errors(self) -> Int[np.ndarray, " utterances"]:
        return self.substitutions + self.deletions + self.insertions

    @property
    def rate(self) -> float:
        return float(self.errors.sum() / max(self.words.sum(), 1))

    def __str__(self) -> str:
        words, substitutions, deletions, insertions = (int(counts.sum()) for counts in self)
        return (
            f"word error {self.rate:.2%} of {words} words ({substitutions} substituted, "
            f"{deletions} deleted, {insertions} inserted)"
        )


def word_errors(manifest: Manifest, texts: Sequence[str], exact: bool = False) -> WordErrors:
    """Compare `texts` with the manifest's transcripts.

    Case and punctuation count only if `exact`, as they must in phones.
    """
    import jiwer

    key, split = (str, str.split) if exact else (word_key, split_words)

    def count(said: tuple[str, ...] | None, heard: Sequence[str]) -> tuple[int, ...]:
        if not said:
            return 0, 0, 0, 0 if said is None else len(heard)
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
