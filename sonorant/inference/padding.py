"""Small fits with different numbers of states, as one compiled program.

A small fit is milliseconds of work after a second of compiling. So its model gets spare states that
no path can enter, which change no result, and they are cut off again afterwards.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from sonorant.inference.problem import Outcome, Problem
from sonorant.inference.program.program import Program
from sonorant.runtime.compiled import compiled

_STATES = 8
# Frames times features. Past this, spare states cost more than compiling does.
MOST_VALUES = 20_000


class Padding(NamedTuple):
    """`program` has spare states after its `real_states`. If that is None, it has none."""

    program: Program
    real_states: int | None = None

    @staticmethod
    def of(program: Program, values: int = 0) -> "Padding":
        count, structure = program.structure.num_states, program.structure
        small = count and count <= _STATES and values <= MOST_VALUES
        if small and program.model.built_in and not program.site_groups and structure.entering:
            model = program.model.with_spare_states(_STATES)
            if model is not None:
                return Padding(Program.of(model, program.encoding), count)
        return Padding(program)

    def features(self, features: dict[str, Any]) -> dict[str, Any]:
        """Of one draw. A spare state emits as the last real one does, and leads to the first."""
        if self.real_states is None:
            return features
        spare, padded = _STATES - self.real_states, {}
        for name, own in features.items():
            by_state = [(0, spare)] + [(0, 0)] * (own.ndim - 1)
            if name in self.program.structure.entering:
                padded[name] = np.pad(own, (0, spare), constant_values=-np.inf)
                if own.ndim == 2:
                    padded[name][self.real_states :, 0] = 0
            else:
                padded[name] = np.pad(own, by_state, "edge")
        return padded

    def cut(self, arrays: dict[str, Any], leading: int = 0) -> dict[str, Any]:
        """Arrays without the spare states. Their own axes, after `leading` ones, begin with one."""
        if self.real_states is None:
            return arrays
        real, cut = slice(self.real_states), {}
        for name, own in arrays.items():
            states = (real, real) if name == "transition" else (real,)
            cut[name] = np.ascontiguousarray(own[(slice(None),) * leading + states])
        return cut

    def outcome(self, outcome: Outcome, at_mode: bool, frozen: tuple[str, ...]) -> Outcome:
        if self.real_states is None:
            return outcome
        idle = 0.0
        if at_mode:
            idle = (_STATES - self.real_states) * float(_idle_penalty(self.program, frozen))
        return outcome._replace(
            features=self.cut(outcome.features, 2),
            statistics=outcome.statistics and self.cut(outcome.statistics),
            per_draw=self.cut(outcome.per_draw, 2),
            objective=outcome.objective - idle,
            trace=outcome.trace - idle,
        )


@compiled
def _idle_penalty(program: Program, frozen: tuple[str, ...]) -> Array:
    """What the priors of one unused state add to the log posterior at its mode."""
    priors = Problem(program).priors()
    own = (
        prior for name, prior in priors.items() if name not in program.structure.entering + frozen
    )
    return sum(prior.mode(prior.no_statistics())[1] for prior in own) / _STATES  # type: ignore[return-value]
