"""The Bayesian supervector HMM (Ou & Luo, 2007), in which all means move together.

    w_g ~ N(0, I),   for each group g: a speaker, a subject, a device
    z_1 ~ initial;   z_t ~ transition[z_{t-1}];   c_t ~ weights[z_t]
    y_t ~ N(means[z_t, c_t] + loadings[z_t, c_t] w_g, diag(variances[z_t, c_t]))

Stacked, a group's means are its supervector, which is Gaussian with covariance VV' for the stacked
loadings V. Only that product is identified.
"""

from typing import ClassVar

import equinox as eqx

from sonorant.inference.part import check_positive
from sonorant.models.hmm import AbstractHMM
from sonorant.models.parts.durations import Durations, as_durations
from sonorant.models.parts.emissions import AbstractEmission, GaussianMixture
from sonorant.models.parts.groups import GroupVector
from sonorant.models.parts.transitions import AbstractTransitions, as_transitions


class SupervectorHMM(AbstractHMM):
    """`num_states` states mix `num_components` Gaussians, whose means vary in `rank` directions.

    It is the `HMM` with diagonal mixtures and `GroupVector(rank, group_spread)`.
    """

    name: ClassVar[str] = "supervector-hmm"

    num_states: int
    rank: int = 2
    num_components: int = 1
    transitions: AbstractTransitions = eqx.field(default="dirichlet", converter=as_transitions)
    group_spread: float = 0.2
    durations: Durations | None = eqx.field(default=None, converter=as_durations)

    emission_inputs: ClassVar[tuple] = ()
    transition_inputs: ClassVar[tuple] = ()

    def __check_init__(self) -> None:
        check_positive("group_spread", self.group_spread)

    @property
    def emission(self) -> AbstractEmission:
        return GaussianMixture(self.num_components)

    @property
    def groups(self) -> GroupVector:
        return GroupVector(self.rank, self.group_spread)
