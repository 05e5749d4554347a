"""A program bound to its data, and the statistics on which every driver runs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, Float

from sonorant.data.batch import Batch, padded
from sonorant.distributions.gradient_sites import JOINT_SITES, STATE_SITES, AbstractGradientSites
from sonorant.distributions.prior import AbstractPrior, Fixed
from sonorant.distributions.process import AbstractProcess, Assignment, Memory, StatePosterior
from sonorant.distributions.sites import Points
from sonorant.inference.gradients import LogDensity, belief_from_afar, log_joint_of
from sonorant.inference.model import Features, Statistics
from sonorant.inference.program.program import Program
from sonorant.kernels.numerics import weighted
from sonorant.runtime.compiled import compiled
from sonorant.runtime.devices import Sharding, to_host
from sonorant.runtime.lanes import heavy_step
from sonorant.runtime.notices import listing


class NonFiniteError(FloatingPointError):
    """Raised when a fit reaches a NaN or an infinity.

    Its message names the iteration, and where possible the parameter or frame at fault.

    Args:
        message: What went wrong, and where.
        features: The parameters at that point in the drivers' own form, if they are known.
    """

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

    `centers` holds beliefs about the gradient sites, in whose units a sampler then moves them.
    With no frames, whatever needs none compiles once for all data.
    """

    program: Program
    frames: Batch | None = None
    frozen: Features = eqx.field(default_factory=dict)
    start: Features = eqx.field(default_factory=dict)
    sharding: Sharding = eqx.field(static=True, default=Sharding())
    centers: Statistics = eqx.field(default_factory=dict)

    @property
    def batch(self) -> Batch:
        assert self.frames is not None
        return self.frames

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
    def without_start(self) -> "Problem":
        """Steps that ignore `start` take this, and so share their programs with other fits."""
        return replace(self, start={})

    @property
    def pinned(self) -> bool:
        """Whether the states have an identity of their own."""
        labelled = self.batch.labels is not None
        return bool(self.frozen) or labelled or not self.program.structure.exchangeable

    def priors(self) -> dict[str, AbstractPrior]:
        priors = {name: block.prior for name, block in self.program.blocks().items()}
        for name, statistics in self.centers.items():
            priors[name] = priors[name].centered_on(statistics)  # type: ignore[attr-defined]
        return priors | {name: Fixed(value) for name, value in self.frozen.items()}

    @property
    def gradient_blocks(self) -> list[str]:
        return [name for name in self.program.site_groups if name not in self.frozen]

    def gradient_sites(self, name: str) -> AbstractGradientSites:
        sites = self.priors()[name]
        assert isinstance(sites, AbstractGradientSites)
        return sites

    def centered_on(self, statistics: Statistics) -> "Problem":
        return replace(self, centers={name: statistics[name] for name in self.gradient_blocks})

    def process(self, features: Features) -> AbstractProcess:
        return self.program.process(features, self.batch)

    def joint_likelihood(self, features: Features) -> LogDensity:
        """Of the joint sites' features, with the others as given and the states summed out."""

        def log_likelihood(own: Array) -> Array:
            with self.sharding.announced():
                return self.program.bound(features | {JOINT_SITES: own}, self.batch, None)[0]

        return log_likelihood

    def state_likelihood(
        self, features: Features, shares: Float[Array, "rows frames states"]
    ) -> LogDensity:
        """Of the state sites' features in each cell, given each frame's `shares` by state."""
        cells, central = self.program.structure.cells, self.program.central(features)
        weights = jnp.where(self.batch.valid[..., None], shares, 0)[..., None]

        def log_likelihood(own: Array) -> Array:
            process: Any = self.process(central | {STATE_SITES: own})
            totals = weighted(weights, process.emission.terms(self.batch)).sum((0, 1))
            return totals.reshape(*cells, -1).sum(-1)

        return log_likelihood

    @property
    def without_frames(self) -> "Problem":
        return replace(self, frames=None)

    def with_batch(self, batch: Batch) -> "Problem":
        return replace(self, frames=batch)

    def with_program(self, program: Program) -> "Problem":
        return replace(self, program=program)

    def parts(self, memory: Memory, rng: Any = None) -> list[tuple["Problem", Memory]]:
        """As for a `Stream`, of which this is the case with one part."""
        return [(self, memory)]

    def placing(self, batch: Batch) -> "Problem":
        """The problem with a batch of NumPy arrays, which goes to its devices."""
        rows, frames = batch.starts.shape
        return self.with_batch(
            self.sharding.place(padded(batch, (self.sharding.rows_for(rows), frames)))
        )

    def of_rows(self, rows: Any) -> "Problem":
        """A few rows, which are not worth sharing among devices."""
        batch = jax.tree.map(lambda array: array[rows], self.batch)
        return replace(self, frames=batch, sharding=Sharding())

    def sample(self, rng: np.random.Generator, frames: int | None) -> "Problem":
        """Random rows that hold about `frames`."""
        count = self.num_rows
        if frames and self.program.structure.divisible:
            count = -(-frames * self.num_rows // self.num_frames)
        rows = np.sort(rng.permutation(self.num_rows)[:count])
        part = self.with_batch(to_host(self.batch)).of_rows(rows)
        return part.with_batch(jax.device_put(part.batch))

    @compiled
    def memory_for(self, statistics: Statistics) -> Memory:
        """What a sweep needs in order to begin from statistics that other data gave."""
        return self.process(self.posterior_mean(statistics)).starting_memory(self.batch)

    def unconstrained(self) -> None:
        """The program for NumPyro's samplers, which move each block in its own coordinates."""
        features = {}
        for name, prior in self.priors().items():
            empty = 0 in prior.point_shape
            point = jnp.zeros(prior.point_shape) if empty else numpyro.sample(name, Points(prior))
            features[name] = prior.features(jnp.asarray(point))
        process = self.process(features).sample_sites(self.batch)
        with self.sharding.announced():
            numpyro.factor("observations", process.bound(self.batch, None)[0])

    def _conjugate(self, features: Features) -> Features:
        return {name: own for name, own in features.items() if name not in self.gradient_blocks}

    def expected_statistics(
        self, features: Features, memory: Memory
    ) -> tuple[Array, Statistics, Memory]:
        """The log normaliser, its gradient in the conjugate features, and the next memory."""

        def of_rows(features: Features, rows: tuple[Batch, Memory]) -> tuple[tuple, Memory]:
            (value, memory), statistics = jax.value_and_grad(
                lambda own: self.program.bound(features | own, *rows), has_aux=True
            )(self._conjugate(features))
            return (value, statistics), memory

        (value, statistics), memory = self.sharding.summed(of_rows)(features, (self.batch, memory))
        return value, statistics, memory

    def assigned_statistics(self, features: Features, assignment: Assignment) -> Statistics:
        def score(own: Features) -> Array:
            return self.process(features | own).score(self.batch, assignment)

        return jax.grad(score)(self._conjugate(features))

    def posterior_mean(self, statistics: Statistics) -> Features:
        return {
            name: prior.features(prior.update(statistics[name]).mean())
            for name, prior in self.priors().items()
        }

    def prior_mean(self) -> Features:
        return self.posterior_mean({n: prior.no_statistics() for n, prior in self.priors().items()})


@compiled
def statistics_of(problem: Problem, assignment: Assignment) -> Statistics:
    """The statistics of a guess. The features only matter where they fill in gaps."""
    features = problem.prior_mean()
    statistics = problem.assigned_statistics(features, assignment)
    for name in problem.gradient_blocks:
        sites = problem.gradient_sites(name)
        statistics[name] = sites.no_statistics()
        if name == STATE_SITES:
            shares = jax.nn.one_hot(assignment.states, len(features[name]))
            log_joint = log_joint_of(sites, problem.state_likelihood(features, shares))
            statistics[name] = belief_from_afar(log_joint, statistics[name], variational=False)
    return statistics


posterior_mean = compiled(Problem.posterior_mean)
expected_statistics = heavy_step(Problem.expected_statistics)


@compiled
def decode(
    program: Program, features: Features, batch: Batch, memory: Memory = None
) -> StatePosterior:
    return program.process(program.central(features), batch).decode(batch, memory)


@compiled
def log_predictive(program: Program, features: Features, batch: Batch) -> Array:
    return program.process(program.central(features), batch).log_predictive(batch)


def encode_parameters(program: Program, parameters: Mapping[str, Any] | None) -> Features:
    """Features by block, from parameters by name in the data's units."""
    if not parameters:
        return {}
    blocks = eqx.filter_jit(Program.blocks)(program)
    shapes: dict[str, Any] = {}
    for block in blocks.values():
        shapes |= jax.eval_shape(block.describe, np.zeros(block.prior.feature_shape))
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
                f"{' and '.join(block.dims)} share a prior, and must be given together; to fix "
                "only one, give its value in the model's priors"
            )
    return {name: block.encode(given) for name, block in chosen.items()}
