"""Which HMM states stand for each pronunciation."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Int

from sonorant.data.formats.lexicons import Lexicon, Pronunciation, look_up, spelled_out

SILENCE_STATES = 3
# The one phone of an unknown word, by the name that the Montreal Forced Aligner gives it.
GARBAGE = "spn"
type Context = tuple[str, str, str]


def _contexts(phones: tuple[str, ...]) -> Iterator[Context]:
    return zip(("", *phones), phones, (*phones[1:], ""), strict=False)


@dataclass(frozen=True, eq=False)
class Units:
    """Silence has the first states, then each of `phones`, then each of `contexts`.

    A context is a phone between two neighbours in its word, and a phone in any other context
    falls back on its own states. A whole-word model is a word with one phone. If the phones are
    `letters`, a word needs no entry in the lexicon.
    """

    lexicon: Lexicon
    phones: tuple[str, ...]
    contexts: tuple[Context, ...]
    states_per_unit: int
    silence_states: int = SILENCE_STATES
    letters: bool = False

    @classmethod
    def of(
        cls, lexicon: Lexicon, words: Iterable[str], states_per_unit: int, least: int | None
    ) -> "Units":
        """The phones of the training `words`, and the contexts that occur `least` times."""
        seen = Counter(
            context
            for word in words
            for phones in look_up(lexicon, word) or [(GARBAGE,)]
            for context in _contexts(phones)
        )
        totals = Counter(phone for _, phone, _ in seen.elements())
        contexts = [c for c, count in seen.items() if least and least <= count < totals[c[1]]]
        units = cls({}, tuple(sorted(totals)), tuple(sorted(contexts)), states_per_unit)
        return units.knowing(lexicon)

    def knowing(self, lexicon: Lexicon) -> "Units":
        """The units with those of the `lexicon`'s entries that use only trained phones."""
        trained = set(self.phones)
        known = {word: tuple(filter(trained.issuperset, own)) for word, own in lexicon.items()}
        usable = {word: variants for word, variants in known.items() if variants}
        return replace(self, lexicon=self.lexicon | usable)

    def pronunciations(self, word: str) -> tuple[Pronunciation, ...]:
        """A word's pronunciations, of which an unknown word has none."""
        found = look_up(self.lexicon, word)
        if not found and self.letters:
            found = tuple(filter(set(self.phones).issuperset, look_up(spelled_out([word]), word)))
        return tuple(map(Pronunciation.of, found))

    def ways_to_say(self, word: str) -> tuple[Pronunciation, ...]:
        """Its pronunciations, or else garbage."""
        return self.pronunciations(word) or (Pronunciation([GARBAGE]),)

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

    def phone_numbers(self, states: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """0 for silence, and then 1 for the first of `phones`."""
        return ((self.parents[states] - self.silence_states) // self.states_per_unit + 1).clip(0)

    def least_frames(self, words: Iterable[str]) -> int:
        phones = sum(min(map(len, self.ways_to_say(word))) for word in words)
        return self.states_per_unit * phones or self.silence_states

    def description(self) -> dict[str, Any]:
        """For JSON. `written` has the marks and probabilities of the words that have any."""
        entries = {word: list(map(Pronunciation.of, own)) for word, own in self.lexicon.items()}
        written = {
            word: [(" ".join(said.marked), said.probability) for said in variants]
            for word, variants in entries.items()
            if any(said.marked != said or said.probability != 1 for said in variants)
        }
        return asdict(replace(self, lexicon={})) | {"lexicon": self.lexicon, "written": written}

    @classmethod
    def saved(cls, description: dict[str, Any]) -> "Units":
        fields = dict(description)
        lexicon = {word: tuple(map(tuple, own)) for word, own in fields.pop("lexicon").items()}
        for word, written in fields.pop("written", {}).items():
            lexicon[word] = tuple(
                Pronunciation(phones, marked.split(), probability)
                for phones, (marked, probability) in zip(lexicon[word], written, strict=True)
            )
        phones, contexts = tuple(fields.pop("phones")), tuple(map(tuple, fields.pop("contexts")))
        return cls(lexicon, phones, contexts, **fields)
