"""Audio files whose headers misstate their length, of which libsndfile would read only a part."""

import io
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sonorant.runtime.inputs import read_input
from sonorant.runtime.notices import notify

# What libsndfile reports as the frames of a stream that does not say.
UNKNOWN_LENGTH = 2**63 - 1
# The formats that must be decoded to learn their length.
COUNTED_FORMATS = ("FLAC", "MP3")
# Programs that write to a pipe put a size near 2 or 4 GiB in the header.
_PLACEHOLDER_SIZES = range(0x7F000000, 2**32 + 64)
_SIZE_MISMATCH = re.compile(r"(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)")
_STRAY_BYTES = re.compile(
    r"Unknown chunk marker \(\w+\) at position (\d+)|Have 0 marker at position (\d+)"
)
_MP3_LENGTH_TABLE = re.compile(rb"(?:Xing|Info)\0\0\0[\1-\x0f]")


def cut_short(path: Path, share: float | None = None) -> ValueError:
    extent = "" if share is None else f", with {share:.0%} of the audio that its header promises"
    return ValueError(f"{path}: is cut short{extent}; copy it again, or convert what there is")


def check_header(path: Path, file: Any) -> None:
    """Raise if the open `soundfile.SoundFile` holds less than its header says, or more."""
    log = file.extra_info
    for promised, held in (map(int, sizes) for sizes in _SIZE_MISMATCH.findall(log)):
        if promised > held + 8 and promised not in _PLACEHOLDER_SIZES:
            raise cut_short(path, held / promised)
    if file.format.startswith("WAV") and (stray := _STRAY_BYTES.search(log)):
        _check_nothing_follows(path, int(stray[1] or stray[2]), file.frames / file.samplerate)
    elif file.format == "NIST":
        with path.open("rb") as raw:
            count = re.search(rb"sample_count -i (\d+)", raw.read(1024))
        # Some corpora count the samples of all channels together.
        if count and int(count[1]) > file.frames * file.channels:
            raise cut_short(path, file.frames / int(count[1]))
    elif file.format == "OGG":
        _check_ogg(path, log)


def _check_nothing_follows(path: Path, position: int, seconds: float) -> None:
    with path.open("rb") as raw:
        raw.seek(max(0, position - 4))
        rest = raw.read(2**16)
    if len(rest.strip(b"\0")) > 1024 and b"ID3" not in rest[:16]:
        raise ValueError(
            f"{path}: its header gives {seconds:.2f} s, but more audio follows, as when a recorder "
            "is stopped by force; repair it, for example with sox --ignore-length"
        )


def _check_ogg(path: Path, log: str) -> None:
    if "lacks an end-of-stream bit" in log:
        if "Junk after the last page" in log:
            raise cut_short(path)
        # Some messaging apps never write the mark.
        notify(f"{path}: has no mark for its end, so it may be cut short.")
    if read_input(path).count(b"OggS\0\2") > 1:
        raise _joined(path)


def _joined(path: Path) -> ValueError:
    return ValueError(f"{path}: holds several streams, as files joined end to end do; convert it")


@contextmanager
def without_stated_length(path: Path, kind: str) -> Iterator[Any]:
    """The file in a form that libsndfile decodes to its very end."""
    if kind not in COUNTED_FORMATS:
        yield path
        return
    content = bytearray(read_input(path))
    if content.startswith(b"ID3"):
        del content[: 10 + sum(byte << 7 * n for n, byte in enumerate(content[9:5:-1]))]
    if kind == "FLAC":
        # The count of samples is 36 bits of the first block, and zero means unknown.
        content[21:26] = bytes([content[21] & 0xF0, 0, 0, 0, 0])
        yield io.BytesIO(content)
        return
    tables = len(_MP3_LENGTH_TABLE.findall(content))
    if tables > 1:
        raise _joined(path)
    if tables:
        yield path
    else:
        # From a file, the length would be guessed from the first frame's bit rate.
        with _piped(content) as descriptor:
            yield descriptor


@contextmanager
def _piped(content: bytearray) -> Iterator[int]:
    source, sink = os.pipe()

    def feed() -> None:
        with suppress(BrokenPipeError), os.fdopen(sink, "wb") as pipe:
            pipe.write(content)

    threading.Thread(target=feed, daemon=True).start()
    try:
        yield source
    finally:
        os.close(source)
