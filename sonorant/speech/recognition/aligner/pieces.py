"""Cutting long recordings into pieces that can be trained on."""

import itertools
from typing import NamedTuple

import numpy as np

from sonorant.data.batch import runs
from sonorant.data.utterances import Utterance
from sonorant.speech.recognition.acoustics import Frames
from sonorant.speech.recognition.routes import Route
from sonorant.speech.recognition.units import Units

# An utterance of more than the first number of frames is cut into pieces of about the second.
LONGEST_FRAMES, _PIECE_FRAMES = 2000, 500
# A guess by the rate of speech holds only this many frames from either end.
_GUESSED_FRAMES = 6000


class Piece(NamedTuple):
    """`owner` numbers the utterance that it came from."""

    owner: int
    frames: Frames
    words: tuple[str, ...]


def _cuts(places: np.ndarray, pauses: np.ndarray, length: int) -> list[int]:
    """Which of the `places` to cut at: those with the longest `pauses`, about a piece apart."""
    chosen, reached = [], 0
    while length - reached > 3 * _PIECE_FRAMES // 2:
        first, after = np.searchsorted(places, reached + np.array([1, 3]) * _PIECE_FRAMES // 2)
        if first == len(places):
            break
        chosen.append(int(first + pauses[first : max(after, first + 1)].argmax()))
        reached = places[chosen[-1]]
    return chosen


def _pieces(whole: Piece, frames: np.ndarray, words: np.ndarray) -> list[Piece]:
    frames, words = np.r_[0, frames, len(whole.frames)], np.r_[0, words, len(whole.words)]
    spans = itertools.pairwise(zip(frames.astype(int), words.astype(int), strict=True))
    return [Piece(whole.owner, whole.frames[a:b], whole.words[i:j]) for (a, i), (b, j) in spans]


def cut_along(whole: Piece, route: Route) -> list[Piece]:
    """Between the words of an alignment, and if possible in the middle of a pause."""
    is_word = np.array(list(map(bool, route.labels)), bool)
    pauses = np.where(is_word, 0, np.diff(route.onsets, append=len(whole.frames)))
    places = route.onsets + pauses // 2
    chosen = _cuts(places, pauses, len(whole.frames))
    return _pieces(whole, places[chosen], (is_word.cumsum() - is_word)[chosen])


def cut_by_guess(whole: Piece, utterance: Utterance, units: Units) -> list[Piece]:
    """With no model yet: at pauses, as if the phones were evenly spread over the clear sound."""
    sound = np.ones(len(whole.frames), bool) if utterance.prominent is None else utterance.prominent
    firsts, afters = runs(sound)
    places, pauses = (firsts + afters) // 2, np.where(sound[firsts], 0, afters - firsts)
    places = places[_cuts(places, pauses, len(whole.frames))]
    phones = np.cumsum([0, *(units.least_frames([word]) for word in whole.words)])
    words = np.interp(
        sound.cumsum()[places] / sound.sum(), phones / max(phones[-1], 1), np.arange(len(phones))
    )
    pieces, starts = _pieces(whole, places, words.round()), np.r_[0, places]
    near = np.minimum(starts, len(whole.frames) - starts) < _GUESSED_FRAMES
    return list(itertools.compress(pieces, near))
