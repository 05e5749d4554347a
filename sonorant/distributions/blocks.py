"""Blocks of parameters that share a prior, with their names and units as users know them."""

import abc
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sonorant.data.encoding import Encoding
from sonorant.distributions.prior import AbstractPrior
from sonorant.distributions.probabilities import check_probabilities, safe_log
from sonorant.distributions.regression import Regression, regression_features, regression_moments
from sonorant.kernels.numerics import matmul, softmax

STATE_AXES = ("state", "next_state")


def state_axes(labels: tuple[str, ...]) -> list[int]:
    """The positions of the axes that number states."""
    return [axis for axis, label in enumerate(labels) if label in STATE_AXES]


class AbstractBlock(eqx.Module):
    """`axes` names the leading axes of the block's features and statistics."""

    prior: eqx.AbstractVar[AbstractPrior]
    axes: eqx.AbstractVar[tuple[str, ...]]

    @property
    @abc.abstractmethod
    def dims(self) -> dict[str, tuple[str, ...]]:
        """The names of the parameters, and of each one's axes."""

    @abc.abstractmethod
    def describe(self, features: Array) -> dict[str, Array]: ...

    @abc.abstractmethod
    def encode(self, parameters: Mapping[str, np.ndarray]) -> Array:
        """The inverse of `describe`. It raises on invalid values."""

    def prefixed(self, prefix: str) -> "AbstractBlock":
        return self

    def reordered[T: (np.ndarray, Array)](self, features: T, order: T) -> T:
        """Features or statistics in which state i is the former state `order[i]`."""
        for axis in state_axes(self.axes):
            features = features.take(order, axis)
        return features


def reorder_states[T: (np.ndarray, Array)](
    blocks: dict[str, AbstractBlock], arrays: dict[str, T], order: T
) -> dict[str, T]:
    return {name: blocks[name].reordered(own, order) for name, own in arrays.items()}


class ProbabilityBlock(AbstractBlock):
    """Its features are log probabilities."""

    prior: AbstractPrior
    axes: tuple[str, ...]
    name: str
    # With explicit durations a row's own state has no effect, and is left out of its description.
    jumps: bool = False

    @property
    def dims(self) -> dict[str, tuple[str, ...]]:
        return {self.name: self.axes}

    def describe(self, features: Array) -> dict[str, Array]:
        if self.jumps and len(features) > 1:
            stays = np.eye(len(features), dtype=bool)
            return {self.name: softmax(jnp.where(stays, -jnp.inf, features))}
        return {self.name: jnp.exp(features)}

    def encode(self, parameters: Mapping[str, np.ndarray]) -> Array:
        check_probabilities(self.name, parameters[self.name])
        return safe_log(parameters[self.name])


class UnnamedBlock(AbstractBlock):
    """Features that are reported in some other way than as parameters, or not at all."""

    prior: AbstractPrior
    axes: tuple[str, ...] = ()

    @property
    def dims(self) -> dict[str, tuple[str, ...]]:
        return {}

    def describe(self, features: Array) -> dict[str, Array]:
        return {}

    def encode(self, parameters: Mapping[str, np.ndarray]) -> Array:
        raise ValueError("the block has no parameters to give")


class Space(NamedTuple):
    """The vectors on one side of a regression: their axis, and the way back to the user's units."""

    axis: str
    center: Float[Array | np.ndarray, " size"]
    scale: Float[Array | np.ndarray, " size"]

    @classmethod
    def observed(cls, encoding: Encoding) -> "Space":
        if encoding.mean is not None:
            raise ValueError(
                "Gaussian parts work in standard units, so their model's adapt must return the "
                "encoding that their own adapt does"
            )
        return cls("feature", encoding.center, encoding.scale)

    @classmethod
    def latent(cls, size: int, axis: str = "latent") -> "Space":
        return cls(axis, np.zeros(size), np.ones(size))


class Regressor(NamedTuple):
    """Inputs of a regression, with the name of their weights and the prior on those.

    Where the noise is as expected, a weight has the variance 1 / `strength` around its `center`.
    """

    name: str
    space: Space
    strength: float | Array
    center: Float[Array | np.ndarray, "outputs inputs"] | None = None


