"""Which HMM states stand for each pronunciation."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Int

from sonorant.data.formats.lexicons import Lexicon, look_up, word_key
from sonorant.data.utterances import Manifest
from sonorant.runtime.notices import listing

SILENCE_STATES = 3
type Context = tuple[str, str, str]


def _contexts(phones: tuple[str, ...]) -> Iterator[Context]:
    return zip(("", *phones), phones, (*phones[1:], ""), strict=False)


@dataclass(frozen=True, eq=False)
class Units:
    """Silence has the first states, then each of `phones`, then each of `contexts`.

    A context is a phone between two neighbours in its word, and a phone in any other context
    falls back on its own states. A whole-word model is a word with one phone.
    """

    lexicon: Lexicon
    phones: tuple[str, ...]
    contexts: tuple[Context, ...]
    states_per_unit: int
    silence_states: int = SILENCE_STATES

    @classmethod
    def of(
        cls, lexicon: Lexicon, words: Iterable[str], states_per_unit: int, least: int | None
    ) -> "Units":
        """The phones of the training `words`, and the contexts that occur `least` times."""
        seen = Counter(
            context
            for word in words
            for phones in look_up(lexicon, word)
            for context in _contexts(phones)
        )
        totals = Counter(phone for _, phone, _ in seen.elements())
        contexts = [c for c, count in seen.items() if least and least <= count < totals[c[1]]]
        known = {
            word: tuple(phones for phones in variants if totals.keys() >= set(phones))
            for word, variants in lexicon.items()
        }
        usable = {word: variants for word, variants in known.items() if variants}
        return cls(usable, tuple(sorted(totals)), tuple(sorted(contexts)), states_per_unit)

    def pronunciations(self, word: str) -> tuple[tuple[str, ...], ...]:
        return look_up(self.lexicon, word)

    def without_context(self) -> "Units":
        return replace(self, contexts=())

    @cached_property
    def _positions(self) -> dict[str | Context, int]:
        units: list[str | Context] = [*self.phones, *self.contexts]
        return {unit: index for index, unit in enumerate(units)}

    def _states(self, unit: str | Context) -> range:
        first = self.silence_states + self.states_per_unit * self._positions[unit]
        return range(first, first + self.states_per_unit)

    def states(self, phones: tuple[str, ...]) -> list[int]:
        units = (c if c in self._positions else c[1] for c in _contexts(phones))
        return [state for unit in units for state in self._states(unit)]

    @cached_property
    def parents(self) -> Int[np.ndarray, " states"]:
        """Each state's counterpart without context."""
        phones = *self.phones, *(phone for _, phone, _ in self.contexts)
        return np.r_[: self.silence_states, [state for p in phones for state in self._states(p)]]

    def least_frames(self, words: Iterable[str]) -> int:
        phones = sum(min(map(len, self.pronunciations(word))) for word in words)
        return self.states_per_unit * phones or self.silence_states


def check_transcripts(
    manifest: Manifest, lexicon: Lexicon | None, source: str = "the lexicon"
) -> None:
    """Raise unless every utterance has a transcript whose words are all in the lexicon."""
    if untranscribed := [utterance.name for utterance in manifest if utterance.words is None]:
        raise ValueError(f"there is no text for {listing(untranscribed)}")
    unknown: dict[str, str] = {}
    for utterance in manifest if lexicon is not None else ():
        for word in utterance.words or ():
            if not look_up(lexicon or {}, word):
                unknown.setdefault(word_key(word), f"{word} (in {utterance.name})")
    if unknown:
        raise ValueError(f"missing from {source}: {listing(list(unknown.values()), 20)}")
