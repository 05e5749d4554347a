"""The phone loop: a language's sounds, found in untranscribed speech.

    β ~ sticks(top_concentration);   transition[u] ~ DP(concentration, β)    which unit comes next
    each unit is a chain of positions, left to right, and stays at each with its own chance
    w_g ~ N(0, I),   for each speaker g
    y_t ~ N(means[u_t, p_t] + loadings[u_t, p_t] w_g, diag(variances[u_t, p_t]))

Compare Lee & Glass (2012) and Ondel, Burget & Černocký (2016).
"""

from dataclasses import replace
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro

from sonorant.data.batch import Batch
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding, standardize
from sonorant.distributions import Dirichlet, Probabilities, Sequences
from sonorant.distributions.blocks import RegressionBlock, Space
from sonorant.distributions.emissions import DiagonalGaussian
from sonorant.distributions.groups import NormalizedGroups
from sonorant.distributions.markov import MarkovChain
from sonorant.distributions.probabilities import safe_log
from sonorant.distributions.process import Assignment, Memory
from sonorant.distributions.sequences import ProgramData
from sonorant.distributions.sites import Regressions
from sonorant.distributions.unit_loop import LoopChain, UnitLoop
from sonorant.inference.guesses import agreeing_with
from sonorant.inference.model import AbstractModel, Draws
from sonorant.inference.part import check_count, check_positive
from sonorant.kernels.loop import Loop
from sonorant.models.parts.groups import GroupVector, as_groups, with_group_variances
from sonorant.models.parts.transitions import AbstractTransitions, HDPTransitions, as_transitions
from sonorant.models.unit_guesses import boundary_cues, guess_units, lasting_features

_MOST_UNITS, _FIRST_LIMIT = 1024, 64
_USUAL_PERIOD = 0.01
# Speech says about as much as this many independent features would, every `_USUAL_PERIOD`.
_INDEPENDENT_FEATURES, _LEAST_WEIGHT = 11, 0.25
_CUE_WEIGHT = 11.0
_STARTING_SHARE = 0.75
# The share of a feature's variance that is expected within a position, and how many frames say so.
_VARIANCE, _VARIANCE_STRENGTH = 0.45, 25.0


