"""The segment model with known boundaries: its program, its batches and its first guess.

A *piece* is a stretch of frames over which the state runs unbroken: a whole segment if the state
passes between regions, and otherwise one region of it. Each is a sequence of an LDS.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, Float

from sonorant.data.batch import Batch
from sonorant.distributions.blocks import UnnamedBlock
from sonorant.distributions.dynamics import LinearDynamics, informative
from sonorant.distributions.prior import AbstractPrior, Fixed
from sonorant.distributions.process import AbstractLikelihood, with_statistics
from sonorant.distributions.readout import DiagonalReadout, FullReadout
from sonorant.distributions.regression import Regression, regression_features, regression_moments
from sonorant.distributions.sequences import ProgramData, Sequences
from sonorant.distributions.sites import Regressions
from sonorant.inference.model import AbstractModel, Statistics
from sonorant.kernels import LinearGaussian
from sonorant.runtime.compiled import compiled
from sonorant.speech.recognition.ldm.segments import Segments, region_starts
from sonorant.speech.recognition.ldm.settings import SegmentTraining

_ROWS = 16
# The first guess: the share of the leading components that the state explains, and how it persists.
_EXPLAINED, _PERSISTENCE = 0.8, 0.7
# In frames: how firmly the state is held to that guess, and a region's mean to that of all speech.
_STATE_STRENGTH, _MEAN_STRENGTH = 5.0, 0.1


def regimes_of(counts: np.ndarray, settings: SegmentTraining) -> int:
    """The most regions in a piece."""
    return int(counts.max()) if settings.dynamics == "pass" else 1


def batch_by_region(
    frames: np.ndarray,
    segments: Segments,
    counts: np.ndarray,
    settings: SegmentTraining,
    least: int,
) -> Batch:
    """Rows of pieces end to end, in blocks that share a first region, which `groups` gives.

    Labels count regions from that one. There are at least `least` rows, so that a realignment can
    keep its compiled program.
    """
    least //= _ROWS
    width, firsts = settings.max_duration, np.cumsum(counts) - counts
    regimes = regimes_of(counts, settings)
    rows: dict[int, list[list[tuple[int, int, bool]]]] = {}
    lengths = segments[:, 2] - segments[:, 1]
    longest_first = np.argsort(-lengths, kind="stable")
    for model, start, end in segments[longest_first]:
        edges = start + region_starts(np.arange(counts[model] + 1), counts[model], end - start)
        pieces = [edges] if regimes > 1 else np.column_stack([edges[:-1], edges[1:]])
        for region, piece in enumerate(pieces, firsts[model]):
            labels = np.repeat(np.arange(len(piece) - 1), np.diff(piece)).tolist()
            own = rows.setdefault(region, [[]])
            if len(own[-1]) + len(labels) > width:
                own.append([])
            own[-1] += [(piece[0] + i, label, i == 0) for i, label in enumerate(labels)]
    blocks = [(r, own[i : i + _ROWS]) for r, own in rows.items() for i in range(0, len(own), _ROWS)]
    size = least if least >= len(blocks) else len(blocks) + len(blocks) // 16 + 1
    cells, lengths = np.zeros((size, _ROWS, width, 3), np.int32), np.zeros((size, _ROWS), np.int32)
    regions = np.zeros((size, _ROWS), np.int32)
    for block, (region, own) in enumerate(blocks):
        regions[block] = region
        for index, row in enumerate(own):
            lengths[block, index] = len(row)
            cells[block, index, : len(row)] = np.reshape(row, (-1, 3))
    places, offsets, starts = cells.reshape(-1, width, 3).transpose(2, 0, 1)
    return Batch(
        frames[places], lengths.ravel(), starts > 0, labels=offsets, groups=regions.ravel()
    )


class RegionLikelihood(AbstractLikelihood):
    """Of a `batch_by_region`. Each of the features has a leading axis of regions."""

    opening: Array
    steps: Array
    readout: Array
    regimes: int = eqx.field(static=True)

    def bound(self, batch: Batch, memory: None) -> tuple[Array, None]:
        def log_likelihood(own: tuple[Array, ...], block: Batch) -> Array:
            opening, steps, terms = own
            readout = DiagonalReadout(terms) if terms.ndim == 4 else FullReadout(terms)
            block = block._replace(values=block.values.astype(float))
            weights, evidence = jax.nn.one_hot(block.labels, self.regimes), readout.evidence(block)
            dynamics = LinearDynamics(opening[0], steps)
            return dynamics.infer(informative(block), weights, evidence)[0].sum()

        def add(sums: tuple[Array, ...], block: Any) -> tuple[tuple[Array, ...], Array]:
            regions = (block.groups[0] + jnp.arange(self.regimes)).clip(max=len(self.steps) - 1)
            value, found = jax.value_and_grad(log_likelihood)([a[regions] for a in fixed], block)
            return tuple(s.at[regions].add(f) for s, f in zip(sums, found, strict=True)), value

        features = self.opening, self.steps, self.readout
        fixed = jax.lax.stop_gradient(features)
        blocks = jax.tree.map(lambda own: own.reshape(-1, _ROWS, *own.shape[1:]), batch)
        sums, values = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, fixed), blocks)
        return with_statistics(values.sum(), *zip(sums, features, strict=True)), None


class SegmentSystems(AbstractModel):
    """An LDS for each region, with these `priors`."""

    priors: dict[str, AbstractPrior]
    regimes: int

    def program(self, data: ProgramData) -> None:
        opening, steps, readout = (
            jnp.asarray(numpyro.sample(name, Regressions(UnnamedBlock(self.priors[name]))))
            for name in ("opening", "dynamics", "emission")
        )
        process = RegionLikelihood(opening, steps, readout, self.regimes)
        numpyro.sample("observations", Sequences(process, data), obs=data.values)


def first_guess(
    batch: Batch, counts: np.ndarray, settings: SegmentTraining
) -> tuple[dict[str, AbstractPrior], Statistics]:
    """The priors, and the statistics of a state that follows each piece's principal components.

    Every region's noise is tied to the pooled one, so that a rare phone's cannot collapse.
    """
    size, total = settings.state_dim, int(counts.sum())
    scatter = _scatter_by_region(batch, total)
    observed, frames = scatter.shape[-1] - 1, scatter[:, :1, :1]
    means = scatter[:, 1:, :1] / (frames + _MEAN_STRENGTH)
    within = scatter[:, 1:, 1:] - (frames + _MEAN_STRENGTH) * means * means.mT
    pooled = within.sum(0) / frames.sum() + 1e-4 * np.eye(observed)
    covariances = (within + settings.tying * pooled) / (frames + settings.tying)
    shared = covariances
    if settings.dynamics == "pass":
        # The regions of a phone must agree on the state's coordinates.
        sums = np.add.reduceat(covariances, np.cumsum(counts) - counts)
        shared = np.repeat(sums / counts[:, None, None], counts, 0)
    spreads, directions = (part[..., ::-1][..., :size] for part in np.linalg.eigh(shared))
    scores = directions.mT / np.sqrt(spreads)[..., None]
    whitened = np.linalg.inv(np.linalg.cholesky(scores @ covariances @ scores.mT)) @ scores
    loadings = _EXPLAINED**0.5 * covariances @ whitened.mT
    noise = covariances - loadings @ loadings.mT
    weights = np.concatenate([means, loadings], -1)
    pooled_noise = (frames * noise).sum(0) / frames.sum()
    strengths = np.r_[_MEAN_STRENGTH, np.full(size, _STATE_STRENGTH)]
    emission = np.zeros((total, 1 + size + observed, 1 + size + observed))
    emission[:, : 1 + size, : 1 + size] = np.diag(strengths)
    emission[:, 1 + size :, 1 + size :] = settings.tying * pooled_noise
    guess, outputs = frames * _moments(weights, noise), observed
    if settings.noise == "diagonal":
        emission, guess, outputs = _by_output(emission, size), _by_output(guess, size), 1
    priors: dict[str, AbstractPrior] = {"emission": _prior(emission, settings.tying, outputs)}
    statistics = {"emission": guess}
    persistence, unit = 0 if settings.dynamics == "none" else _PERSISTENCE, np.eye(size)[None]
    steps = np.c_[np.zeros(size), persistence * unit[0]][None], (1 - persistence**2) * unit
    for name, parameters in (("opening", (np.zeros((1, size, 1)), unit)), ("dynamics", steps)):
        moments = _moments(*parameters).repeat(total, 0)
        statistics[name] = frames * moments
        if settings.dynamics == "none":
            priors[name] = Fixed(regression_features(*jax.device_put(parameters)).repeat(total, 0))
        else:
            priors[name] = _prior(_STATE_STRENGTH * moments, _STATE_STRENGTH, size)
    return priors, statistics


def _scatter_by_region(batch: Batch, total: int) -> Float[np.ndarray, "regions size size"]:
    """The sum of zz' over each region's frames, where z = (1, y)."""
    valid, size = np.asarray(batch.valid), batch.values.shape[-1] + 1
    regions = (np.asarray(batch.groups)[:, None] + np.asarray(batch.labels))[valid]
    frames, scatter = np.asarray(batch.values)[valid], np.zeros((total, size, size))
    for region in np.unique(regions):
        own = frames[regions == region]
        vectors = np.column_stack([np.ones(len(own)), own])
        scatter[region] = vectors.T @ vectors
    return scatter


def _moments(weights: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """E zz' for z = (1, inputs, outputs), where the inputs are standard normal."""
    unit = np.tile(np.eye(weights.shape[-1]), (len(weights), 1, 1))
    return np.block([[unit, weights.mT], [weights, weights @ weights.mT + noise]])


