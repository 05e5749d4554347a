"""Discovered units: against reference phones, and as cards for the report."""

import base64
import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from sonorant.speech.units import Agreement, Unit

_NAMED = 3
_GAP_SECONDS = 0.25
_WIDTH, _HEIGHT = 160, 50


def unit_table(axes: Axes, found: Agreement) -> None:
    """How each phone's frames divide among the units, which are ordered by their main phone.

    Args:
        axes: Where to draw.
        found: From `sonorant.speech.units.agreement`.
    """
    counts = found.table.to_numpy()
    order = np.argsort(counts.argmax(1), kind="stable")
    axes.imshow((counts / counts.sum(0))[order].T, "Blues", aspect="auto", vmin=0, vmax=1)
    axes.set_xticks(range(len(order)), map(str, found.table.index[order]), size=8)
    axes.set_yticks(range(counts.shape[1]), found.table.columns, size=8, parse_math=False)
    axes.set(xlabel="unit", ylabel="reference phone")


def unit_cards(units: list[Unit], rate: int | None, clips: bool) -> list[dict[str, Any]]:
    """What the report's template shows of each unit. All the curves share one scale."""
    heard = all(unit.spectrum is not None for unit in units)
    curves = np.array([unit.spectrum if heard else unit.features for unit in units])
    heights = _HEIGHT * (curves.max() - curves) / (np.ptp(curves) or 1)
    places = np.linspace(0, _WIDTH, curves.shape[1])
    return [
        {
            "unit": unit,
            "is_spectrum": heard,
            "curve": " ".join(f"{x:.0f},{y:.1f}" for x, y in zip(places, own, strict=True)),
            "speakers": list(unit.speakers.items())[:_NAMED],
            "before": list(unit.before.items())[:_NAMED],
            "after": list(unit.after.items())[:_NAMED],
            "flac": _flac(unit, rate) if clips and rate and unit.clips else None,
        }
        for unit, own in zip(units, heights, strict=True)
    ]


def _flac(unit: Unit, rate: int) -> str:
    import soundfile

    spaced = [np.pad(clip, (0, round(_GAP_SECONDS * rate))) for clip in unit.clips]
    soundfile.write(buffer := io.BytesIO(), 0.9 * np.concatenate(spaced), rate, format="FLAC")
    return base64.b64encode(buffer.getvalue()).decode()
