"""Gaussian mixtures whose means all move with one vector per group, for frames with no gaps.

A frame's log density is the product of its `basis` (1, x, x²) with a group's *coefficients*. The
statistics of those are the group's *counts*: its frames' bases, summed by Gaussian.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from sonorant.distributions.diagonal_regression import Terms
from sonorant.distributions.group_effects import AbstractGroupEffect, Moments
from sonorant.distributions.quadratic import with_ones
from sonorant.kernels.numerics import (
    einsum,
    softmax,
)

type PerGaussian = Float[Array, "groups states components terms"]
type Basis = Float[Array, "rows frames terms"]
type Joint = Float[Array, "rows frames components states"]


def frame_basis(values: Float[Array, "rows frames features"]) -> Basis:
    return with_ones(values, values**2)


def joint_scores(basis: Basis, coefficients: PerGaussian) -> Joint:
    """The log of each component's weight times its density."""
    return einsum("btk,bmsk->btms", basis, coefficients.astype(basis.dtype).swapaxes(1, 2))


def gaussian_counts(
    basis: Basis, joint: Joint, marginals: Float[Array, "rows frames states"]
) -> PerGaussian:
    shares = marginals[:, :, None] * (softmax(joint, 2) if joint.shape[2] > 1 else 1)
    return einsum("btms,btk->bmsk", shares, basis).swapaxes(1, 2)


class SupervectorMixture(AbstractGroupEffect):
    """`terms` are the features of a `DiagonalRegression` for each Gaussian."""

    log_weights: Float[Array, "states components"]
    terms: Float[Array, "states components inputs+features inputs+1"]

    @property
    def rank(self) -> int:
        return self.terms.shape[-1] - 2

    def given(self, moments: Moments) -> PerGaussian:
        design, cross, square = Terms.of_shared(self.terms)
        constants = einsum("gpq,smdpq->gsmd", moments, design) + self.log_weights[None, ..., None]
        linear = einsum("gp,smdp->gsmd", moments[:, 0], cross)
        return jnp.concatenate([constants, linear, jnp.broadcast_to(square, linear.shape)], -1)
