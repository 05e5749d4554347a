"""The sticky hierarchical Dirichlet process in its weak limit (Fox et al., 2008)."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import digamma
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.distributions.prior import AbstractPosterior, AbstractPrior
from sonorant.distributions.sticks import Dirichlet

_WEIGHT_ITERATIONS = 40
# Draws scale as the reciprocal of a concentration, and must stay finite in float32.
_LEAST_CONCENTRATION = 1e-30


class HDPPosterior(AbstractPosterior):
    """Dirichlet rows, given a point estimate of the shared weights."""

    shared: Float[Array, " states-1"]
    rows: Dirichlet

    def expected_features(self) -> Array:
        return self.rows.expected_features()

    def mean(self) -> Array:
        return jnp.vstack([self.shared, self.rows.mean()])

    def sample(self, key: PRNGKeyArray) -> Array:
        return jnp.vstack([self.shared, self.rows.sample(key)])


class HDPRows(AbstractPrior):
    """β ~ Dir(top_concentration / L); row j ~ Dir(concentration · β + stickiness · δ_j).

    A point holds the logits of β, then those of each row.
    """

    num_states: int = eqx.field(static=True)
    top_concentration: float
    concentration: float
    stickiness: float

    @property
    def point_shape(self) -> tuple[int, ...]:
        return self.num_states + 1, self.num_states - 1

    @property
    def _top(self) -> Dirichlet:
        return Dirichlet(jnp.full(self.num_states, self.top_concentration / self.num_states))

    def _base(self, shared: Array) -> Float[Array, "1 states"]:
        weights = jnp.exp(self._top.features(shared))[None]
        return self.concentration * weights + _LEAST_CONCENTRATION

    def _rows(self, shared: Array) -> Dirichlet:
        return Dirichlet(self._base(shared) + self.stickiness * jnp.eye(self.num_states))

    def features(self, point: Array) -> Array:
        return self._rows(point[0]).features(point[1:])

    def log_prob(self, point: Array) -> Array:
        return self._top.log_prob(point[0]) + self._rows(point[0]).log_prob(point[1:])

    def sample(self, key: PRNGKeyArray) -> Array:
        top_key, row_key = jax.random.split(key)
        shared = self._top.sample(top_key)
        return HDPPosterior(shared, self._rows(shared)).sample(row_key)

    def update(self, statistics: Array) -> HDPPosterior:
        """Maximise over β with the rows integrated out, by EM on the expected table counts."""

        def step(_: int, shared: Array) -> Array:
            full = self._rows(shared).concentration
            tables = self._base(shared) * (digamma(full + statistics) - digamma(full))
            return self._top.update(tables.sum(0)).mean()

        shared = jax.lax.fori_loop(0, _WEIGHT_ITERATIONS, step, self._top.mean())
        return HDPPosterior(shared, self._rows(shared).update(statistics))

    def log_evidence(self, statistics: Array) -> Array:
        """At the best β, and with its log prior: a penalised evidence."""
        shared = self.update(statistics).shared
        return self._rows(shared).log_evidence(statistics).sum() + self._top.log_prob(shared)

    def resample(self, key: PRNGKeyArray, statistics: Array, point: Array) -> Array:
        table_key, top_key, row_key = jax.random.split(key, 3)
        full = self._rows(point[0]).concentration
        tables = _count_tables(table_key, statistics, self._base(point[0]), full)
        shared = self._top.update(tables.sum(0)).sample(top_key)
        return HDPPosterior(shared, self._rows(shared).update(statistics)).sample(row_key)


def _count_tables(key: PRNGKeyArray, customers: Array, base: Array, full: Array) -> Array:
    """Draw Σ_{i < customers} Bernoulli(base / (i + full)): the tables that β, not stickiness, set.

    The chances fall with i, so each step leaps to the next success at the current chance, and
    keeps it with the ratio of the true chance to that one.
    """

    def step(state: tuple) -> tuple[Array, Array, Array]:
        count, seated, tables = state
        leap, keep = 1 - jax.random.uniform(jax.random.fold_in(key, count), (2, *full.shape))
        reached = seated + jnp.floor(jnp.log(leap) / jnp.log1p(-base / (seated + full)))
        opened = (reached < customers - 0.5) & (keep <= (seated + full) / (reached + full))
        return count + 1, jnp.minimum(reached + 1, customers), tables + opened

    start = jnp.int32(0), jnp.zeros_like(full), jnp.zeros_like(full)
    return jax.lax.while_loop(lambda state: (state[1] < customers - 0.5).any(), step, start)[2]
