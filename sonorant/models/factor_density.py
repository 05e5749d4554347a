"""What a fitted factor model says about single frames, in closed form and in the data's units."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from sonorant.inference.fitting import fit
from sonorant.inference.model import AbstractModel
from sonorant.inference.result import Fit
from sonorant.kernels.numerics import LOG_2PI
from sonorant.runtime.notices import SonorantWarning
from sonorant.runtime.threads import in_threads

type Frames = Float[np.ndarray, "frames features"]

type _Use = Callable[[np.ndarray, _Given, _Inferred], None]

_BLOCK_ELEMENTS = 2**17


class Conditional(NamedTuple):
    """Each frame given its observed values, which keep their value and have no variance.

    Attributes:
        log_density: That of the observed values, of shape (frames,).
        responsibilities: The probability of each component, of shape (frames, components).
        means: Under each component, of shape (frames, components, features).
        variances: Likewise.
    """

    log_density: Float[np.ndarray, " frames"]
    responsibilities: Float[np.ndarray, "frames components"]
    means: Float[np.ndarray, "frames components features"]
    variances: Float[np.ndarray, "frames components features"]

    def moments(self) -> tuple[Frames, Frames]:
        """The mean and variance over all components. The mean of two modes may be neither."""
        shares = self.responsibilities[:, None]
        mean = shares @ self.means
        return mean[:, 0], (shares @ (self.variances + (self.means - mean) ** 2))[:, 0]


class Filled(NamedTuple):
    """Frames whose missing values have been estimated.

    Attributes:
        mean: Shape (frames, features).
        sd: The standard deviation of each value, which is zero where it was observed.
    """

    mean: Frames
    sd: Frames


class FactorDensity(NamedTuple):
    """What a fitted factor model says about single frames, in closed form and in the data's units.

    It is a mixture of Gaussians, each with the covariance `loadings @ loadings.T + diag(noise)`.
    `FactorDensity.of` takes one from a fit.

    Attributes:
        weights: The probability of each component, of shape (components,).
        centers: The means, of shape (components, features).
        loadings: Shape (components, features, factors).
        noise: The variances, of shape (components, features).

    Example:
        ```python
        import numpy as np

        from sonorant.models import FactorDensity

        # Two features that rise and fall together.
        density = FactorDensity(
            weights=np.ones(1),
            centers=np.zeros((1, 2)),
            loadings=np.ones((1, 2, 1)),
            noise=np.full((1, 2), 0.01),
        )
        mean, sd = density.fill(np.array([[1.0, np.nan]]))
        assert abs(mean[0, 1] - 1) < sd[0, 1] < 0.2
        ```
    """

    weights: Float[np.ndarray, " components"]
    centers: Float[np.ndarray, "components features"]
    loadings: Float[np.ndarray, "components features factors"]
    noise: Float[np.ndarray, "components features"]

    @classmethod
    def of(cls, result: Fit) -> "FactorDensity":
        """The density at a fit's `parameters`.

        Args:
            result: A fit of `ProbabilisticPCA`, `FactorAnalyzer` or `MixtureOfFactorAnalyzers`.

        Returns:
            The density, with one component unless the model is a mixture.
        """
        if result.model.name not in ("ppca", "factor-analyzer", "factor-mixture"):
            raise ValueError(f"a fit of {result.model.name} is not a density of single frames")
        parts = [result.parameters[f"emission{part}"] for part in ("_bias", "", "_variances")]
        if "weights" in result.parameters:
            return cls(result.parameters["weights"], *parts)
        return cls(np.ones(1), *(part[None] for part in parts))

    @classmethod
    def pool(cls, densities: Sequence["FactorDensity"]) -> "FactorDensity":
        """The average of several densities.

        Args:
            densities: Each must have the same features, and as many factors.

        Returns:
            One mixture of all their components.
        """
        weights, *others = map(np.concatenate, zip(*densities, strict=True))
        return cls(weights / weights.sum(), *others)

    @property
    def covariances(self) -> Float[np.ndarray, "components features features"]:
        """Each component's covariance, of shape (components, features, features)."""
        unit = np.eye(self.noise.shape[1])
        return self.loadings @ self.loadings.mT + self.noise[..., None] * unit

    def principal_axes(self) -> tuple[np.ndarray, np.ndarray]:
        """The directions that each component's loadings span, longest first.

        Returns:
            Orthonormal axes as columns, of shape (components, features, factors), and the variance
            along each, of shape (components, factors).
        """
        axes, lengths, _ = np.linalg.svd(self.loadings, full_matrices=False)
        return axes, lengths**2 + np.einsum("cf,cfk->ck", self.noise, axes**2)

    def log_density(self, frames: Frames) -> Float[np.ndarray, " frames"]:
        """The log density of each frame's observed values.

        Args:
            frames: Shape (frames, features), with NaN where a value is missing.

        Returns:
            Nats, of shape (frames,).
        """
        result = np.empty(len(frames))

        def use(rows: np.ndarray, given: _Given, found: _Inferred) -> None:
            result[rows] = found.log_density

        self._visit(frames, use)
        return result

    def condition(self, frames: Frames) -> Conditional:
        """Each component's probability given a frame, and its estimate of the missing values.

        Args:
            frames: Shape (frames, features), with NaN where a value is missing.

        Returns:
            The `log_density` (frames,), the `responsibilities` (frames, components), and `means`
            and `variances` (frames, components, features).
        """
        shape = len(frames), *self.centers.shape
        whole = Conditional(*(np.zeros(shape[:axes]) for axes in (1, 2, 3, 3)))
        whole.means[:] = np.asarray(frames)[:, None]

        def use(rows: np.ndarray, given: _Given, found: _Inferred) -> None:
            whole.log_density[rows] = found.log_density
            whole.responsibilities[rows] = found.shares.T
            places = np.ix_(rows, np.arange(len(self.weights)), given.missing)
            whole.means[places] = given.estimates(found).transpose(2, 0, 1) + given.missing_origin
            whole.variances[places] = given.variances

        self._visit(frames, use)
        return whole

    def fill(self, frames: Frames) -> Filled:
        """Estimate the missing values of each frame from its others.

        Args:
            frames: Shape (frames, features), with NaN where a value is missing.

        Returns:
            The `mean` and `sd` of every value, each of shape (frames, features). An observed value
            stays as it is, with an `sd` of zero.
        """
        mean, sd = np.array(frames, float), np.zeros(np.shape(frames))

        def use(rows: np.ndarray, given: _Given, found: _Inferred) -> None:
            places, estimates = np.ix_(rows, given.missing), given.estimates(found)
            average = np.einsum("cn,cfn->fn", found.shares, estimates)
            squares = np.einsum("cn,cfn->fn", found.shares, np.square(estimates, out=estimates))
            between = np.maximum(squares - average**2, 0).T
            mean[places] = average.T + given.missing_origin
            sd[places] = np.sqrt(between + found.shares.T @ given.variances)

        self._visit(frames, use, only_gaps=True)
        return Filled(mean, sd)

    def force(self, frames: Frames) -> Frames:
        """The gradient of `log_density`, which pulls towards more probable frames.

        Args:
            frames: Shape (frames, features), with NaN where a value is missing.

        Returns:
            Shape (frames, features), with zero where a value is missing.
        """
        frames, result = np.asarray(frames), np.zeros(np.shape(frames))

        def use(rows: np.ndarray, given: _Given, found: _Inferred) -> None:
            expected = self.centers[..., None] + self.loadings @ given.root @ found.white[:, 1:]
            pulls = (expected - frames[rows].T) / self.noise[..., None]
            result[rows] = np.where(given.missing, 0, np.einsum("cn,cfn->nf", found.shares, pulls))

        self._visit(frames, use)
        return result

    def _visit(self, frames: Frames, use: _Use, only_gaps: bool = False) -> None:
        """Call `use` on blocks of frames that lack the same values, with their rows."""
        frames, features = np.asarray(frames, float), self.centers.shape[1]
        if frames.ndim != 2 or frames.shape[1] != features:
            raise ValueError(f"frames must have shape (frames, {features}), not {frames.shape}")
        if np.isinf(frames).any():
            raise ValueError("a value is infinite; write NaN for a missing value")
        size = max(64, _BLOCK_ELEMENTS // self.loadings[:, 0].size)

        def block(given: _Given, rows: np.ndarray) -> None:
            use(rows, given, given.infer(frames[rows]))

        for group in _by_pattern(np.isnan(frames)):
            missing = np.isnan(frames[group[0]])
            if missing.any() or not only_gaps:
                blocks = np.split(group, range(size, len(group), size))
                list(in_threads(partial(block, _Given(self, missing)), blocks))


def _by_pattern(missing: Bool[np.ndarray, "frames features"]) -> list[np.ndarray]:
    """The rows that share each pattern."""
    if (missing == missing[:1]).all():
        return [np.arange(len(missing))] if len(missing) else []
    packed = np.ascontiguousarray(np.packbits(missing, axis=1))
    kinds = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_inverse=True)[1]
    ends = np.bincount(kinds).cumsum()
    return np.split(np.argsort(kinds, kind="stable"), ends[:-1])


