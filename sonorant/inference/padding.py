"""Small fits with different numbers of states and features, as one compiled program.

A small fit is milliseconds of work after a second of compiling. So its model gets spare states that
no path can enter, and spare features that have no density. They change no result, and are cut off
again afterwards.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from sonorant.data.batch import Batch
from sonorant.data.encoding import Encoding
from sonorant.inference.problem import Outcome, Problem
from sonorant.inference.program.program import Program
from sonorant.runtime.compiled import compiled

_STATES, _WIDTHS = 8, (4, 8)
# Frames times features. Past this, spare ones cost more than compiling does.
MOST_VALUES = 20_000
# A diagonal Gaussian has a matrix for each state and feature, and a full one for each state.
_DIAGONAL_AXES = 4


class Padding(NamedTuple):
    """`program` has spare states and features after its real ones, unless those are None."""

    program: Program
    real_states: int | None = None
    real_features: int | None = None

    @staticmethod
    def of(program: Program, frames: int = 0) -> "Padding":
        structure, encoding = program.structure, program.encoding
        states, features = structure.num_states, encoding.num_features
        small = states and states <= _STATES and frames * features <= MOST_VALUES
        plain = program.model.built_in and not program.site_groups and structure.entering
        model = program.model.with_spare_states(_STATES) if small and plain else None
        if model is None:
            return Padding(program)
        width = next((own for own in _WIDTHS if own >= features), None)
        if width and frames * width <= MOST_VALUES:
            wider = model.with_spare_features(np.arange(width) < features)
            if wider is not None:
                moments = (np.pad(own, (0, width - features), "edge") for own in encoding[:3])
                return Padding(Program.of(wider, Encoding(*moments)), states, features)
        return Padding(Program.of(model, encoding), states)

    def batch(self, batch: Batch) -> Batch:
        """Spare features are zero, or missing where a whole frame is."""
        if self.real_features is None:
            return batch
        absent = np.isnan(batch.values).all(-1, keepdims=True)
        zeros = np.zeros(
            self.program.encoding.num_features - self.real_features, batch.values.dtype
        )
        spare = np.where(absent, np.nan, zeros)
        return batch._replace(values=np.concatenate([batch.values, spare], -1))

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
        if self.real_features and "emission" in padded:
            padded["emission"] = self._widened(padded["emission"])
        return padded

    def _widened(self, emission: np.ndarray) -> np.ndarray:
        """Spare features have the mean 0 and the variance 1."""
        width, diagonal = self.program.encoding.num_features, emission.ndim == _DIAGONAL_AXES
        unit = np.diag([0] + [-0.5] * (1 if diagonal else width))
        wide = np.tile(unit, (_STATES, width, 1, 1) if diagonal else (_STATES, 1, 1))
        wide[tuple(map(slice, emission.shape))] = emission
        return wide

    def cut(self, arrays: dict[str, Any], leading: int = 0) -> dict[str, Any]:
        """Arrays without what is spare. Their own axes, after `leading` ones, begin with states."""
        if self.real_states is None:
            return arrays
        later: dict[str, tuple[int, ...]] = {"transition": (self.real_states,)}
        if real := self.real_features:
            later |= {"means": (real,), "variances": (real,), "covariances": (real, real)}
            diagonal = np.ndim(arrays.get("emission", ())) == leading + _DIAGONAL_AXES
            later["emission"] = (real,) if diagonal else (1 + real, 1 + real)
        sizes = {
            name: (*[None] * leading, self.real_states, *later.get(name, ())) for name in arrays
        }
        return {
            name: np.ascontiguousarray(own[tuple(map(slice, sizes[name]))])
            for name, own in arrays.items()
        }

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
