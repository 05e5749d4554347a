"""Pictures of fits, drawn on matplotlib axes."""

from sonorant.plots.hinton import hinton, transition_diagram
from sonorant.plots.states import states_over_signal

__all__ = ["hinton", "states_over_signal", "transition_diagram"]
