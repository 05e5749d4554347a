"""Checking transcripts against a lexicon, and choosing the units that they will train."""

from collections.abc import Callable, Sized
from dataclasses import replace
from functools import cache, partial

from sonorant.data.formats.lexicons import Lexicon, look_up, spelled_out, word_key
from sonorant.data.utterances import Manifest
from sonorant.runtime.notices import listing, notify
from sonorant.speech.recognition.settings import Training, are_isolated
from sonorant.speech.recognition.units import Units

_PHONE_STATES, _WORD_STATES = 3, 10
# Past this share of unknown words, the lexicon is for other transcripts.
_MOST_UNKNOWN = 0.3
_MOST_WHOLE_WORDS, _LEAST_EXAMPLES = 200, 5


def with_transcripts(manifest: Manifest) -> Manifest:
    """Raise unless every utterance has a transcript. A folder may hold other recordings too."""
    lacking = [utterance for utterance in manifest if utterance.words is None]
    names = listing([utterance.name for utterance in lacking])
    if len(lacking) == len(manifest) or any(not utterance.recording for utterance in lacking):
        hint = "; a transcript is a .lab, .txt or TextGrid file of the same name"
        raise ValueError(f"there is no text for {names}{hint if lacking[0].recording else ''}")
    if lacking:
        notify(f"Left out, for want of a transcript: {names}.")
    return manifest.where(lambda utterance: utterance.words is not None)


def unknown_words(manifest: Manifest, look: Callable[[str], Sized]) -> list[tuple[str, str]]:
    """Each use of a word for which `look` finds nothing, with the name of its utterance."""
    look = cache(look)
    return [(word, u.name) for u in manifest for word in u.words or () if not look(word)]


def first_uses(unknown: list[tuple[str, str]]) -> str:
    firsts: dict[str, str] = {}
    for word, name in unknown:
        firsts.setdefault(word_key(word), f"{word} (in {name})")
    return listing(list(firsts.values()), 20)


def check_words(
    manifest: Manifest, lexicon: Lexicon | None, share: float = 0, source: str = "the lexicon"
) -> list[tuple[str, str]]:
    """The `unknown_words`. It raises if they are more than a `share` of all."""
    unknown = [] if lexicon is None else unknown_words(manifest, partial(look_up, lexicon))
    if len(unknown) > share * sum(len(utterance.words or ()) for utterance in manifest):
        raise ValueError(f"missing from {source}: {first_uses(unknown)}")
    return unknown


def for_training(manifest: Manifest, lexicon: Lexicon | None) -> tuple[Manifest, str]:
    """The transcribed utterances, and a list of their few unknown words."""
    manifest = with_transcripts(manifest.spelled_as_in(lexicon))
    if not any(utterance.words for utterance in manifest):
        raise ValueError("the transcripts hold no words")
    return manifest, first_uses(check_words(manifest, lexicon, _MOST_UNKNOWN))


def usable(
    manifest: Manifest, lexicon: Lexicon | None, settings: Training
) -> tuple[Manifest, Units]:
    """The utterances that are long enough for their transcripts, and the units that they train."""
    units = _units(manifest, lexicon, settings)
    short = [u for u in manifest if len(u.heard) < units.least_frames(u.words or ())]
    if not short:
        return manifest, units
    names = listing([utterance.name for utterance in short], 20)
    if len(short) == len(manifest):
        raise ValueError(f"all the audio is too short for its transcripts: {names}")
    notify(f"Left out, as too short for its transcript: {names}.")
    return usable(manifest.where(lambda utterance: utterance not in short), lexicon, settings)


def _units(manifest: Manifest, lexicon: Lexicon | None, settings: Training) -> Units:
    words = [word for utterance in manifest for word in utterance.words or ()]
    if not words:
        raise ValueError("the transcripts hold no words")
    if lexicon is not None:
        return Units.of(lexicon, words, settings.states or _PHONE_STATES, settings.context_count)
    keys = set(map(word_key, words))
    repeated = are_isolated(manifest) or len(words) >= _LEAST_EXAMPLES * len(keys)
    few = repeated and len(keys) <= _MOST_WHOLE_WORDS
    if settings.units == "words" or (settings.units is None and few):
        whole: Lexicon = {key: ((key,),) for key in keys}
        return Units.of(dict(sorted(whole.items())), words, settings.states or _WORD_STATES, None)
    states = settings.states or _PHONE_STATES
    return replace(
        Units.of(spelled_out(sorted(keys)), words, states, settings.context_count), letters=True
    )
