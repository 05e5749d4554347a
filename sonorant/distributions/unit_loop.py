"""A loop of units, each a left-to-right chain of positions, and what the positions emit."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.distributions.chain import AbstractChain, sum_where
from sonorant.distributions.emissions import AbstractStateEmission, Scores, States
from sonorant.distributions.process import (
    AbstractProcess,
    Assignment,
    StatePosterior,
    blank,
    mask_of,
)
from sonorant.kernels.kalman.switching import Moves
from sonorant.kernels.loop import (
    Frames,
    Loop,
    loop_evidence_and_sample,
    loop_log_likelihood,
    loop_log_predictive,
    loop_path,
    loop_posterior,
)
from sonorant.kernels.ragged import following, preceding


class LoopChain(AbstractChain):
    """Its states are the units, and a path's `visits` are the positions within them.

    Scores are of *cells*: every unit's first position, then every unit's second, and so on. The
    batch's one input, times `cue_weight`, favours beginning a unit at that frame.
    """

    loop: Loop
    cue_weight: float = eqx.field(default=0.0, static=True)

    @property
    def num_states(self) -> int:
        return len(self.loop.initial)

    @property
    def moves(self) -> Moves:
        raise ValueError("a loop of units has no filter from one frame to the next")

    def _potentials(self, batch: Batch, scores: Scores) -> tuple[Loop, Array, Frames]:
        by_position = scores.reshape(*scores.shape[:2], *self.loop.stay.shape)
        by_unit = self.constrained(batch, jnp.zeros((1, 1, self.num_states), scores.dtype))
        frames = Frames(mask_of(batch), self._cues(batch).astype(scores.dtype))
        return self.loop, by_position + by_unit[:, :, None], frames

    def _cues(self, batch: Batch) -> Float[Array, "rows frames"]:
        if batch.inputs is None:
            return jnp.zeros(batch.starts.shape)
        return self.cue_weight * jnp.asarray(batch.inputs)[..., 0]

    def positions(self, batch: Batch, path: Assignment) -> Int[Array, "rows frames"]:
        """Where a guess gives only units, each run is cut into equal parts."""
        if path.visits is not None:
            return path.visits
        units, time = jnp.asarray(path.states), jnp.arange(batch.starts.shape[1])[None]
        goes_on = mask_of(batch).linked & (units == preceding(units, 1))
        first = jax.lax.cummax(jnp.where(goes_on, 0, time), 1)
        last = jax.lax.cummin(jnp.where(following(goes_on, 1), time.size, time), 1, reverse=True)
        return (2 * (time - first) + 1) * len(self.loop.stay) // (2 * (last - first + 1))

    def cells(self, batch: Batch, path: Assignment) -> States:
        return self.positions(batch, path) * self.num_states + path.states

    def log_prob(self, batch: Batch, scores: Scores) -> Array:
        return self.log_predictive(batch, scores).sum(1)

    def total(self, batch: Batch, scores: Scores) -> Array:
        return loop_log_likelihood(*self._potentials(batch, scores))

    def infer(self, batch: Batch, scores: Scores) -> tuple[Array, Scores]:
        total, marginals, _ = loop_posterior(*self._potentials(batch, scores))
        return total, marginals.sum(2)

    def draw(self, key: PRNGKeyArray, batch: Batch, scores: Scores) -> tuple[Assignment, Array]:
        total, (positions, units) = loop_evidence_and_sample(*self._potentials(batch, scores), key)
        return Assignment(units, visits=positions), total

    def path_score(self, batch: Batch, path: Assignment) -> Array:
        loop, mask, units = self.loop, mask_of(batch), jnp.asarray(path.states)
        positions = self.positions(batch, path)
        earlier = preceding(positions, 1), preceding(units, 1)
        entered = (units != earlier[1]) | (positions < earlier[0])
        stayed = ~entered & (positions == earlier[0])
        return sum_where(
            (mask.first, loop.initial[units]),
            (mask.linked, jnp.where(stayed, loop.stay[earlier], loop.leave[earlier])),
            (mask.linked & entered, loop.bigram[earlier[1], units] + self._cues(batch)),
        )

    def log_predictive(self, batch: Batch, scores: Scores) -> Array:
        return loop_log_predictive(*self._potentials(batch, scores))

    def decode(self, batch: Batch, scores: Scores) -> StatePosterior:
        total, marginals = self.infer(batch, scores)
        units = loop_path(*self._potentials(batch, scores))[1]
        return StatePosterior(jnp.where(batch.valid & (total > -jnp.inf), units, -1), marginals)

    def likeliest_states(self, batch: Batch, marginals: Scores) -> States:
        free = LoopChain(Loop(*map(jnp.zeros_like, self.loop)))
        return free.decode(batch, jnp.tile(jnp.log(marginals), len(self.loop.stay))).states


class UnitLoop(AbstractProcess):
    """(unit, position) ~ chain; y_t ~ emission[cell].

    Frames of speech overlap, so inference counts each one's score only `weight` times, after adding
    its cell's `penalty`. Predictive densities and simulations use neither, nor the cues.
    """

    chain: LoopChain
    emission: AbstractStateEmission
    penalty: Float[Array, " cells"]
    weight: float = eqx.field(static=True)

    @property
    def num_states(self) -> int:
        return self.chain.num_states

    def _weighed(self, batch: Batch, scores: Array, penalty: Array) -> Array:
        if batch.gaps is not None:
            seen = (~jnp.isnan(batch.values)).mean(-1, keepdims=True)
            penalty = penalty * seen
        return self.weight * (scores + penalty.astype(scores.dtype))

    def _scores(self, batch: Batch) -> Scores:
        return self._weighed(batch, self.emission.scores(batch), self.penalty[None, None])

    def log_prob(self, batch: Batch) -> Array:
        return self.chain.log_prob(batch, self._scores(batch))

    def bound(self, batch: Batch, memory: None) -> tuple[Array, None]:
        return self.chain.total(batch, self._scores(batch)), None

    def draw(self, key: PRNGKeyArray, batch: Batch, memory: None) -> tuple[Assignment, Array]:
        return self.chain.draw(key, batch, self._scores(batch))

    def score(self, batch: Batch, assignment: Assignment) -> Array:
        cells = self.chain.cells(batch, assignment)
        scores = self.emission.assigned_scores(batch, Assignment(cells))
        frames = self._weighed(batch, scores[..., None], self.penalty[cells][..., None])
        return jnp.where(batch.valid, frames[..., 0], 0).sum() + self.chain.score(batch, assignment)

    def log_predictive(self, batch: Batch) -> Array:
        return self.chain.log_predictive(batch._replace(inputs=None), self.emission.scores(batch))

    def decode(self, batch: Batch, memory: None = None) -> StatePosterior:
        return self.chain.decode(batch, self._scores(batch))

    def complete(self, key: PRNGKeyArray, batch: Batch) -> Array:
        path_key, value_key = jax.random.split(key)
        cells = self.chain.cells(batch, self.draw(path_key, batch, None)[0])
        return self.emission.complete(value_key, batch, cells)

    def simulate(self, key: PRNGKeyArray, batch: Batch) -> Array:
        return self.complete(key, blank(batch)._replace(inputs=None))
