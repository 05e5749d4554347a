"""A first model from long recordings alone, on which a flat start would lose its place.

Only a recording's beginning is known to match that of its transcript. So a plain model is learnt
there, and then aligns an ever longer stretch, which may end at any word.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from sonorant.data.utterances import Utterance
from sonorant.kernels.graph import graph_posterior, stack_graphs, with_durations
from sonorant.speech.recognition.aligner.phones import FRAME_WEIGHT, Moments, PhoneModels
from sonorant.speech.recognition.aligner.pieces import Piece
from sonorant.speech.recognition.aligner.trust import LEAST_SCORE, verdict_on
from sonorant.speech.recognition.networks import Network, transcript_network
from sonorant.speech.recognition.routes import Route, best_route
from sonorant.speech.recognition.units import Units

# Forward-backward runs on the first frames. It often goes astray, so these lengths are tried in
# turn, until one has grown into a stretch that reaches the score of a right transcript.
_FIRST_LENGTHS = 2000, 1500, 3000, 2500, 1750, 1250, 3500, 2250, 1000, 2750
_JUDGED_FRAMES = 16_000
_FIRST_SWEEPS, _MOST_RECORDINGS = 20, 8
_GROWTH, _TURNS, _ENOUGH_FRAMES = 1.4, 2, 40_000
# A stretch is offered this many times the words that the average rate would put in it.
_SPARE_WORDS = 1.7
_MEAN_TYING_FRAMES, _VARIANCE_SHARE, _LEAVING_SILENCE = 10, 0.8, 0.1


class LongRecording(NamedTuple):
    """`speech` marks the frames of clear sound."""

    whole: Piece
    speech: Bool[np.ndarray, " frames"]

    @staticmethod
    def of(whole: Piece, utterance: Utterance) -> "LongRecording":
        clear = utterance.prominent
        return LongRecording(whole, np.ones(len(whole.frames), bool) if clear is None else clear)

    def beginning(self, units: Units, frames: int) -> Network:
        words, share = self.whole.words, self.speech[:frames].sum() / self.speech.sum()
        network = transcript_network(units, words[: int(_SPARE_WORDS * share * len(words)) + 5])
        if frames >= len(self.speech):
            return network
        anywhere = np.zeros_like(network.graph.log_final)
        return replace(network, graph=network.graph._replace(log_final=anywhere))


class _PlainPhones:
    """Only the means of speech are learnt. With silence, variances or durations free too, a few
    states would take all the frames, and the path would never get on.
    """

    def __init__(self, recordings: Sequence[LongRecording], units: Units, flat: Moments) -> None:
        speech = np.concatenate([own.whole.frames[own.speech] for own in recordings])
        self.silent = np.arange(len(flat.counts))[:, None] < units.silence_states
        rate = sum(units.least_frames(own.whole.words) for own in recordings) / len(speech)
        leaving = np.where(self.silent, _LEAVING_SILENCE, np.clip(0.9 * rate, 0.02, 0.7))
        means = np.where(self.silent, flat.models().means, speech.mean(0))
        variances = np.broadcast_to(_VARIANCE_SHARE * speech.var(0) + 1e-3, means.shape)
        arrays = np.log(np.hstack([1 - leaving, leaving])), means, variances
        self.first = PhoneModels(*(own.astype(np.float32) for own in arrays))

    def given(
        self, frames: Float[np.ndarray, "states 1"], sums: Float[np.ndarray, "states features"]
    ) -> PhoneModels:
        prior = self.first.means
        means = (sums + _MEAN_TYING_FRAMES * prior) / (frames + _MEAN_TYING_FRAMES)
        return self.first._replace(means=np.where(self.silent, prior, means).astype(np.float32))


class _Stretch(NamedTuple):
    """What Viterbi training found in the recordings' first `length` frames, and the `network` and
    `route` of the first of them.
    """

    length: int
    network: Network
    route: Route
    moments: Moments
    phones: PhoneModels


def grown(recordings: Sequence[LongRecording], units: Units, flat: Moments) -> Moments:
    """The moments of the recordings' beginnings, from those of a `flat` start."""
    recordings = recordings[:_MOST_RECORDINGS]
    plain, longest = _PlainPhones(recordings, units, flat), max(len(r.speech) for r in recordings)

    def trained(phones: PhoneModels, length: int) -> _Stretch:
        frames = [own.whole.frames[:length] for own in recordings]
        networks = [own.beginning(units, length) for own in recordings]
        for _ in range(_TURNS):
            pairs = zip(networks, map(phones.scores, frames), strict=True)
            routes = [best_route(network, phones.log_durations, own) for network, own in pairs]
            moments = Moments.along(frames, routes, len(flat.counts))
            phones = plain.given(moments.counts / FRAME_WEIGHT, moments.sums / FRAME_WEIGHT)
        return _Stretch(length, networks[0], routes[0], moments, phones)

    def score(stretch: _Stretch) -> float:
        length, network, route, _, phones = stretch
        scores = phones.scores(recordings[0].whole.frames[:length])
        return verdict_on(units, network, phones.log_durations, scores, route).score

    def lengthened(stretch: _Stretch, length: int) -> _Stretch:
        while stretch.length < (most := min(length, longest)):
            stretch = trained(stretch.phones, min(int(_GROWTH * stretch.length), most))
        return stretch

    tries = []
    for length in _FIRST_LENGTHS:
        start = trained(_first_phones(recordings, units, plain, length), length)
        stretch = lengthened(start, _JUDGED_FRAMES // len(recordings))
        tries.append((score(stretch), stretch))
        if tries[-1][0] >= LEAST_SCORE:
            break
    _, best = max(tries, key=lambda own: own[0])
    return lengthened(best, _ENOUGH_FRAMES // len(recordings)).moments


def _first_phones(
    recordings: Sequence[LongRecording], units: Units, plain: _PlainPhones, length: int
) -> PhoneModels:
    phones, durations = plain.first, plain.first.log_durations
    networks = [own.beginning(units, length) for own in recordings]
    graphs = stack_graphs([with_durations(own.graph, durations[own.states]) for own in networks])
    lengths = np.array([min(len(own.speech), length) for own in recordings])
    frames = np.zeros((len(recordings), length, phones.means.shape[1]), np.float32)
    # Which state each node is a copy of.
    copies = np.zeros((len(recordings), graphs.log_stay.shape[1], len(durations)), np.float32)
    for row, (own, network) in enumerate(zip(recordings, networks, strict=True)):
        frames[row, : lengths[row]] = own.whole.frames[:length]
        copies[row, np.arange(len(network.states)), network.states] = 1
    for _ in range(_FIRST_SWEEPS):
        scores = np.stack(list(map(phones.scores, frames))) @ copies.mT
        shares = np.asarray(graph_posterior(graphs, scores, lengths).marginals) @ copies
        phones = plain.given(shares.sum((0, 1))[:, None], (shares.mT @ frames).sum(0))
    return phones
