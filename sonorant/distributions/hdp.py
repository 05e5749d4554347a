"""The sticky hierarchical Dirichlet process in its weak limit (Fox et al., 2008).

A point holds the logarithms of the settings that are learnt, the logits of the shared weights β,
and then the logits of each row.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro
from jax.scipy.special import digamma, gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.distributions.probabilities import safe_log
from sonorant.distributions.sites import SETTING, AbstractHierarchical, Probabilities
from sonorant.distributions.sticks import Dirichlet
from sonorant.distributions.sticky import (
    STICKINESS,
    GammaPrior,
    RowsGiven,
    better_stickiness,
    metropolis,
)
from sonorant.kernels.numerics import diagonal, weighted

_LEAPS, _STEPS_PER_LEAP, _LONGEST_LEAP = 8, 5, 100
# Draws scale as the reciprocal of a concentration, and must stay finite in float32.
_LEAST_CONCENTRATION = 1e-30
_PRIORS = {
    "top_concentration": GammaPrior(2.0, 0.4),
    "concentration": GammaPrior(2.0, 0.2),
    "stickiness": STICKINESS,
}


class Settings(NamedTuple):
    top_concentration: Array
    concentration: Array
    stickiness: Array


class HDPRows(AbstractHierarchical):
    """The sticky HDP's prior on a transition matrix, for a `Probabilities` site.

    This is its weak limit (Fox et al., 2008). Shared weights β are Dirichlet(top_concentration /
    num_states), and row j is Dirichlet(concentration · β + stickiness · δ_j). A setting that is
    None is learnt, under a gamma prior that is given below by shape and rate.

    Attributes:
        num_states: Where the prior is truncated.
        top_concentration: More expects more states. Its prior is Gamma(2, 0.4).
        concentration: How closely each row follows β. Its prior is Gamma(2, 0.2).
        stickiness: Extra pseudo-counts for staying in a state. Its prior is Gamma(1, 0.02).

    Example:
        ```py
        rows = HDPRows(20, stickiness=50.0)
        transition = numpyro.sample("transition", Probabilities(rows, ("state", "next_state")))
        ```
    """

    nonparametric: ClassVar[bool] = True
    has_mode: ClassVar[bool] = False

    num_states: int = eqx.field(static=True)
    top_concentration: float | None = None
    concentration: float | None = None
    stickiness: float | None = None

    @property
    def _given(self) -> dict[str, float | None]:
        return dict(
            zip(_PRIORS, (self.top_concentration, self.concentration, self.stickiness), strict=True)
        )

    @property
    def _learnt(self) -> list[str]:
        return [name for name, value in self._given.items() if value is None]

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return self.num_states, self.num_states

    @property
    def point_shape(self) -> tuple[int, ...]:
        return (len(self._learnt) + self.num_states**2 - 1,)

    def _settings(self, logs: Array) -> Settings:
        values = self._given | dict(zip(self._learnt, jnp.exp(logs), strict=True))
        return Settings(*(jnp.asarray(value, float) for value in values.values()))

    def _logs(self, settings: Settings) -> Array:
        return jnp.log(jnp.array([settings._asdict()[name] for name in self._learnt], float))

    def _log_prior(self, logs: Array) -> Array:
        terms = (_PRIORS[name].log_prob(log) for name, log in zip(self._learnt, logs, strict=True))
        return sum(terms, jnp.zeros(()))

    def _unpack(self, point: Array) -> tuple[Array, Array, Array]:
        logits = point[len(self._learnt) :].reshape(self.num_states + 1, self.num_states - 1)
        return point[: len(self._learnt)], logits[0], logits[1:]

    def _top(self, settings: Settings) -> Dirichlet:
        return Dirichlet(jnp.full(self.num_states, settings.top_concentration / self.num_states))

    def _base(self, settings: Settings, log_weights: Array) -> Float[Array, "1 states"]:
        return settings.concentration * jnp.exp(log_weights)[None] + _LEAST_CONCENTRATION

    def _full(self, settings: Settings, log_weights: Array) -> Float[Array, "states states"]:
        return self._base(settings, log_weights) + settings.stickiness * jnp.eye(self.num_states)

    def _rows(self, logs: Array, shared: Array) -> Dirichlet:
        settings = self._settings(logs)
        return Dirichlet(self._full(settings, self._top(settings).features(shared)))

    def _rows_given(self, logs: Array, shared: Array, statistics: Array | float) -> RowsGiven:
        rows = self._rows(logs, shared).update(jnp.asarray(statistics))
        return RowsGiven(jnp.concatenate([logs, shared]), rows)

    def sample_settings(self) -> Dirichlet:
        learnt = [_PRIORS[name].sample_site(name) for name in self._learnt]
        settings = self._settings(jnp.log(jnp.array(learnt, float)))
        top = Probabilities(self._top(settings), ("state",))
        weights = numpyro.sample("shared_weights", top, infer=SETTING)
        return Dirichlet(self._full(settings, safe_log(weights)))

    def given_settings(self, point: Array) -> Dirichlet:
        return self._rows(*self._unpack(point)[:2])

    def features(self, point: Array) -> Array:
        logs, shared, rows = self._unpack(point)
        return self._rows(logs, shared).features(rows)

    def log_prob(self, point: Array) -> Array:
        logs, shared, rows = self._unpack(point)
        top = self._top(self._settings(logs)).log_prob(shared)
        return self._log_prior(logs) + top + self._rows(logs, shared).log_prob(rows)

    def sample(self, key: PRNGKeyArray) -> Array:
        top_key, row_key, *keys = jax.random.split(key, 2 + len(self._learnt))
        logs = jnp.array(
            [_PRIORS[n].sample(k) for n, k in zip(self._learnt, keys, strict=True)], float
        )
        shared = self._top(self._settings(logs)).sample(top_key)
        return self._rows_given(logs, shared, 0.0).sample(row_key)

    def _expected_log_weights(self, settings: Settings, tables: Array) -> Array:
        top = settings.top_concentration
        return digamma(top / self.num_states + tables) - digamma(top + tables.sum())

    def _best(self, statistics: Array) -> tuple[Settings, Float[Array, " states"]]:
        """The settings and the expected tables of each state that maximise `_bound`."""
        visits = statistics.sum(1)

        def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
            settings, tables = self._settings(state[0]), state[1]
            top, concentration, stickiness = settings
            log_weights = self._expected_log_weights(settings, tables)
            full, total = self._full(settings, log_weights), concentration + stickiness
            after, total_after = digamma(full + statistics), digamma(total + visits)
            tables = (self._base(settings, log_weights) * (after - digamma(full))).sum(0)
            # Each concentration is its tables over the rate at which tables open (Minka, 2000).
            share = top / self.num_states
            opened = {
                "top_concentration": (
                    share * (digamma(share + tables) - digamma(share)).sum(),
                    digamma(top + tables.sum()) - digamma(top),
                ),
                "concentration": (tables.sum(), (total_after - digamma(total)).sum()),
            }
            better = {
                name: (count + _PRIORS[name].shape) / (rate + _PRIORS[name].rate)
                for name, (count, rate) in opened.items()
            }
            leaving = total_after - diagonal(after)
            better["stickiness"] = better_stickiness(
                stickiness, diagonal(full), total, leaving, visits
            )
            logs = self._logs(Settings(**better))
            return (logs, tables), logs

        def cycle(_index: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
            # The steps creep along a ridge, so leap to where they lead (Varadhan & Roland, 2008).
            (_, tables), path = jax.lax.scan(step, state, length=_STEPS_PER_LEAP)
            first, bend = path[-2] - path[-3], path[-1] - 2 * path[-2] + path[-3]
            reach = jnp.sqrt((first**2).sum() / ((bend**2).sum() + 1e-300)).clip(1, _LONGEST_LEAP)
            leap = path[-3] + 2 * reach * first + reach**2 * bend - path[-1]
            return path[-1] + leap.clip(-1, 1), tables

        start = jnp.zeros(len(self._learnt)), jnp.minimum(statistics, 1).sum(0)
        logs, tables = jax.lax.fori_loop(0, _LEAPS, cycle, start)
        return self._settings(logs), tables

    def _bound(self, statistics: Array) -> tuple[Array, Array]:
        """The expected features, and a bound on the log evidence of which they are the gradient.

        The rows are integrated out, and a Dirichlet q(β) puts exp E[log β] in the place of β
        (Teh, Kurihara & Welling, 2008). With a point estimate of β, the top concentration would
        count every unused state as a used one.
        """
        settings, tables = self._best(statistics)
        log_weights = self._expected_log_weights(settings, tables)
        full = self._full(settings, log_weights)
        total = settings.concentration + settings.stickiness
        totals = total + statistics.sum(1, keepdims=True)
        rows = (gammaln(full + statistics) - gammaln(full)).sum()
        rows -= (gammaln(totals) - gammaln(total)).sum()
        divergence = weighted(tables, log_weights).sum() - self._top(settings).log_evidence(tables)
        features = digamma(full + statistics) - digamma(totals)
        return features, rows - divergence + self._log_prior(self._logs(settings))

    def mean_field(self, statistics: Array) -> tuple[Array, Array]:
        features, evidence = self._bound(statistics)
        return features, weighted(statistics, features).sum() - evidence

    def log_evidence(self, statistics: Array) -> Array:
        return self._bound(statistics)[1]

    def update(self, statistics: Array) -> RowsGiven:
        """The rows' posterior after some counts of moves, at the best settings and mean β."""
        settings, tables = self._best(statistics)
        shared = self._top(settings).update(tables).mean()
        return self._rows_given(self._logs(settings), shared, statistics)

    def resample(self, key: PRNGKeyArray, statistics: Array, point: Array) -> Array:
        # The rows' settings given β; tables; the top concentration given those; β; the rows.
        own_key, table_key, top_key, shared_key, row_key = jax.random.split(key, 5)
        logs, shared, _ = self._unpack(point)
        log_weights = self._top(self._settings(logs)).features(shared)
        of_rows = slice(int(self.top_concentration is None), None)

        def given_counts(logs: Array) -> Array:
            rows = Dirichlet(self._full(self._settings(logs), log_weights))
            return rows.log_evidence(statistics).sum()

        logs = self._moved(own_key, logs, of_rows, given_counts)
        settings = self._settings(logs)
        base, full = self._base(settings, log_weights), self._full(settings, log_weights)
        tables = _count_tables(table_key, statistics, base, full).sum(0)
        logs = self._moved(
            top_key,
            logs,
            slice(of_rows.start),
            lambda own: self._top(self._settings(own)).log_evidence(tables),
        )
        shared = self._top(self._settings(logs)).update(tables).sample(shared_key)
        return self._rows_given(logs, shared, statistics).sample(row_key)

    def _moved(
        self, key: PRNGKeyArray, logs: Array, part: slice, evidence: Callable[[Array], Array]
    ) -> Array:
        """The logarithms of the settings, after Metropolis steps on a `part` of them."""

        def log_density(own: Array) -> Array:
            return evidence(logs.at[part].set(own)) + self._log_prior(logs.at[part].set(own))

        if not logs[part].size:
            return logs
        return logs.at[part].set(metropolis(key, log_density, logs[part]))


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
