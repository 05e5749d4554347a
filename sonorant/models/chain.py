"""What every model with a discrete chain shares."""

from typing import TYPE_CHECKING

import numpy as np

from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding
from sonorant.inference.model import AbstractModel
from sonorant.inference.part import check_count
from sonorant.models.parts.durations import Durations
from sonorant.models.parts.groups import GroupVector
from sonorant.models.parts.transitions import (
    AbstractTransitions,
    ExplicitDurations,
    RecurrentTransitions,
)

MAX_STATES = 4096


class AbstractChainModel(AbstractModel):
    if TYPE_CHECKING:
        # Declared as fields, these would come first in every subclass's constructor.
        @property
        def num_states(self) -> int: ...

        @property
        def transitions(self) -> AbstractTransitions: ...

        @property
        def durations(self) -> Durations | None: ...

        @property
        def groups(self) -> GroupVector | None: ...

    def __check_init__(self) -> None:
        check_count("num_states", self.num_states, most=MAX_STATES)
        if self.durations and isinstance(self.transitions, ExplicitDurations):
            raise ValueError("ExplicitDurations has durations of its own; give only one of them")
        if isinstance(self.transitions, RecurrentTransitions) and (self.durations or self.groups):
            raise ValueError("recurrent transitions cannot be combined with durations or groups")

    def check(self, data: Dataset, encoding: Encoding) -> None:
        durations = self.durations
        if isinstance(self.transitions, ExplicitDurations):
            durations = self.transitions.durations
        if durations:
            lengths = np.bincount(data.group_index, data.lengths) if self.groups else data.lengths
            durations.check(int(lengths.max()), self.num_states)
