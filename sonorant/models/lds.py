"""The linear dynamical system, and the factor analyser that is its control.

    x_1 ~ N(start_mean, start_covariance)
    x_t ~ N(dynamics x_{t-1} + dynamics_bias, dynamics_covariance)
    y_t ~ N(emission x_t + emission_bias, emission noise)

Each line is a regression with a matrix-normal inverse-Wishart prior.
"""

from dataclasses import replace
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro

from sonorant.data.batch import Batch
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding, standardize, summarize, with_input_moments
from sonorant.distributions import LinearStateSpace, Sequences
from sonorant.distributions.dynamics import LinearDynamics
from sonorant.distributions.groups import GroupedProcess
from sonorant.distributions.linear import LinearProcess
from sonorant.distributions.markov import MarkovChain
from sonorant.distributions.nonlinear import NonlinearProcess
from sonorant.distributions.process import AbstractProcess, Assignment
from sonorant.distributions.regressed import Inputs
from sonorant.distributions.regression import regression_features
from sonorant.distributions.sequences import ProgramData
from sonorant.inference.guesses import local_mean, standard_frames
from sonorant.inference.latent_guesses import (
    belief_around,
    guess_latent,
    predictive_path,
    principal_path,
)
from sonorant.inference.model import AbstractModel, Draws
from sonorant.models.parts.family import Family
from sonorant.models.parts.groups import GroupVector, as_groups, without_group_means
from sonorant.models.parts.inputs import Chosen, as_inputs, loading_of, positions_of
from sonorant.models.parts.linear import (
    COUNTS,
    apart_from_coordinates,
    check_linear_settings,
    sample_count_readout,
    sample_dynamics,
    sample_readout,
)
from sonorant.models.parts.named_system import sample_system
from sonorant.models.parts.priors import Priors, as_priors
from sonorant.models.parts.restating import check_groups, restating

_HORIZONS = 8, 160


class AbstractLinearModel(AbstractModel):
    """A model with a continuous state, which is identified only up to its coordinates."""

    @property
    def counts(self) -> Family | None:
        """The family of its observations, unless they are Gaussian."""
        return None

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        return self, summarize(data) if self.counts else standardize(data)

    def check(self, data: Dataset, encoding: Encoding) -> None:
        if self.counts:
            self.counts.check(data, encoding)

    def as_gaussian(self, rng: np.random.Generator, batch: Batch) -> Batch:
        """Frames from which to guess the state. Single counts say too little of it."""
        if not self.counts:
            return batch
        roots = standard_frames(batch._replace(values=np.sqrt(batch.values)))
        smooth = local_mean(roots * np.asarray(batch.valid)[..., None], int(rng.choice([3, 5])))
        return batch._replace(values=smooth.astype(batch.values.dtype))

    def identified_quantities(self, draws: Draws) -> Draws:
        return apart_from_coordinates(draws)


