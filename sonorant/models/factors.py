"""Probabilistic PCA and mixtures of factor analysers: densities of single frames.

    weights ~ Dirichlet
    z ~ weights;   x ~ N(0, I);   y ~ N(emission[z] x + emission_bias[z], emission_variances[z])

Any of a frame's values may be missing.
"""

from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
import numpyro

from sonorant.data.batch import Batch
from sonorant.data.clustering import cluster
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding, standardize
from sonorant.distributions import Dirichlet, Probabilities, Sequences
from sonorant.distributions.factor_mixture import FactorMixture
from sonorant.distributions.probabilities import safe_log
from sonorant.distributions.process import Assignment
from sonorant.distributions.sequences import ProgramData
from sonorant.inference.guesses import agreeing_with
from sonorant.inference.part import check_count
from sonorant.models.chain import MAX_STATES
from sonorant.models.lds import AbstractLinearModel
from sonorant.models.parts.linear import check_linear_settings, sample_readout


class ProbabilisticPCA(AbstractLinearModel):
    """Probabilistic PCA: a few factors, and one noise variance for all features.

    Frames are independent, and any of their values may be missing. The noise is the same for every
    feature in the data's own units. The parameters are the loadings `emission`
    (features, state_dim), and `emission_bias` and `emission_variances` (features,).

    Attributes:
        state_dim: The number of factors.

    Example:
        ```py
        fit = sonorant.fit(ProbabilisticPCA(2), frames)
        axes, variances = FactorDensity.of(fit).principal_axes()
        ```
    """

    name: ClassVar[str] = "ppca"
    state_dim: int

    def __check_init__(self) -> None:
        check_linear_settings(self.state_dim, "diagonal")

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        return self, _one_scale(standardize(data))

    def program(self, data: ProgramData) -> None:
        # x ~ N(0, I), and y ~ N(emission x + emission_bias, one variance times I).
        readout = sample_readout({}, data.encoding, self.state_dim, "isotropic")
        process = FactorMixture(jnp.zeros(1), readout)  # type: ignore[arg-type]
        numpyro.sample("observations", Sequences(process, data), obs=data.values)

    def guess(self, rng: np.random.Generator, batch: Batch) -> Assignment:
        return _local_components(rng, batch, 1, self.state_dim)


class MixtureOfFactorAnalyzers(AbstractLinearModel):
    """A mixture of factor analysers, which covers a curved set of frames with flat pieces.

    Frames are independent, and any of their values may be missing. The parameters are `weights`
    (states,), the loadings `emission` (states, features, state_dim), and `emission_bias` and
    `emission_variances` (states, features).

    Attributes:
        num_states: The number of components.
        state_dim: The number of factors in each.
        emission: A component's noise: "diagonal", or "isotropic" as in PCA.

    Example:
        ```py
        fit = sonorant.fit(MixtureOfFactorAnalyzers(num_states=8, state_dim=2), frames)
        mean, sd = FactorDensity.of(fit).fill(frames_with_gaps)
        ```
    """

    name: ClassVar[str] = "factor-mixture"
    num_states: int
    state_dim: int
    emission: str = "diagonal"

    def __check_init__(self) -> None:
        check_count("num_states", self.num_states, most=MAX_STATES)
        check_linear_settings(self.state_dim, "diagonal")
        if self.emission not in ("diagonal", "isotropic"):
            raise ValueError(f"emission must be 'diagonal' or 'isotropic', not {self.emission!r}")

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        encoding = standardize(data)
        return self, _one_scale(encoding) if self.emission == "isotropic" else encoding

    def program(self, data: ProgramData) -> None:
        # z ~ weights.
        prior = Probabilities(Dirichlet(jnp.ones(self.num_states)), ("state",))
        weights = numpyro.sample("weights", prior)

        # x ~ N(0, I), and y ~ N(emission[z] x + emission_bias[z], diag(emission_variances[z])).
        states = {"state": self.num_states}
        readout = sample_readout(states, data.encoding, self.state_dim, self.emission)
        process = FactorMixture(safe_log(weights), readout)  # type: ignore[arg-type]
        numpyro.sample("observations", Sequences(process, data), obs=data.values)

    def guess(self, rng: np.random.Generator, batch: Batch) -> Assignment:
        return _local_components(rng, batch, self.num_states, self.state_dim)


def _one_scale(encoding: Encoding) -> Encoding:
    """Scale all features alike, so that equal variances stay equal."""
    largest = encoding.scale.max()
    scale = largest * np.sqrt(np.mean((encoding.scale / largest) ** 2))
    noise = encoding.noise * (encoding.scale / scale) ** 2
    return encoding._replace(scale=np.full_like(encoding.scale, scale), noise=noise)


def _local_components(
    rng: np.random.Generator, batch: Batch, num_states: int, size: int
) -> Assignment:
    """k-means, and then each cluster's whitened principal components."""
    used = np.asarray(batch.valid) & ~np.isnan(np.asarray(batch.values)).all(-1)
    frames = np.array(batch.values[used], float)
    found = cluster(rng, frames, num_states, runs=1)
    if batch.labels is not None:
        found = agreeing_with(found, np.asarray(batch.labels)[used], num_states)
    # Factors that match the frames exactly would start the noise at zero, where EM barely moves.
    factors = 0.3 * rng.normal(size=(len(frames), size))
    for state in np.unique(found):
        members = frames[found == state]
        seen = (~np.isnan(members)).sum(0)
        center = np.nansum(members, 0) / np.maximum(seen, 1)
        members = np.nan_to_num(members - center)
        variances, axes = np.linalg.eigh(members.T @ members / len(members))
        scores = (members @ axes / np.sqrt(abs(variances) + 1e-6))[:, ::-1][:, :size]
        factors[found == state, : scores.shape[1]] += 0.95 * scores
    states, latent = np.zeros(used.shape, np.int32), np.zeros((*used.shape, size))
    states[used], latent[used] = found, factors
    return Assignment(states, belief={"latent": latent.astype(batch.values.dtype)})  # type: ignore[arg-type]
