"""Words as transcripts spell them, and pronunciation lexicons in CMUdict's style."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Self

from sonorant.data.formats.text import numbered_lines

# The pronunciations of each word, by its `word_key`.
type Lexicon = dict[str, tuple[tuple[str, ...], ...]]

_MARKS = frozenset({"<s>", "</s>", "<sil>", "!sil"})
_STOPS = '.,;:!?"\u201c\u201d\u2026'
# Unicode counts these as punctuation, but they are spoken, or are part of a word's name.
_SPOKEN_SIGNS = frozenset("#%&*/@_")
_BETWEEN_WORDS = re.compile(r"[\s\u2013-\u2015\u3001\u3002\uff0c]+|--+")
_STRESSED_VOWEL = re.compile(r"(A[AEHOWY]|E[HRY]|I[HY]|O[WY]|U[HW])[012]")
_PROBABILITY = re.compile(r"(\d*\.\d+|\d+\.)([eE][-+]?\d+)?|\d+[eE][-+]\d+")
_COMMENT = re.compile(r"^\s*(;;;|#).*|\s#(\s.*|$)")


class Pronunciation(tuple[str, ...]):
    """Phones as models know them. `marked` has them as the lexicon wrote them, with stress."""

    marked: tuple[str, ...]
    probability: float

    def __new__(
        cls, phones: Iterable[str], marked: Iterable[str] = (), probability: float = 1.0
    ) -> Self:
        self = super().__new__(cls, phones)
        self.marked, self.probability = tuple(marked) or tuple(self), probability
        return self

    @classmethod
    def of(cls, phones: tuple[str, ...]) -> "Pronunciation":
        """A lexicon that was written in Python holds plain tuples."""
        return phones if isinstance(phones, Pronunciation) else cls(phones)


def word_key(word: str) -> str:
    """A word without the differences that people do not mean. Maße and Masse stay apart."""
    lower = unicodedata.normalize("NFC", word).lower()
    return lower.replace("\u2019", "'").replace("\u03c2", "\u03c3")


def look_up(lexicon: Lexicon, word: str) -> tuple[tuple[str, ...], ...]:
    """A word's pronunciations, if it has any.

    The exact spelling comes first, since phones such as s and S may stand as words. The last
    finds Straße in a lexicon of capitals, which writes STRASSE. A hyphenated word that is not
    listed is its parts, each in its first pronunciation.
    """
    key = word_key(word)
    listed = lexicon.get(word) or lexicon.get(key) or lexicon.get(key.casefold(), ())
    if listed or "-" not in word:
        return listed
    parts = [look_up(lexicon, part) for part in word.split("-")]
    if not all(parts):
        return ()
    firsts = [Pronunciation.of(variants[0]) for variants in parts]
    return (Pronunciation(chain(*firsts), chain(*(said.marked for said in firsts))),)


def written_words(text: str) -> tuple[str, ...]:
    """A transcript's words with the signs that a lexicon may hold, as in [noise] and 'em."""
    tokens = (token for token in _BETWEEN_WORDS.split(text) if word_key(token) not in _MARKS)
    return tuple(token.strip(_STOPS) for token in tokens if bare_word(token))


def bare_word(token: str) -> str:
    """A word without the punctuation around it, in any script."""
    signs = {sign for sign in token if unicodedata.category(sign)[0] == "P"} - _SPOKEN_SIGNS
    return token.strip("".join(signs))


def split_words(text: str) -> tuple[str, ...]:
    """The words of a transcript, without punctuation or marks for silence and sentence ends."""
    return tuple(map(bare_word, written_words(text)))


def usual_spellings(transcripts: Iterable[Iterable[str]]) -> dict[str, str]:
    """Each word's commonest spelling, by its `word_key`."""
    counts = Counter(word for words in transcripts for word in words)
    return {word_key(word): word for word, _ in reversed(counts.most_common())}


def unstressed(phone: str) -> str:
    return phone[:-1] if _STRESSED_VOWEL.fullmatch(phone) else phone


def spelled_out(words: Iterable[str]) -> Lexicon:
    """A lexicon whose phones are letters and digits, each with its accents."""
    lexicon: Lexicon = {}
    for word in map(word_key, words):
        letters: list[str] = []
        for sign in word:
            kind = unicodedata.category(sign)
            if kind == "Mn" and letters:
                letters[-1] += sign
            elif kind[0] in "LMN":
                letters.append(sign)
        if letters:
            lexicon[word] = (Pronunciation(letters),)
    return lexicon