def _by_output(scatter: np.ndarray, size: int) -> np.ndarray:
    """The scatter of a separate regression for each output."""
    kept = np.array([[*range(size + 1), output] for output in range(size + 1, scatter.shape[-1])])
    return scatter[:, kept[:, :, None], kept[:, None]]


def _prior(scatter: np.ndarray, strength: float, outputs: int) -> Regression:
    """The degrees of freedom are such that the mode divides by `strength` more than the count."""
    inputs = scatter.shape[-1] - outputs
    degrees = np.full(scatter.shape[:-2], strength + outputs + 1.0 - inputs)
    return Regression(jax.device_put(scatter), jax.device_put(degrees), outputs)


@compiled
def systems_of(priors: dict[str, AbstractPrior], statistics: Statistics) -> LinearGaussian:
    """Each region's system at the posterior mode."""

    def mode(name: str, outputs: int) -> tuple[Array, Array]:
        prior = priors[name]
        return regression_moments(prior.features(prior.mode(statistics[name])[0]), outputs)

    size = statistics["opening"].shape[-1] - 1
    (start, start_cov), (steps, step_cov) = mode("opening", size), mode("dynamics", size)
    readout, noise = mode("emission", statistics["emission"].shape[-1] - size - 1)
    if readout.ndim == 4:
        readout, noise = readout[:, :, 0], jax.vmap(jnp.diag)(noise[..., 0, 0])
    matrices = steps[..., 1:], step_cov, readout[..., 1:], noise
    return LinearGaussian(start[..., 0], start_cov, *matrices, steps[..., 0], readout[..., 0])
