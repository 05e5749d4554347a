"""Emissions that regress each frame on the ones before it."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.distributions.emissions import (
    AbstractStateEmission,
    Scores,
    States,
    Values,
    fill_gaps,
    has_partial_frames,
    pick,
    regression_scores,
)
from sonorant.distributions.process import Assignment
from sonorant.distributions.quadratic import conditional_shift, with_ones
from sonorant.distributions.regression import regression_moments
from sonorant.kernels.numerics import LOG_2PI, cholesky, matmul
from sonorant.kernels.ragged import frame_mask, preceding


def lagged(batch: Batch, lags: int) -> tuple[Array, Bool[Array, "rows frames"]]:
    """Each frame's regressors, and whether it has any: the frame before it was observed.

    A missing value is replaced by the last one seen in its channel, and the history of a stretch
    that has just begun repeats its first frame.
    """
    values = jnp.asarray(batch.values)
    follows = frame_mask(values.shape[:2], batch.lengths, batch.starts).linked
    if batch.gaps is not None:
        seen = ~jnp.isnan(values)
        latest = jnp.where(
            seen | ~follows[..., None], jnp.arange(values.shape[1])[None, :, None], 0
        )
        values = jnp.take_along_axis(jnp.where(seen, values, 0), jax.lax.cummax(latest, 1), 1)
        follows &= preceding(seen.any(-1), 1)
    history = []
    for _ in range(lags):
        values = jnp.where(follows[..., None], preceding(values, 1), values)
        history.append(values)
    return jnp.concatenate(history, -1), follows


class Autoregression(AbstractStateEmission):
    """A frame with no history says nothing about the state, and is standard normal."""

    features: Float[Array, "states size size"]
    lags: int = eqx.field(static=True)

    def scores(self, batch: Batch, filled: Batch | None = None) -> Scores:
        outputs = filled or batch
        history, follows = lagged(batch, self.lags)
        vectors = with_ones(history, jnp.asarray(outputs.values))
        opening = -jnp.nansum(batch.values**2 + LOG_2PI, -1, keepdims=True) / 2
        return jnp.where(
            follows[..., None], regression_scores(self.features, vectors, outputs), opening
        )

    def augment(self, key: PRNGKeyArray, batch: Batch, states: States) -> Assignment:
        inputs = with_ones(lagged(batch, self.lags)[0])
        return Assignment(states, filled=fill_gaps(key, self.features, inputs, batch, states))

    def assigned_scores(self, batch: Batch, assignment: Assignment) -> Array:
        """The regressors stay those of the observed data, whatever was filled in."""
        return pick(self.scores(batch, assignment.filled), assignment.states)

    def complete(self, key: PRNGKeyArray, batch: Batch, states: States) -> Values:
        """Run forwards through each gap, so a draw depends on later frames only by its states."""
        values = jnp.asarray(batch.values)
        size = values.shape[-1]
        weights, covariance = regression_moments(self.features, size)
        maps = jnp.concatenate([weights, cholesky(covariance)], -1).astype(values.dtype)

        def step(history: Array, frame: tuple[Array, ...]) -> tuple[Array, Array]:
            value, state, linked, noise = frame
            missing = jnp.isnan(value)
            draw = matmul(maps[state], with_ones(history.ravel(), noise))
            if has_partial_frames(batch):
                columns = jnp.where(missing, jnp.arange(size), -1)
                precision = -2 * self.features[state, -size:, -size:]
                draw += conditional_shift(precision, jnp.where(missing, 0, value - draw), columns)
            value = jnp.where(missing, jnp.where(linked, draw, noise), value)
            return jnp.where(linked, jnp.vstack([value, history[:-1]]), value[None]), value

        linked = frame_mask(values.shape[:2], batch.lengths, batch.starts).linked
        frames = values, states, linked, jax.random.normal(key, values.shape, values.dtype)
        start = jnp.zeros((self.lags, size), values.dtype)
        return jax.vmap(lambda row: jax.lax.scan(step, start, row)[1])(frames)
