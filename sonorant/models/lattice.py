"""Roweis's (1999) constrained HMM, whose states are the cells of a lattice.

    z_1 ~ uniform;   z_t ~ uniform over the neighbours of z_{t-1};   y_t ~ emission(θ[z_t])

Only the emissions are learnt, so a fit lays the data out as a map.
"""

from dataclasses import replace
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Bool, Float, Int

from sonorant.data.batch import Batch
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding, standardize
from sonorant.distributions import HiddenChain, Probabilities, Sequences
from sonorant.distributions import emissions as densities
from sonorant.distributions.blocks import RegressionBlock, Regressor, Space
from sonorant.distributions.markov import MarkovChain
from sonorant.distributions.prior import AbstractPrior, Fixed
from sonorant.distributions.probabilities import safe_log
from sonorant.distributions.process import Assignment
from sonorant.distributions.regressed import Inputs
from sonorant.distributions.sequences import ProgramData
from sonorant.distributions.sites import Regressions
from sonorant.inference.model import AbstractModel, Draws
from sonorant.inference.part import check_count
from sonorant.kernels.numerics import matmul
from sonorant.models.chain import MAX_STATES
from sonorant.models.lattice_guesses import place_frames, place_symbols
from sonorant.models.parts.emissions import AbstractEmission, Categorical
from sonorant.models.parts.named_emissions import as_emission
from sonorant.models.parts.transitions import AbstractTransitions


class Lattice(AbstractTransitions):
    """A cube of cells, in which a walker steps to any of its neighbours with equal chances.

    The cells are numbered in row-major order, and there may be up to 4,096.

    Attributes:
        side: The number of cells along each edge.
        dimensions: The number of axes.
        neighbours: Whether neighbours share "faces", or may also touch at edges and "corners".
        stay: Whether a walker may remain in its cell.
        wrap: Whether opposite walls are joined.

    Example:
        ```python
        from sonorant.models import Lattice

        grid = Lattice(3, neighbours="faces", stay=False)
        assert grid.adjacent[4].nonzero()[0].tolist() == [1, 3, 5, 7]
        ```
    """

    side: int
    dimensions: int = 2
    neighbours: str = "corners"
    stay: bool = True
    wrap: bool = False

    def __check_init__(self) -> None:
        check_count("side", self.side, least=2)
        check_count("dimensions", self.dimensions, most=12)
        check_count("the number of cells", self.side**self.dimensions, most=MAX_STATES)
        if self.neighbours not in ("faces", "corners"):
            raise ValueError(f"neighbours must be 'faces' or 'corners', not {self.neighbours!r}")

    @property
    def coordinates(self) -> Int[np.ndarray, "cells dimensions"]:
        """The place of each cell, of shape (cells, dimensions)."""
        return np.indices((self.side,) * self.dimensions).reshape(self.dimensions, -1).T

    @property
    def adjacent(self) -> Bool[np.ndarray, "cells cells"]:
        """Whether a walker can step from one cell to another, of shape (cells, cells)."""
        furthest = total = np.zeros((), np.int16)
        for axis in self.coordinates.T.astype(np.int16):
            steps = abs(axis[:, None] - axis)
            steps = np.minimum(steps, self.side - steps) if self.wrap else steps
            furthest, total = np.maximum(furthest, steps), total + steps
        distance = total if self.neighbours == "faces" else furthest
        return (distance == 1) | ((distance == 0) & self.stay)

    def priors(self, num_states: int, stays: bool) -> tuple[AbstractPrior, AbstractPrior]:
        moves = self.adjacent
        if len(moves) != num_states:
            raise ValueError(f"the lattice has {len(moves)} cells, not {num_states}")
        uniform = np.full(num_states, 1 / num_states)
        return Fixed(safe_log(uniform)), Fixed(safe_log(moves / moves.sum(1, keepdims=True)))


class SharedGaussian(AbstractEmission):
    """y ~ N(center + offsets[:, state], covariance): one regression on the state's indicator."""

    num_features: int | None = None

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        return replace(self, num_features=data.num_features), standardize(data)

    def sample(
        self,
        shape: dict[str, int],
        data: ProgramData,
        *regressors: Regressor,
        inputs: Inputs | None = None,
    ) -> densities.AbstractStateEmission:
        ((axis, count),) = shape.items()
        prior = RegressionBlock.of(
            ("center", "covariance"),
            {},
            Space.observed(data.encoding),
            jnp.minimum(data.encoding.noise, 0.2),
            Regressor("offsets", Space.latent(count, axis), 0.5),
        )
        terms = jnp.asarray(numpyro.sample("emission", Regressions(prior)))
        size = data.encoding.num_features
        states = np.arange(len(terms) - 1 - size)
        # For each state, the map from (1, y) to (1, its indicator, y).
        maps = np.zeros((len(states), len(terms), 1 + size))
        maps[:, 0, 0] = maps[states, 1 + states, 0] = 1
        maps[:, -size:, 1:] = np.eye(size)
        lifts = jnp.asarray(maps, terms.dtype)
        return densities.FullGaussian(matmul(matmul(lifts.mT, terms), lifts))


