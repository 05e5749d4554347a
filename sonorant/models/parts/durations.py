"""How long a visit to a state lasts. It combines with any transitions."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, Bool, Float

from sonorant.distributions import Dirichlet, Probabilities
from sonorant.distributions.probabilities import safe_log
from sonorant.inference.part import Part, check_count, check_positive

# Inference holds about 150 bytes for each segment that a state might emit.
_MOST_SEGMENTS = 20_000_000


class Durations(Part):
    """Explicit durations: a visit lasts a time drawn from its state's own histogram.

    The state then changes, so `transition` says only where a visit leads. The histograms are the
    parameter `durations`, of shape (states, max_duration + 1). They hold 1 to `max_duration` frames
    and lastly "longer", which is that many frames and then a further draw.

    Attributes:
        max_duration: The longest visit, in frames, that has a probability of its own. The longest
            sequence's frames times the states times this may be at most 20 million.
        concentration: The Dirichlet prior's pseudo-counts for each outcome.

    Example:
        ```python
        from sonorant.models import HMM, Durations

        model = HMM(4, "diagonal", durations=Durations(max_duration=20, concentration=0.1))
        ```
    """

    max_duration: int = 30
    concentration: float = 0.5

    def __check_init__(self) -> None:
        check_count("max_duration", self.max_duration, most=1000)
        check_positive("concentration", self.concentration)

    def sample(self, exits: Bool[np.ndarray, " states"]) -> Float[Array, "states outcomes"]:
        """Sample the site "durations", as logarithms. A state with no `exits` lasts for ever."""
        longer = np.arange(self.max_duration + 1) == self.max_duration
        possible = exits[:, None] | longer
        prior = Dirichlet(jnp.asarray(possible * self.concentration, float))
        durations = numpyro.sample("durations", Probabilities(prior, ("state", "duration")))
        return safe_log(durations)

    def check(self, frames: int, num_states: int) -> None:
        """Raise if a sequence of so many `frames` would take too much memory."""
        if (size := frames * num_states * self.max_duration) > _MOST_SEGMENTS:
            raise ValueError(
                f"the longest sequence's frames times states times max_duration is {size:,}, but "
                f"explicit durations allow {_MOST_SEGMENTS:,}; use less of one of them"
            )


def as_durations(value: Any) -> Durations | None:
    """A number is the `max_duration`."""
    return value if value is None or isinstance(value, Durations) else Durations(value)
