"""Emissions that regress each frame on the ones before it."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.distributions.dynamics import Chooser, informative
from sonorant.distributions.emissions import (
    AbstractStateEmission,
    Scores,
    States,
    Values,
    fill_gaps,
    noise_of,
    pick,
    regression_scores,
)
from sonorant.distributions.process import Assignment, mask_of
from sonorant.distributions.quadratic import with_ones
from sonorant.distributions.regression import regression_moments
from sonorant.kernels.numerics import LOG_2PI, cholesky, einsum, invert_lower, matmul
from sonorant.kernels.ragged import preceding


def lagged(batch: Batch, lags: int) -> tuple[Array, Bool[Array, "rows frames"]]:
    """Each frame's regressors, and whether it has any: the frame before it was observed.

    A missing value is replaced by the last one seen in its channel, and the history of a stretch
    that has just begun repeats its first frame.
    """
    values = jnp.asarray(batch.values)
    follows = mask_of(batch).linked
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

    def complete(self, key: PRNGKeyArray | None, batch: Batch, states: States) -> Values:
        """Given the states, gaps are Gaussian. Messages carry what follows each one back into it,
        and it is then drawn forwards.
        """
        values, mask = jnp.asarray(batch.values), mask_of(batch)
        gapped = near_gap = jnp.isnan(values).any(-1)
        for _ in range(self.lags):
            near_gap = gapped | (preceding(near_gap, 1) & mask.linked)
        # Past a sequence's last observation there is nothing to condition on.
        conditioned, plain = near_gap & informative(batch).valid, self._maps(values.dtype)

        def row(frames: tuple[Array, ...]) -> Array:
            values, states, linked, conditioned, noise = frames
            maps = self._conditioned_maps(values, states, linked, conditioned, plain)
            return self._run(values, linked, noise, lambda frame, *_: (maps[frame], 0))

        noise = noise_of(key, values.shape, values.dtype)
        return jax.lax.map(row, (values, states, mask.linked, conditioned, noise))

    def simulate(self, key: PRNGKeyArray, batch: Batch, states: States) -> Values:
        return self.run_on(key, batch, states, jnp.ones(states.shape, bool), None)

    def run_on(
        self, key: PRNGKeyArray, batch: Batch, states: States, keep: Array, choose: Chooser | None
    ) -> Values:
        """Missing values drawn forwards. Unless told to `keep` a state, it may `choose` one."""
        values, plain = jnp.asarray(batch.values), self._maps(batch.values.dtype)
        linked = mask_of(batch).linked

        def row(values: Array, states: Array, keep: Array, linked: Array, *rest: Array) -> Array:
            noise, key = rest

            def map_at(frame: Array, before: Array, history: Array) -> tuple[Array, Array]:
                state = states[frame]
                if choose:
                    own_key, last = jax.random.fold_in(key, frame), history[: self._size]
                    chosen = choose(own_key, before, last, linked[frame])
                    state = jnp.where(keep[frame], state, chosen)
                return plain[jnp.where(linked[frame], state, -1)], state

            return self._run(values, linked, noise, map_at)

        noise = noise_of(key, values.shape, values.dtype)
        keys = jax.random.split(jax.random.fold_in(key, 1), len(values))
        return jax.vmap(row)(values, states, keep, linked, noise, keys)

    def expected(self, batch: Batch, marginals: Scores, transition: Array | None) -> Values | None:
        """With several states, only the frames after the last observation have a closed form."""
        if len(self.features) == 1:
            return self.complete(None, batch, jnp.zeros(batch.starts.shape, jnp.int32))
        if transition is None:
            return None
        values, size = jnp.asarray(batch.values), self._size
        weights = regression_moments(self.features, size)[0]

        def step(carry: tuple[Array, Array], frame: tuple[Array, ...]) -> tuple[tuple, Array]:
            # Row k of `moments` is the mean of (1, history) times the indicator of state k.
            (history, moments), (value, chances, linked, ahead) = carry, frame
            history = self._pushed(history, value, linked)
            arriving = matmul(transition.T, moments)
            means = einsum("kij,kj->ki", weights, arriving)
            moved = jnp.hstack([arriving[:, :1], means, arriving[:, 1:-size]])
            known = chances[:, None] * jnp.append(1, history)[None]
            return (history, jnp.where(ahead, moved, known)), jnp.where(ahead, means.sum(0), value)

        linked = mask_of(batch).linked
        frames = values, marginals, linked, linked & ~informative(batch).valid
        start = jnp.zeros(size * self.lags, values.dtype), jnp.zeros_like(weights[:, 0])
        return jax.vmap(lambda row: jax.lax.scan(step, start, row)[1])(frames)

    @property
    def _size(self) -> int:
        return (self.features.shape[-1] - 1) // (self.lags + 1)

    def _pushed(self, history: Array, value: Array, linked: Array) -> Array:
        """The history after a frame, latest first. A first frame stands for those before it."""
        shifted = jnp.concatenate([value, history[: -self._size]])
        return jnp.where(linked, shifted, jnp.concatenate([value] * self.lags))

    def _maps(self, dtype: jnp.dtype) -> Float[Array, "states+1 features size"]:
        """From (1, history, noise) to a frame: in each state, and lastly at a sequence's start."""
        weights, covariance = regression_moments(self.features, self._size)
        maps = jnp.concatenate([weights, cholesky(covariance)], -1)
        opening = jnp.eye(maps.shape[1], maps.shape[2], weights.shape[-1])
        return jnp.concatenate([maps, opening[None]]).astype(dtype)

    def _run(self, values: Array, linked: Array, noise: Array, map_at: Callable) -> Array:
        """One row, with each missing value drawn by its frame's map.

        `map_at` gives that and the frame's state, from the frame, the last state and the history.
        """

        def step(carry: tuple[Array, Array], frame: Array) -> tuple[tuple[Array, Array], Array]:
            state, history = carry
            earlier = jnp.where(linked[frame], history, 0)
            own, state = map_at(frame, state, earlier)
            draw = matmul(own, jnp.concatenate([jnp.ones(1, noise.dtype), earlier, noise[frame]]))
            value = jnp.where(jnp.isnan(values[frame]), draw, values[frame])
            return (jnp.int32(state), self._pushed(history, value, linked[frame])), value

        start = jnp.int32(0), jnp.zeros(self._size * self.lags, values.dtype)
        return jax.lax.scan(step, start, jnp.arange(len(values)))[1]

    def _conditioned_maps(
        self, values: Array, states: Array, linked: Array, conditioned: Array, plain: Array
    ) -> Float[Array, "frames features size"]:
        """One row's maps given its later frames, whose log density is the `message`: a quadratic
        form in (1, history).
        """
        size, inputs = self._size, 1 + self._size * self.lags
        unit = jnp.eye(inputs + size)
        opening = -unit.at[:inputs].set(0) / 2

        def condition(message: Array, value: Array, state: Array, linked: Array) -> tuple:
            missing = jnp.isnan(value)
            # z = (1, history, frame) in terms of (1, history, the missing values).
            frame = jnp.where(missing[:, None], unit[inputs:], value[:, None] * unit[:1])
            basis = jnp.vstack([unit[:inputs], frame])
            onward = jnp.vstack([unit[:1], self._pushed(unit[1:inputs], frame, linked)])
            own = jnp.where(linked, self.features[state], opening)
            form = matmul(basis.T, matmul(own, basis)) + matmul(onward.T, matmul(message, onward))
            precision = jnp.diag(~missing) - 2 * form[inputs:, inputs:]
            root = invert_lower(cholesky(precision))
            pull = matmul(root, 2 * form[inputs:, :inputs])
            earlier = (form[:inputs, :inputs] + matmul(pull.T, pull) / 2).at[0, 0].set(0)
            return earlier, jnp.hstack([matmul(root.T, pull), root.T]).astype(plain.dtype)

        def skip(message: Array, value: Array, state: Array, linked: Array) -> tuple:
            return jnp.zeros_like(message), plain[jnp.where(linked, state, -1)]

        def step(message: Array, frame: tuple[Array, ...]) -> tuple[Array, Array]:
            return jax.lax.cond(frame[0], condition, skip, message, *frame[1:])

        frames = conditioned, values, states, linked
        return jax.lax.scan(step, jnp.zeros((inputs, inputs)), frames, reverse=True)[1]
