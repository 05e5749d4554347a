"""Emissions that each give some of the columns, independently given the state."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from sonorant.data.batch import Batch, Gaps, find_gaps
from sonorant.distributions.emissions import AbstractStateEmission, Scores, States, Values


def observed_batch(values: Any, lengths: Any, starts: Any = None) -> Batch:
    """The rows as a batch, with zeros on padding. NaN is missing."""
    rows, frames, features = values.shape
    starts = np.zeros((rows, frames), bool) if starts is None else starts
    if isinstance(values, jax.core.Tracer) or isinstance(lengths, jax.core.Tracer):
        # Where the gaps are is unknown until the program runs, so every frame gets a slot.
        values = jnp.where(Batch(values, lengths, starts).valid[..., None], values, 0)
        missing = jnp.isnan(values)
        partial = missing & ~missing.all(-1, keepdims=True)
        slots = frames if features > 1 else 0
        gaps = Gaps(
            np.broadcast_to(np.arange(slots), (rows, slots)),
            jnp.where(partial, jnp.arange(features)[None, None], -1)[:, :slots],
        )
        return Batch(values, lengths, starts, gaps)
    values, lengths = np.asarray(values), np.asarray(lengths)
    values = np.where(Batch(values, lengths, starts).valid[..., None], values, 0)
    return Batch(jnp.asarray(values), lengths, starts, find_gaps(values))


def of_columns(batch: Batch, columns: tuple[int, ...]) -> Batch:
    if columns == tuple(range(batch.values.shape[-1])):
        return batch
    values = jnp.asarray(batch.values)[..., np.array(columns)]
    gaps = batch.gaps and observed_batch(values, batch.lengths).gaps
    return batch._replace(values=values, gaps=gaps)


def with_columns(values: Values | np.ndarray, columns: tuple[int, ...], own: Values) -> Values:
    return jnp.asarray(values).at[..., np.array(columns)].set(own.astype(values.dtype))


class ByColumns(AbstractStateEmission):
    """Columns that no part gives are left as they are."""

    parts: tuple[AbstractStateEmission, ...]
    columns: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    def _each(self, batch: Batch) -> list[tuple[AbstractStateEmission, Batch]]:
        pairs = zip(self.parts, self.columns, strict=True)
        return [(part, of_columns(batch, columns)) for part, columns in pairs]

    def _joined(self, batch: Batch, pieces: list[Values]) -> Values:
        return with_columns(batch.values, sum(self.columns, ()), jnp.concatenate(pieces, -1))

    def scores(self, batch: Batch) -> Scores:
        first, *others = (part.scores(own) for part, own in self._each(batch))
        return sum(others, first)

    def terms(self, batch: Batch) -> Array:
        if len(self.parts) > 1:
            return super().terms(batch)
        return self.parts[0].terms(of_columns(batch, self.columns[0]))

    def complete(self, key: PRNGKeyArray, batch: Batch, states: States) -> Values:
        pairs = zip(jax.random.split(key, len(self.parts)), self._each(batch), strict=True)
        return self._joined(batch, [part.complete(k, own, states) for k, (part, own) in pairs])

    def expected(self, batch: Batch, marginals: Scores, transition: Array | None) -> Values:
        pieces = []
        for part, own in self._each(batch):
            means = part.expected(own, marginals, transition)
            pieces.append(jnp.asarray(own.values) if means is None else means)
        return self._joined(batch, pieces)
