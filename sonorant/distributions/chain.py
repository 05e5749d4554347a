"""A prior over paths of discrete states, and exact inference given each frame's scores."""

import abc

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.distributions.emissions import Scores, States
from sonorant.distributions.process import Assignment, StatePosterior, with_labels_enforced
from sonorant.kernels.kalman.switching import Moves


class AbstractChain(eqx.Module):
    """A `tilt` is zero. It is added to the states' scores, so its gradient counts their frames."""

    tilt: Float[Array, " states"] | None = eqx.field(default=None, kw_only=True)

    @property
    @abc.abstractmethod
    def num_states(self) -> int: ...

    @property
    @abc.abstractmethod
    def moves(self) -> Moves:
        """The chain as a filter takes it, from one frame to the next."""

    @abc.abstractmethod
    def log_prob(self, batch: Batch, scores: Scores) -> Float[Array, " rows"]:
        """The log of the sum over paths."""

    def total(self, batch: Batch, scores: Scores) -> Float[Array, ""]:
        """`log_prob` over all the rows, in the parameters' precision."""
        return self.log_prob(batch, scores).astype(float).sum()

    @abc.abstractmethod
    def infer(self, batch: Batch, scores: Scores) -> tuple[Float[Array, ""], Scores]:
        """The `total`, and each frame's marginals as constants."""

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, batch: Batch, scores: Scores) -> tuple[Assignment, Array]:
        """A path with zeros on padding, and the `total`."""

    @abc.abstractmethod
    def path_score(self, batch: Batch, path: Assignment) -> Float[Array, ""]:
        """The log prior of a path. A guess may make forbidden moves, which count nothing."""

    @abc.abstractmethod
    def log_predictive(self, batch: Batch, scores: Scores) -> Float[Array, "rows frames"]: ...

    @abc.abstractmethod
    def decode(self, batch: Batch, scores: Scores) -> StatePosterior: ...

    @abc.abstractmethod
    def likeliest_states(self, batch: Batch, marginals: Scores) -> States:
        """Each frame's most probable state, as far as the chain allows them in succession."""

    def score(self, batch: Batch, path: Assignment) -> Float[Array, ""]:
        """`path_score`, with the tilt."""
        tilts = 0 if self.tilt is None else jnp.where(batch.valid, self.tilt[path.states], 0).sum()
        return self.path_score(batch, path) + tilts

    def constrained(self, batch: Batch, scores: Scores) -> Scores:
        """The scores with the tilt added, and with known labels enforced."""
        if self.tilt is not None:
            scores = scores + self.tilt.astype(scores.dtype)[None, None]
        return with_labels_enforced(batch, scores)


def sum_where(*terms: tuple[Array, Array]) -> Float[Array, ""]:
    """The sum of each pair's logarithms, where they are flagged and finite."""
    return jnp.stack(
        [jnp.where(used & (log > -jnp.inf), log, 0).sum() for used, log in terms]
    ).sum()
