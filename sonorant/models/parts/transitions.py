"""Priors on how states follow each other. Any of them combines with any emission."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from sonorant.distributions import Dirichlet, HDPRows, Sticks
from sonorant.distributions.prior import AbstractPrior
from sonorant.distributions.sticky import StickyRows
from sonorant.inference.part import Part, check_count, check_positive

_INITIAL_CONCENTRATION = 5.0


class AbstractTransitions(Part):
    # Whether the prior leaves states unused, so that their number is only a limit.
    nonparametric: ClassVar[bool] = True
    # Whether the prior prefers low-numbered states.
    ordered: ClassVar[bool] = False
    has_mode: ClassVar[bool] = True

    @abc.abstractmethod
    def priors(self, num_states: int) -> tuple[AbstractPrior, AbstractPrior]:
        """The priors of the initial distribution and of the rows of the transition matrix."""


def _frozen_mask(mask: Any) -> Any:
    """A Boolean array as nested tuples, which are hashable and can be saved as JSON."""
    if mask is None or isinstance(mask, str):
        return mask
    array = np.asarray(mask)
    if array.dtype.kind not in "biuf" or not (array >= 0).all():
        raise ValueError("a topology holds True or a positive number where a move is allowed")
    return tuple(map(_frozen_mask, array)) if array.ndim else bool(array)


class DirichletTransitions(AbstractTransitions):
    """Each row is Dirichlet, with `stickiness` extra pseudo-counts for staying; None learns it.

    `topology` is "left-to-right", or a matrix that is zero where a move is forbidden. `may_start`
    likewise marks the states in which a sequence can begin.
    """

    nonparametric: ClassVar[bool] = False
    concentration: float = 1.0
    stickiness: float | None = 0.0
    topology: Any = eqx.field(default=None, converter=_frozen_mask, static=True)
    may_start: Any = eqx.field(default=None, converter=_frozen_mask, static=True)

    def __check_init__(self) -> None:
        check_positive("concentration", self.concentration)
        check_positive(
            "stickiness", 0 if self.stickiness is None else self.stickiness, or_zero=True
        )
        if isinstance(self.topology, str) and self.topology != "left-to-right":
            raise ValueError(f"topology must be 'left-to-right' or a matrix, not {self.topology!r}")

    def allowed(self, num_states: int) -> tuple[np.ndarray, np.ndarray]:
        first, moves = np.ones(num_states, bool), np.ones((num_states, num_states), bool)
        if self.topology == "left-to-right":
            first, moves = np.arange(num_states) == 0, np.triu(np.tril(moves, 1))
        elif self.topology is not None:
            moves = np.array(self.topology)
        first = first if self.may_start is None else np.array(self.may_start)
        if moves.shape != (num_states, num_states) or first.shape != (num_states,):
            raise ValueError(
                f"topology has shape {moves.shape} and may_start {first.shape}, "
                f"but there are {num_states} states"
            )
        if not first.any():
            raise ValueError("may_start allows no state")
        if not moves.any(1).all():
            raise ValueError(f"the topology allows no move out of state {moves.any(1).argmin()}")
        return first, moves

    def priors(self, num_states: int) -> tuple[AbstractPrior, AbstractPrior]:
        first, moves = self.allowed(num_states)
        initial = Dirichlet(jnp.asarray(first * self.concentration, float))
        if self.stickiness is None:
            return initial, StickyRows(jnp.asarray(moves * self.concentration, float))
        rows = moves * (self.concentration + self.stickiness * np.eye(num_states))
        return initial, Dirichlet(jnp.asarray(rows))


class ExplicitDurations(AbstractTransitions):
    """A visit lasts a time drawn from its state's own histogram, and then the state changes.

    The histogram holds 1 to `max_duration` frames, and "longer": that many, and then a further
    draw. Each outcome has `duration_concentration` pseudo-counts. The other fields are those of
    `DirichletTransitions`; a state from which no other may be reached lasts for ever.
    """

    nonparametric: ClassVar[bool] = False
    max_duration: int = 30
    duration_concentration: float = 0.5
    concentration: float = 1.0
    topology: Any = eqx.field(default=None, converter=_frozen_mask, static=True)
    may_start: Any = eqx.field(default=None, converter=_frozen_mask, static=True)

    def __check_init__(self) -> None:
        check_count("max_duration", self.max_duration, most=1000)
        check_positive("duration_concentration", self.duration_concentration)
        self._markov  # noqa: B018 (building the part checks its settings)

    @property
    def _markov(self) -> DirichletTransitions:
        return DirichletTransitions(self.concentration, 0.0, self.topology, self.may_start)

    def _exits(self, num_states: int) -> np.ndarray:
        return self._markov.allowed(num_states)[1] & ~np.eye(num_states, dtype=bool)

    def priors(self, num_states: int) -> tuple[AbstractPrior, AbstractPrior]:
        exits = self._exits(num_states)
        rows = (exits | np.diag(~exits.any(1))) * self.concentration
        return self._markov.priors(num_states)[0], Dirichlet(jnp.asarray(rows))

    def duration_prior(self, num_states: int) -> AbstractPrior:
        longer = np.arange(self.max_duration + 1) == self.max_duration
        possible = self._exits(num_states).any(1, keepdims=True) | longer
        return Dirichlet(jnp.asarray(possible * self.duration_concentration, float))


class StickBreakingTransitions(AbstractTransitions):
    """The initial distribution and each row are independent Stick(`concentration`) draws."""

    ordered: ClassVar[bool] = True
    concentration: float = 1.0
    stickiness: float = 0.0

    def __check_init__(self) -> None:
        check_positive("concentration", self.concentration)
        check_positive("stickiness", self.stickiness, or_zero=True)

    def priors(self, num_states: int) -> tuple[AbstractPrior, AbstractPrior]:
        rows = Sticks.of(self.concentration, (num_states, num_states))
        initial = Sticks.of(self.concentration, (num_states,))
        return initial, rows.update(self.stickiness * jnp.eye(num_states))


class HDPTransitions(AbstractTransitions):
    """The sticky HDP: rows are drawn around shared weights, which decide the states in use.

    A setting that is None is learnt.
    """

    has_mode: ClassVar[bool] = False
    top_concentration: float | None = None
    concentration: float | None = None
    stickiness: float | None = None

    def __check_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                check_positive(name, value, or_zero=name == "stickiness")

    def priors(self, num_states: int) -> tuple[AbstractPrior, AbstractPrior]:
        top = _INITIAL_CONCENTRATION if self.top_concentration is None else self.top_concentration
        initial = Dirichlet(jnp.full(num_states, top / num_states))
        return initial, HDPRows(
            num_states, self.top_concentration, self.concentration, self.stickiness
        )


TRANSITIONS: dict[str, AbstractTransitions] = {
    "dirichlet": DirichletTransitions(),
    "sticky": DirichletTransitions(stickiness=None),
    "left-to-right": DirichletTransitions(topology="left-to-right"),
    "explicit-durations": ExplicitDurations(),
    "stick-breaking": StickBreakingTransitions(),
    "hdp": HDPTransitions(),
}


def as_transitions(value: Any) -> AbstractTransitions:
    if isinstance(value, AbstractTransitions):
        return value
    if not isinstance(value, str):
        return DirichletTransitions(topology=value)
    if value not in TRANSITIONS:
        raise ValueError(f"transitions must be one of {', '.join(TRANSITIONS)}, not {value!r}")
    return TRANSITIONS[value]
