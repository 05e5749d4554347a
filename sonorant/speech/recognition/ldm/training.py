"""Embedded Viterbi training: estimate the systems given boundaries, then the boundaries anew."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from sonorant.data.encoding import identity
from sonorant.data.features import AudioFeatures
from sonorant.data.formats.lexicons import (
    Lexicon,
    as_lexicon,
    unstressed,
    usual_spellings,
    word_key,
)
from sonorant.data.formats.manifests import read_manifest
from sonorant.data.labels import Label, phone_name
from sonorant.data.utterances import Manifest
from sonorant.inference.drivers.ascent import Position, at_mode, climb
from sonorant.inference.problem import Problem
from sonorant.inference.program.program import Program
from sonorant.runtime.notices import listing, notify
from sonorant.runtime.progress import begin_stage, progress_bar
from sonorant.speech.recognition.aligner.training import train_phones
from sonorant.speech.recognition.base import Source, check_settings
from sonorant.speech.recognition.language import NGram, estimate_bigram
from sonorant.speech.recognition.ldm import estimation
from sonorant.speech.recognition.ldm.recognizer import (
    SegmentRecognizer,
    check_size,
    with_phones_as_words,
)
from sonorant.speech.recognition.ldm.search import SegmentAcoustics, SegmentSearch
from sonorant.speech.recognition.ldm.segments import Segments, divided, log_durations, region_counts
from sonorant.speech.recognition.ldm.settings import SegmentTraining
from sonorant.speech.recognition.networks import transcript_network
from sonorant.speech.recognition.normalization import find_encoding, normalized
from sonorant.speech.recognition.settings import Training, default_normalization
from sonorant.speech.recognition.transcripts import check_words, usable, with_transcripts
from sonorant.speech.recognition.units import Units

_WORD_STATES, _WORD_REGIONS = 4, 2
_PASSES = 2


def train_ldm(
    manifest: Source,
    lexicon: str | Path | Lexicon | None = None,
    *,
    features: AudioFeatures | str | None = None,
    progress: bool | None = None,
    **options: Any,
) -> SegmentRecognizer:
    """Train a segment model. `options` are the fields of `SegmentTraining`.

    The first boundaries are those of the manifest's label files, or else of a small HMM. With no
    `lexicon`, it recognises the labels' phones, or else has a model for each word.
    """
    check_settings(SegmentRecognizer.model, SegmentTraining, options)
    settings, manifest = SegmentTraining(**options), read_manifest(manifest, "train")
    lexicon = as_lexicon(lexicon)
    manifest = manifest.spelled_as_in(lexicon)
    labelled = any(utterance.labels for utterance in manifest)
    of_phones, whole = labelled and lexicon is None, not labelled and lexicon is None
    if labelled:
        # A bad label file should stop the run before any audio is analysed.
        manifest.check_files()
        manifest.read_labels(settings.tier)
    if of_phones:
        if any(utterance.words for utterance in manifest):
            notify("With label files and no lexicon, phones are learnt and the text is not used.")
        manifest = with_phones_as_words(manifest, settings.tier)
    manifest = with_transcripts(manifest)
    check_words(manifest, lexicon)
    settings = replace(
        settings,
        states=settings.states or (_WORD_STATES if whole else 1),
        regions=settings.regions or (_WORD_REGIONS if whole else None),
        passes=(0 if labelled else _PASSES) if settings.passes is None else settings.passes,
        normalize=settings.normalize or default_normalization(manifest),
    )
    manifest = manifest.analyzed(features)
    assert manifest.features and settings.states
    if settings.state_dim > len(manifest.features.columns):
        raise ValueError(f"state_dim exceeds the {len(manifest.features.columns)} features")
    if labelled:
        labels = manifest.read_labels(settings.tier)
    else:
        manifest, labels = _align_by_hmm(manifest, lexicon, settings, progress)
    units, spellings, bigram = _vocabulary(manifest, lexicon, settings.states, of_phones)
    encoding = find_encoding(manifest, settings.normalize)
    segments = _first_segments(manifest, labels, units, settings.max_duration, not labelled)
    with progress_bar(progress) as bar:
        frames = normalized(manifest, settings.normalize, encoding)
        acoustics, traces = _estimate(manifest, frames, segments, units, settings, bar)
    assert manifest.features
    return SegmentRecognizer(
        settings,
        manifest.features,
        encoding,
        units,
        spellings,
        bigram,
        acoustics,
        of_phones,
        traces,
    )


def _vocabulary(
    manifest: Manifest, lexicon: Lexicon | None, states: int, of_phones: bool
) -> tuple[Units, dict[str, str], NGram]:
    transcripts = [utterance.words or () for utterance in manifest]
    spellings = usual_spellings(transcripts)
    if not spellings:
        raise ValueError("the transcripts and labels hold nothing but silence")
    if of_phones and len(spellings) < len(phones := set().union(*transcripts)):
        # Some phones differ only in case, as in SAMPA.
        spellings = {phone: phone for phone in sorted(phones)}
    keyed = [[word if word in spellings else word_key(word) for word in t] for t in transcripts]
    spoken = lexicon or {key: ((word if of_phones else key,),) for key, word in spellings.items()}
    units = replace(Units.of(spoken, spellings, states, None), silence_states=1)
    return units, spellings, estimate_bigram(keyed)


def _align_by_hmm(
    manifest: Manifest, lexicon: Lexicon | None, settings: SegmentTraining, progress: bool | None
) -> tuple[Manifest, list[list[Label]]]:
    """The utterances that are long enough for their transcripts, and their phones."""
    plain: dict[str, Any] = {"normalize": settings.normalize, "units": "words"}
    manifest, _ = usable(manifest.analyzed(detailed=True), lexicon, Training(**plain))
    aligner = train_phones(manifest, lexicon, progress=progress, **plain)
    alignments = aligner.align(manifest, progress=progress)
    return manifest, [list(map(Label._make, found.phones)) if found else [] for found in alignments]


def _first_segments(
    manifest: Manifest, labels: list[list[Label]], units: Units, longest: int, exact: bool
) -> list[Segments]:
    """Unless the labels are `exact` names of units, they may differ from them in case or stress."""
    models = {phone: units.states((phone,)) for phone in units.phones} | {"": [0]}
    models = {phone.casefold(): own for phone, own in models.items()} | models
    segments = []
    for index, (utterance, own) in enumerate(zip(manifest, labels, strict=True)):
        names = [label.text if exact else phone_name(label.text) for label in own]
        names = [name if name in models else unstressed(name).casefold() for name in names]
        if unknown := sorted(set(names) - models.keys()):
            raise ValueError(
                f"{utterance.labels}: has phones that the lexicon gives to no word of the "
                f"transcripts: {listing(unknown)}"
            )
        starts, ends = manifest.frame_edges(index, own).T
        segments.append(
            divided(zip(map(models.__getitem__, names), starts, ends, strict=True), longest)
        )
    if not any(map(len, segments)):
        raise ValueError("no label covers a whole frame of its audio")
    return segments


def _estimate(
    manifest: Manifest,
    frames: list[np.ndarray],
    segments: list[Segments],
    units: Units,
    settings: SegmentTraining,
    bar: tqdm,
) -> tuple[SegmentAcoustics, dict[str, list[float]]]:
    counts, all_frames = region_counts(units, settings.regions), np.concatenate(frames)
    offsets = np.cumsum([0, *map(len, frames)])
    networks = [transcript_network(units, u.words or ()) for u in manifest if settings.passes]
    if networks:
        check_size(manifest, networks, len(counts), settings.max_duration)
    traces: dict[str, list[float]] = {"best routes": []}
    size = 0
    for index in range(1 + (settings.passes or 0)):
        joined = np.concatenate(
            [s + np.r_[0, o, o] for s, o in zip(segments, offsets, strict=False)]
        )
        batch = estimation.batch_by_region(all_frames, joined, counts, settings, size)
        size, title = len(batch.lengths), f"pass {index}"
        begin_stage(bar, title, settings.iterations)
        with jax.enable_x64(True):
            if not index:
                priors, statistics = estimation.first_guess(batch, counts, settings)
                model = estimation.SegmentSystems(priors, estimation.regimes_of(counts, settings))
                program = Program.of(model, identity(all_frames.shape[1]))
            problem = Problem(program, jax.device_put(batch))
            result = climb(
                problem, at_mode, Position(statistics, None), bar, settings.iterations, 1e-4
            )
            statistics = jax.device_get(result.position.statistics)
            systems = jax.device_get(estimation.systems_of(priors, statistics))
        traces[title] = [objective / problem.num_frames for objective in result.trace]
        durations = log_durations(joined, len(counts), settings.max_duration, settings.durations)
        acoustics = SegmentAcoustics(jax.tree.map(np.float32, systems), counts, durations)
        if index < (settings.passes or 0):
            begin_stage(bar, "aligning")
            found = list(
                SegmentSearch(acoustics, settings.dynamics == "pass", 1.0).routes(networks, frames)
            )
            segments = [own for _, own in found]
            total = sum(route.log_score for route, own in found if len(own))
            traces["best routes"].append(total / len(all_frames))
    return acoustics, traces
