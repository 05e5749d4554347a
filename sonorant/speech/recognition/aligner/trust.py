"""Whether a transcript is what its recording says.

A frame's *misfit* is how far its aligned state falls short of the best state. It grows with noise
and with any change of voice, so it is measured against a decoy: the same transcript with every
phone replaced by another. A score of 1 means no misfit, and 0 as much as the decoy has.
"""

import numpy as np
from jaxtyping import Float

from sonorant.speech.recognition.alignment import Verdict
from sonorant.speech.recognition.networks import Network
from sonorant.speech.recognition.routes import Route, best_route
from sonorant.speech.recognition.units import Units

LEAST_SCORE = 0.4
# A long transcript is doubtful too if this many words in a row score under the second figure.
_STRETCH_WORDS, _LEAST_STRETCH_SCORE = 10, 0.15


def verdict_on(
    units: Units,
    network: Network,
    log_durations: Float[np.ndarray, "states 2"],
    scores: Float[np.ndarray, "frames states"],
    route: Route,
) -> Verdict:
    """The last of the `units` is garbage, whose frames say nothing either way."""
    silence, garbage = units.silence_states, len(log_durations) - units.states_per_unit
    best, frames = scores[:, :garbage].max(1), np.arange(len(scores))
    columns = _other_phones(units, network.states)
    decoy = columns[best_route(network, log_durations, scores, columns).nodes]
    misfit = np.where(route.states < garbage, best - scores[frames, route.states], 0)
    baseline = np.where(decoy < garbage, best - scores[frames, decoy], 0)
    spoken = (route.states >= silence) & (route.states < garbage)
    usual = max(float(baseline.sum(dtype=float)), 1e-6)
    score = 1 - misfit.sum(dtype=float) / usual
    # Each stretch runs from a word's onset to the next word's, or to a pause.
    totals, lengths = (np.add.reduceat(own.astype(float), route.onsets) for own in (misfit, spoken))
    expected = lengths * usual / max(int(spoken.sum()), 1)
    is_word = np.array(list(map(bool, route.labels)))
    words = 1 - totals / np.where(lengths > 0, expected, np.nan)
    return Verdict(
        float(score),
        score < LEAST_SCORE or _has_bad_stretch(totals, expected, is_word),
        words[is_word],
    )


def _other_phones(units: Units, states: np.ndarray) -> np.ndarray:
    """The `states` with each phone replaced by a random other one."""
    size, count = units.states_per_unit, len(units.phones) - 1
    phones, places = np.divmod(states - units.silence_states, size)
    real = (phones >= 0) & (phones < count)
    shifts = np.random.default_rng(0).integers(1, max(count, 2), len(states))
    others = (phones + shifts[np.cumsum(places == 0) - 1]) % count
    return np.where(real, units.silence_states + size * others + places, states)


def _has_bad_stretch(misfit: np.ndarray, expected: np.ndarray, is_word: np.ndarray) -> bool:
    """Pauses count with the word before them, since they hold any speech that was left out."""
    edges = np.r_[0, np.flatnonzero(is_word)[1:], len(is_word)]
    found, usual = (np.r_[0, own.cumsum()][edges] for own in (misfit, expected))
    found, usual = (own[_STRETCH_WORDS:] - own[:-_STRETCH_WORDS] for own in (found, usual))
    return bool((found > (1 - _LEAST_STRETCH_SCORE) * usual).any())
