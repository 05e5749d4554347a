"""Hidden Markov models: the general composition of parts, and its presets.

    initial, transition ~ transitions' prior;   θ_k ~ emission's prior, for each state k
    z_1 ~ initial;   z_t ~ transition[z_{t-1}];   y_t ~ emission(θ[z_t])

With `durations`, a state lasts a time drawn from its own histogram. With `groups`, each speaker or
subject has a vector that shifts all the means.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import equinox as eqx
import numpy as np
import numpyro

from sonorant.data.batch import Batch
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding, with_input_moments
from sonorant.distributions import HiddenChain, Sequences
from sonorant.distributions.autoregressive import Autoregression
from sonorant.distributions.blocks import Space
from sonorant.distributions.chain import AbstractChain
from sonorant.distributions.groups import GroupedProcess
from sonorant.distributions.process import AbstractProcess, Assignment, Memory
from sonorant.distributions.recurrence import RecurrentChain
from sonorant.distributions.recurrent_autoregression import RecurrentAutoregression
from sonorant.distributions.regressed import Inputs
from sonorant.distributions.sequences import ProgramData
from sonorant.inference.guesses import guess_states, with_local_slopes
from sonorant.inference.model import Draws
from sonorant.inference.part import check_count
from sonorant.models.chain import MAX_STATES, AbstractChainModel
from sonorant.models.parts.durations import Durations, as_durations
from sonorant.models.parts.emissions import (
    AbstractEmission,
    Autoregressive,
    Gaussian,
    WithSpareFeatures,
)
from sonorant.models.parts.groups import (
    GroupVector,
    as_groups,
    with_group_variances,
    without_group_means,
)
from sonorant.models.parts.inputs import (
    Chosen,
    as_inputs,
    check_takes_inputs,
    loading_of,
    positions_of,
    sample_driven_chain,
)
from sonorant.models.parts.named_emissions import as_emission, with_sites_named
from sonorant.models.parts.priors import Priors, as_priors
from sonorant.models.parts.restating import check_groups, restating
from sonorant.models.parts.transitions import (
    AbstractTransitions,
    DirichletTransitions,
    HDPTransitions,
    RecurrentTransitions,
    StickBreakingTransitions,
    WithSpareStates,
    as_transitions,
)

_MOST_GROWTH, _GROWTH_BUDGET = 160, 4_000_000
_CHAIN_SITES = frozenset({"initial", "transition", "durations"})


class AbstractHMM(AbstractChainModel):
    """The one program of every HMM. A subclass only chooses its parts."""

    if TYPE_CHECKING:

        @property
        def emission(self) -> AbstractEmission: ...

        @property
        def emission_inputs(self) -> Chosen: ...

        @property
        def transition_inputs(self) -> Chosen: ...

    def __check_init__(self) -> None:
        if self.groups and not self.emission.takes_groups:
            name = type(self.emission).__name__
            raise ValueError(f"a group's vector shifts Gaussian means, and {name} has none")
        if self.emission_inputs and not self.emission.takes_inputs:
            raise ValueError(f"{type(self.emission).__name__} takes no emission_inputs")
        if self.transition_inputs:
            check_takes_inputs(self.transitions)
            if self.durations or self.groups:
                raise ValueError("transition_inputs cannot be combined with durations or groups")

    @property
    def loading(self) -> dict[str, Any]:
        return self.emission.loading | loading_of(self.emission_inputs + self.transition_inputs)

    def program(self, data: ProgramData) -> None:
        process = self.sample_process(data)
        numpyro.sample("observations", Sequences(process, data), obs=data.values)

    def sample_process(self, data: ProgramData) -> AbstractProcess:
        """Sample the parameters, and return the distribution of the sequences given them."""
        # z_1 ~ initial, and z_t ~ transition[z_{t-1}].
        chain = self.sample_chain(data)

        # y_t ~ emission[z_t], whose mean may follow covariates and a group's vector.
        states = {"state": self.num_states}
        covariates = Inputs.of(data.encoding, self.emission_inputs)
        shifts = [self.groups.regressor()] if self.groups else []
        emission = self.emission.sample(states, data, *shifts, inputs=covariates)

        if isinstance(chain, RecurrentChain) and isinstance(emission, Autoregression):
            # Each move also depends on the frame before it.
            return RecurrentAutoregression(chain, emission)
        process = HiddenChain(chain, emission)
        if self.groups:
            # w_g ~ N(0, I), for each group g.
            return GroupedProcess.of(process, self.groups.rank)
        return process

    def sample_chain(self, data: ProgramData) -> AbstractChain:
        """Sample the parameters of the states' chain."""
        transitions, count = self.transitions, self.num_states
        autoregressive = isinstance(self.emission, Autoregressive)
        if autoregressive and isinstance(transitions, RecurrentTransitions):
            return transitions.sample_on(count, Space.observed(data.encoding))
        if covariates := Inputs.of(data.encoding, self.transition_inputs):
            return sample_driven_chain(transitions, count, covariates, data.batch)
        return transitions.sample(count, self.durations)

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        emission, encoding = self.emission.adapt(data)
        changes: dict[str, Any] = {} if emission == self.emission else {"emission": emission}
        if self.emission_inputs or self.transition_inputs:
            changes["emission_inputs"] = positions_of(self.emission_inputs, data)
            changes["transition_inputs"] = positions_of(self.transition_inputs, data)
            encoding = with_input_moments(encoding, data)
        return replace(self, **changes), encoding

    def check(self, data: Dataset, encoding: Encoding) -> None:
        super().check(data, encoding)
        self.emission.check(data, encoding)

    def guess(self, rng: np.random.Generator, batch: Batch) -> Assignment:
        descriptors = self.descriptors(rng, batch, None)
        count = self.transitions.usable(self.num_states)
        states = guess_states(rng, batch, descriptors, count, self.transitions.one_way())
        if not self.groups:
            return Assignment(states, self.emission.components(rng, batch, states))  # type: ignore[arg-type]
        components = self.emission.components(rng, without_group_means(batch), states)
        return Assignment(states, components, memory=self.groups.guess(rng, batch, states))  # type: ignore[arg-type]

    def descriptors(self, rng: np.random.Generator, batch: Batch, memory: Memory) -> np.ndarray:
        own = self.emission.descriptors(rng, without_group_means(batch) if self.groups else batch)
        if not self.emission_inputs:
            return own
        inputs = np.asarray(batch.inputs)[..., np.array(self.emission_inputs, int)]
        return with_local_slopes(rng, own, batch, inputs)

    def inputs_along(self, axis: str) -> Chosen:
        return self.emission_inputs if axis == "input" else self.transition_inputs

    def identified_quantities(self, draws: Draws) -> Draws:
        kept = with_group_variances(draws)
        if "weights" in draws and "means" in draws:
            kept["state_means"] = (draws["weights"][..., None] * draws["means"]).sum(-2)
        return kept


