"""Gaussian emissions whose mean is a regression on each frame's inputs."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.data.encoding import Encoding
from sonorant.distributions.emissions import AbstractGaussian, Scores, States, Values
from sonorant.distributions.process import Assignment
from sonorant.distributions.readout import AbstractReadout, DiagonalReadout, FullReadout
from sonorant.kernels.numerics import einsum


class Inputs(eqx.Module):
    """The `columns` of a batch's inputs that a part takes, with their moments in training."""

    columns: tuple[int, ...] = eqx.field(static=True)
    mean: Float[Array | np.ndarray, " inputs"]
    deviation: Float[Array | np.ndarray, " inputs"]

    @staticmethod
    def of(encoding: Encoding, columns: tuple[Any, ...]) -> "Inputs | None":
        if not columns:
            return None
        if encoding.input_mean is None or encoding.input_deviation is None:
            raise ValueError("the model takes covariates, so it needs data that has them")
        chosen = np.array(columns)
        return Inputs(columns, encoding.input_mean[chosen], encoding.input_deviation[chosen])

    def centered(self, batch: Batch) -> Float[Array, "rows frames inputs"]:
        own = jnp.asarray(batch.inputs)[..., np.array(self.columns)] - self.mean[None, None]
        return jnp.where(batch.valid[..., None], own, 0)

    def standard(self, batch: Batch) -> Float[Array, "rows frames inputs"]:
        return (self.centered(batch) / self.deviation[None, None]).astype(batch.values.dtype)


class RegressedGaussian(AbstractGaussian):
    """The `features` are those of z = (1, standardised inputs, frame)."""

    features: Array
    inputs: Inputs
    diagonal: bool = eqx.field(static=True)

    @property
    def _readout(self) -> AbstractReadout:
        return (DiagonalReadout if self.diagonal else FullReadout)(self.features)

    def scores(self, batch: Batch) -> Scores:
        constant, linear, square = self._readout.evidence(batch)
        inputs = self.inputs.standard(batch)
        slopes = linear + einsum("...kij,...j->...ki", square, inputs)
        return constant + (slopes * inputs[:, :, None]).sum(-1)

    def complete(self, key: PRNGKeyArray | None, batch: Batch, states: States) -> Values:
        return self._readout.complete(key, batch, states, self.inputs.standard(batch))

    def augment(self, key: PRNGKeyArray, batch: Batch, states: States) -> Assignment:
        filled = self._readout.fill_gaps(key, batch, states, self.inputs.standard(batch))
        return Assignment(states, filled=filled)
