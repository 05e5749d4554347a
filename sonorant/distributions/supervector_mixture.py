"""Gaussian mixtures whose means all move with one vector w per group.

With u = (1, w), a frame's log density is the product of its `basis` (1, x, x²) with
`coefficients` that are linear both in the features and in E[uu']. A group's *counts* are its
frames' bases summed by Gaussian. The gradient of counts · coefficients in E[uu'] is therefore what
the frames say about w, and its gradient in the features is what they say about the parameters.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sonorant.distributions.diagonal_regression import Terms
from sonorant.distributions.quadratic import with_ones
from sonorant.distributions.regression import regression_features
from sonorant.kernels.numerics import (
    cholesky,
    diagonal,
    einsum,
    invert_lower,
    matmul,
    softmax,
)

# The "ivector" of each group and, unless it is known exactly, its "covariances".
type Belief = dict[str, Any]
type Evidence = Float[Array, "groups inputs inputs"]
type PerGaussian = Float[Array, "groups states components terms"]
type Basis = Float[Array, "rows frames terms"]
type Joint = Float[Array, "rows frames components states"]


def standard_belief(groups: int, rank: int) -> Belief:
    covariances = jnp.broadcast_to(jnp.eye(rank), (groups, rank, rank))
    return {"ivector": jnp.zeros((groups, rank)), "covariances": covariances}


def second_moments(belief: Belief) -> Float[Array, "groups inputs inputs"]:
    mean = jnp.pad(belief["ivector"], ((0, 0), (1, 0)), constant_values=1)
    moments = mean[:, :, None] * mean[:, None]
    return moments.at[:, 1:, 1:].add(belief["covariances"]) if "covariances" in belief else moments


def posterior_belief(evidence: Evidence) -> tuple[Belief, Float[Array, " groups"]]:
    """The standard normal times exp(u' evidence u), and its divergence from the standard normal."""
    both, rank = evidence + evidence.mT, evidence.shape[-1] - 1
    if not rank:
        return standard_belief(len(evidence), 0), jnp.zeros(len(evidence))
    root = invert_lower(cholesky(jnp.eye(rank)[None] - both[:, 1:, 1:]))
    covariances = matmul(root.mT, root)
    mean = einsum("grs,gs->gr", covariances, both[:, 0, 1:])
    divergence = (diagonal(covariances) + mean**2 - 1) / 2 - jnp.log(diagonal(root))
    return {"ivector": mean, "covariances": covariances}, divergence.sum(-1)


def frame_basis(values: Float[Array, "rows frames features"], gaps: bool = False) -> Basis:
    """(1, x, x²). With `gaps`, it also says which features are seen, and is zero if none is."""
    if not gaps:
        return with_ones(values, values**2)
    seen = ~jnp.isnan(values)
    return with_ones(seen.astype(values.dtype), values, values**2) * seen.any(-1, keepdims=True)


def joint_scores(basis: Basis, coefficients: PerGaussian) -> Joint:
    """The log of each component's weight times its density."""
    return einsum("btk,bmsk->btms", basis, coefficients.astype(basis.dtype).swapaxes(1, 2))


def gaussian_counts(
    basis: Basis, joint: Joint, marginals: Float[Array, "rows frames states"]
) -> PerGaussian:
    shares = marginals[:, :, None] * (softmax(joint, 2) if joint.shape[2] > 1 else 1)
    return einsum("btms,btk->bmsk", shares, basis).swapaxes(1, 2)


class SupervectorMixture(eqx.Module):
    log_weights: Float[Array, "states components"]
    terms: Terms

    @property
    def rank(self) -> int:
        return self.terms.cross.shape[-1] - 1

    def moments(self) -> tuple[Float[Array, "states components features inputs"], Array]:
        """The means followed by the loadings, and the variances."""
        variances = -0.5 / self.terms.square
        return self.terms.cross * variances[..., None], variances

    def widened(self) -> "SupervectorMixture":
        """The mixture of rank 0 in which each feature of each frame has a vector of its own."""
        weights, variances = self.moments()
        means, variances = weights[..., 0], variances + (weights[..., 1:] ** 2).sum(-1)
        features = regression_features(means[..., None, None], variances[..., None, None])
        return SupervectorMixture(self.log_weights, Terms.of_separate(features))

    def coefficients(self, moments: Evidence, gaps: bool = False) -> PerGaussian:
        design, cross, square = self.terms
        if not gaps:
            design = design.sum(2, keepdims=True)
        constants = einsum("gpq,smdpq->gsmd", moments, design)
        weights = jnp.broadcast_to(self.log_weights[..., None], (*constants.shape[:3], 1))
        linear = einsum("gp,smdp->gsmd", moments[:, 0], cross)
        leading = [weights, constants] if gaps else [weights + constants]
        return jnp.concatenate([*leading, linear, jnp.broadcast_to(square, linear.shape)], -1)

    def expected_score(self, counts: PerGaussian, moments: Evidence) -> Float[Array, ""]:
        gaps = counts.shape[-1] > 1 + 2 * self.terms.square.shape[-1]
        return (counts * jnp.where(counts == 0, 0, self.coefficients(moments, gaps))).sum()

    def evidence(self, counts: PerGaussian) -> Evidence:
        moments = jnp.zeros((len(counts), self.rank + 1, self.rank + 1))
        return jax.grad(self.expected_score, 1)(counts, moments)

    def infer(self, counts: PerGaussian) -> tuple[Float[Array, ""], Belief]:
        """The best belief given the counts, and the terms of the bound that depend on it."""
        belief, divergence = posterior_belief(jax.lax.stop_gradient(self).evidence(counts))
        return self.expected_score(counts, second_moments(belief)) - divergence.sum(), belief


def principal_belief(
    rng: np.random.Generator,
    occupancy: Float[np.ndarray, "groups states #features"],
    sums: Float[np.ndarray, "groups states features"],
    rank: int,
) -> Belief:
    """A first belief: the whitened principal components of how each group's means are offset.

    Directions beyond those that the groups span get noise, since zero is a fixed point.
    """
    offsets = (sums - occupancy * sums.sum(0) / (occupancy.sum(0) + 1e-9)) / (occupancy + 10)
    offsets = offsets.reshape(len(offsets), -1)
    scores, sizes, _ = np.linalg.svd(offsets - offsets.mean(0), full_matrices=False)
    found = min(rank, int((sizes > 1e-6 * sizes[0]).sum()))
    vectors = 0.1 * rng.normal(size=(len(offsets), rank))
    vectors[:, :found] = np.sqrt(len(offsets)) * scores[:, :found]
    doubt = np.diag(np.where(np.arange(rank) < found, 0.05, 1.0))
    return {"ivector": vectors, "covariances": np.tile(doubt, (len(offsets), 1, 1))}