class HMM(AbstractHMM):
    """A hidden Markov model, put together from an emission and a prior on the transitions.

    Any emission combines with any transitions, and may take explicit durations, covariates, or a
    vector for each speaker. The chain's parameters are `initial` (states,) and `transition`
    (states, states), from row to column. Each emission names its own.

    Attributes:
        num_states: The number of states. With "stick-breaking" or "hdp" transitions it is only a
            limit.
        emission: What a state emits. The Gaussian names are "full" (or "gaussian"), "diagonal",
            "mixture", "stick-breaking-mixture" and "ar". The others are "categorical", "student-t",
            "poisson", "negative-binomial", "bernoulli", "gamma", "lognormal", "beta" and
            "von-mises". It may also be a part, such as `Gaussian` or a `Family`, or a dict that
            gives each named column its own.
        transitions: How states follow each other: "dirichlet", "sticky", "stationary",
            "left-to-right", "explicit-durations", "stick-breaking", "hdp", or with the emission
            "ar" also "recurrent". It may also be a part, such as `DirichletTransitions`, or a
            matrix of shape (states, states) that is zero where a move is forbidden.
        durations: Explicit durations for the visits: a `Durations`, or its `max_duration` in
            frames.
        groups: A vector for each speaker or subject, which shifts all the means: a `GroupVector`,
            or its `rank`. The emission must be Gaussian, a mixture or an autoregression.
        emission_inputs: Covariates that act on the emission: the names of a table's columns, or
            positions among the data's `inputs`. Their effects are `slopes`, of shape
            (states, features, inputs). The other parameters are then those at the covariates'
            means.
        transition_inputs: Covariates that act on the move into their own frame, given likewise.
            Their effects on the log odds against staying are `transition_slopes`, of shape
            (states, states, inputs).
        priors: A dict that gives some parameters, by name, a NumPyro distribution or a fixed value
            in the data's units.
        shared: The names of the emission's parameters that have one value for all states.
        random_effects: The names of the parameters that vary among the data's groups.

    Example:
        ```python
        import numpyro.distributions as dist

        from sonorant.models import HMM

        phones = HMM(3, "diagonal", "left-to-right")
        animals = HMM(2, {"step": "gamma", "angle": "von-mises"}, transition_inputs="water")
        quakes = HMM(2, "poisson", priors={"rates": dist.Gamma(2, 0.1)})
        ```
    """

    name: ClassVar[str] = "hmm"

    num_states: int
    emission: AbstractEmission = eqx.field(default="full", converter=as_emission)
    transitions: AbstractTransitions = eqx.field(default="dirichlet", converter=as_transitions)
    durations: Durations | None = eqx.field(default=None, converter=as_durations)
    groups: GroupVector | None = eqx.field(default=None, converter=as_groups)
    emission_inputs: Chosen = eqx.field(default=(), converter=as_inputs, static=True)
    transition_inputs: Chosen = eqx.field(default=(), converter=as_inputs, static=True)
    priors: Priors = eqx.field(default=(), converter=as_priors, static=True)
    shared: Chosen = eqx.field(default=(), converter=as_inputs, static=True)
    random_effects: Chosen = eqx.field(default=(), converter=as_inputs, static=True)

    def __check_init__(self) -> None:
        if self._restated and self.groups:
            raise ValueError("priors, shared and random_effects cannot be combined with groups")

    @property
    def _restated(self) -> list[str]:
        return [*dict(self.priors), *map(str, self.shared + self.random_effects)]

    @property
    def built_in(self) -> bool:
        return super().built_in and not self._restated

    @property
    def takes_new_groups(self) -> bool:
        return bool(self.random_effects)

    def program(self, data: ProgramData) -> None:
        with restating(data, self.priors, self.shared, self.random_effects):
            process = self.sample_process(data)
        numpyro.sample("observations", Sequences(process, data), obs=data.values)

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        check_groups(self.random_effects, data)
        named = replace(self, emission=with_sites_named(self.emission, self._restated))
        return AbstractHMM.adapt(named, data)

    def descriptors(self, rng: np.random.Generator, batch: Batch, memory: Memory) -> np.ndarray:
        # Where emissions differ by group, some restarts put each sequence on its own scale.
        own = super().descriptors(rng, batch, memory)
        in_emission = set(self.random_effects) - _CHAIN_SITES
        if not in_emission or rng.random() < 0.3:
            return own
        valid = np.asarray(batch.valid)[..., None]
        frames = np.ma.masked_invalid(np.where(valid, own, np.nan))
        spread = frames.std(1, keepdims=True) + 1e-9
        return ((frames - frames.mean(1, keepdims=True)) / spread).filled(0)

    def with_spare_states(self, num_states: int) -> "HMM | None":
        transitions = self.transitions
        if not isinstance(transitions, DirichletTransitions) or self.durations or self.groups:
            return None
        if self.emission_inputs or self.transition_inputs:
            return None
        if transitions.topology is not None or transitions.may_start is not None:
            return None
        real = np.arange(num_states) < self.num_states
        return HMM(num_states, self.emission, WithSpareStates(transitions, real))

    def with_spare_features(self, real: np.ndarray) -> "HMM | None":
        if type(self.emission) is not Gaussian:
            return None
        return replace(self, emission=WithSpareFeatures(**vars(self.emission), real=real))


