"""The outline of the palate, as the ceiling of where the tongue goes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.inference.part import check_count
from sonorant.runtime.notices import listing
from sonorant.speech.articulation.tracks import load_articulation, sensors_of

_CEILING = 0.995
_LEAST_POINTS = 20


class Outline(NamedTuple):
    """Points along the palate, in the units of the data.

    Attributes:
        horizontal: Their rising x coordinates, with shape (points,).
        height: Their heights, with the same shape.
    """

    horizontal: Float[np.ndarray, " points"]
    height: Float[np.ndarray, " points"]


def palate_outline(
    articulation: Any, sensors: Sequence[str] | None = None, bins: int = 30
) -> Outline:
    """Estimate the outline of the palate, as the ceiling of where the tongue goes.

    It is only a lower bound wherever the tongue never touches. A lost sensor would raise it, so
    repair the data first.

    Args:
        articulation: Anything that `load_articulation` takes. x is horizontal, and z is up, or y if
            there is no z. Arrays without names are taken as pairs of those two coordinates.
        sensors: The tongue's sensors. By default they are those with names like tongue_tip, TT or
            T1.
        bins: The number of horizontal bins. Those that the tongue seldom visits are left out.

    Returns:
        The `horizontal` place and the `height` of a point in each bin.

    Example:
        ```python
        import numpy as np
        from sonorant.speech.articulation import palate_outline

        rng = np.random.default_rng(0)
        x = rng.uniform(-1, 1, 5000)
        tongue = np.column_stack([x, (1 - x**2) * rng.uniform(size=5000)])
        horizontal, height = palate_outline(tongue, bins=10)
        ```
    """
    check_count("bins", bins, least=2, most=10_000)
    data = load_articulation(articulation)
    if data.columns:
        columns = _tongue_columns(sensors_of(data.columns), sensors, data.names[0])
    elif sensors or data.num_features % 2:
        raise ValueError(f"{data.names[0]}: has no column names, so it must be pairs of x and up")
    else:
        columns = list(range(data.num_features))
    points = np.concatenate(data.sequences)[:, columns].reshape(-1, 2)
    across, up = points[~np.isnan(points).any(1)].T
    back, front = np.quantile(across, [0.001, 0.999]) if len(up) else (0, 1)
    places = np.digitize(across, np.linspace(back, front, bins + 1))
    least = max(_LEAST_POINTS, 0.05 * len(up) / bins)
    filled = [inside for b in range(1, bins + 1) if (inside := places == b).sum() >= least]
    if len(filled) < 2:
        raise ValueError(f"{data.names[0]}: has too few tongue positions for an outline")
    heights = np.array([np.quantile(up[inside], _CEILING) for inside in filled])
    heights[1:-1] = np.convolve(heights, [0.25, 0.5, 0.25], "full")[2:-2]
    return Outline(np.array([across[inside].mean() for inside in filled]), heights)


def _tongue_columns(
    known: dict[str, dict[str, int]], sensors: Sequence[str] | None, name: str
) -> list[int]:
    by_key = {sensor.casefold(): axes for sensor, axes in known.items()}
    usual = [key for key in by_key if "tongue" in key or (key[0] == "t" and len(key) == 2)]
    chosen = [by_key.get(sensor.casefold(), {}) for sensor in sensors or usual]
    if not chosen or not all("x" in axes and len(axes) > 1 for axes in chosen):
        raise ValueError(f"{name}: name tongue sensors with two axes among {listing(list(known))}")
    return [index for axes in chosen for index in (axes["x"], axes[max(axes)])]