def _as_cell_emission(value: Any) -> AbstractEmission:
    named = {"shared": SharedGaussian(), "categorical": Categorical(concentration=0.05)}
    return named[value] if isinstance(value, str) and value in named else as_emission(value)


class LatticeHMM(AbstractModel):
    """An HMM whose states are the cells of a lattice, so that a fit lays the data out as a map.

    This is Roweis's (1999) constrained HMM. The transitions are fixed, and only the emissions are
    learnt, by default with "em". A map is identified only up to turning and mirroring.

    Attributes:
        lattice: The cells, and which of them are neighbours.
        emission: "shared" for Gaussians with one covariance, whose parameters are `center`,
            `offsets` (features, cells) and `covariance`; "categorical" for one column of symbols;
            or any other emission of `HMM`.

    Example:
        ```py
        fit = sonorant.fit(LatticeHMM(Lattice(8)), "recordings/")
        path = fit.model.positions(fit.marginals()[0])  # (frames, 2)
        ```
    """

    name: ClassVar[str] = "lattice-hmm"
    default_method: ClassVar[str] = "em"
    lattice: Lattice
    emission: AbstractEmission = eqx.field(default="shared", converter=_as_cell_emission)

    def __check_init__(self) -> None:
        if not isinstance(self.lattice, Lattice):
            raise ValueError(f"lattice must be a Lattice such as Lattice(5), not {self.lattice!r}")

    @property
    def num_states(self) -> int:
        return self.lattice.side**self.lattice.dimensions

    @property
    def loading(self) -> dict[str, Any]:
        return self.emission.loading

    def program(self, data: ProgramData) -> None:
        # z_1 ~ uniform, and z_t ~ uniform over the neighbours of z_{t-1}. Neither is learnt.
        # The axis is not called "state", which samplers renumber: a cell's number is its place.
        anywhere, neighbours = self.lattice.priors(self.num_states, stays=True)
        initial = numpyro.sample("initial", Probabilities(anywhere, ("cell",)))
        transition = numpyro.sample("transition", Probabilities(neighbours, ("cell", "next_cell")))
        chain = MarkovChain(safe_log(initial), safe_log(transition))

        # y_t ~ emission[z_t].
        emission = self.emission.sample({"cell": self.num_states}, data)
        process = HiddenChain(chain, emission)
        numpyro.sample("observations", Sequences(process, data), obs=data.values)

    def identified_quantities(self, draws: Draws) -> Draws:
        # A map is as good turned or mirrored.
        return {}

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        emission, encoding = self.emission.adapt(data)
        symbols = encoding.symbols if isinstance(emission, Categorical) else None
        if symbols is not None and len(symbols) > 1:
            raise ValueError("a lattice of symbols takes one column; pick it with columns")
        return replace(self, emission=emission), encoding

    def check(self, data: Dataset, encoding: Encoding) -> None:
        self.emission.check(data, encoding)

    def guess(self, rng: np.random.Generator, batch: Batch) -> Assignment:
        valid, cells = np.asarray(batch.valid), self.lattice.coordinates
        states = np.zeros(valid.shape, np.int32)
        if isinstance(self.emission, Categorical):
            symbols, starts = np.asarray(batch.values)[valid, 0], np.asarray(batch.starts)[valid]
            states[valid] = place_symbols(rng, symbols, starts, cells, self.lattice.wrap)
        else:
            states[valid] = place_frames(rng, np.nan_to_num(batch.values)[valid], cells)
        if batch.labels is not None:
            states = np.where(batch.labels >= 0, batch.labels, states)
        return Assignment(states, self.emission.components(rng, batch, states))  # type: ignore[arg-type]

    def positions(self, marginals: Float[np.ndarray, "frames cells"]) -> np.ndarray:
        """Where on the map each frame is expected to lie.

        Args:
            marginals: One sequence's probabilities from `Fit.marginals`, of shape (frames, cells).

        Returns:
            Coordinates in cells, of shape (frames, dimensions). Where walls wrap, they are circular
            means.
        """
        side, cells = self.lattice.side, self.lattice.coordinates
        if not self.lattice.wrap:
            return marginals @ cells
        return np.angle(marginals @ np.exp(2j * np.pi * cells / side)) * side / (2 * np.pi) % side
