"""Timed labels from Praat, Festival, HTK and TIMIT files."""

import math
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from sonorant.data.formats.lexicons import unstressed
from sonorant.data.formats.text import as_unicode
from sonorant.runtime.inputs import read_input
from sonorant.runtime.notices import listing

MAX_BYTES = 1 << 28
SILENCES = frozenset({"", "sil", "sp", "pau", "h#", "epi", "<sil>", "<p:>", "silb", "sile"})
_PHONE_TIERS = ("phones", "phone", "phonemes", "phoneme", "segments", "mau", "phon")
_TIMIT_SUFFIXES = (".phn", ".wrd")
LABEL_SUFFIXES = frozenset({".textgrid", ".lab", ".mlf", *_TIMIT_SUFFIXES})
_HTK_RATE, _TIMIT_RATE = 1e7, 16000
# Both of Praat's text forms are one stream of strings and free-standing numbers. praatio is not
# used to read them, since it drops minus signs and accepts files that are cut short.
_PRAAT_TOKEN = re.compile(r'"((?:[^"]|"")*)"|![^\n]*|(?<![^\s=])([-+]?\.?\d[-+.\deE]*)(?!\S)')
_TIME = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_SPAN = re.compile(rf"(?P<start>{_TIME})\s+(?P<end>{_TIME})(?:\s+|$)(?P<rest>.*)")
_LABEL_FIRST = re.compile(rf"(?P<rest>\S+)\s+(?P<start>{_TIME})\s+(?P<end>{_TIME})")
_QUOTED = re.compile(r"""(["'])((?:\\.|(?!\1).)*)\1(?!\S)""")


class Label(NamedTuple):
    """A labelled interval of a recording.

    Attributes:
        start: Its start in seconds.
        end: Its end in seconds.
        text: Its label, such as a phone.
    """

    start: float
    end: float
    text: str


def phone_name(text: str) -> str:
    """A label as one token, without ARPAbet's stress. Every name for silence becomes ""."""
    return "" if text.casefold() in SILENCES else unstressed("_".join(text.split()))


def read_labels(
    path: str | Path, tier: str | None = None, *, rate: float = _TIMIT_RATE
) -> list[Label]:
    """Read the intervals of a TextGrid, or of a Festival, HTK or TIMIT label file.

    Args:
        path: The file. Its format is told from its content, except TIMIT's `.phn` and `.wrd`.
        tier: A TextGrid's tier, or an utterance in an HTK master label file. By default it is the
            only one, or that of the phones.
        rate: The sampling rate in Hz of a TIMIT file's audio.

    Returns:
        The intervals in order, as (start, end, text) in seconds.
    """
    tiers = read_tiers(path, rate=rate)
    return tiers[choose_tier(Path(path), list(tiers), tier)]


def read_tiers(path: str | Path, *, rate: float = _TIMIT_RATE) -> dict[str, list[Label]]:
    """Every interval tier by name, or every utterance of a master label file by its pattern.

    The other formats have one tier, named "".
    """
    path = Path(path)
    text = _text(path)
    try:
        tiers = _parse(text, path.suffix.lower(), rate)
        for labels in tiers.values():
            # In TIMIT, two words may share a phone.
            _check_order(labels, overlap=path.suffix.lower() == ".wrd")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return tiers


def choose_tier(path: Path, names: list[str], wanted: str | None) -> str:
    if wanted in names:
        return wanted
    if wanted is not None:
        stem = (
            PurePosixPath(wanted.replace("\\", "/")).with_suffix("") if wanted else PurePosixPath()
        )
        found = [name for name in names if stem.name in name and _covers(name, stem)]
        # Of patterns with wildcards, HTK takes the first that matches.
        found = found or [name for name in names if _covers(name, stem)][:1]
        found = found or [name for name in names if name.casefold() == wanted.casefold()]
    elif len(names) == 1:
        return names[0]
    else:
        options = ([n for n in names if n.casefold().split(" - ")[-1] == p] for p in _PHONE_TIERS)
        found = next(filter(None, options), [])
    if len(found) != 1:
        problem = "several tiers, so name one" if wanted is None else f"no single tier {wanted!r}"
        raise ValueError(f"{path}: has {problem}; it has {listing(list(map(repr, names)))}")
    return found[0]


def _covers(pattern: str, stem: PurePosixPath) -> bool:
    """Whether a master label file's pattern is for the recording at `stem`."""
    if not pattern.lower().endswith((".lab", ".rec", ".phn")):
        return False
    return fnmatchcase(f"/{stem}", "*/" + pattern[:-4].removeprefix("*").lstrip("/"))


def _text(path: Path) -> str:
    content = read_input(path, MAX_BYTES, "that is too large for labels")
    if content.startswith(b"ooBinaryFile"):
        raise ValueError(f"{path}: is a binary Praat file; save it again as a text file")
    if content.startswith(b"EST_File"):
        raise ValueError(
            f"{path}: is an EST track or utterance, such as pitch marks, and not a label file"
        )
    return as_unicode(content, path)


def _parse(text: str, suffix: str, rate: float) -> dict[str, list[Label]]:
    lines = {n: line.strip() for n, line in enumerate(text.split("\n"), 1) if line.strip()}
    first = next(iter(lines.values()), "")
    if "ooTextFile" in first:
        return _textgrid(text)
    if first == "#!MLF!#":
        return _master(lines)
    if "#" in lines.values():
        labels = _festival(lines)
    else:
        labels = _spans(lines, rate if suffix in _TIMIT_SUFFIXES else None)
    if not labels:
        raise ValueError("holds no labels")
    return {"": labels}