class LDS(AbstractLinearModel):
    """The linear dynamical system: a continuous state that moves linearly, seen through noise.

    The state's parameters are `start_mean`, `start_covariance`, `dynamics` (state_dim, state_dim),
    `dynamics_bias` and `dynamics_covariance`. The observations' are `emission`
    (features, state_dim), `emission_bias`, and for Gaussian noise `emission_variances` or
    `emission_covariance`. The state is identified only up to an affine map.

    With covariates, `priors` or `random_effects`, the parameters are updated by gradients, which is
    slower, and the first state has a vague prior that is not learnt.

    Attributes:
        state_dim: The size of the state.
        emission: "diagonal" or "full" for Gaussian noise, "poisson" for counts, or "bernoulli" for
            zeros and ones. The last two take none of the settings below.
        groups: A vector for each speaker or subject, which shifts the observations: a
            `GroupVector`, or its `rank`. It cannot be combined with the settings below.
        dynamics_inputs: Covariates that add `dynamics_slopes` times themselves to the state: the
            names of a table's columns, or positions among the data's `inputs`.
        emission_inputs: Covariates that add `emission_slopes` times themselves to the frame, given
            likewise.
        priors: A dict that gives some parameters, by name, a NumPyro distribution or a fixed value
            in the data's units.
        random_effects: The names of the parameters that vary among the data's groups.

    Example:
        ```python
        from sonorant.models import LDS

        spikes = LDS(state_dim=3, emission="poisson")
        fixed = {"dynamics": 1, "dynamics_bias": 0, "emission": 1, "emission_bias": 0}
        local_level = LDS(state_dim=1, priors=fixed)
        ```
    """

    name: ClassVar[str] = "lds"

    state_dim: int
    emission: str = "diagonal"
    groups: GroupVector | None = eqx.field(default=None, converter=as_groups)
    dynamics_inputs: Chosen = eqx.field(default=(), converter=as_inputs, static=True)
    emission_inputs: Chosen = eqx.field(default=(), converter=as_inputs, static=True)
    priors: Priors = eqx.field(default=(), converter=as_priors, static=True)
    random_effects: Chosen = eqx.field(default=(), converter=as_inputs, static=True)

    def __check_init__(self) -> None:
        check_linear_settings(self.state_dim, self.emission)
        if self.groups and not self._conjugate:
            raise ValueError("an LDS with groups takes no inputs, priors or random effects")
        if self.counts and (self.groups or not self._conjugate):
            raise ValueError(f"an LDS of {self.emission} values takes no other settings")

    @property
    def counts(self) -> Family | None:
        return COUNTS.get(self.emission)

    @property
    def _conjugate(self) -> bool:
        return not (
            self.priors or self.random_effects or self.dynamics_inputs or self.emission_inputs
        )

    @property
    def built_in(self) -> bool:
        return super().built_in and self._conjugate

    @property
    def loading(self) -> dict[str, Any]:
        return loading_of(self.dynamics_inputs + self.emission_inputs)

    @property
    def takes_new_groups(self) -> bool:
        return bool(self.random_effects)

    def inputs_along(self, axis: str) -> Chosen:
        return self.dynamics_inputs if axis == "dynamics_input" else self.emission_inputs

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        if self._conjugate:
            return super().adapt(data)
        check_groups(self.random_effects, data)
        model = replace(
            self,
            dynamics_inputs=positions_of(self.dynamics_inputs, data),
            emission_inputs=positions_of(self.emission_inputs, data),
        )
        encoding = summarize(data)
        if self.dynamics_inputs or self.emission_inputs:
            encoding = with_input_moments(encoding, data)
        return model, encoding

    def identified_quantities(self, draws: Draws) -> Draws:
        # A fixed readout that shows the whole state leaves its coordinates no freedom.
        readout = dict(self.priors).get("emission")
        fixed = readout is not None and readout.family is None
        if fixed and np.linalg.matrix_rank(draws["emission"][0, 0]) == self.state_dim:
            return draws
        return super().identified_quantities(draws)

    def _program_by_name(self, data: ProgramData) -> None:
        chosen = self.dynamics_inputs, self.emission_inputs
        inputs = (Inputs.of(data.encoding, columns) for columns in chosen)
        readout = dict(self.priors).get("emission")
        with restating(data, self.priors, random_effects=self.random_effects):
            system = sample_system(data, self.state_dim, self.emission, readout, *inputs)
        chain = LinearStateSpace(system, data.num_frames, data.lengths)
        numpyro.sample("observations", chain, obs=data.values)

    def program(self, data: ProgramData) -> None:
        if not self._conjugate:
            # With covariates, priors or random effects, each parameter is a site of its own.
            return self._program_by_name(data)

        # x_t ~ N(dynamics x_{t-1} + dynamics_bias, dynamics_covariance).
        dynamics = sample_dynamics({}, data.encoding, self.state_dim)

        process: AbstractProcess
        if self.counts:
            # y_t ~ Poisson or Bernoulli, given emission x_t + emission_bias.
            counts = sample_count_readout(data.encoding, self.state_dim, self.emission)
            one_regime = MarkovChain(jnp.zeros(1), jnp.zeros((1, 1)))
            process = NonlinearProcess(one_regime, dynamics, counts)
        else:
            # y_t ~ N(emission x_t + emission_bias, noise).
            readout = sample_readout({}, data.encoding, self.state_dim, self.emission, self.groups)
            process = LinearProcess(dynamics, readout)
        if self.groups:
            # w_g ~ N(0, I), and group g adds loadings w_g to its frames.
            process = GroupedProcess.of(process, self.groups.rank)
        numpyro.sample("observations", Sequences(process, data), obs=data.values)

    def guess(self, rng: np.random.Generator, batch: Batch) -> Assignment | None:
        if not self._conjugate:
            return None
        states = np.zeros(batch.starts.shape, np.int32)
        vectors = self.groups and self.groups.guess(rng, batch, states)
        batch = without_group_means(batch) if vectors else self.as_gaussian(rng, batch)
        path = None
        # A state that single frames cannot show is sought in windows, whose length restarts vary.
        if batch.values.shape[-1] < self.state_dim or rng.random() < 0.5:
            log_horizon = rng.uniform(*np.log(_HORIZONS))
            horizon = int(np.exp(log_horizon))
            while path is None and horizon > 1:
                path = predictive_path(batch, self.state_dim, horizon)
                horizon //= 2
        if path is None:
            path = principal_path(batch, self.state_dim)
        latent = belief_around(rng, batch, path)
        if self.counts:
            return Assignment(states, memory=latent)  # type: ignore[arg-type]
        return Assignment(states, belief=latent, memory=vectors)  # type: ignore[arg-type]


class FactorAnalyzer(AbstractLinearModel):
    """Factor analysis, which is an `LDS` with no memory and so serves as its control.

    Each frame has factors of its own, which are standard normal. The parameters are the loadings
    `emission` (features, state_dim), and `emission_bias` and `emission_variances` (features,).

    Attributes:
        state_dim: The number of factors.

    Example:
        ```py
        fits = [sonorant.fit(model, "tracks/") for model in (FactorAnalyzer(3), LDS(3))]
        print(sonorant.compare(fits))
        ```
    """

    name: ClassVar[str] = "factor-analyzer"

    state_dim: int

    def __check_init__(self) -> None:
        check_linear_settings(self.state_dim, "diagonal")

    def program(self, data: ProgramData) -> None:
        size = self.state_dim

        # x_t ~ N(0, I), whatever came before it.
        opening = regression_features(jnp.zeros((size, 1)), jnp.eye(size))
        steps = regression_features(jnp.zeros((size, size + 1)), jnp.eye(size))
        factors = LinearDynamics(opening, steps[None])

        # y_t ~ N(emission x_t + emission_bias, diag(emission_variances)).
        readout = sample_readout({}, data.encoding, size, "diagonal")
        process = LinearProcess(factors, readout, static=True)
        numpyro.sample("observations", Sequences(process, data), obs=data.values)

    def guess(self, rng: np.random.Generator, batch: Batch) -> Assignment:
        states = np.zeros(batch.starts.shape, np.int32)
        return Assignment(states, belief=guess_latent(rng, batch, self.state_dim))  # type: ignore[arg-type]
