"""A continuous state under given regime weights: what the LDS and the switching LDS share."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.distributions.emissions import Scores, States
from sonorant.distributions.process import mask_of
from sonorant.distributions.quadratic import with_ones
from sonorant.distributions.readout import Latent
from sonorant.distributions.regression import regression_moments
from sonorant.kernels.kalman import tridiagonal
from sonorant.kernels.kalman.switching import Quadratic, Regimes
from sonorant.kernels.kalman.tridiagonal import Tridiagonal
from sonorant.kernels.numerics import LOG_2PI, cholesky, einsum, matmul
from sonorant.kernels.ragged import FrameMask, following, preceding
from sonorant.kernels.small import apply, identity, rows_first, rows_last, transpose

# The state's path under "latent". A Gaussian belief adds "covariances" and "cross", whose
# frame t is Cov(x_t, x_{t-1}).
type Belief = dict[str, Array]
type Weights = Float[Array, "#rows #frames regimes"]
# A frame's regime from a key, the last regime, the last vector, and whether it follows those.
type Chooser = Callable[[PRNGKeyArray, Array, Array, Array], Array]


def informative(batch: Batch) -> FrameMask:
    """The frames up to each sequence's last observation. The state after it integrates to one."""
    mask = mask_of(batch)
    if batch.gaps is None:
        return mask
    sequence = jnp.cumsum(~mask.linked, 1)
    observed = mask.valid & ~jnp.isnan(batch.values).all(-1)
    next_observed = jax.lax.cummin(
        jnp.where(observed, sequence, sequence.size + 1), 1, reverse=True
    )
    return FrameMask(next_observed == sequence, mask.linked & (next_observed == sequence))


def _outer(left: Array, right: Array) -> Array:
    return left[..., :, None] * right[..., None, :]


def _only(flags: Bool[Array, "rows frames"], values: Array) -> Array:
    return jnp.where(flags.reshape(flags.shape + (1,) * (values.ndim - 2)), values, 0)


def expected_evidence(evidence: Quadratic, belief: Belief) -> Scores:
    means = belief["latent"]
    square = _outer(means, means) + belief.get("covariances", 0)
    linear = evidence.constant + (evidence.linear * means[:, :, None]).sum(-1)
    return linear + einsum("...kij,...ij->...k", evidence.square, square)


class Pieces(NamedTuple):
    """A regression's features, cut by the parts of z = (1, x_{t-1}, x_t)."""

    constant: Array
    earlier: Array
    later: Array
    earlier_square: Array
    later_square: Array
    cross: Array


