"""The vowel space, from the table that `measure` makes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse

from sonorant.plots.saving import save_png

if TYPE_CHECKING:
    import pandas as pd

_MOST_PANELS, _PANELS_ACROSS = 9, 3
_LEAST_FOR_ELLIPSE = 4
_COLOURS: list[Any] = [
    *colormaps["tab10"](np.arange(10)),
    *colormaps["tab20b"](np.arange(0, 20, 2)),
]


def _phones(table: "pd.DataFrame") -> "pd.Series":
    return table["phone"].str.replace(r"^([A-Za-z]{2})[12]$", r"\1", regex=True)


def _ellipse(points: np.ndarray, colour: Any) -> Ellipse:
    covariance: np.ndarray = np.cov(points.T)
    variances, directions = np.linalg.eigh(covariance)
    angle = math.degrees(math.atan2(directions[1, 0], directions[0, 0]))
    width, height = (2 * math.sqrt(max(own, 0)) for own in variances.tolist())
    return Ellipse(tuple(points.mean(0)), width, height, angle=angle, fill=False, color=colour)


def vowel_space(
    axes: Axes, table: "pd.DataFrame", normalized: bool = False, inventory: Sequence[str] = ()
) -> None:
    """F1 against F2, in Hz or in Lobanov's units. Each phone has an ellipse of one standard
    deviation around its mean, and doubtful tokens are crosses, which are left out of it.

    ARPAbet's stressed vowels are drawn together, and its unstressed ones apart. Pictures that are
    given one `inventory` of phones colour them alike.
    """
    columns = [f"{name}_lobanov" if normalized else name for name in ("f2", "f1")]
    table = table.dropna(subset=columns)
    order = list(dict.fromkeys([*inventory, *sorted(set(_phones(table)))]))
    for phone, tokens in table.groupby(_phones(table)):
        colour = _COLOURS[order.index(phone) % len(_COLOURS)]
        sure = tokens[~tokens["doubtful"]][columns].to_numpy()
        axes.scatter(sure[:, 0], sure[:, 1], s=9, color=colour, alpha=0.4, linewidth=0)
        doubtful = tokens[tokens["doubtful"]][columns].to_numpy()
        across, down = doubtful.T
        axes.scatter(across, down, s=12, color=colour, alpha=0.4, marker="x", linewidth=0.7)
        centre = (sure if len(sure) else doubtful).mean(0)
        if len(sure) >= _LEAST_FOR_ELLIPSE:
            axes.add_patch(_ellipse(sure, colour))
        style = {"ha": "center", "va": "center", "weight": "bold", "parse_math": False}
        axes.text(centre[0], centre[1], str(phone), color=colour, zorder=3, **style)  # type: ignore[arg-type]
    unit = "Lobanov" if normalized else "Hz"
    axes.set(xlabel=f"F2 ({unit})", ylabel=f"F1 ({unit})")
    axes.xaxis.set_inverted(True)
    axes.yaxis.set_inverted(True)


def write_vowel_space(path: Path, table: "pd.DataFrame") -> None:
    """A panel for each of the first speakers, after one of all of them if there are several."""
    panels = [(str(name), own, False) for name, own in table.groupby("speaker", sort=False)]
    if len(panels) > 1:
        normalized = bool(table["f1_lobanov"].notna().mean() > 0.5)
        whole = f"all {len(panels)} speakers", table, normalized
        panels = [whole, *panels[: _MOST_PANELS - 1]]
    across = min(len(panels), _PANELS_ACROSS)
    down = -(-len(panels) // across)
    figure = Figure(figsize=(5.5 * across, 4.5 * down), layout="constrained")
    for place, (title, tokens, normalized) in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, place)
        vowel_space(axes, tokens, normalized, sorted(set(_phones(table))))
        axes.set_title(title, parse_math=False)
    save_png(figure, path)
