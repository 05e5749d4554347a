"""The tube over one vowel or word, as a model for the shared drivers.

It observes each frame's pitch and the complex amplitudes of its harmonics, in place of the samples
that `program` draws from them. A frame with no pitch shows only its resonances.
"""

from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding
from sonorant.distributions.process import (
    AbstractProcess,
    Assignment,
    Memory,
    StatePosterior,
    one_state,
)
from sonorant.distributions.sequences import ProgramData, Sequences
from sonorant.inference.model import AbstractModel, Draws
from sonorant.models.tube import spectrum
from sonorant.models.tube.numbering import COUNT
from sonorant.models.tube.result import OPEN_QUOTIENT_SCALE
from sonorant.models.tube.spectrum import GAIN, PERSISTENCE

QUANTITIES = ("f0", "f1", "f2", "f3", "open_quotient")
# The mean and spread of the log pitch, and its correlation from one 10 ms frame to the next.
PITCH_MEAN, PITCH_SD, _PITCH_PERSISTENCE = 5.2, 0.6, 0.997
_TAILS = 4.0


class Columns[T](NamedTuple):
    """A frame's values, all of them logs. Its inputs are their precisions, and then the orders of
    its harmonics.
    """

    pitch: T
    resonances: T
    magnitudes: T
    phases: T


def _split(values: Array) -> Columns[Array]:
    harmonics = (values.shape[-1] - 1 - COUNT) // 2
    return Columns(*jnp.split(values, [1, 1 + COUNT, 1 + COUNT + harmonics], -1))


class HarmonicFrames(AbstractProcess):
    """The frames of one sequence, given their source and tract.

    `misfit` is the log of a factor on the precisions: of the magnitudes, and of the phases.
    """

    f0: Float[Array, " frames"]
    values: spectrum.Parameters
    misfit: Float[Array, " 2"]

    def _distributions(self, batch: Batch) -> Columns[dist.Distribution]:
        inputs, width = jnp.asarray(batch.inputs)[0, : len(self.f0)], batch.values.shape[-1]
        precision = _split(inputs[:, :width].clip(1e-6))
        voice = spectrum.voice(self.values, self.f0, inputs[:, width:])
        magnitude_sd = (precision.magnitudes * jnp.exp(self.misfit[0])) ** -0.5
        return Columns(
            dist.Normal(jnp.log(self.f0)[:, None], precision.pitch**-0.5),
            dist.StudentT(_TAILS, self.values[:, :COUNT], precision.resonances**-0.5),
            dist.StudentT(_TAILS, voice.magnitude, magnitude_sd),
            dist.VonMises(voice.phase, precision.phases * jnp.exp(self.misfit[1])),
        )

    def _padded(self, frames: Array, batch: Batch) -> Array:
        whole = jnp.zeros(batch.starts.shape + frames.shape[1:], frames.dtype)
        return whole.at[0, : len(frames)].set(frames)

    def log_predictive(self, batch: Batch) -> Float[Array, "rows frames"]:
        seen = _split(jnp.asarray(batch.values)[0, : len(self.f0)])
        terms = [
            jnp.where(jnp.isnan(own), 0, given.log_prob(jnp.nan_to_num(own))).sum(1)
            for given, own in zip(self._distributions(batch), seen, strict=True)
        ]
        return self._padded(jnp.stack(terms).sum(0), batch)

    def log_prob(self, batch: Batch) -> Float[Array, " rows"]:
        return self.log_predictive(batch).sum(1)

    def bound(self, batch: Batch, memory: Memory) -> tuple[Float[Array, ""], Memory]:
        return self.log_prob(batch).sum(), None

    def score(self, batch: Batch, assignment: Assignment) -> Float[Array, ""]:
        return self.log_prob(batch).sum()

    def draw(self, key: PRNGKeyArray, batch: Batch, memory: Memory) -> tuple[Assignment, Array]:
        return Assignment(one_state(batch).states), self.log_prob(batch).sum()

    def decode(self, batch: Batch, memory: Memory = None) -> StatePosterior:
        return one_state(batch)

    def complete(self, key: PRNGKeyArray, batch: Batch) -> Float[Array, "rows frames features"]:
        """A value that has no precision is not there to be drawn."""
        pairs = zip(self._distributions(batch), jax.random.split(key, 4), strict=True)
        drawn = self._padded(jnp.concatenate([own.sample(key) for own, key in pairs], 1), batch)
        wanted = jnp.isnan(batch.values) & (jnp.asarray(batch.inputs)[..., : drawn.shape[-1]] > 0)
        return jnp.where(wanted, drawn, batch.values)


class TubeStretch(AbstractModel):
    """So many `frames`, each `step` times 10 ms after the last."""

    name: ClassVar[str] = "acoustic-tube-stretch"
    default_method: ClassVar[str] = "nuts"
    frames: int
    step: int

    def program(self, data: ProgramData) -> None:
        height = self._drift("pitch", np.array([_PITCH_PERSISTENCE]))[:, 0]
        shape = self._drift("shape", PERSISTENCE[:GAIN])
        # Each frame's gain and delay are free. The data has the staged fit's taken out.
        offsets = numpyro.sample("offsets", dist.Normal().expand([self.frames, 2]).to_event(2))
        misfit = numpyro.sample("misfit", dist.Normal().expand([2]).to_event(1))
        f0 = jnp.exp(PITCH_MEAN + PITCH_SD * height)
        values = spectrum.natural(jnp.concatenate([shape, jnp.asarray(offsets)], 1))

        formants = jnp.sort(jnp.exp(values[:, spectrum.FORMANTS])).T
        quotient = OPEN_QUOTIENT_SCALE / jnp.exp(values[:, spectrum.GLOTTAL_FREQUENCY])
        for name, value in zip(QUANTITIES, (f0, *formants[:3], quotient), strict=True):
            numpyro.deterministic(name, value)
        frames = Sequences(HarmonicFrames(f0, values, jnp.asarray(misfit)), data)
        numpyro.sample("observations", frames, obs=data.values)

    def _drift(self, name: str, persistence: np.ndarray) -> Float[Array, "frames size"]:
        """Stationary AR(1) chains with standard normal marginals."""
        times = self.step * np.arange(self.frames)
        correlations = persistence.astype(float)[:, None, None] ** abs(times[:, None] - times)
        chains = dist.MultivariateNormal(scale_tril=np.linalg.cholesky(correlations))
        axes = {"axes": (f"{name}_chain", "time")}
        return jnp.asarray(numpyro.sample(name, chains.to_event(1), infer=axes)).T

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        """The values and inputs stay in their own units."""
        ones, inputs = np.ones(data.num_features), np.ones(len(data.input_names))
        return self, Encoding(0 * ones, ones, ones, input_mean=0 * inputs, input_deviation=inputs)

    def check(self, data: Dataset, encoding: Encoding) -> None:
        if data.lengths.tolist() != [self.frames]:
            raise ValueError(
                "a stretch of the tube describes only the frames that it was fitted to"
            )

    def identified_quantities(self, draws: Draws) -> Draws:
        """The upper poles, the cepstrum and the return phase trade off against each other."""
        return {name: draws[name] for name in QUANTITIES}
