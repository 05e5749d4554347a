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
    """An HMM whose means all move together from one speaker to the next (Ou & Luo, 2007).

    A little data from a new speaker, subject or device therefore shifts every mean, even those of
    states that it has not visited. It is the `HMM` with diagonal mixtures and
    `GroupVector(rank, group_spread)`. Besides the chain's, its parameters are `weights`
    (states, components), `means` and `variances` (states, components, features), and `loadings`
    (states, components, features, rank).

    Attributes:
        num_states: The number of states.
        rank: The size of each group's vector. At most one less than the number of groups can be
            learnt.
        num_components: The Gaussians in each state.
        transitions: As for `HMM`.
        group_spread: The variance that a mean is expected to have among groups, as a share of the
            data's.
        durations: Explicit durations for the visits: a `Durations`, or its `max_duration` in
            frames.

    Example:
        ```py
        import sonorant
        from sonorant.models import SupervectorHMM

        data = sonorant.load("recordings/", groups="folder")
        fit = sonorant.fit(SupervectorHMM(num_states=8, rank=3), data)
        ```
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
