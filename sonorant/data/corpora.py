"""AN4 and the Free Spoken Digit Dataset, from a local folder or from their owners."""

import hashlib
import tempfile
from pathlib import Path
from typing import NamedTuple

from sonorant.data.formats.audio import read_audio
from sonorant.data.formats.manifests import read_manifest
from sonorant.data.utterances import Manifest, Utterance
from sonorant.runtime.writing import atomically

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_AUDIO = (".wav", ".flac")


class Download(NamedTuple):
    """A zip archive of one folder, and the `content_digest` of the files that `patterns` match."""

    name: str
    url: str
    patterns: tuple[str, ...]
    digest: str


AN4_DOWNLOAD = Download(
    "an4",
    "https://github.com/cmusphinx/an4/archive/b567d132f43304e70a2b2eca6077f22255311812.zip",
    (
        "etc/an4.dic",
        "etc/an4.lm",
        *(
            f"etc/an4_{p}.{kind}"
            for p in ("train", "test")
            for kind in ("fileids", "transcription")
        ),
        *(f"wav/*/*/*{suffix}" for suffix in _AUDIO),
    ),
    "4ca05e37f0d78aba019fbca7cea91babb664024ee6f3023ba38ddd981ce1b38b",
)
FSDD_DOWNLOAD = Download(
    "fsdd",
    "https://github.com/Jakobovski/free-spoken-digit-dataset/archive/"
    "26eb9aaf76e81b692f806f9140c2d2777410d7a1.zip",
    ("recordings/*.wav",),
    "9e932fd45b41104b65d265f4d3c938fbddca0c333c093ecd5cfcae0c458e4d0b",
)


class AN4(NamedTuple):
    train: Manifest
    test: Manifest
    lexicon: Path
    language_model: Path


def load_an4(folder: str | Path | None = None) -> AN4:
    """CMU's census database: connected letters, numbers and commands, under a BSD-style licence.

    With no `folder` it is downloaded to the user's cache.
    """
    root = fetch(AN4_DOWNLOAD) if folder is None else Path(folder)
    train, test = (read_manifest(root / f"etc/an4_{part}.fileids") for part in ("train", "test"))
    return AN4(train, test, root / "etc/an4.dic", root / "etc/an4.lm")


def load_fsdd(folder: str | Path | None = None) -> Manifest:
    """Zohar Jackson and contributors' spoken digits, under CC BY-SA 4.0.

    Names are digit_speaker_take. With no `folder` it is downloaded to the user's cache.
    """
    root = fetch(FSDD_DOWNLOAD) if folder is None else Path(folder)
    files = sorted(root.glob("recordings/[0-9]_*_*.wav"))
    if not files:
        raise FileNotFoundError(f"{root}: has no recordings/<digit>_<speaker>_<take>.wav")
    return Manifest(
        tuple(Utterance(f.stem, f, f.stem.split("_")[1], (DIGITS[int(f.name[0])],)) for f in files)
    )


def content_digest(root: Path, patterns: tuple[str, ...]) -> str:
    """SHA-256 of the files' names and contents, with audio taken as its samples.

    GitHub builds archives on request, so their own bytes may change while their contents do not.
    """
    digest = hashlib.sha256()
    files = {path for pattern in patterns for path in root.glob(pattern)}
    for name, path in sorted((p.relative_to(root).with_suffix("").as_posix(), p) for p in files):
        audio = path.suffix in _AUDIO
        content = read_audio(path)[0].astype("<f4").tobytes() if audio else path.read_bytes()
        digest.update(f"{name}\0{len(content)}\0".encode() + content)
    return digest.hexdigest()


def fetch(download: Download, cache: Path | None = None) -> Path:
    """The corpus's folder in the cache. It appears there only once its content has been checked."""
    import zipfile

    import platformdirs
    import pooch

    folder = (cache or platformdirs.user_cache_path("sonorant") / "corpora") / download.name
    if folder.is_dir():
        return folder
    with atomically(folder) as draft, tempfile.TemporaryDirectory(dir=draft.parent) as scratch:
        unpacked = Path(scratch, "unpacked")
        try:
            unzip = pooch.Unzip(extract_dir=unpacked.name)
            pooch.retrieve(download.url, None, "archive.zip", scratch, unzip)
        except (OSError, zipfile.BadZipFile) as error:
            raise OSError(f"{download.url}: cannot be downloaded: {error}") from None
        root = next(unpacked.iterdir())
        if content_digest(root, download.patterns) != download.digest:
            raise ValueError(
                f"{download.url}: does not have the expected content, so it was discarded; "
                "download it yourself and pass its folder"
            )
        root.rename(draft)
    return folder