def _textgrid(text: str) -> dict[str, list[Label]]:
    tokens = (match for match in _PRAAT_TOKEN.finditer(text) if match.lastindex)

    def take(group: int) -> str:
        if (match := next(tokens, None)) is None:
            raise ValueError("is cut short")
        if match.lastindex != group:
            line, kind = text.count("\n", 0, match.start()) + 1, ("text", "a number")[group - 1]
            raise ValueError(f"line {line} has {match[0][:40]} where {kind} belongs")
        return match[group].replace('""', '"').strip()

    def numbers(count: int) -> list[float]:
        return [float(take(2)) + 0.0 for _ in range(count)]

    _, kind = take(1), take(1)
    if kind != "TextGrid":
        raise ValueError(f"is a Praat {kind}, which holds no labels")
    tiers: dict[str, list[Label]] = {}
    for position in range(int(numbers(3)[2])):
        kind, name, count = take(1), take(1), int(numbers(3)[2])
        entries = [(*numbers(2 if kind == "IntervalTier" else 1), take(1)) for _ in range(count)]
        if kind == "IntervalTier":
            tiers[f"{name} ({position + 1})" if name in tiers else name] = [
                *map(Label._make, entries)
            ]
    if next(tokens, None):
        raise ValueError("holds more intervals or tiers than it says")
    if not tiers:
        raise ValueError("has no interval tier")
    return tiers


def _festival(lines: dict[int, str]) -> list[Label]:
    """Lines of an end time, a colour and a label, below a header that ends with #."""
    mark = next(number for number, line in lines.items() if line == "#")
    header = dict(line.partition(" ")[::2] for number, line in lines.items() if number < mark)
    separator, labels = header.get("separator", "").strip(), list[Label]()
    for number in filter(mark.__lt__, lines):
        match = re.fullmatch(r"([-+.\deE]+)\s+-?\d+(?:\s+(.*))?", lines[number])
        if not match:
            raise ValueError(
                f"line {number} is not a time, a colour and a label: {lines[number]!r}"
            )
        text = (match[2] or "").split(separator or " ;")[0].strip()
        labels.append(Label(labels[-1].end if labels else 0.0, float(match[1]), text))
    return labels


def _spans(lines: dict[int, str], rate: float | None) -> list[Label]:
    """Lines of a start, an end and a label: in samples at `rate`, in HTK's 100 ns, or, if they
    have decimals and are far too small for that, in seconds. The label may come first instead.
    """
    matches, layout = [], _SPAN
    if all(map(_LABEL_FIRST.fullmatch, lines.values())) and not all(
        map(_SPAN.match, lines.values())
    ):
        layout = _LABEL_FIRST
    for number, line in lines.items():
        if line == "///":
            raise ValueError(f"line {number} begins another alternative; keep only one")
        # Audacity puts a label's frequencies on a line of their own.
        if line.startswith("\\\t"):
            continue
        if not (match := layout.fullmatch(line)):
            raise ValueError(f"line {number} is not a start, an end and a label: {line[:60]!r}")
        matches.append(match)
    if not matches:
        return []
    spans = [(float(match["start"]), float(match["end"])) for match in matches]
    whole = all((match["start"] + match["end"]).isdecimal() for match in matches)
    if spans[-1][1] / (rate or _HTK_RATE) < 0.005 * sum(start < end for start, end in spans):
        if not whole:
            return [
                Label(*span, _label_text(m["rest"], free=True))
                for span, m in zip(spans, matches, strict=True)
            ]
        if rate is None:
            raise ValueError(
                "its times are too small for HTK's 100 ns; name a file of samples .phn, "
                "and write seconds with decimals"
            )
    unit = rate or _HTK_RATE
    texts = (_label_text(match["rest"], free=False) for match in matches)
    return [
        Label(start / unit, end / unit, text if rate else _unescaped(text))
        for (start, end), text in zip(spans, texts, strict=True)
    ]


def _label_text(rest: str, free: bool) -> str:
    """What follows the times: text in quotes, or else a word, or if `free` all up to a tab."""
    if quoted := _QUOTED.match(rest):
        return quoted[2]
    return rest.split("\t")[0].strip() if free else "".join(rest.split()[:1])


def _unescaped(text: str) -> str:
    """HTK writes bytes beyond ASCII in octal, and a backslash before a leading quote."""
    octal = re.sub(rb"\\([0-3][0-7]{2})", lambda m: bytes([int(m[1], 8)]), text.encode())
    return re.sub(r"""\\(['"\\])""", r"\1", octal.decode())


def _master(lines: dict[int, str]) -> dict[str, list[Label]]:
    tiers: dict[str, list[Label]] = {}
    rest: Iterator[tuple[int, str]] = iter(list(lines.items())[1:])
    for number, pattern in rest:
        if not re.fullmatch(r'"[^"]+"', pattern) or pattern[1:-1] in tiers:
            raise ValueError(f"line {number} is not a new file name in quotes: {pattern!r}")
        body: dict[int, str] = {}
        for number, line in rest:
            if line == ".":
                break
            body[number] = line
        else:
            raise ValueError(f"is cut short, since {pattern} does not end with a full stop")
        tiers[pattern[1:-1]] = _spans(body, None)
    if not tiers:
        raise ValueError("holds no labels")
    return tiers


def _check_order(labels: list[Label], overlap: bool) -> None:
    reached = -math.inf
    for start, end, text in labels:
        if not reached - 1e-6 <= start <= end < math.inf:
            raise ValueError(f"{text!r}, from {start} to {end} s, is out of order")
        reached = start if overlap else end
