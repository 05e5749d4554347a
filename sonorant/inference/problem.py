"""A model bound to its data, and the statistics on which every driver runs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, Float

from sonorant.data.batch import Batch
from sonorant.data.encoding import Encoding
from sonorant.data.notices import listing
from sonorant.distributions.prior import AbstractPrior, Fixed
from sonorant.distributions.process import Assignment, Decoding, Memory
from sonorant.inference.model import AbstractModel, Features, Statistics, describe


class NonFiniteError(FloatingPointError):
    """A fit reached a NaN or an infinity. `features` are the parameters at which it did."""

    def __init__(self, message: str, features: Features | None = None) -> None:
        super().__init__(message)
        self.features = features


class PrecisionError(FloatingPointError):
    """float32 is too coarse for this fit."""


class Outcome(NamedTuple):
    """What a driver found, in the model's standard units.

    `features` has leading axes (chains, draws), which are (1, 1) for a single estimate.
    `statistics` define the variational posterior, if there is one. `trace` is the objective along
    each chain, and `per_draw` holds further (chains, draws, ...) records.
    """

    features: dict[str, np.ndarray]
    statistics: dict[str, np.ndarray] | None
    objective: float
    converged: bool
    trace: Float[np.ndarray, "chains steps"]
    per_draw: dict[str, np.ndarray]
    diagnostics: dict[str, Any]


class Problem(eqx.Module):
    """`frozen` and `start` give features by block; the first stay, and the second only begin."""

    model: AbstractModel
    encoding: Encoding
    batch: Batch
    frozen: Features
    start: Features

    @property
    def num_frames(self) -> int:
        return int(np.asarray(self.batch.lengths).sum())

    @property
    def pinned(self) -> bool:
        """Whether the user has given the states an identity."""
        return bool(self.frozen) or self.batch.labels is not None

    def priors(self) -> dict[str, AbstractPrior]:
        priors = {name: block.prior for name, block in self.model.blocks(self.encoding).items()}
        return priors | {name: Fixed(value) for name, value in self.frozen.items()}

    def with_batch(self, batch: Batch) -> "Problem":
        return Problem(self.model, self.encoding, batch, self.frozen, self.start)

    def program(self) -> None:
        """The model's NumPyro program, on the packed batch."""
        features = {name: prior.site(name) for name, prior in self.priors().items()}
        process = self.model.process(features).sample_sites(self.batch)
        numpyro.factor("observations", process.bound(self.batch, None)[0])

    def expected_statistics(
        self, features: Features, memory: Memory
    ) -> tuple[Array, Statistics, Memory]:
        """The log normaliser, its gradient in the features, and what the next sweep needs."""
        (value, memory), statistics = jax.value_and_grad(
            lambda features: self.model.process(features).bound(self.batch, memory), has_aux=True
        )(features)
        return value, statistics, memory

    def assigned_statistics(self, features: Features, assignment: Assignment) -> Statistics:
        return jax.grad(lambda f: self.model.process(f).score(self.batch, assignment))(features)

    def posterior_mean(self, statistics: Statistics) -> Features:
        return {
            name: prior.features(prior.update(statistics[name]).mean())
            for name, prior in self.priors().items()
        }

    def prior_mean(self) -> Features:
        priors = self.priors()
        shapes = {
            name: prior.features(jnp.zeros(prior.point_shape)) for name, prior in priors.items()
        }
        return self.posterior_mean(jax.tree.map(jnp.zeros_like, shapes))


@eqx.filter_jit
def statistics_of(problem: Problem, assignment: Assignment) -> Statistics:
    """The statistics of a guess. The features only matter where they fill in gaps."""
    return problem.assigned_statistics(problem.prior_mean(), assignment)


@eqx.filter_jit
def decode(
    model: AbstractModel, features: Features, batch: Batch, memory: Memory = None
) -> Decoding:
    return model.process(features).decode(batch, memory)


@eqx.filter_jit
def log_predictive(model: AbstractModel, features: Features, batch: Batch) -> Array:
    return model.process(features).log_predictive(batch)


def encode_parameters(
    model: AbstractModel, encoding: Encoding, parameters: Mapping[str, Any] | None
) -> Features:
    """Features by block, from parameters by name in the data's units."""
    if not parameters:
        return {}
    blocks = model.blocks(encoding)
    shapes = jax.eval_shape(
        lambda: describe(
            blocks, {n: b.prior.features(jnp.zeros(b.prior.point_shape)) for n, b in blocks.items()}
        )
    )
    given = {name: np.asarray(values, float) for name, values in parameters.items()}
    for name, values in given.items():
        if name not in shapes:
            raise ValueError(
                f"the model has no parameter {name!r}; it has {listing(list(shapes), 20)}"
            )
        if values.shape != shapes[name].shape:
            raise ValueError(f"{name} must have shape {shapes[name].shape}, not {values.shape}")
        if not np.isfinite(values).all():
            raise ValueError(f"{name} holds a value that is not finite")
    chosen = {name: block for name, block in blocks.items() if given.keys() & block.dims}
    for block in chosen.values():
        if block.dims.keys() - given.keys():
            raise ValueError(
                f"{' and '.join(block.dims)} share a prior, and must be given together"
            )
    return {name: block.encode(given) for name, block in chosen.items()}