class RegressionBlock(AbstractBlock):
    """outputs ~ N(bias + Σ weights · inputs, noise), once for each index of `axes`.

    `names` are those of the bias and the noise. If `diagonal`, the prior holds a separate
    regression for each output, and the noise is a vector of variances.
    """

    prior: Regression
    axes: tuple[str, ...]
    names: tuple[str, str]
    outputs: Space
    regressors: tuple[Regressor, ...]
    diagonal: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        names: tuple[str, str],
        shape: dict[str, int],
        outputs: Space,
        noise: Float[Array | np.ndarray, " outputs"],
        *regressors: Regressor,
        diagonal: bool = False,
        bias_strength: float = 0.05,
        noise_strength: float = 1.0,
    ) -> "RegressionBlock":
        """A prior, in standard units, that expects this `noise`."""
        size = len(outputs.scale)
        centers: list[Array | np.ndarray] = [np.zeros((size, 1))]
        strengths = [bias_strength * np.ones(1)]
        for regressor in regressors:
            count = len(regressor.space.scale)
            centers.append(
                np.zeros((size, count)) if regressor.center is None else regressor.center
            )
            strengths.append(regressor.strength * np.ones(count))  # type: ignore[arg-type]
        mean, strength = jnp.hstack(centers), jnp.hstack(strengths)
        if diagonal:
            mean, noise, strength = mean[:, None], noise[:, None], strength[None]
        precision = jnp.min(noise, -1)[..., None] * strength
        prior = Regression.of(
            jnp.broadcast_to(mean, (*shape.values(), *mean.shape)), precision, noise, noise_strength
        )
        return cls(prior, tuple(shape), names, outputs, regressors, diagonal)

    @property
    def dims(self) -> dict[str, tuple[str, ...]]:
        (bias, noise), vector = self.names, (*self.axes, self.outputs.axis)
        other = f"other_{self.outputs.axis}"
        dims = {bias: vector, noise: vector if self.diagonal else (*vector, other)}
        for name, space, *_ in self.regressors:
            dims[name] = (*vector, other if space.axis == self.outputs.axis else space.axis)
        return dims

    def prefixed(self, prefix: str) -> "RegressionBlock":
        regressors = tuple(own._replace(name=prefix + own.name) for own in self.regressors)
        return replace(
            self, names=(prefix + self.names[0], prefix + self.names[1]), regressors=regressors
        )

    @property
    def _noise_scale(self) -> Array:
        scale = jnp.asarray(self.outputs.scale)
        return scale**2 if self.diagonal else jnp.outer(scale, scale)

    def describe(self, features: Array) -> dict[str, Array]:
        standard, noise = regression_moments(features, self.prior.num_outputs)
        if self.diagonal:
            standard, noise = standard[..., 0, :], noise[..., 0, 0]
        bias = self.outputs.center + self.outputs.scale * standard[..., 0]
        weights, first = {}, 1
        for name, (_, center, scale), *_ in self.regressors:
            own = standard[..., first : first + len(scale)]
            weights[name] = own * (self.outputs.scale[:, None] / scale[None])
            bias -= matmul(weights[name], jnp.asarray(center))
            first += len(scale)
        return dict(zip(self.names, (bias, noise * self._noise_scale), strict=True)) | weights

    def encode(self, parameters: Mapping[str, np.ndarray]) -> Array:
        bias, noise = (parameters[name] for name in self.names)
        weights = []
        for name, (_, center, scale), *_ in self.regressors:
            bias = bias + parameters[name] @ center
            weights.append(parameters[name] * scale / self.outputs.scale[:, None])
        bias = (bias - self.outputs.center) / self.outputs.scale
        standard = np.concatenate([bias[..., None], *weights], -1)
        noise = noise / np.asarray(self._noise_scale)
        if self.diagonal:
            standard, noise = standard[..., None, :], noise[..., None, None]
        if not np.allclose(noise, noise.mT) or np.linalg.eigvalsh(noise).min() <= 0:
            raise ValueError(f"{self.names[1]} must be symmetric and positive definite")
        return regression_features(jnp.asarray(standard), jnp.asarray(noise))
