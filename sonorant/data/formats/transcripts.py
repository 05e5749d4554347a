"""Folders of recordings with transcripts beside them, as the Montreal Forced Aligner takes them."""

import re
import unicodedata
from dataclasses import replace
from pathlib import Path

from sonorant.data.formats.audio import AUDIO_SUFFIXES
from sonorant.data.formats.text import numbered_lines
from sonorant.data.labels import SILENCES, Label, read_tiers
from sonorant.data.loading import find_files
from sonorant.data.utterances import Utterance

_TIMED_LINE = re.compile(r"([\d.]+\s+[\d.]+\s+\S.*|\S+\s+\d+\.\d+\s+\d+\.\d+)")
# TIMIT's sentences begin with their span in samples.
_TIMIT_SPAN = re.compile(r"^0 \d{4,} (?=\D)")
_ALIGNED_TIER = re.compile(r"(?:.* - )?(word|phone)s?", re.IGNORECASE)


def read_recordings(folder: Path) -> list[Utterance]:
    """Every recording under `folder`. Its speaker is the subfolder that holds it.

    Its transcript is the .lab or .txt file of the same name, or else the TextGrid.
    """
    files = list(find_files([folder], AUDIO_SUFFIXES | {".lab", ".txt", ".textgrid"}).values())
    beside = {(_stem(file), file.suffix.lower()): file for file in files}
    recordings = [file for file in files if file.suffix.lower() in AUDIO_SUFFIXES]
    if not recordings:
        raise ValueError(
            f"{folder}: holds no recordings, and is neither a Kaldi folder (with wav.scp) nor a "
            "Sphinx folder (with etc/*.fileids); a list of files is a CSV of path, speaker and text"
        )
    utterances = []
    for file in recordings:
        name = file.relative_to(folder).as_posix()
        speaker = unicodedata.normalize("NFC", name.rpartition("/")[0]) or None
        whole = Utterance(name, file, speaker, recording=name)
        if text := beside.get((_stem(file), ".lab")) or beside.get((_stem(file), ".txt")):
            utterances.append(whole.saying(_read_text(text) or None))
        elif grid := beside.get((_stem(file), ".textgrid")):
            utterances += _read_grid(grid, whole) or [whole]
        else:
            utterances.append(whole)
    return utterances


def _stem(file: Path) -> str:
    return unicodedata.normalize("NFC", str(file.with_suffix("")))


def _read_text(path: Path) -> str:
    lines = list(numbered_lines(path).values())
    timed = [
        line for line in lines if _TIMED_LINE.fullmatch(line) and re.search(r"\d[\d.]{3}", line)
    ]
    if len(timed) > max(1, len(lines) / 2):
        raise ValueError(f"{path}: holds timed labels, but a transcript is only the words")
    return _TIMIT_SPAN.sub("", " ".join(lines))


def _read_grid(path: Path, whole: Utterance) -> list[Utterance]:
    """Each labelled interval is an utterance, and each tier but `notes` a speaker.

    In a TextGrid that is already aligned, the words are the whole recording's transcript.
    """
    tiers = {name: own for name, own in read_tiers(path).items() if name.casefold() != "notes"}
    kinds = {name: m[1].lower() for name in tiers if (m := _ALIGNED_TIER.fullmatch(name))}
    if set(kinds.values()) == {"word", "phone"}:
        words = [tiers[name] for name, kind in kinds.items() if kind == "word"]
        if len(words) > 1:
            raise ValueError(f"{path}: is already aligned; give each speaker a tier of utterances")
        return [whole.saying(" ".join(label.text for label in _spoken(words[0])) or None)]
    utterances = []
    for name, labels in tiers.items():
        speaker = unicodedata.normalize("NFC", name)
        # A lone tier may have any name, so a speaker's folder says more.
        own = replace(whole, speaker=whole.speaker or speaker)
        if len(tiers) > 1:
            own = replace(whole, speaker=speaker, tier=name)
        for start, end, text in _spoken(labels):
            place = f"{whole.name} ({name}, {start:.2f} s)"
            utterances.append(replace(own, name=place, span=(max(start, 0), end)).saying(text))
    return utterances


def _spoken(labels: list[Label]) -> list[Label]:
    return [own for own in labels if own.text.casefold() not in SILENCES and own.end > own.start]
