"""Priors on how states follow each other. Any of them combines with any emission."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Bool

from sonorant.distributions import Dirichlet, HDPRows, Probabilities, Sticks
from sonorant.distributions.blocks import STATE_AXES, Space
from sonorant.distributions.chain import AbstractChain
from sonorant.distributions.markov import MarkovChain
from sonorant.distributions.normal_weights import NormalWeights
from sonorant.distributions.prior import AbstractPrior
from sonorant.distributions.probabilities import safe_log
from sonorant.distributions.recurrence import MOVE_WEIGHTS, RecurrenceBlock, RecurrentChain
from sonorant.distributions.segments_by_row import segment_chain
from sonorant.distributions.sites import Regressions
from sonorant.distributions.sticky import StickyRows
from sonorant.inference.part import Part, check_positive
from sonorant.models.parts.durations import Durations

_INITIAL_CONCENTRATION = 5.0
_LOG_ODDS_OF_A_MOVE = -4.0


class AbstractTransitions(Part):
    """A prior on how states follow each other. A subclass writes `priors`."""

    @abc.abstractmethod
    def priors(self, num_states: int, stays: bool) -> tuple[AbstractPrior, AbstractPrior]:
        """The priors of the chain's probabilities.

        Args:
            num_states: The number of states.
            stays: False if visits have explicit durations. A row then says only where a visit
                leads, so its own state has no effect.

        Returns:
            The prior of the initial distribution, and that of the rows of the transition matrix,
            such as two of `sonorant.distributions.Dirichlet`.
        """

    def exits(self, num_states: int) -> Bool[np.ndarray, " states"]:
        """Which states can lead to another."""
        return np.full(num_states, num_states > 1)

    def usable(self, num_states: int) -> int:
        """How many of the states a path can enter."""
        return num_states

    def one_way(self) -> bool:
        """Whether states can only follow each other in order."""
        return False

    def sample(self, num_states: int, durations: Durations | None = None) -> AbstractChain:
        """Sample the sites "initial", "transition" and any "durations" of a NumPyro program.

        Args:
            num_states: The number of states.
            durations: Explicit durations for the visits, if any.

        Returns:
            The chain given those parameters, for a `HiddenChain`.
        """
        opening, rows = self.priors(num_states, stays=durations is None)
        # With durations, the HDP's rows keep a hidden chance of staying, which is not reported.
        jumps = durations is not None and isinstance(rows, HDPRows)

        # z_1 ~ initial, and the state after z ~ transition[z].
        initial = numpyro.sample("initial", Probabilities(opening, ("state",)))
        transition = numpyro.sample("transition", Probabilities(rows, STATE_AXES, jumps))
        if durations is None:
            return MarkovChain(safe_log(initial), safe_log(transition))

        # A visit to z lasts n ~ durations[z] frames, and then the state changes.
        log_durations = durations.sample(self.exits(num_states))
        return segment_chain(safe_log(initial), safe_log(transition), log_durations)


def _frozen_mask(mask: Any) -> Any:
    """A Boolean array as nested tuples, which are hashable and can be saved as JSON."""
    if mask is None or isinstance(mask, str):
        return mask
    array = np.asarray(mask)
    if array.dtype.kind not in "biuf" or not (array >= 0).all():
        raise ValueError("a topology holds True or a positive number where a move is allowed")
    return tuple(map(_frozen_mask, array)) if array.ndim else bool(array)


class DirichletTransitions(AbstractTransitions):
    """Dirichlet priors on the initial distribution and on each row of the transition matrix.

    Its names in `HMM` are "dirichlet", "sticky" (which learns the stickiness) and "left-to-right".

    Attributes:
        concentration: The pseudo-counts for each allowed move and start.
        stickiness: Extra pseudo-counts for staying in a state. None learns it.
        topology: "left-to-right", in which a sequence begins in state 0 and can only stay or
            advance by one; or a matrix of shape (states, states) that is zero where a move is
            forbidden. Forbidden moves stay exactly zero.
        may_start: A vector of shape (states,) that is zero where a sequence cannot begin.

    Example:
        ```python
        from sonorant.models import HMM, DirichletTransitions

        cycle = [[1, 1, 0], [0, 1, 1], [1, 0, 1]]
        model = HMM(3, transitions=DirichletTransitions(stickiness=10, topology=cycle))
        ```
    """

    concentration: float = 1.0
    stickiness: float | None = 0.0
    topology: Any = eqx.field(default=None, converter=_frozen_mask, static=True)
    may_start: Any = eqx.field(default=None, converter=_frozen_mask, static=True)

    def __check_init__(self) -> None:
        check_positive("concentration", self.concentration)
        if self.stickiness is not None:
            check_positive("stickiness", self.stickiness, or_zero=True)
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

    def exits(self, num_states: int) -> np.ndarray:
        return (self.allowed(num_states)[1] & ~np.eye(num_states, dtype=bool)).any(1)

    def one_way(self) -> bool:
        if self.topology is None:
            return False
        if self.topology == "left-to-right":
            return True
        return not np.tril(self.topology, -1).any()

    def priors(self, num_states: int, stays: bool) -> tuple[AbstractPrior, AbstractPrior]:
        first, moves = self.allowed(num_states)
        initial = Dirichlet(jnp.asarray(first * self.concentration, float))
        if not stays:
            moves = np.where(np.eye(num_states), ~self.exits(num_states), moves)
            return initial, Dirichlet(jnp.asarray(moves * self.concentration, float))
        return initial, self.rows(moves)

    def rows(self, moves: Bool[Array | np.ndarray, "states states"]) -> AbstractPrior:
        if self.stickiness is None:
            return StickyRows(jnp.asarray(moves * self.concentration, float))
        counts = self.concentration + self.stickiness * np.eye(len(moves))
        return Dirichlet(jnp.asarray(moves * counts))


class WithSpareStates(AbstractTransitions):
    """Only the `real` states can be entered. As an array, they leave the program unchanged."""

    transitions: DirichletTransitions
    real: Bool[np.ndarray, " states"]

    def usable(self, num_states: int) -> int:
        return int(self.real.sum())

    def priors(self, num_states: int, stays: bool) -> tuple[AbstractPrior, AbstractPrior]:
        real, to_first = jnp.asarray(self.real), np.arange(num_states) == 0
        moves = jnp.where(real[:, None], real[None], to_first[None])
        initial = Dirichlet(real.astype(float) * self.transitions.concentration)
        return initial, self.transitions.rows(moves)


def sample_rows_for_gradients(rows: Dirichlet) -> Array:
    """The site "transition", for a chain in whose likelihood it is not conjugate."""
    # The mode of a flat prior may lie on the boundary, which gradients would never reach.
    prior = dist.Dirichlet(rows.concentration + 0.01).to_event(1)
    return jnp.asarray(numpyro.sample("transition", prior, infer={"axes": STATE_AXES}))


class StationaryTransitions(AbstractTransitions):
    """Dirichlet rows, for sequences that begin in the chain's stationary distribution.

    There is then no parameter `initial`, and `transition` is updated by gradients. It takes no
    explicit durations. Its name in `HMM` is "stationary".

    Attributes:
        concentration: The pseudo-counts for each move.
        stickiness: Extra pseudo-counts for staying in a state.
    """

    concentration: float = 1.0
    stickiness: float = 0.0

    def __check_init__(self) -> None:
        check_positive("concentration", self.concentration)
        check_positive("stickiness", self.stickiness, or_zero=True)

    def priors(self, num_states: int, stays: bool) -> tuple[Any, Any]:
        return DirichletTransitions(self.concentration, self.stickiness).priors(num_states, stays)

    def sample(self, num_states: int, durations: Durations | None = None) -> AbstractChain:
        if durations is not None:
            raise ValueError("a stationary start cannot be combined with explicit durations")
        transition = sample_rows_for_gradients(self.priors(num_states, stays=True)[1])
        balance = jnp.eye(num_states) - transition.T + 1
        shares = jnp.linalg.solve(balance, jnp.ones(num_states)).clip(1e-300)
        return MarkovChain(jnp.log(shares), safe_log(transition))


class RecurrentTransitions(AbstractTransitions):
    """Moves that depend on where the system is (Linderman et al., 2017).

    The log odds of each move against staying are linear in the last continuous state of a
    `SwitchingLDS`, or in the last frame of an `HMM` with the emission "ar". The weights are
    `transition_slopes`, of shape (states, states, size of that vector), and `transition` is the
    matrix at its centre. Its name in those models is "recurrent".

    Attributes:
        steepness: The prior standard deviation of the log odds, and of what one standard deviation
            of the vector adds to them.
    """

    steepness: float = 3.0

    def __check_init__(self) -> None:
        check_positive("steepness", self.steepness)

    def priors(self, num_states: int, stays: bool) -> tuple[AbstractPrior, AbstractPrior]:
        raise ValueError("recurrent transitions need a SwitchingLDS, or an HMM with emission 'ar'")

    def sample_on(self, num_states: int, space: Space) -> RecurrentChain:
        opening = Dirichlet(jnp.ones(num_states))
        initial = numpyro.sample("initial", Probabilities(opening, ("state",)))
        size = len(space.scale)
        mean = jnp.zeros((num_states, num_states, 1 + size)).at[..., 0].set(_LOG_ODDS_OF_A_MOVE)
        prior = NormalWeights.of(mean, self.steepness * jnp.ones(1 + size))
        weights = numpyro.sample(
            MOVE_WEIGHTS, Regressions(RecurrenceBlock(prior, STATE_AXES, space))
        )
        return RecurrentChain.of(safe_log(initial), jnp.asarray(weights))


class ExplicitDurations(AbstractTransitions):
    """`DirichletTransitions` together with `Durations`, as one part.

    Its name in `HMM` is "explicit-durations". For durations with any other transitions, give the
    model `durations`.

    Attributes:
        max_duration: The longest visit, in frames, that has a probability of its own.
        duration_concentration: The pseudo-counts for each length of visit.
        concentration: The pseudo-counts for each allowed move and start.
        topology: As for `DirichletTransitions`.
        may_start: Likewise.
    """

    max_duration: int = 30
    duration_concentration: float = 0.5
    concentration: float = 1.0
    topology: Any = eqx.field(default=None, converter=_frozen_mask, static=True)
    may_start: Any = eqx.field(default=None, converter=_frozen_mask, static=True)

    def __check_init__(self) -> None:
        check_positive("duration_concentration", self.duration_concentration)
        self.durations, self._jumps  # noqa: B018 (building the parts checks their settings)

    @property
    def durations(self) -> Durations:
        return Durations(self.max_duration, self.duration_concentration)

    @property
    def _jumps(self) -> DirichletTransitions:
        return DirichletTransitions(self.concentration, 0.0, self.topology, self.may_start)

    def one_way(self) -> bool:
        return self._jumps.one_way()

    def priors(self, num_states: int, stays: bool) -> tuple[AbstractPrior, AbstractPrior]:
        return self._jumps.priors(num_states, stays)

    def sample(self, num_states: int, durations: Durations | None = None) -> AbstractChain:
        return self._jumps.sample(num_states, durations or self.durations)


class StickBreakingTransitions(AbstractTransitions):
    """Stick-breaking priors, under which the data decides how many states are used.

    The initial distribution and each row are independent draws, and share states because all prefer
    low numbers. Its name in `HMM` is "stick-breaking".

    Attributes:
        concentration: Each stick's fraction is Beta(1, `concentration`), so more expects more
            states.
        stickiness: Extra pseudo-counts for staying in a state.
    """

    concentration: float = 1.0
    stickiness: float = 0.0

    def __check_init__(self) -> None:
        check_positive("concentration", self.concentration)
        check_positive("stickiness", self.stickiness, or_zero=True)

    def priors(self, num_states: int, stays: bool) -> tuple[AbstractPrior, AbstractPrior]:
        rows = Sticks.of(self.concentration, (num_states, num_states))
        initial = Sticks.of(self.concentration, (num_states,))
        if not stays:
            return initial, rows.without_diagonal()
        return initial, rows.update(self.stickiness * jnp.eye(num_states))


class HDPTransitions(AbstractTransitions):
    """The sticky hierarchical Dirichlet process, under which the data decides how many states are
    used.

    Each row is drawn around weights that all rows share. "em" cannot fit it. Its name in `HMM` is
    "hdp".

    Attributes:
        top_concentration: The concentration of the shared weights. More expects more states. None
            learns it.
        concentration: How closely each row follows those weights. None learns it.
        stickiness: Extra pseudo-counts for staying in a state. None learns it.
    """

    top_concentration: float | None = None
    concentration: float | None = None
    stickiness: float | None = None

    def __check_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                check_positive(name, value, or_zero=name == "stickiness")

    def priors(self, num_states: int, stays: bool) -> tuple[AbstractPrior, AbstractPrior]:
        top = _INITIAL_CONCENTRATION if self.top_concentration is None else self.top_concentration
        initial = Dirichlet(jnp.full(num_states, top / num_states))
        stickiness = self.stickiness if stays else 0.0
        return initial, HDPRows(num_states, self.top_concentration, self.concentration, stickiness)


TRANSITIONS: dict[str, AbstractTransitions] = {
    "dirichlet": DirichletTransitions(),
    "sticky": DirichletTransitions(stickiness=None),
    "left-to-right": DirichletTransitions(topology="left-to-right"),
    "stationary": StationaryTransitions(),
    "explicit-durations": ExplicitDurations(),
    "stick-breaking": StickBreakingTransitions(),
    "hdp": HDPTransitions(),
    "recurrent": RecurrentTransitions(),
}


def as_transitions(value: Any) -> AbstractTransitions:
    if isinstance(value, AbstractTransitions):
        return value
    if not isinstance(value, str):
        return DirichletTransitions(topology=value)
    if value not in TRANSITIONS:
        raise ValueError(f"transitions must be one of {', '.join(TRANSITIONS)}, not {value!r}")
    return TRANSITIONS[value]
