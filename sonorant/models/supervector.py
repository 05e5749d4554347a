"""The Bayesian supervector HMM (Ou & Luo, 2007), in which all means move together.

    w_g ~ N(0, I),   for each group g: a speaker, a subject, a device
    z_1 ~ initial;   z_t ~ transition[z_{t-1}];   c_t ~ weights[z_t]
    y_t ~ N(means[z_t, c_t] + loadings[z_t, c_t] w_g, diag(variances[z_t, c_t]))

Stacked, a group's means are its supervector, which is Gaussian with covariance VV' for the stacked
loadings V. Only that product is identified.
"""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from sonorant.data.batch import Batch
from sonorant.data.encoding import Encoding
from sonorant.distributions.diagonal_regression import Terms
from sonorant.distributions.process import Assignment, Memory
from sonorant.distributions.supervector import SupervectorProcess
from sonorant.distributions.supervector_mixture import SupervectorMixture, principal_belief
from sonorant.inference.model import AbstractBlock, Draws, Features
from sonorant.inference.part import check_count, check_positive
from sonorant.models.chain import MAX_STATES, AbstractChainModel
from sonorant.models.parts.blocks import Names, RegressionBlock, Space
from sonorant.models.parts.emissions import GaussianMixture
from sonorant.models.parts.transitions import AbstractTransitions, as_transitions


def _seen(batch: Batch) -> np.ndarray:
    return ~np.isnan(np.asarray(batch.values)) & np.asarray(batch.valid)[..., None]


class SupervectorHMM(AbstractChainModel):
    """`num_states` states mix `num_components` Gaussians, whose means vary in `rank` directions.

    Groups are those of `sonorant.load(..., groups=...)`; otherwise each sequence is its own. The
    prior expects a mean to vary among groups by `group_spread` times the data's variance.
    `transitions` is as for `GaussianHMM`.
    """

    name: ClassVar[str] = "supervector-hmm"
    grouped: ClassVar[bool] = True
    identified: ClassVar[bool] = False
    num_states: int
    rank: int = 2
    num_components: int = 1
    transitions: AbstractTransitions = eqx.field(default="dirichlet", converter=as_transitions)
    group_spread: float = 0.2

    def __check_init__(self) -> None:
        check_count("num_states", self.num_states, most=MAX_STATES)
        check_count("rank", self.rank, most=500)
        check_count("num_components", self.num_components, most=4096)
        check_positive("group_spread", self.group_spread)

    def blocks(self, encoding: Encoding) -> dict[str, AbstractBlock]:
        shape, plain = {"state": self.num_states}, GaussianMixture(self.num_components)
        emission = RegressionBlock.of(
            Names("means", "variances", "loadings"),
            shape | {"component": self.num_components},
            Space.observed(encoding),
            jnp.minimum(encoding.noise, plain.component.spread),
            Space.latent(self.rank),
            diagonal=True,
            weight_strength=self.rank / self.group_spread,
        )
        return self.chain_blocks() | plain.blocks(shape, encoding) | {"emission": emission}

    def process(self, features: Features) -> SupervectorProcess:
        mixture = SupervectorMixture(features["weights"], Terms.of_separate(features["emission"]))
        return SupervectorProcess(self.chain(features), mixture)

    def identified_quantities(self, draws: Draws) -> Draws:
        kept = {name: values for name, values in draws.items() if name != "loadings"}
        return kept | {"group_variances": (draws["loadings"] ** 2).sum(-1)}

    def initialize(self, rng: np.random.Generator, batch: Batch) -> Assignment:
        """Clusters as the states, and the principal components of their offsets as the vectors."""
        states = self.guess_states(rng, batch)
        centered = batch._replace(values=self.landmarks(rng, batch, None))
        components = GaussianMixture(self.num_components).components(rng, centered, states)
        seen = _seen(batch)
        occupancy, sums = np.zeros((2, len(states), self.num_states, seen.shape[-1]))
        places = np.arange(len(states))[:, None], states
        np.add.at(occupancy, places, seen)
        np.add.at(sums, places, np.where(seen, batch.values, 0))
        belief = principal_belief(rng, occupancy, sums, self.rank)
        return Assignment(states, components, memory=belief)  # type: ignore[arg-type]

    def landmarks(self, rng: np.random.Generator, batch: Batch, memory: Memory) -> np.ndarray:
        """The frames less their group's mean, or else clusters would be groups and not states."""
        seen = _seen(batch)
        sums = np.where(seen, batch.values, 0).sum(1, keepdims=True)
        return np.asarray(batch.values) - sums / np.maximum(seen.sum(1, keepdims=True), 1)