class PhoneLoop(AbstractModel):
    """Finds units about as long as phones in untranscribed speech, with their number and order.

    Each unit is a short left-to-right chain of diagonal Gaussians, and each speaker has a vector
    that shifts them all. Load the recordings with `groups`, or else each is taken to have a speaker
    of its own. `Fit.states` gives the units.

    The parameters are `initial` (units,), `transition` (units, units), the chances of staying and
    leaving `steps` (units, positions, 2), `means` and `variances` (units, positions, features), and
    `loadings` (units, positions, features, rank).

    Attributes:
        max_states: The limit on the number of units. By default it begins at 12 to 64, by the size
            of the data, and doubles while the fit fills it, up to 128.
        positions: The length of each unit's chain, and so its least number of frames. The default
            is 3, or 2 for frames of 15 ms or more.
        groups: The speakers' vector: a `GroupVector`, or its `rank`.
        transitions: The prior on which unit follows which, as for `HMM`. The default is the HDP,
            which "em" cannot fit.
        weight: The power to which each frame's likelihood is raised, since frames overlap. More
            gives more and shorter units. For 10 ms frames the default is 11 over the number of
            features, kept from 0.25 to 1.
        cue_weight: How strongly peaks of spectral change attract the units' boundaries. For 10 ms
            frames the default is 11, or 0 for eleven features or fewer.
        blur: A variance added to every standardised feature, so that no unit can grow so narrow as
            to split the pauses among several.
        normalize: Whether to take each speaker's background, average spectrum and scale out of the
            features first. The parameters and scores are then in those features.

    Example:
        ```py
        import sonorant
        from sonorant.models import PhoneLoop

        data = sonorant.load("recordings/", groups="folder")
        units = sonorant.fit(PhoneLoop(), data).states(data)
        ```
    """

    name: ClassVar[str] = "phone-loop"
    most_group_frames: ClassVar[int | None] = 4000
    search_frames: ClassVar[int | None] = 60_000
    tolerance: ClassVar[float | None] = 5e-3

    max_states: int | None = None
    positions: int | None = None
    groups: GroupVector = eqx.field(default=GroupVector(2, 0.05), converter=as_groups)
    transitions: AbstractTransitions = eqx.field(
        default=HDPTransitions(stickiness=0.0), converter=as_transitions
    )
    weight: float | None = eqx.field(default=None, static=True)
    cue_weight: float | None = eqx.field(default=None, static=True)
    blur: float = 0.1
    normalize: bool = True

    def __check_init__(self) -> None:
        check_count("max_states", 2 if self.max_states is None else self.max_states, 2, _MOST_UNITS)
        check_count("positions", 2 if self.positions is None else self.positions, 2, 20)
        check_positive("weight", 1 if self.weight is None else self.weight)
        check_positive("cue_weight", self.cue_weight or 0, or_zero=True)
        check_positive("blur", self.blur, or_zero=True)
        if self.groups is None:
            raise ValueError("a phone loop has a vector for each speaker; give groups its rank")

    def program(self, data: ProgramData) -> None:
        if not (self.max_states and self.positions and self.weight):
            raise ValueError("with no data, a phone loop needs max_states, positions and weight")
        shape = {"state": self.max_states, "position": self.positions}

        # u_1 ~ initial, and the unit after u ~ transition[u].
        units = self.transitions.sample(self.max_states)
        if type(units) is not MarkovChain:
            raise ValueError("a phone loop's units have durations of their own")

        # At each frame, a unit stays at its position or leaves it, by that position's `steps`.
        chances = Dirichlet(jnp.ones((self.max_states, self.positions, 2)))
        steps = numpyro.sample("steps", Probabilities(chances, ("state", "position", "step")))
        log_stay, log_leave = safe_log(steps).T
        loop = Loop(units.log_initial, units.log_transition, log_stay, log_leave)
        chain = LoopChain(loop, self.cue_weight or 0.0)

        # y_t ~ N(means[u_t, p_t] + loadings[u_t, p_t] w_g, diag(variances[u_t, p_t])).
        gaussians = RegressionBlock.of(
            ("means", "variances"),
            shape,
            Space.observed(data.encoding),
            jnp.full(data.num_features, _VARIANCE),
            self.groups.regressor(),
            diagonal=True,
            bias_strength=1 / (1 - _VARIANCE),
            noise_strength=_VARIANCE_STRENGTH,
        )
        terms = jnp.asarray(numpyro.sample("emission", Regressions(gaussians)))
        by_position = terms.swapaxes(0, 1).reshape(-1, *terms.shape[2:])

        # A frame counts `weight` times, and pays what noise of variance `blur` would cost it.
        penalty = self.blur * by_position[..., -1, -1].sum(-1)
        speech = UnitLoop(chain, DiagonalGaussian(by_position), penalty, self.weight)

        # w_g ~ N(0, I), for each speaker g.
        process = NormalizedGroups.of(speech, self.groups.rank)
        numpyro.sample("observations", Sequences(process, data), obs=data.values)

    def read(self, source: Any) -> Dataset:
        data = super().read(source)
        return data.normalized() if self.normalize else data

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        slowness = (data.period or _USUAL_PERIOD) / _USUAL_PERIOD
        share = max(_INDEPENDENT_FEATURES / data.num_features, _LEAST_WEIGHT)
        weight = min(1.0, share * slowness)
        cue_weight = round(_CUE_WEIGHT / slowness, 1) if weight < 1 else 0.0
        settled: dict[str, Any] = {
            "max_states": self.max_states or int(np.clip(data.num_frames // 200, 12, _FIRST_LIMIT)),
            "positions": self.positions or (3 if slowness < 1.5 else 2),
            "weight": self.weight or round(weight, 3),
            "cue_weight": cue_weight if self.cue_weight is None else self.cue_weight,
        }
        return replace(self, **settled), standardize(data)

    @property
    def has_default_limit(self) -> bool:
        return self.max_states is None

    def widened(self, data: Dataset) -> Self | None:
        assert self.max_states
        most = min(2 * self.max_states, 2 * _FIRST_LIMIT)
        return replace(self, max_states=most) if most > self.max_states else None

    def inputs_for(self, data: Dataset, frames: list[np.ndarray]) -> list[np.ndarray]:
        assert self.positions
        return [boundary_cues(own, self.positions)[:, None] for own in frames]

    def guess(self, rng: np.random.Generator, batch: Batch) -> Assignment:
        assert self.max_states and self.positions
        units = guess_units(rng, batch, int(_STARTING_SHARE * self.max_states), self.positions)
        if batch.labels is not None:
            units = agreeing_with(units, np.asarray(batch.labels), self.max_states)
        memory = self.groups.guess(rng, batch, units)
        return Assignment(units, np.zeros_like(units), memory=memory)  # type: ignore[arg-type]

    def descriptors(self, rng: np.random.Generator, batch: Batch, memory: Memory) -> np.ndarray:
        assert self.positions
        values = np.asarray(batch.values)
        return values * lasting_features(values[np.asarray(batch.valid)], self.positions)

    def identified_quantities(self, draws: Draws) -> Draws:
        return with_group_variances(draws)
