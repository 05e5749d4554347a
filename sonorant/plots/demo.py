"""The demo: the five-state experiment, and then the sounds of an invented language."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from matplotlib.figure import Figure

from sonorant.data.loading import load
from sonorant.data.synthetic import FIVE_STATES
from sonorant.inference import Fit, fit
from sonorant.models import Gaussian, GaussianHMM, PhoneLoop, StickBreakingHMM
from sonorant.plots.saving import save_png
from sonorant.plots.squares import transition_diagram
from sonorant.plots.states import segmentation, states_over_signal
from sonorant.plots.units import unit_table
from sonorant.speech.units import Agreement, agreement, reference_labels
from sonorant.speech.units.synthetic import write_language

_ALLOWED = 20
_SHOWN = 6


def run_demo(folder: Path) -> list[tuple[str, int, float]]:
    """Draw the pictures. Returns each model's name, states used, and held-out nats per frame."""
    train, test = FIVE_STATES.sample(0)[0], FIVE_STATES.sample(1)[0]
    fits = {
        "Classical HMM": fit(GaussianHMM(_ALLOWED, Gaussian("diagonal")), train, "em", restarts=1),
        "Stick-breaking HMM": fit(StickBreakingHMM(_ALLOWED), train, "vi"),
    }
    save_png(_diagrams(fits), folder / "hinton.png")
    save_png(_segmentations(fits, test), folder / "states.png")
    frames = sum(map(len, test))
    return [(name, one.states_used, one.score(test).sum() / frames) for name, one in fits.items()]


def find_sounds(folder: Path) -> Agreement:
    """Fit a phone loop to synthetic speech, and draw its units against the true sounds."""
    with TemporaryDirectory() as recordings:
        write_language(Path(recordings))
        data = load(sorted(Path(recordings).glob("*/*.wav")), groups="folder")
        labels = reference_labels(recordings, data)
    loop = fit(PhoneLoop(), data, restarts=1)
    found = agreement(data, loop.states(), labels)
    figure = Figure(figsize=(9, 6), layout="constrained")
    above, below = figure.subplots(2)
    segmentation(above, loop, data)
    above.set_title("Units found in one recording")
    unit_table(below, found)
    save_png(figure, folder / "sounds.png")
    return found


def _diagrams(fits: dict[str, Fit]) -> Figure:
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    figure.suptitle("Transitions learnt from a machine with five states")
    for axes, (name, one) in zip(figure.subplots(1, len(fits)), fits.items(), strict=True):
        transition_diagram(axes, one)
        axes.set_title(f"{name}: {one.states_used} states")
    return figure


def _segmentations(fits: dict[str, Fit], test: list[np.ndarray]) -> Figure:
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    figure.suptitle("States found in new sequences")
    for axes, (name, one) in zip(figure.subplots(len(fits)), fits.items(), strict=True):
        states = np.concatenate(one.states(test)[:_SHOWN])
        states_over_signal(axes, np.concatenate(test[:_SHOWN]), states)
        axes.set_title(name)
    return figure
