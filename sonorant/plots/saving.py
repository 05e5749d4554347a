"""Writing a picture whole or not at all."""

from pathlib import Path

from matplotlib.figure import Figure

from sonorant.runtime.writing import atomically


def save_png(figure: Figure, path: Path) -> None:
    with atomically(path) as draft:
        figure.savefig(draft, format="png", dpi=120)
