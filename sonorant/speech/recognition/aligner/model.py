"""A trained aligner: from transcripts to boundaries, and how far each transcript can be trusted."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.data.encoding import Encoding
from sonorant.data.features import AudioFeatures
from sonorant.data.formats.lexicons import Lexicon, as_lexicon
from sonorant.data.formats.manifests import read_manifest
from sonorant.data.utterances import Manifest, Utterance
from sonorant.runtime.notices import listing, notify
from sonorant.runtime.progress import progress_bar
from sonorant.speech.recognition.acoustics import Frames, log_total
from sonorant.speech.recognition.aligner.boundaries import BoundaryModel, Segmentation
from sonorant.speech.recognition.aligner.phones import FRAME_WEIGHT, PhoneModels
from sonorant.speech.recognition.aligner.trust import verdict_on
from sonorant.speech.recognition.alignment import Alignment, notify_too_short, to_alignment
from sonorant.speech.recognition.networks import Network, check_searchable, transcript_network
from sonorant.speech.recognition.normalization import normalized, normalized_detail
from sonorant.speech.recognition.routes import Route, best_route, checked_route
from sonorant.speech.recognition.transcripts import first_uses, unknown_words, with_transcripts
from sonorant.speech.recognition.units import GARBAGE, Units

# In nats a frame, against the average of the phones: what garbage scores in an unknown word, and in
# a pause, where it takes up noises and speech that the transcript left out.
_IN_A_WORD, _IN_A_PAUSE = 2.0, -5.0
_BLOCK_FRAMES = 4096


class FirstPass(NamedTuple):
    """`phones` numbers the intervals of the alignment's tier of phones."""

    route: Route
    alignment: Alignment
    phones: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Aligner:
    """A forced aligner, which times the words and phones of known transcripts.

    `train_aligner` makes one. It gives every boundary a 90% interval, and scores each transcript
    against its audio.

    Attributes:
        features: How audio becomes frames.
        normalize: Whether frames are normalised by "speaker" or "utterance", or "none".
        encoding: The centre and scale that standardise the frames.
        units: The lexicon, and the states of each phone.
        phones: A diagonal Gaussian for each state.
        boundaries: The model that refines the boundaries. If it is None, one is learnt from
            whatever is being aligned.
    """

    features: AudioFeatures
    normalize: str | None
    encoding: Encoding
    units: Units
    phones: PhoneModels
    boundaries: BoundaryModel | None = None

    def align(
        self,
        manifest: str | Path | Manifest,
        *,
        lexicon: str | Path | Lexicon | None = None,
        progress: bool | None = None,
    ) -> list[Alignment | None]:
        """Find when each word and phone of the transcripts is spoken.

        A word with no pronunciation is named in a notice, and aligned as the one phone `spn`.

        Args:
            manifest: The utterances, as a `Manifest` or anything that `read_manifest` takes.
            lexicon: Further words, or new pronunciations of known ones, as a file or a dict.
            progress: Whether to show a progress bar; by default only in a terminal or notebook.

        Returns:
            Each utterance's alignment, or None if it has no transcript or is too short for it.
        """
        aligner = self.knowing(lexicon)
        manifest = read_manifest(manifest, "test").spelled_as_in(aligner.units.lexicon)
        spoken = with_transcripts(manifest)
        if unknown := unknown_words(spoken, aligner.units.pronunciations):
            notify(f"With no pronunciation, so aligned as {GARBAGE}: {first_uses(unknown)}.")
        analyzed = spoken.analyzed(self.features, detailed=True)
        found = dict(zip(spoken, aligner._aligned(analyzed, progress), strict=True))
        notify_too_short([utterance.name for utterance in spoken if not found[utterance]])
        return [found.get(utterance) for utterance in manifest]

    def knowing(self, lexicon: str | Path | Lexicon | None) -> "Aligner":
        """The aligner with those of a lexicon's pronunciations that use only trained phones."""
        if (entries := as_lexicon(lexicon)) is None:
            return self
        used = {phone for variants in entries.values() for said in variants for phone in said}
        if untrained := sorted(used - set(self._spoken.phones)):
            name = "the lexicon" if isinstance(lexicon, dict) else lexicon
            if used.isdisjoint(self.units.phones):
                raise ValueError(
                    f"{name}: has none of the model's phones: {listing(self.units.phones)}"
                )
            notify(
                f"{name}: pronunciations with untrained phones are not used: {listing(untrained)}."
            )
        return replace(
            self, units=replace(self.units, lexicon=self._spoken.knowing(entries).lexicon)
        )

    @cached_property
    def _spoken(self) -> Units:
        """The units with garbage as their last phone, whether or not training met any."""
        return replace(self.units, phones=(*self.units.phones, GARBAGE))

    @cached_property
    def _log_durations(self) -> Float[np.ndarray, "states 2"]:
        usual = np.log(np.exp(self.phones.log_durations[self.units.silence_states :]).mean(0))
        return np.vstack([self.phones.log_durations, *[usual] * self.units.states_per_unit])

    def _scores(self, frames: Frames) -> Float[np.ndarray, "frames states"]:
        """Garbage is a mixture of all the states of speech."""
        silence, trained = self.units.silence_states, len(self.phones.means)
        scores = np.empty((len(frames), len(self._log_durations)), np.float32)
        for start in range(0, len(frames), _BLOCK_FRAMES):
            block = scores[start : start + _BLOCK_FRAMES]
            block[:, :trained] = self.phones.scores(frames[start : start + _BLOCK_FRAMES])
            speech = block[:, silence:trained] / FRAME_WEIGHT
            total = log_total(speech, 1) - np.log(trained - silence)
            block[:, trained:] = FRAME_WEIGHT * (total[:, None] + _IN_A_WORD)
            stray = FRAME_WEIGHT * (total[:, None] + _IN_A_PAUSE)
            block[:, :silence] = np.maximum(block[:, :silence], stray)
        return scores

    def frames(self, manifest: Manifest) -> list[Frames]:
        """Each analysed utterance's normalised frames. It raises if one is too long to search."""
        check_searchable(manifest, [len(self._log_durations)] * len(manifest))
        return normalized(manifest, self.normalize, self.encoding)

    def route(self, utterance: Utterance, frames: Frames) -> tuple[Network, Route]:
        """One search of the transcript, with no check of its pruning."""
        network = transcript_network(self._spoken, utterance.words or ())
        return network, best_route(network, self._log_durations, self._scores(frames))

    def first_pass(self, utterance: Utterance, network: Network, route: Route) -> FirstPass:
        """The alignment that a route gives, before its boundaries are refined."""
        alignment = to_alignment(route, network, utterance, self.features)
        numbers = self._spoken.phone_numbers(route.states[route.phone_onsets(network)])
        phones = np.zeros(len(alignment.phones), int)
        phones[[bool(label) for *_, label in alignment.phones]] = numbers[numbers > 0]
        return FirstPass(route, alignment, phones)

    def segmentations(
        self, manifest: Manifest, passes: list[FirstPass | None]
    ) -> Iterator[Segmentation]:
        """The short frames and first boundaries of the utterances that were aligned."""
        assert self.features.rate
        for detail, own in zip(normalized_detail(manifest), passes, strict=True):
            if own:
                yield Segmentation.of(detail, own.phones, own.alignment.edges, self.features.rate)

    def boundary_model(self, segmentations: list[Segmentation]) -> BoundaryModel:
        """A model of boundaries, learnt from first alignments."""
        return BoundaryModel.learnt(segmentations, len(self._spoken.phones) + 1)

    def _searched(self, utterance: Utterance, frames: Frames) -> FirstPass | None:
        network = transcript_network(self._spoken, utterance.words or ())
        scores = self._scores(frames)
        route, settled = checked_route(network, self._log_durations, scores)
        if not len(route.nodes):
            return None
        if not settled:
            notify(f"{utterance.name}: wider searches kept finding better alignments; cut it up.")
        first = self.first_pass(utterance, network, route)
        verdict = verdict_on(self._spoken, network, self._log_durations, scores, route)
        verdict = verdict._replace(doubtful=verdict.doubtful or not settled)
        return first._replace(alignment=first.alignment._replace(verdict=verdict))

    def _aligned(self, manifest: Manifest, progress: bool | None) -> list[Alignment | None]:
        searches = map(self._searched, manifest, self.frames(manifest))
        passes = list(progress_bar(progress, searches, desc="aligning", total=len(manifest)))
        if not any(passes):
            return [None] * len(manifest)
        segmentations = list(self.segmentations(manifest, passes))
        boundaries = self.boundaries or self.boundary_model(segmentations)
        edges = map(boundaries.refined, segmentations)
        return [own.alignment.moved_to(next(edges)) if own else None for own in passes]
