"""Pictures of fits. Each function draws on the matplotlib axes that it is given."""

from sonorant.plots.checks import (
    autocorrelation_check,
    comparison,
    distribution_check,
    objective_trace,
    states_used,
)
from sonorant.plots.graph import transition_graph
from sonorant.plots.hinton import hinton, transition_diagram
from sonorant.plots.movement import recovered_movement
from sonorant.plots.report import write_report
from sonorant.plots.separation import separated_song
from sonorant.plots.states import segmentation, states_over_signal, trajectories
from sonorant.plots.voice import pitch_track, spectrogram

__all__ = [
    "autocorrelation_check",
    "comparison",
    "distribution_check",
    "hinton",
    "objective_trace",
    "pitch_track",
    "recovered_movement",
    "segmentation",
    "separated_song",
    "spectrogram",
    "states_over_signal",
    "states_used",
    "trajectories",
    "transition_diagram",
    "transition_graph",
    "write_report",
]
