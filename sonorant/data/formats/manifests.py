"""Lists of recordings: CSV manifests, Kaldi's and Sphinx's data folders, and plain folders."""

import re
import unicodedata
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from sonorant.data.formats.kaldi import kaldi_entries, kaldi_file
from sonorant.data.formats.listings import read_listing
from sonorant.data.formats.tables.columns import spelling_key
from sonorant.data.formats.text import locate, numbered_lines
from sonorant.data.formats.transcripts import read_recordings
from sonorant.data.utterances import Manifest, Utterance
from sonorant.runtime.notices import listing, notify


def read_manifest(source: str | Path | Manifest, part: str = "train") -> Manifest:
    """Read a list of recordings with their speakers and transcripts. No audio is analysed yet.

    Args:
        source: A table with the column `path` and any of `speaker`, `text` and `labels`, whose
            paths are relative to it; a Kaldi data folder; a Sphinx folder or its `.fileids` file;
            or a folder of recordings with transcripts beside them. A `Manifest` is returned as it
            is.
        part: Which of a Sphinx folder's lists to read, by the end of its name.

    Returns:
        The utterances, in the order in which they are listed.

    Example:
        ```py
        from sonorant.speech.recognition import read_manifest

        manifest = read_manifest("corpus.csv")
        held_out = manifest.where(lambda utterance: utterance.speaker == "ann")
        ```
    """
    if isinstance(source, Manifest):
        return source
    path = Path(source)
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder")
    if (path / "wav.scp").is_file():
        utterances = _read_kaldi(path)
    elif path.suffix == ".fileids" or any(path.glob("etc/*.fileids")):
        utterances = _read_sphinx(_sphinx_list(path, part) if path.is_dir() else path)
    elif path.is_dir():
        utterances = read_recordings(path)
    else:
        utterances = _read_csv(path)
    if not utterances:
        raise ValueError(f"{path}: lists no recordings")
    _check_speakers(path, utterances)
    return Manifest(tuple(utterances))


def _check_speakers(path: Path, utterances: list[Utterance]) -> None:
    spellings: dict[str, list[str]] = {}
    for name in dict.fromkeys(u.speaker for u in utterances if u.speaker):
        spellings.setdefault(spelling_key(name), []).append(name)
    if similar := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        raise ValueError(
            f"{path}: {listing(similar)} may be one speaker; spell each one way, or if they "
            "differ, give them clearly different names"
        )


def _read_csv(path: Path) -> list[Utterance]:
    rows, utterances = read_listing(path, "path"), []
    columns = next(iter(rows.values()), {})
    unused = [column for column in columns if column not in ("path", "speaker", "text", "labels")]
    if unused and (absent := [name for name in ("speaker", "text") if name not in columns]):
        notify(f"{path}: has no column {listing(absent)}, and {listing(unused)} is not used.")
    for line, row in rows.items():
        if not row["path"]:
            raise ValueError(f"{path}: line {line} has no path")
        file, text = locate(row["path"], path.parent), row.get("text")
        speaker = unicodedata.normalize("NFC", row.get("speaker", "")) or None
        labels = locate(row["labels"], path.parent) if row.get("labels") else None
        utterances.append(Utterance(row["path"], file, speaker, labels=labels).saying(text or None))
    return utterances


def _read_kaldi(folder: Path) -> list[Utterance]:
    script = folder / "wav.scp"
    files = {key: kaldi_file(script, key, entry) for key, entry in kaldi_entries(script).items()}
    segments = kaldi_entries(folder / "segments")
    heard = {key: _segment(folder, files, key, entry) for key, entry in segments.items()}
    heard = heard or {key: Utterance(key, file) for key, file in files.items()}
    texts, speakers = kaldi_entries(folder / "text"), kaldi_entries(folder / "utt2spk")
    if unheard := [key for key in texts if key not in heard]:
        raise ValueError(f"{folder / 'text'}: there is no audio for {listing(unheard)}")
    return [
        replace(u, speaker=speakers.get(key)).saying(texts.get(key)) for key, u in heard.items()
    ]


def _segment(folder: Path, files: dict[str, Path], key: str, entry: str) -> Utterance:
    """From a recording, a start, an end (or -1), and perhaps a channel."""
    with suppress(ValueError, KeyError):
        recording, start, end, *rest = entry.split()
        span = float(start), np.inf if float(end) == -1 else float(end)
        (channel,) = [int(number) for number in rest] or [-1]
        if 0 <= span[0] < span[1]:
            return Utterance(
                key, files[recording], span=span, channel=None if channel < 0 else channel
            )
    raise ValueError(
        f"{folder / 'segments'}: {key} needs a recording from wav.scp, a start and a "
        f"later end, but has {entry!r}"
    )


def _sphinx_list(folder: Path, part: str) -> Path:
    lists = sorted(folder.glob("etc/*.fileids"))
    chosen = [path for path in lists if path.stem.endswith(part)] or lists
    if len(chosen) > 1:
        raise ValueError(f"{folder}: has several lists; name one of {listing(chosen)}")
    return chosen[0]


def _read_sphinx(fileids: Path) -> list[Utterance]:
    names = list(numbered_lines(fileids).values())
    transcription = fileids.with_suffix(".transcription")
    texts: list[str | None] = [None] * len(names)
    if transcription.exists():
        lines = numbered_lines(transcription)
        if len(lines) != len(names):
            raise ValueError(
                f"{transcription}: has {len(lines)} lines, but {fileids} has {len(names)}"
            )
        for index, (number, line) in enumerate(lines.items()):
            label = re.search(r"(?:^|\s)\((\S+)\)$", line)
            if label and Path(label[1]).name != Path(names[index]).name:
                raise ValueError(
                    f"{transcription}: line {number} is for {label[1]}, not {names[index]}"
                )
            words = line[: label.start()] if label else line
            texts[index] = re.sub(r"\(\d+\)", "", words)
    audio = fileids.absolute().parent.parent / "wav"

    def find(name: str) -> Path:
        options = [locate(f"{name}.{suffix}", audio) for suffix in ("wav", "flac", "sph", "WAV")]
        return next(filter(Path.is_file, options), options[0])

    return [
        Utterance(name, find(name), Path(name).parent.name or None).saying(text)
        for name, text in zip(names, texts, strict=True)
    ]
