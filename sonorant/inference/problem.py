"""A model bound to its data, and the statistics on which every driver runs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sonorant.data.batch import Batch, padded
from sonorant.data.encoding import Encoding
from sonorant.distributions.gradient_sites import GRADIENT_BLOCK
from sonorant.distributions.prior import AbstractPrior, Fixed
from sonorant.distributions.process import Assignment, Memory, StatePosterior
from sonorant.inference.drivers.gradients import LogLikelihood, gradient_sites
from sonorant.inference.model import AbstractModel, Features, Statistics, describe
from sonorant.runtime.devices import Sharding, to_host
from sonorant.runtime.notices import listing
from sonorant.runtime.parallel import heavy_step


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
    """`frozen` and `start` give features by block; the first stay, and the second only begin.

    `center` is a belief about the gradient sites, in whose units a sampler then moves them.
    """

    model: AbstractModel
    encoding: Encoding
    batch: Batch
    frozen: Features
    start: Features
    sharding: Sharding = eqx.field(static=True, default=Sharding())
    center: Array | None = None

    @property
    def num_frames(self) -> int:
        return int(to_host(self.batch.lengths).sum())

    @property
    def num_values(self) -> int:
        return self.num_frames * self.batch.values.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.batch.values.dtype

    @property
    def num_rows(self) -> int:
        """The rows that hold frames. Any others follow them."""
        return int(np.count_nonzero(to_host(self.batch.lengths)))

    def trimmed(self, by_row: Any) -> Any:
        """Arrays in NumPy and without empty rows, so that the devices cannot sway a guess."""
        rows = self.num_rows
        return jax.tree.map(lambda array: array[:rows], to_host(by_row))

    def extended[T](self, by_row: T) -> T:
        """The inverse of `trimmed`. Empty rows repeat the last, whose values are at least valid."""
        rows = np.minimum(np.arange(len(self.batch.lengths)), self.num_rows - 1)
        whole = rows[-1] == len(rows) - 1
        return by_row if whole else jax.tree.map(lambda array: np.asarray(array)[rows], by_row)

    @property
    def pinned(self) -> bool:
        """Whether the user has given the states an identity."""
        return bool(self.frozen) or self.batch.labels is not None or not self.model.exchangeable

    def priors(self) -> dict[str, AbstractPrior]:
        priors = {name: block.prior for name, block in self.model.blocks(self.encoding).items()}
        priors |= {name: Fixed(value) for name, value in self.frozen.items()}
        if self.center is not None and (sites := gradient_sites(priors)):
            priors[GRADIENT_BLOCK] = sites.centered_on(self.center)
        return priors

    def centered_on(self, statistics: Statistics) -> "Problem":
        return replace(self, center=statistics.get(GRADIENT_BLOCK))

    def log_likelihood_of_sites(self, features: Features) -> LogLikelihood:
        """As a function of the gradient sites' features, with the others as given."""

        def log_likelihood(own: Array) -> Array:
            with self.sharding.announced():
                return self.model.process(features | {GRADIENT_BLOCK: own}).bound(self.batch, None)[
                    0
                ]

        return log_likelihood

    @property
    def outline(self) -> "Problem":
        """The problem without its frames, so that what needs none compiles once for all data."""
        return self.with_batch(None)  # type: ignore[arg-type]

    def with_batch(self, batch: Batch) -> "Problem":
        return replace(self, batch=batch)

    def placing(self, batch: Batch) -> "Problem":
        """The problem with a batch of NumPy arrays, which goes to its devices."""
        rows, frames = batch.starts.shape
        return self.with_batch(
            self.sharding.place(padded(batch, (self.sharding.rows_for(rows), frames)))
        )

    def of_rows(self, rows: Any) -> "Problem":
        """A few rows, which are not worth sharing among devices."""
        batch = jax.tree.map(lambda array: array[rows], self.batch)
        return replace(self, batch=batch, sharding=Sharding())

    def sample(self, rng: np.random.Generator, frames: int | None) -> "Problem":
        """Random rows that hold about `frames`."""
        count = (
            -(-frames // self.batch.starts.shape[1]) if frames and self.model.divisible else None
        )
        rows = np.sort(rng.permutation(self.num_rows)[:count])
        part = self.with_batch(to_host(self.batch)).of_rows(rows)
        return part.with_batch(jax.device_put(part.batch))

    @eqx.filter_jit
    def memory_for(self, statistics: Statistics) -> Memory:
        """What a sweep needs in order to begin from statistics that other data gave."""
        return self.model.process(self.posterior_mean(statistics)).decode(self.batch).memory

    def program(self) -> None:
        """The model's NumPyro program, on the packed batch."""
        import numpyro

        features = {name: prior.site(name) for name, prior in self.priors().items()}
        process = self.model.process(features).sample_sites(self.batch)
        with self.sharding.announced():
            numpyro.factor("observations", process.bound(self.batch, None)[0])

    def expected_statistics(
        self, features: Features, memory: Memory
    ) -> tuple[Array, Statistics, Memory]:
        """The log normaliser, its gradient in the features, and what the next sweep needs."""

        def of_rows(features: Features, rows: tuple[Batch, Memory]) -> tuple[tuple, Memory]:
            (value, memory), statistics = jax.value_and_grad(
                lambda features: self.model.process(features).bound(*rows), has_aux=True
            )(features)
            return (value, statistics), memory

        (value, statistics), memory = self.sharding.summed(of_rows)(features, (self.batch, memory))
        return value, statistics, memory

    def assigned_statistics(self, features: Features, assignment: Assignment) -> Statistics:
        return jax.grad(lambda f: self.model.process(f).score(self.batch, assignment))(features)

    def posterior_mean(self, statistics: Statistics) -> Features:
        return {
            name: prior.features(prior.update(statistics[name]).mean())
            for name, prior in self.priors().items()
        }

    def prior_mean(self) -> Features:
        return self.posterior_mean({n: prior.no_statistics() for n, prior in self.priors().items()})


@eqx.filter_jit
def statistics_of(problem: Problem, assignment: Assignment) -> Statistics:
    """The statistics of a guess. The features only matter where they fill in gaps."""
    return problem.assigned_statistics(problem.prior_mean(), assignment)


expected_statistics = heavy_step(Problem.expected_statistics)


@eqx.filter_jit
def decode(
    model: AbstractModel, features: Features, batch: Batch, memory: Memory = None
) -> StatePosterior:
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
