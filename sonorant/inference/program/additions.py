"""What the drivers add to a program's likelihood: a count of states, and a mean over beliefs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.distributions.chain import AbstractChain
from sonorant.distributions.emissions import AbstractStateEmission, Scores, States, Values

# The block of a chain's tilt, whose statistics count each state's frames.
OCCUPANCY = "state_occupancy"


def tilted(process: Any, tilt: Float[Array, " states"]) -> Any:
    def is_chain(node: Any) -> bool:
        return isinstance(node, AbstractChain)

    return jax.tree.map(
        lambda node: replace(node, tilt=tilt) if is_chain(node) else node, process, is_leaf=is_chain
    )


class AveragedEmission(AbstractStateEmission):
    """Expected scores under mean field: their mean over the quadrature `points` of some sites."""

    at: Callable[[Array], AbstractStateEmission]
    points: Float[Array, "points states ..."]

    def scores(self, batch: Batch) -> Scores:
        def add(total: Scores, point: Array) -> tuple[Scores, None]:
            return total + self.at(point).scores(batch), None

        nothing = jnp.zeros((*batch.starts.shape, self.points.shape[1]))
        return jax.lax.scan(add, nothing, self.points)[0] / len(self.points)

    def complete(self, key: PRNGKeyArray, batch: Batch, states: States) -> Values:
        return self.at(self.points.mean(0)).complete(key, batch, states)
