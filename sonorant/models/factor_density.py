"""What a fitted factor model says about single frames, in closed form and in the data's units."""

import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.data.notices import SonorantWarning
from sonorant.inference.fitting import fit
from sonorant.inference.model import AbstractModel
from sonorant.inference.result import Fit
from sonorant.kernels.numerics import LOG_2PI

type Frames = Float[np.ndarray, "frames features"]

_BLOCK_ELEMENTS = 2**19


class Conditional(NamedTuple):
    """Each frame given its observed values, which keep their value and have no variance."""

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
    mean: Frames
    sd: Frames


class FactorDensity(NamedTuple):
    """Σ_c weights[c] N(centers[c], loadings[c] loadings[c]' + diag(noise[c])). NaN is missing."""

    weights: Float[np.ndarray, " components"]
    centers: Float[np.ndarray, "components features"]
    loadings: Float[np.ndarray, "components features factors"]
    noise: Float[np.ndarray, "components features"]

    @classmethod
    def of(cls, result: Fit) -> "FactorDensity":
        """The density at the `parameters` of a fit of PCA, a factor analyser or their mixture."""
        if result.model.name not in ("ppca", "factor-analyzer", "factor-mixture"):
            raise ValueError(f"a fit of {result.model.name} is not a density of single frames")
        parts = [result.parameters[f"emission{part}"] for part in ("_bias", "", "_variances")]
        if "weights" in result.parameters:
            return cls(result.parameters["weights"], *parts)
        return cls(np.ones(1), *(part[None] for part in parts))

    @classmethod
    def pool(cls, densities: Sequence["FactorDensity"]) -> "FactorDensity":
        """The average of densities with equally many factors."""
        weights, *others = map(np.concatenate, zip(*densities, strict=True))
        return cls(weights / weights.sum(), *others)

    @property
    def covariances(self) -> Float[np.ndarray, "components features features"]:
        return self.loadings @ self.loadings.mT + self.noise[..., None] * np.eye(
            self.noise.shape[1]
        )

    def principal_axes(self) -> tuple[np.ndarray, np.ndarray]:
        """For each component, the orthonormal axes that its loadings span, as columns, and the
        variance along each; the largest comes first.
        """
        axes, lengths, _ = np.linalg.svd(self.loadings, full_matrices=False)
        return axes, lengths**2 + np.einsum("cf,cfk->ck", self.noise, axes**2)

    def log_density(self, frames: Frames) -> Float[np.ndarray, " frames"]:
        """Of each frame's observed values."""
        result = np.empty(len(frames))
        for rows, _, joint, _, _ in self._infer(frames):
            result[rows] = _normalize(joint)[0]
        return result

    def condition(self, frames: Frames) -> Conditional:
        """Each component's probability, and its estimate of the missing values."""
        shape = len(frames), *self.centers.shape
        whole = Conditional(*(np.empty(shape[:axes]) for axes in (1, 2, 3, 3)))
        for rows, part in self._conditionals(frames):
            for target, values in zip(whole, part, strict=True):
                target[rows] = values
        return whole

    def fill(self, frames: Frames) -> Filled:
        """The frames with missing values estimated, and the standard deviation of each."""
        mean, variance = np.empty((2, *np.shape(frames)))
        for rows, part in self._conditionals(frames):
            mean[rows], variance[rows] = part.moments()
        missing = np.isnan(frames)
        return Filled(np.where(missing, mean, frames), np.where(missing, np.sqrt(variance), 0))

    def force(self, frames: Frames) -> Frames:
        """The gradient of `log_density`: the pull towards more probable frames."""
        frames, result = np.asarray(frames), np.zeros(np.shape(frames))
        for rows, seen, joint, factors, _ in self._infer(frames):
            expected = self.centers[:, None] + factors @ self.loadings.mT
            pulls = np.where(seen, (expected - frames[rows]) / self.noise[:, None], 0)
            result[rows] = np.einsum("nc,cnf->nf", _normalize(joint)[1], pulls)
        return result

    def _conditionals(self, frames: Frames) -> Iterator[tuple[np.ndarray, Conditional]]:
        frames = np.asarray(frames)
        for rows, seen, joint, factors, covariance in self._infer(frames):
            means = (self.centers[:, None] + factors @ self.loadings.mT).swapaxes(0, 1)
            means[..., seen] = frames[rows][:, None, seen]
            variances = ((self.loadings @ covariance * self.loadings).sum(-1) + self.noise) * ~seen
            spread = np.broadcast_to(variances, means.shape)
            yield rows, Conditional(*_normalize(joint), means, spread)

    def _infer(self, frames: Frames) -> Iterator[tuple[np.ndarray, ...]]:
        """For blocks of frames that lack the same values: their rows, the features that they have,
        log p(frame, component), and the factors' means and covariances by component.
        """
        frames, features = np.asarray(frames, float), self.centers.shape[1]
        if frames.ndim != 2 or frames.shape[1] != features:
            raise ValueError(f"frames must have shape (frames, {features}), not {frames.shape}")
        if np.isinf(frames).any():
            raise ValueError("a value is infinite; write NaN for a missing value")
        packed = np.ascontiguousarray(np.packbits(np.isnan(frames), axis=1))
        kinds = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_inverse=True)[1]
        order, size = np.argsort(kinds, kind="stable"), 1 + _BLOCK_ELEMENTS // self.centers.size
        for group in np.split(order, np.cumsum(np.bincount(kinds)))[:-1]:
            example = frames[group[0]]
            seen = ~np.isnan(example)
            loadings, noise = self.loadings[:, seen], self.noise[:, seen]
            gains = loadings / noise[..., None]
            covariance = np.linalg.inv(np.eye(loadings.shape[-1]) + loadings.mT @ gains)
            volume = np.linalg.slogdet(covariance)[1] - (np.log(noise) + LOG_2PI).sum(1)
            for rows in np.split(group, range(size, len(group), size)):
                offsets = frames[rows][:, seen] - self.centers[:, None, seen]
                pulls = offsets @ gains
                factors = pulls @ covariance
                distance = (offsets**2 @ (1 / noise[..., None]))[..., 0]
                distance -= np.einsum("cnk,cnk->cn", pulls, factors)
                joint = np.log(self.weights) + (volume - distance.T) / 2
                yield rows, seen, joint, factors, covariance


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


def _normalize(joint: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log of each row's total, and the shares of it."""
    peak = joint.max(1, keepdims=True)
    shares = np.exp(joint - peak)
    total = shares.sum(1, keepdims=True)
    return (peak + np.log(total))[:, 0], shares / total
