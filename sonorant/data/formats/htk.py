"""HTK parameter files (The HTK Book, section 5.10)."""

import struct
from pathlib import Path

import numpy as np
from jaxtyping import Float

from sonorant.runtime.inputs import read_input

HTK_SUFFIXES = frozenset({".htk", ".mfc", ".mfcc", ".fbk", ".fbank", ".plp", ".fea"})
_HEADER_BYTES = 12
_COMPRESSED, _CHECKSUM, _BASE_KIND = 0o2000, 0o10000, 0o77
_NOT_FEATURES = {0: "a waveform", 5: "integer reflection coefficients", 10: "discrete symbols"}


def read_htk(path: Path) -> tuple[Float[np.ndarray, "frames features"], float]:
    """The frames, and the seconds between them."""
    content = read_input(path)
    # HTK writes big-endian files, unless NATURALWRITEORDER is set.
    for order in "><":
        count, period, size, kind = struct.unpack_from(
            f"{order}iihH", content.ljust(_HEADER_BYTES, b"\0")
        )
        whole = _HEADER_BYTES + count * size + 2 * bool(kind & _CHECKSUM)
        if min(count, period, size) > 0 and len(content) == whole:
            break
    else:
        raise ValueError(f"{path}: is not an HTK file, or is cut short: its header and size differ")
    if (kind & _BASE_KIND) in _NOT_FEATURES:
        raise ValueError(f"{path}: holds {_NOT_FEATURES[kind & _BASE_KIND]}, and not features")
    body = content[_HEADER_BYTES : _HEADER_BYTES + count * size]
    if size % (2 if kind & _COMPRESSED else 4) or (kind & _COMPRESSED and count <= 4):
        raise ValueError(f"{path}: has an HTK header that no features fit")
    if kind & _COMPRESSED:
        scale, offset = np.frombuffer(body, f"{order}f4", size).reshape(2, -1)
        frames = (np.frombuffer(body, f"{order}i2").reshape(count, -1)[4:] + offset) / scale
    else:
        frames = np.frombuffer(body, f"{order}f4").reshape(count, -1)
    return frames.astype(np.float32), period / 1e7