def as_lexicon(source: str | Path | Lexicon | None) -> Lexicon | None:
    """A file's lexicon, or a dict in which a word is found whatever its case."""
    if source is None:
        return None
    if isinstance(source, str | Path):
        return read_lexicon(source)
    for word, variants in source.items():
        if any(isinstance(phones, str) for phones in variants):
            raise ValueError(
                f"the lexicon has {variants!r} for {word!r}, but needs a list of pronunciations, "
                "each a tuple of phones, as in [('W', 'AH', 'N')]"
            )
    # The given spellings stay too, since phones such as s and S may stand as words.
    return {word_key(word): variants for word, variants in source.items()} | source


def read_lexicon(path: str | Path) -> Lexicon:
    """Read a pronouncing dictionary, as CMUdict, HTK, Kaldi and the Montreal Forced Aligner have.

    Each line is a word, perhaps a probability, and its phones. A repeated word, or `WORD(2)`, is
    another pronunciation. Comments and HTK's output symbols are passed over. Of pronunciations that
    differ only in stress, the likeliest or first is kept.

    Args:
        path: The text file.

    Returns:
        Each word in lower case, with its pronunciations as tuples of phones without ARPAbet's
            stress.

    Example:
        ```py
        from sonorant.speech.recognition import read_lexicon

        lexicon = read_lexicon("words.dict")
        lexicon["sonorant"] = (("S", "AA", "N", "ER", "AH", "N", "T"),)
        ```
    """
    lines = {n: _COMMENT.sub("", line) for n, line in numbered_lines(Path(path)).items()}
    lines = {number: line for number, line in lines.items() if line}
    if not lines:
        raise ValueError(f"{path}: holds no pronunciations")
    # Where a tab ends every word, a word may hold spaces.
    separator = "\t" if all("\t" in line for line in lines.values()) else None
    entries = {number: _entry(line, separator) for number, line in lines.items()}
    one_is_certainty = _one_is_a_probability([fields for _, fields in entries.values()])
    commas = sum(bool(re.search(r"\w[,;].", word)) for word, _ in entries.values())
    found: dict[str, dict[tuple[str, ...], Pronunciation]] = {}
    for number, (word, fields) in entries.items():
        probability, phones = _split_probability(fields, one_is_certainty)
        # SAMPA marks stress with a quote, but no phone ends with one.
        if (
            not phones
            or set(phones[0]) & set(",;")
            or phones[-1][-1] == '"'
            or 2 * commas > len(lines)
        ):
            raise ValueError(
                f"{path}: line {number} must be a word and its phones, separated by spaces, "
                f"but is {lines[number]!r}"
            )
        said = Pronunciation(map(unstressed, phones), phones, probability)
        variants = found.setdefault(word_key(re.sub(r"(?<=.)\(\d+\)$", "", word)), {})
        if said not in variants or probability > variants[said].probability:
            variants[said] = said
    return {word: tuple(variants.values()) for word, variants in found.items()}


def _entry(line: str, separator: str | None) -> tuple[str, list[str]]:
    """The word, and the fields that follow it and HTK's [output symbol]."""
    word, *rest = line.split(separator, 1)
    fields = "".join(rest).split()
    has_symbol = len(fields) > 1 and fields[0].startswith("[") and fields[0].endswith("]")
    return word.strip(), fields[has_symbol:]


def _split_probability(fields: list[str], one_is_certainty: bool) -> tuple[float, list[str]]:
    """Kaldi and HTK give one probability, and the Montreal Forced Aligner one or four."""
    numbers = [
        bool(_PROBABILITY.fullmatch(field)) or (one_is_certainty and field in ("0", "1"))
        for field in fields
    ]
    count = [*numbers, False].index(False)
    return float(fields[0]) if count else 1.0, fields[4 if count >= 4 else min(count, 1) :]


def _one_is_a_probability(entries: list[list[str]]) -> bool:
    """1 is also a vowel in X-SAMPA, so the rest of the file decides."""
    firsts = [fields[0] for fields in entries if fields]
    return set(firsts) == {"1"} or any(map(_PROBABILITY.fullmatch, firsts))