class _Inferred(NamedTuple):
    """`white` is a one, and then the factors' posterior means in units of their spread."""

    log_density: Float[np.ndarray, " frames"]
    shares: Float[np.ndarray, "components frames"]
    white: Float[np.ndarray, "components 1+factors frames"]


class _Given:
    """The density given all features but the `missing`, as matrices that serve all components at
    once. Values count from the mixture's mean, so that their squares lose no digits.
    """

    def __init__(self, density: FactorDensity, missing: Bool[np.ndarray, " features"]) -> None:
        origin, self.missing, self.seen = density.weights @ density.centers, missing, ~missing
        self.origin, self.missing_origin = origin[self.seen], origin[missing]
        centers, loadings, noise = density.centers - origin, density.loadings, density.noise
        offsets, precisions = centers[:, self.seen], 1 / noise[:, self.seen]
        gains = loadings[:, self.seen].mT * precisions[:, None]
        information = np.eye(loadings.shape[-1]) + gains @ loadings[:, self.seen]
        self.root = np.linalg.inv(np.linalg.cholesky(information)).mT
        gains = self.root.mT @ gains
        whitener = np.concatenate([-gains @ offsets[..., None], gains], -1)
        one = np.broadcast_to(np.eye(1, whitener.shape[-1]), (len(gains), 1, whitener.shape[-1]))
        self.whitener = np.concatenate([one, whitener], 1)
        constant = np.log(density.weights) + np.log(self.root.diagonal(0, 1, 2)).sum(1)
        constant += (np.log(precisions) - LOG_2PI - precisions * offsets**2).sum(1) / 2
        self.coefficients = np.column_stack([constant, precisions * offsets, -precisions / 2])
        spreads = loadings[:, missing] @ self.root
        self.readout = np.concatenate([centers[:, missing, None], spreads], -1)
        self.variances = (spreads**2).sum(-1) + noise[:, missing]

    def infer(self, frames: Frames) -> _Inferred:
        values = (frames[:, self.seen] - self.origin).T
        basis = np.vstack([np.ones(len(frames)), values, values**2])
        white = self.whitener.reshape(-1, len(values) + 1) @ basis[: len(values) + 1]
        white = white.reshape(len(self.whitener), -1, len(frames))
        joint = self.coefficients @ basis + np.einsum("ckn,ckn->cn", white[:, 1:], white[:, 1:]) / 2
        peak = joint.max(0)
        # The floor keeps clear of subnormal numbers, which are slow.
        shares = np.exp(np.maximum(joint - peak, -300))
        total = shares.sum(0)
        return _Inferred(peak + np.log(total), shares / total, white)

    def estimates(self, found: _Inferred) -> Float[np.ndarray, "components missing frames"]:
        """Each component's mean of the missing values, less `missing_origin`."""
        return self.readout @ found.white


def rough_density(
    model: AbstractModel, frames: Frames, rng: np.random.Generator, iterations: int
) -> FactorDensity:
    """One start, stopped early. Several of these together predict better than one polished fit."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SonorantWarning)
        seed = int(rng.integers(2**31))
        result = fit(
            model, frames, seed=seed, progress=False, max_iterations=iterations, restarts=1
        )
    return FactorDensity.of(result)