class LinearDynamics(eqx.Module):
    """x_1 ~ `opening`; x_t ~ `steps`[k] given x_{t-1}."""

    opening: Float[Array, "state+1 state+1"]
    steps: Float[Array, "regimes 2*state+1 2*state+1"]

    @property
    def size(self) -> int:
        return len(self.opening) - 1

    def _pieces(self, dtype: jnp.dtype) -> tuple[Pieces, Array]:
        steps, opening = ((t + t.mT).astype(dtype) / 2 for t in (self.steps, self.opening))
        a, b = slice(1, self.size + 1), slice(self.size + 1, None)
        linear = 2 * steps[:, 0, a], 2 * steps[:, 0, b]
        return Pieces(
            steps[:, 0, 0], *linear, steps[:, a, a], steps[:, b, b], 2 * steps[:, b, a]
        ), opening

    def scores(self, mask: FrameMask, belief: Belief, evidence: Quadratic | None) -> Scores:
        """The expected log density of each frame's state and observation, under each regime."""
        means = belief["latent"]
        square = _outer(means, means) + belief.get("covariances", 0)
        cross = _outer(means, preceding(means, 1)) + belief.get("cross", 0)
        pieces, opening = self._pieces(means.dtype)
        earlier = einsum("rti,ki->rtk", means, pieces.earlier)
        earlier += einsum("rtij,kij->rtk", square, pieces.earlier_square)
        later = pieces.constant[None, None] + einsum("rti,ki->rtk", means, pieces.later)
        later += einsum("rtij,kij->rtk", square, pieces.later_square)
        later += einsum("rtij,kij->rtk", cross, pieces.cross)
        first = opening[0, 0] + 2 * matmul(means, opening[0, 1:])
        first += einsum("rtij,ij->rt", square, opening[1:, 1:])
        scores = jnp.where(mask.linked[..., None], later + preceding(earlier, 1), first[..., None])
        if evidence is not None:
            scores += expected_evidence(evidence, belief)
        return _only(mask.valid, scores)

    def _chain(
        self, mask: FrameMask, weights: Weights, evidence: Quadratic
    ) -> tuple[Tridiagonal, Array]:
        """The potentials averaged over regimes, and their constant. Padding is standard normal."""
        pieces, opening = self._pieces(evidence.linear.dtype)
        weights = weights.astype(opening.dtype)
        mixed = Pieces(
            *(_only(mask.linked, einsum("rtk,k...->rt...", weights, part)) for part in pieces)
        )

        def average(part: Array) -> Array:
            if part.shape[2] == 1:
                return _only(mask.valid, part[:, :, 0])
            if part.shape[:2] == (1, 1):
                return _only(mask.valid, einsum("rtk,k...->rt...", weights, part[0, 0]))
            shares = weights.reshape(weights.shape + (1,) * (part.ndim - 3))
            return _only(mask.valid, (shares * part).sum(2))

        constant, linear, square = map(average, evidence)
        first, unit = opening[None, None], jnp.eye(self.size, dtype=opening.dtype)[None, None]
        constant += (
            mixed.constant
            + _only(mask.first, first[..., 0, 0])
            - ~mask.valid * self.size * LOG_2PI / 2
        )
        linear += (
            mixed.later + following(mixed.earlier, 1) + _only(mask.first, 2 * first[..., 0, 1:])
        )
        square += (
            mixed.later_square
            + following(mixed.earlier_square, 1)
            + _only(mask.first, first[..., 1:, 1:])
        )
        blocks = _only(~mask.valid, unit) - 2 * square, -following(mixed.cross, 1), linear
        return Tridiagonal(*map(rows_last, blocks)), constant.sum(1)

    def infer(
        self, mask: FrameMask, weights: Weights, evidence: Quadratic
    ) -> tuple[Float[Array, " rows"], Belief]:
        """The log integral over the state, and the state's Gaussian posterior."""
        chain, constant = self._chain(mask, weights, evidence)
        value, moments = tridiagonal.log_normalizer(chain)
        parts = moments.means, moments.covariances, preceding(moments.cross)
        return value + constant, dict(
            zip(("latent", "covariances", "cross"), map(rows_first, parts), strict=True)
        )

    def draw(
        self, key: PRNGKeyArray, batch: Batch, states: States, evidence: Quadratic
    ) -> tuple[Latent, Array]:
        """The state's path given the regimes, and log p(frames | regimes)."""
        mask, (known_key, rest_key) = informative(batch), jax.random.split(key)
        chain, constant = self._chain(mask, jax.nn.one_hot(states, len(self.steps)), evidence)
        moments = tridiagonal.solve(
            chain, jax.random.normal(known_key, chain.linear.shape, constant.dtype)
        )
        latent = rows_first(moments.draw)  # type: ignore[arg-type]
        if batch.gaps is not None:
            latent = self.run_on(rest_key, batch, states, latent, mask.valid)[1]
        return latent, (tridiagonal.log_integral(chain, moments) + constant).sum()

    def draw_between(
        self,
        key: PRNGKeyArray,
        mask: FrameMask,
        weights: Weights,
        evidence: Quadratic,
        latent: Latent,
        held: Bool[Array, "rows frames"],
    ) -> Latent:
        """The state's path, given that it is `latent` in the frames that are `held`."""
        (diagonal, coupling, linear), _ = self._chain(mask, weights, evidence)
        known, fixed = rows_last(_only(held, latent)), held.T[:, None, None]
        linear -= preceding(apply(coupling, known)) + apply(transpose(coupling), following(known))
        diagonal = jnp.where(fixed, identity(self.size), diagonal)
        chain = Tridiagonal(diagonal, jnp.where(fixed | following(fixed), 0, coupling), linear)
        drawn = tridiagonal.solve(chain, jax.random.normal(key, linear.shape, linear.dtype)).draw
        return jnp.where(held[..., None], latent, rows_first(drawn))  # type: ignore[arg-type]

    def run_on(
        self,
        key: PRNGKeyArray,
        batch: Batch,
        states: States,
        latent: Latent,
        keep: Array,
        choose: Chooser | None = None,
    ) -> tuple[States, Latent]:
        """Simulate the state forwards wherever `keep` is false, and with `choose` the regime."""
        mask = mask_of(batch)
        first, later = (regression_moments(t, self.size) for t in (self.opening, self.steps))
        opening, maps = (
            jnp.concatenate([w, cholesky(c)], -1).astype(latent.dtype) for w, c in (first, later)
        )

        def step(last: tuple[Array, Array], frame: tuple[Array, ...]) -> tuple[tuple, tuple]:
            known, kept, linked, state, noise, key = frame
            if choose:
                state = jnp.where(kept, state, choose(key, *last, linked)).astype(state.dtype)
            fresh = matmul(opening, with_ones(noise))
            drawn = jnp.where(linked, matmul(maps[state], with_ones(last[1], noise)), fresh)
            return ((state, jnp.where(kept, known, drawn)),) * 2

        noise = jax.random.normal(key, latent.shape, latent.dtype)
        keys = jax.random.split(jax.random.fold_in(key, 1), states.shape)
        frames = latent, keep, mask.linked, states, noise, keys
        return jax.vmap(lambda row: jax.lax.scan(step, (row[3][0], row[0][0]), row)[1])(frames)

    def regimes(self, dtype: jnp.dtype) -> Regimes:
        mean, covariance = regression_moments(self.opening, self.size)
        steps = regression_moments(self.steps, self.size)
        parts = mean[:, 0], covariance, *steps
        return Regimes(*(part.astype(dtype) for part in parts))
