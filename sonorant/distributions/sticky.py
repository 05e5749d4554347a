"""Rows of a transition matrix whose stickiness is learnt, as in Fox et al. (2011)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import digamma, gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.distributions.gamma import log_gamma_draw
from sonorant.distributions.prior import AbstractPosterior
from sonorant.distributions.sites import SETTING, AbstractHierarchical
from sonorant.distributions.sticks import Dirichlet, pseudo_counts
from sonorant.kernels.numerics import diagonal

_ITERATIONS = 40
_METROPOLIS_STEPS = 6


class GammaPrior(NamedTuple):
    """The prior of a positive setting, which is handled as its logarithm."""

    shape: float
    rate: float

    def log_prob(self, log_value: Array) -> Array:
        scaled = log_value + jnp.log(self.rate)
        return self.shape * scaled - jnp.exp(scaled) - gammaln(self.shape)

    def sample(self, key: PRNGKeyArray) -> Array:
        return log_gamma_draw(key, jnp.asarray(self.shape, float)) - jnp.log(self.rate)

    def sample_site(self, name: str) -> Array:
        return jnp.asarray(numpyro.sample(name, dist.Gamma(*self), infer=SETTING))


STICKINESS = GammaPrior(1.0, 0.02)


def better_stickiness(
    stickiness: Array,
    own: Float[Array, " rows"],
    total: Float[Array, " rows"],
    leaving: Array,
    visits: Array,
) -> Array:
    """One step towards the stickiness that best explains the rows.

    `own` and `total` are each row's concentration on the diagonal and in all, with the stickiness.
    `leaving` is the posterior's -E[log p(stay)]. At the optimum the prior expects the same.
    """
    expected = digamma(total) - digamma(own)
    # A row with no visits says nothing, and left in both sums it would only slow the steps.
    idle = jnp.minimum(expected, leaving) / (1 + visits)
    pull = STICKINESS.shape + stickiness * (expected - idle).sum()
    return pull / (STICKINESS.rate + (leaving - idle).sum())


def metropolis(key: PRNGKeyArray, log_density: Callable[[Array], Array], start: Array) -> Array:
    """A few random-walk steps, of sizes that suit both vague and sharp posteriors."""

    def step(state: tuple[Array, Array], key: PRNGKeyArray) -> tuple[tuple[Array, Array], None]:
        (position, value), (move_key, rest_key) = state, jax.random.split(key)
        size, threshold = jax.random.uniform(rest_key, (2,))
        proposal = position + 2 * 0.05**size * jax.random.normal(move_key, position.shape)
        proposed = log_density(proposal)
        accept = jnp.log(threshold) < proposed - value
        return (jnp.where(accept, proposal, position), jnp.where(accept, proposed, value)), None

    keys = jax.random.split(key, _METROPOLIS_STEPS)
    return jax.lax.scan(step, (start, log_density(start)), keys)[0][0]


class RowsGiven(AbstractPosterior):
    """Dirichlet rows, given an estimate of what they share. A point is that, then their logits."""

    shared: Float[Array, " shared"]
    rows: Dirichlet

    def point(self, logits: Array) -> Array:
        return jnp.concatenate([self.shared, logits.ravel()])

    def expected_features(self) -> Array:
        return self.rows.expected_features()

    def mean(self) -> Array:
        return self.point(self.rows.mean())

    def sample(self, key: PRNGKeyArray) -> Array:
        return self.point(self.rows.sample(key))


class StickyRows(AbstractHierarchical):
    """κ ~ `STICKINESS`; row j ~ Dir(`base`[j] + κ δ_j), where a base of zero forbids a move."""

    base: Float[Array, "states states"]

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def point_shape(self) -> tuple[int, ...]:
        return (1 + self.base.size - len(self.base),)

    def _rows(self, log_stickiness: Array, base: Array | None = None) -> Dirichlet:
        base = self.base if base is None else base
        return Dirichlet(base + jnp.exp(log_stickiness) * jnp.eye(len(base)) * (base > 0))

    def sample_settings(self) -> Dirichlet:
        return self._rows(jnp.log(STICKINESS.sample_site("stickiness")))

    def _logits(self, point: Array) -> Array:
        return point[1:].reshape(len(self.base), len(self.base) - 1)

    def _log_joint(self, statistics: Array, log_stickiness: Array) -> Array:
        """With the rows integrated out."""
        evidence = self._rows(log_stickiness).log_evidence(statistics).sum()
        return evidence + STICKINESS.log_prob(log_stickiness)

    def _best(
        self, statistics: Array, base: Array, leaving: Callable[[Array, Array], Array]
    ) -> Array:
        """The log stickiness, for the `leaving` that a row's count of stays and its total give."""
        stays = diagonal(base) > 0
        counts = jnp.where(base > 0, statistics, 0)

        def step(_: int, stickiness: Array) -> Array:
            total = base.sum(1) + stickiness
            own = jnp.where(stays, diagonal(base) + stickiness, total)
            left = jnp.where(stays, leaving(own + diagonal(counts), total + counts.sum(1)), 0)
            return better_stickiness(stickiness, own, total, left, counts.sum(1))

        return jnp.log(jax.lax.fori_loop(0, _ITERATIONS, step, jnp.ones(())))

    def features(self, point: Array) -> Array:
        return self._rows(point[0]).features(self._logits(point))

    def log_prob(self, point: Array) -> Array:
        return STICKINESS.log_prob(point[0]) + self._rows(point[0]).log_prob(self._logits(point))

    def sample(self, key: PRNGKeyArray) -> Array:
        own_key, row_key = jax.random.split(key)
        drawn = STICKINESS.sample(own_key)
        return RowsGiven(drawn[None], self._rows(drawn)).sample(row_key)

    def update(self, statistics: Array) -> RowsGiven:
        best = self._best(statistics, self.base, lambda own, total: digamma(total) - digamma(own))
        return RowsGiven(best[None], self._rows(best).update(statistics))

    def log_evidence(self, statistics: Array) -> Array:
        """At the best stickiness, and with its log prior: a penalised evidence."""
        return self._log_joint(statistics, self.update(statistics).shared[0])

    def mode(self, statistics: Array) -> tuple[Array, Array]:
        pseudo, allowed = pseudo_counts(self.base), self.base > 0
        sizes = allowed.sum(1)
        best = self._best(
            statistics, pseudo + allowed, lambda own, total: jnp.log((total - sizes) / (own - 1))
        )
        rows = self._rows(best, pseudo)
        logits = rows.update(statistics).mean()
        # The density of the probabilities themselves, whose concentrations are one higher.
        density = Dirichlet(rows.concentration + allowed)
        log_prior = rows.log_kernel(logits) - density.log_normalizer().sum()
        return RowsGiven(best[None], rows).point(logits), log_prior + STICKINESS.log_prob(best)

    def resample(self, key: PRNGKeyArray, statistics: Array, point: Array) -> Array:
        own_key, row_key = jax.random.split(key)
        drawn = metropolis(own_key, lambda log: self._log_joint(statistics, log), point[0])
        return RowsGiven(drawn[None], self._rows(drawn).update(statistics)).sample(row_key)
