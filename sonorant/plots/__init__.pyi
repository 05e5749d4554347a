from .checks import (
    autocorrelation_check,
    comparison,
    distribution_check,
    effect_curves,
    objective_trace,
    residual_quantiles,
    states_used,
)
from .graph import transition_graph
from .movement import recovered_movement
from .report import write_report
from .separation import separated_song
from .squares import hinton, transition_diagram
from .states import segmentation, states_over_signal, trajectories
from .units import unit_table
from .voice import pitch_track, spectrogram
from .vowels import vowel_space

__all__ = [
    "autocorrelation_check",
    "comparison",
    "distribution_check",
    "effect_curves",
    "hinton",
    "objective_trace",
    "pitch_track",
    "recovered_movement",
    "residual_quantiles",
    "segmentation",
    "separated_song",
    "spectrogram",
    "states_over_signal",
    "states_used",
    "trajectories",
    "transition_diagram",
    "transition_graph",
    "unit_table",
    "vowel_space",
    "write_report",
]
