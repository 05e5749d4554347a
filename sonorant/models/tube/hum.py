"""Finding and removing mains hum, which is as periodic as any voice."""

import numpy as np
from jaxtyping import Float

# A tenth of a second holds whole periods of both 50 and 60 Hz.
_BLOCKS_PER_SECOND = 10
_HIGHEST_LINE = 1500
_MOST_BLOCKS = 200


def _blocks(samples: np.ndarray, rate: int) -> Float[np.ndarray, "blocks samples"]:
    size = rate // _BLOCKS_PER_SECOND
    return samples[: len(samples) // size * size].reshape(-1, size)


def find_hum(samples: Float[np.ndarray, " samples"], rate: int) -> np.ndarray:
    """The multiples of 50 or 60 Hz that stand out in the quietest parts of a recording."""
    blocks = _blocks(samples, rate)
    power = np.einsum("bs,bs->b", blocks, blocks)
    order = np.argsort(power)[np.count_nonzero(power == 0) :]
    if len(order) < 5:
        return np.zeros(0)
    quiet = order[: np.clip(len(order) // 6, 2, _MOST_BLOCKS)]
    spectrum = (abs(np.fft.rfft(blocks[quiet] * np.hanning(blocks.shape[1]))) ** 2).mean(0)
    steady = power[order[-1]] < 2.5 * power[quiet].mean()
    found: np.ndarray = np.zeros(0)
    strongest = 0.0
    for mains in (50, 60):
        bins = np.arange(mains, _HIGHEST_LINE, mains) // _BLOCKS_PER_SECOND
        lines, beside = spectrum[bins], np.maximum(spectrum[bins - 2], spectrum[bins + 2])
        centred = lines > 1.5 * np.maximum(spectrum[bins - 1], spectrum[bins + 1])
        # With nothing louder around it, a steady tone may be a held vowel at 100 or 120 Hz.
        plausible = not steady or lines[0] > 0.3 * lines.max()
        certain = (centred & (lines > 12 * beside))[:6].any()
        chosen = centred & (lines > 3 * beside)
        if plausible and certain and lines[chosen].sum() > strongest:
            found, strongest = bins[chosen] * float(_BLOCKS_PER_SECOND), lines[chosen].sum()
    return found


def remove_hum(samples: Float[np.ndarray, " samples"], rate: int, lines: np.ndarray) -> None:
    """Subtract sinusoids at `lines` in place, following their slow drift through the pauses."""
    from scipy.ndimage import gaussian_filter1d

    blocks = _blocks(samples, rate)
    if not len(lines) or not len(blocks):
        return
    size = blocks.shape[1]
    angles = 2 * np.pi * np.outer(lines, np.arange(size) / rate)
    waves = np.r_[np.cos(angles), np.sin(angles)].astype(np.float32)
    amplitudes = blocks @ waves.T * (2 / size)
    power = np.einsum("bs,bs->b", blocks, blocks).astype(float) / size
    rest = np.maximum(power - (amplitudes**2).sum(1) / 2, 1e-3 * power)
    weights = np.where(power > 0, 1 / (rest + 1e-30), 0)[:, None]
    total = gaussian_filter1d(weights, 2.5, 0, truncate=8) + 1e-300
    smooth = gaussian_filter1d(weights * amplitudes, 2.5, 0, truncate=8) / total
    smooth = np.pad(smooth * (weights > 0), ((1, 2), (0, 0)), "edge").astype(np.float32)
    edges = (smooth[:-1] + smooth[1:]) / 2
    ramp = np.arange(size, dtype=np.float32) / size
    falling, rising = waves * (1 - ramp), waves * ramp
    for index, start in enumerate(range(0, len(samples), size)):
        block = samples[start : start + size]
        block -= (edges[index] @ falling + edges[index + 1] @ rising)[: len(block)]
