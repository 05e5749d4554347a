"""Emissions that shift with a vector w for each group. Row g of a batch is group g.

Such an emission is a regression whose first inputs are u = (1, w). Its log density is linear in
E[uu'], the *moments*, so putting those in leaves an ordinary emission for each row.
"""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.distributions.emissions import AbstractStateEmission, Mixture, Scores, States, Values
from sonorant.distributions.process import Assignment
from sonorant.distributions.readout import AbstractReadout, Latent
from sonorant.kernels.kalman.switching import Quadratic
from sonorant.kernels.numerics import cholesky, diagonal, einsum, invert_lower, matmul

# The "ivector" of each group and, unless it is known exactly, its "ivector_covariances".
type Belief = dict[str, Any]
type Moments = Float[Array, "groups inputs inputs"]


def standard_belief(groups: int, rank: int) -> Belief:
    covariances = np.tile(np.eye(rank), (groups, 1, 1))
    return {"ivector": np.zeros((groups, rank)), "ivector_covariances": covariances}


def second_moments(belief: Belief) -> Moments:
    mean = jnp.pad(belief["ivector"], ((0, 0), (1, 0)), constant_values=1)
    moments = mean[:, :, None] * mean[:, None]
    return moments.at[:, 1:, 1:].add(belief.get("ivector_covariances", 0))


def posterior_belief(evidence: Moments) -> tuple[Belief, Float[Array, " groups"]]:
    """The standard normal times exp(u' evidence u), and its divergence from the standard normal."""
    both, rank = evidence + evidence.mT, evidence.shape[-1] - 1
    if not rank:
        return standard_belief(len(evidence), 0), jnp.zeros(len(evidence))
    root = invert_lower(cholesky(jnp.eye(rank)[None] - both[:, 1:, 1:]))
    covariances = matmul(root.mT, root)
    mean = einsum("grs,gs->gr", covariances, both[:, 0, 1:])
    divergence = (diagonal(covariances) + mean**2 - 1) / 2 - jnp.log(diagonal(root))
    return {"ivector": mean, "ivector_covariances": covariances}, divergence.sum(-1)


class AbstractGroupEffect(eqx.Module):
    @property
    @abc.abstractmethod
    def rank(self) -> int: ...

    @abc.abstractmethod
    def given(self, moments: Moments) -> Any:
        """The emission of each row. Its arrays are linear in the moments."""


def _regressions(emission: Any) -> Array:
    gaussians = emission.cells if isinstance(emission, Mixture) else emission
    return gaussians.features  # type: ignore[union-attr]


class GroupRegression(AbstractGroupEffect):
    """`emission` is a Gaussian one or a readout, whose features are those of z = (1, w, ...)."""

    emission: AbstractStateEmission | AbstractReadout
    size: int = eqx.field(static=True)

    @property
    def rank(self) -> int:
        return self.size

    def _by_row(self, features: Array) -> "PerRow":
        return PerRow(features, eqx.tree_at(_regressions, self.emission, jnp.zeros(0)))

    def given(self, moments: Moments) -> "PerRow":
        terms, size = _regressions(self.emission), 1 + self.rank
        constant = einsum("gpq,...pq->g...", moments, terms[..., :size, :size])
        linear = einsum("gp,...pi->g...i", moments[:, 0], (terms + terms.mT)[..., :size, size:]) / 2
        square = jnp.broadcast_to(terms[..., size:, size:], (*linear.shape, linear.shape[-1]))
        first_row = [constant[..., None, None], linear[..., None, :]]
        return self._by_row(jnp.block([first_row, [linear[..., None], square]]))

    def widened(self, groups: int) -> "PerRow":
        """The emission if each frame had a vector of its own, which is then integrated out."""
        terms = _regressions(self.emission)
        vector, rest = np.arange(1, 1 + self.rank), np.r_[0, 1 + self.rank : terms.shape[-1]]
        unit = jnp.eye(self.rank).reshape((1,) * (terms.ndim - 2) + (self.rank,) * 2)
        root = invert_lower(cholesky(unit - 2 * terms[..., vector[:, None], vector]))
        pull = matmul(root, 2 * terms[..., vector[:, None], rest])
        features = terms[..., rest[:, None], rest] + matmul(pull.mT, pull) / 2
        features = features.at[..., 0, 0].add(jnp.log(diagonal(root)).sum(-1))
        return self._by_row(jnp.broadcast_to(features, (groups, *features.shape)))


class PerRow(AbstractStateEmission, AbstractReadout):
    """A Gaussian emission or a readout, with `features` of its own in each row."""

    features: Float[Array, "rows ..."]
    shared: Any

    def _each(self, call: Callable, key: PRNGKeyArray | None, *by_row: Any) -> Any:
        """`call(emission, key, *arguments)`, for each row as a batch of one."""

        def of_row(features: Array, key: PRNGKeyArray | None, arguments: tuple) -> Any:
            emission = eqx.tree_at(_regressions, self.shared, features)
            result = call(emission, key, *jax.tree.map(lambda own: own[None], arguments))
            return jax.tree.map(lambda own: own[0], result)

        keys = None if key is None else jax.random.split(key, len(self.features))
        return jax.vmap(of_row)(self.features, keys, by_row)

    def scores(self, batch: Batch) -> Scores:
        return self._each(lambda own, _, batch: own.scores(batch), None, batch)

    def evidence(self, batch: Batch) -> Quadratic:
        return self._each(lambda own, _, batch: own.evidence(batch), None, batch)

    def assigned_scores(self, batch: Batch, assignment: Assignment) -> Array:
        return self._each(lambda own, _, *rest: own.assigned_scores(*rest), None, batch, assignment)

    def complete(
        self, key: PRNGKeyArray | None, batch: Batch, states: States, *latent: Latent
    ) -> Values:
        return self._each(type(self.shared).complete, key, batch, states, *latent)

    def simulate(self, key: PRNGKeyArray, batch: Batch, states: States) -> Values:
        return self._each(type(self.shared).simulate, key, batch, states)

    def augment(self, key: PRNGKeyArray, batch: Batch, states: States) -> Assignment:
        return self._each(type(self.shared).augment, key, batch, states)

    def fill_gaps(
        self, key: PRNGKeyArray, batch: Batch, states: States, latent: Latent
    ) -> Batch | None:
        return self._each(type(self.shared).fill_gaps, key, batch, states, latent)
