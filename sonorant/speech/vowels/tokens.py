"""The vowels of a corpus: each recording's TextGrid, its speakers' tiers, and their tokens."""

import bisect
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from sonorant.data.labels import Label, choose_tier, read_tiers
from sonorant.data.recording import Recording
from sonorant.runtime.notices import listing, notify
from sonorant.speech.vowels.alphabets import matching, vowels_among

_PHONE_TIERS, _WORD_TIERS = ("phones", "phone"), ("words", "word", "ort-mau", "ort")
# A tier's prefix that names a role in its own file, and not a person across files.
_ANONYMOUS = re.compile(r"((speaker|spk|talker)[\W_]*(\d*|[a-z]))?", re.IGNORECASE)
_OVERHANG = 0.05


class Token(NamedTuple):
    label: Label
    word: str
    previous: str
    following: str


class Turns(NamedTuple):
    """One speaker's vowels in one recording. `grid` names its TextGrid, as an aligner does."""

    recording: Recording
    grid: str
    speaker: str
    tokens: list[Token]


class _Tier(NamedTuple):
    prefix: str
    phones: list[Label]
    words: list[Label]


def speaker_of(name: str, rule: str) -> str:
    """Who speaks in the recording called `name`: its "folder", the "file" itself, or as many of
    the file's first characters as the `rule` says. A file in no folder has a speaker of its own.
    """
    path = PurePosixPath(name)
    if rule.isdecimal() and int(rule):
        return path.name[: int(rule)]
    if rule == "one":
        return "speaker"
    if rule not in ("folder", "file"):
        raise ValueError(
            f"speakers must be folder, file, one or a number of characters, not {rule}"
        )
    return str(path.parent) if rule == "folder" and path.parent.name else name


def _key(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _grids_in(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if path.suffix.lower() == ".textgrid")


def find_textgrids(
    recordings: Sequence[Recording], folder: Path | None
) -> Iterator[tuple[Recording, str, Path]]:
    """Each recording that has a TextGrid, beside it or under `folder`, with that one's name."""
    if folder is not None and not folder.is_dir():
        raise NotADirectoryError(f"{folder}: is not a folder of TextGrids")
    audio = [Path(str(recording)).absolute() for recording in recordings]
    by_stem: dict[tuple[Path, str], list[Path]] = {}
    for place in [folder] if folder else {path.parent for path in audio}:
        for path in _grids_in(place, "**/*" if folder else "*"):
            by_stem.setdefault((place, _key(path.stem)), []).append(path)
    stems, lacking = [_key(path.stem) for path in audio], []
    uses = Counter(stems)
    for recording, path, stem in zip(recordings, audio, stems, strict=True):
        found = by_stem.get((folder or path.parent, stem), [])
        if folder and (len(found) > 1 or uses[stem] > 1 or _is_for_another_folder(found, path)):
            found = _nearest(found, folder, path)
        if len(found) > 1:
            raise ValueError(f"{recording}: could have any of the TextGrids {listing(found)}")
        if not found:
            lacking.append(recording)
        elif folder:
            yield recording, found[0].relative_to(folder).with_suffix("").as_posix(), found[0]
        else:
            yield recording, recording.name, found[0]
    where = f"under {folder}" if folder else "beside it; give their folder (--textgrids)"
    if len(lacking) == len(recordings):
        raise FileNotFoundError(f"{lacking[0]}: has no TextGrid of its name {where}")
    if lacking:
        notify(f"Passed over {len(lacking)} recordings with no TextGrid: {listing(lacking, 3)}.")


def _is_for_another_folder(grids: list[Path], audio: Path) -> bool:
    """Whether a TextGrid's folder is named after one that lies beside the audio's."""
    return any((audio.parent.parent / grid.parent.name).is_dir() for grid in grids)


def _nearest(grids: list[Path], folder: Path, audio: Path) -> list[Path]:
    """Of TextGrids with one name, those whose folders under `folder` are most of the audio's."""
    own, depths = [*map(_key, audio.parent.parts)], {}
    for grid in grids:
        parts = [*map(_key, grid.parent.relative_to(folder).parts)]
        if own[len(own) - len(parts) :] == parts:
            depths[grid] = len(parts)
    return [grid for grid, depth in depths.items() if depth == max(depths.values())]


def _split(name: str) -> tuple[str, str]:
    prefix, _, kind = name.rpartition(" - ")
    return prefix.strip(), kind.strip().casefold()


def _tiers(path: Path, wanted: str | None) -> Iterator[_Tier]:
    """The tier of phones with its words, or one such pair for each speaker."""
    tiers = read_tiers(path)
    kinds = _PHONE_TIERS if wanted is None else (wanted.casefold(),)
    names = [name for name in tiers if _split(name)[0] and _split(name)[1] in kinds]
    # A tier's exact name comes first, and by default a lone speaker's tier is found as any other.
    if wanted in tiers or not names or (wanted is None and len(names) == 1):
        names = [choose_tier(path, list(tiers), wanted)]
    for name in names:
        prefix = _split(name)[0]
        word_tiers = [(prefix, kind) for kind in _WORD_TIERS]
        words = next((tiers[own] for own in tiers if _split(own) in word_tiers), [])
        phones = [own._replace(text=unicodedata.normalize("NFC", own.text)) for own in tiers[name]]
        yield _Tier(prefix, phones, words)


def _tokens(tier: _Tier, chosen: set[str]) -> Iterator[Token]:
    starts = [word.start for word in tier.words]
    texts = ["", *(phone.text for phone in tier.phones), ""]
    for index, phone in enumerate(tier.phones):
        if phone.text in chosen and phone.end > phone.start:
            middle = (phone.start + phone.end) / 2
            place = bisect.bisect_right(starts, middle) - 1
            word = tier.words[place].text if place >= 0 and middle < tier.words[place].end else ""
            yield Token(phone, word, texts[index], texts[index + 2])


def read_turns(
    recordings: Sequence[Recording],
    folder: Path | None,
    tier: str | None,
    phones: Collection[str] | None,
    speakers: str | None,
) -> list[Turns]:
    grids = [(*found, list(_tiers(found[2], tier))) for found in find_textgrids(recordings, folder)]
    labels = {phone.text for *_, tiers in grids for own in tiers for phone in own.phones}
    chosen = vowels_among(labels) if phones is None else matching(labels, phones)
    if not chosen:
        problem = "no vowel in ARPAbet, IPA or SAMPA" if phones is None else "none of those phones"
        raise ValueError(
            f"{grids[0][2]}: has {problem}; choose among its labels (--phones), which are "
            f"{listing(sorted(labels - {''}), 12) or 'all empty'}, or another tier (--tier)"
        )
    turns = []
    for recording, name, path, tiers in grids:
        # The TextGrids may be sorted by speaker where the audio is not.
        owner = speaker_of(recording.name if "/" in recording.name else name, speakers or "folder")
        for own in tiers:
            tokens = list(_tokens(own, chosen))
            if tokens and tokens[-1].label.end > recording.duration + _OVERHANG:
                raise ValueError(
                    f"{path}: has a vowel until {tokens[-1].label.end:g} s, but {recording} lasts "
                    f"{recording.duration:.2f} s"
                )
            named = not _ANONYMOUS.fullmatch(own.prefix)
            if len(tiers) > 1:
                speaker = own.prefix if named else f"{recording.name}: {own.prefix}"
            else:
                speaker = own.prefix if named and speakers is None else owner
            if tokens:
                turns.append(Turns(recording, name, speaker, tokens))
    return turns
