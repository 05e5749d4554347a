"""Which labels are vowels, in ARPAbet, IPA or SAMPA."""

import unicodedata
from collections.abc import Collection
from fnmatch import fnmatchcase

from sonorant.data.labels import SILENCES

_ARPABET_VOWELS = frozenset([
    "aa", "ae", "ah", "ao", "aw", "ax", "axr", "ax-h", "ay", "eh", "er", "ey", "ih", "ix", "iy",
    "ow", "oy", "uh", "uw", "ux",
])  # fmt: skip
_IPA_VOWELS = frozenset("aeiouyæøœɐɑɒɔɘəɚɛɜɝɞɤɨɪɯɵɶʉʊʌʏᵻ")  # noqa: RUF001
_SAMPA_VOWELS = frozenset("aeiouyAEIOQUVY@{}&1236789")
# What may follow a vowel's first letter in a diphthong, or colour it.
_GLIDES = frozenset("jwɥrɹ")


def _plain(label: str) -> str:
    return label.casefold().rstrip("012")


def _letters(label: str) -> str:
    """The symbol without its marks of stress, length, tone and the like."""
    decomposed = unicodedata.normalize("NFD", label.casefold())
    return "".join(own for own in decomposed if unicodedata.category(own) in ("Ll", "Lo"))


def _is_vowel(letters: str, vowels: frozenset[str]) -> bool:
    return 0 < len(letters) <= 3 and letters[0] in vowels and set(letters) <= vowels | _GLIDES


def vowels_among(labels: Collection[str]) -> set[str]:
    """The alphabet is told from all the labels together, since y and V differ among them."""
    spoken = {label for label in labels if label.casefold() not in SILENCES}
    arpabet = {label for label in spoken if _plain(label) in _ARPABET_VOWELS}
    if not all(map(str.isascii, spoken)):
        others = {label for label in spoken if _is_vowel(_letters(label), _IPA_VOWELS)}
    else:
        bare = {label: "".join(own for own in label if own not in ":~`\"%'_\\") for label in spoken}
        # A digit after a vowel marks stress or tone; alone or first, it is a vowel of SAMPA's.
        bare = {label: own[:1] + own[1:].rstrip("012345") for label, own in bare.items()}
        others = {label for label in spoken if _is_vowel(bare[label], _SAMPA_VOWELS)}
    # ARPAbet's consonants Y, V and Q would be vowels in the others, and so say nothing against it.
    against = {label for label in others - arpabet if label.casefold() not in ("y", "v", "q")}
    return arpabet if len(arpabet) > len(against) else others


def matching(labels: Collection[str], wanted: Collection[str]) -> set[str]:
    """Those that are `wanted`, by name or by a pattern such as *1."""
    patterns = [unicodedata.normalize("NFC", own) for own in wanted]
    return {
        label
        for label in labels
        if label and any(label == own or fnmatchcase(label, own) for own in patterns)
    }
