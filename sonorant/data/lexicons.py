"""Words as transcripts spell them, and pronunciation lexicons in CMUdict's style."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from sonorant.data.text import read_text

# The pronunciations of each word, by its `word_key`.
type Lexicon = dict[str, tuple[tuple[str, ...], ...]]

_MARKS = frozenset({"<s>", "</s>", "<sil>", "!sil"})
_PUNCTUATION = '.,;:!?"\u201c\u201d\u2026'
_STRESSED_VOWEL = re.compile(r"(A[AEHOWY]|E[HRY]|I[HY]|O[WY]|U[HW])[012]")
_PROBABILITY = re.compile(r"\d*\.\d+|1")


def word_key(word: str) -> str:
    """A word without the differences that people do not mean."""
    return unicodedata.normalize("NFC", word).casefold().replace("\u2019", "'")


def split_words(text: str) -> tuple[str, ...]:
    """The words of a transcript, without punctuation or marks for silence and sentence ends."""
    words = (word.strip(_PUNCTUATION) for word in text.split() if word_key(word) not in _MARKS)
    return tuple(filter(None, words))


def usual_spellings(transcripts: Iterable[Iterable[str]]) -> dict[str, str]:
    """Each word's commonest spelling, by its `word_key`."""
    counts = Counter(word for words in transcripts for word in words)
    return {word_key(word): word for word, _ in reversed(counts.most_common())}


def unstressed(phone: str) -> str:
    return phone[:-1] if _STRESSED_VOWEL.fullmatch(phone) else phone


def read_lexicon(path: str | Path) -> Lexicon:
    """Lines of a word and its phones. A repeated word, or WORD(2), is another pronunciation.

    Comments, ARPAbet stress marks and pronunciation probabilities are passed over.
    """
    found: dict[str, dict[tuple[str, ...], None]] = {}
    for number, line in enumerate(read_text(Path(path)).splitlines(), 1):
        fields = re.sub(r"^\s*(;;;|#).*|\s#(\s.*|$)", "", line).split()
        if not fields:
            continue
        word, *phones = fields
        while phones and _PROBABILITY.fullmatch(phones[0]):
            del phones[0]
        if not phones or any(set(phone) & set(',;"') for phone in phones[:1]):
            raise ValueError(
                f"{path}: line {number} must be a word and its phones, separated by spaces, "
                f"but is {line.strip()!r}"
            )
        plain = tuple(map(unstressed, phones))
        found.setdefault(word_key(re.sub(r"(?<=.)\(\d+\)$", "", word)), {})[plain] = None
    if not found:
        raise ValueError(f"{path}: holds no pronunciations")
    return {word: tuple(variants) for word, variants in found.items()}