class GaussianHMM(HMM):
    """The finite Bayesian HMM, with full Gaussian states and Dirichlet transitions.

    It is `HMM` with its defaults, and takes the same arguments.

    Example:
        ```py
        import sonorant
        from sonorant.models import GaussianHMM

        fit = sonorant.fit(GaussianHMM(3), "recordings/")
        fit.parameters["means"]  # (states, features)
        ```
    """


class AbstractNonparametricHMM(AbstractHMM):
    """`max_states` truncates the prior. The default begins at 20 to 50, by the size of the data.

    It doubles while the fit fills it, up to 160 states and four million frames times states.
    """

    max_states: eqx.AbstractVar[int | None]

    def __check_init__(self) -> None:
        if self.max_states is not None:
            check_count("max_states", self.max_states, most=MAX_STATES)

    @property
    def transition_inputs(self) -> Chosen:
        return ()

    @property
    def num_states(self) -> int:
        return self.max_states or 20

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        model, encoding = super().adapt(data)
        most = self.max_states or min(50, max(20, math.isqrt(data.num_frames) // 4))
        return replace(model, max_states=most), encoding

    @property
    def has_default_limit(self) -> bool:
        return self.max_states is None

    def widened(self, data: Dataset) -> Self | None:
        most = min(2 * self.num_states, _MOST_GROWTH, _GROWTH_BUDGET // data.num_frames)
        return replace(self, max_states=most) if most >= 1.5 * self.num_states else None


class StickBreakingHMM(AbstractNonparametricHMM):
    """An HMM that learns its number of states, by stick-breaking priors (Ding & Ou, 2010).

    Each row of the transition matrix is an independent stick-breaking draw. All rows prefer states
    with low numbers, so the others stay empty unless the data needs them.

    Attributes:
        max_states: Where the prior is truncated. By default it begins at 20 to 50, by the size of
            the data, and doubles while the fit fills it, up to 160 states and four million frames
            times states.
        emission: As for `HMM`. By default each state mixes up to three diagonal Gaussians, and
            learns how many it needs.
        concentration: Each stick's fraction is Beta(1, `concentration`), so more expects more
            states.
        stickiness: Extra pseudo-counts for staying in a state.
        durations: Explicit durations for the visits: a `Durations`, or its `max_duration` in
            frames.
        groups: A vector for each speaker or subject, which shifts all the means: a `GroupVector`,
            or its `rank`.
        emission_inputs: Covariates that act on the emission, as for `HMM`.

    Example:
        ```py
        import sonorant
        from sonorant.models import StickBreakingHMM

        fit = sonorant.fit(StickBreakingHMM(), "recordings/")
        print(fit.state_count)
        ```
    """

    name: ClassVar[str] = "stick-breaking-hmm"

    max_states: int | None = None
    emission: AbstractEmission = eqx.field(default="stick-breaking-mixture", converter=as_emission)
    concentration: float = 1.0
    stickiness: float = 0.0
    durations: Durations | None = eqx.field(default=None, converter=as_durations)
    groups: GroupVector | None = eqx.field(default=None, converter=as_groups)
    emission_inputs: Chosen = eqx.field(default=(), converter=as_inputs, static=True)

    def __check_init__(self) -> None:
        self.transitions  # noqa: B018 (building the part checks its settings)

    @property
    def transitions(self) -> AbstractTransitions:
        return StickBreakingTransitions(self.concentration, self.stickiness)


def _as_segmenting_emission(value: Any) -> AbstractEmission:
    """A broad prior on the noise keeps the phases of one activity together in one state."""
    broad = Autoregressive(spread=3.0, coefficient_strength=2.0, persistence=0.0)
    return broad if isinstance(value, str) and value == "ar" else as_emission(value)


class StickyHDPHMM(AbstractNonparametricHMM):
    """An HMM that learns its number of states, and favours long visits to them.

    This is the sticky HDP-HMM of Fox, Sudderth, Jordan & Willsky (2008), in its weak limit. It has
    no joint mode, so every method but "em" fits it.

    Attributes:
        max_states: Where the prior is truncated. By default it begins at 20 to 50, by the size of
            the data, and doubles while the fit fills it, up to 160 states and four million frames
            times states.
        emission: As for `HMM`, except that "ar" has a broad prior on its noise, which keeps the
            phases of one activity in one state.
        top_concentration: The concentration of the weights that all rows share. More expects more
            states. None learns it.
        concentration: How closely each row follows those weights. None learns it.
        stickiness: Extra pseudo-counts for staying in a state. None learns it.
        durations: Explicit durations for the visits: a `Durations`, or its `max_duration` in
            frames.
        groups: A vector for each speaker or subject, which shifts all the means: a `GroupVector`,
            or its `rank`.
        emission_inputs: Covariates that act on the emission, as for `HMM`.

    Example:
        ```py
        import sonorant
        from sonorant.models import StickyHDPHMM

        fit = sonorant.fit(StickyHDPHMM(emission="ar"), "dances/", "gibbs")
        fit.states()
        ```
    """

    name: ClassVar[str] = "sticky-hdp-hmm"
    max_states: int | None = None
    emission: AbstractEmission = eqx.field(default="full", converter=_as_segmenting_emission)
    top_concentration: float | None = None
    concentration: float | None = None
    stickiness: float | None = None
    durations: Durations | None = eqx.field(default=None, converter=as_durations)
    groups: GroupVector | None = eqx.field(default=None, converter=as_groups)
    emission_inputs: Chosen = eqx.field(default=(), converter=as_inputs, static=True)

    def __check_init__(self) -> None:
        self.transitions  # noqa: B018 (building the part checks its settings)

    @property
    def transitions(self) -> AbstractTransitions:
        return HDPTransitions(self.top_concentration, self.concentration, self.stickiness)
