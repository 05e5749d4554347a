"""The methods `nuts` and `guide`: the shared drivers on a vowel or word, from the staged fit."""

import dataclasses
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array
from tqdm.auto import tqdm

from sonorant.data.dataset import Dataset, LoadSettings
from sonorant.distributions.gradient_sites import JOINT_SITES
from sonorant.inference.drivers import convergence
from sonorant.inference.drivers.ascent import Position
from sonorant.inference.drivers.driver import AbstractDriver
from sonorant.inference.drivers.guide import Guide
from sonorant.inference.drivers.nuts import NUTS
from sonorant.inference.fitting import complete, make_job
from sonorant.inference.gradients import log_joint_of, newton_step
from sonorant.inference.part import check_count
from sonorant.inference.problem import Problem
from sonorant.inference.resources import Resources
from sonorant.inference.result import Fit
from sonorant.kernels.numerics import INTERVAL_90
from sonorant.models.tube import shapes, spectrum
from sonorant.models.tube.harmonics import Harmonics
from sonorant.models.tube.laplace import Anchor, Evidence
from sonorant.models.tube.numbering import COUNT
from sonorant.models.tube.result import Analysis
from sonorant.models.tube.spectrum import DELAY, GAIN
from sonorant.models.tube.stretch import PITCH_MEAN, PITCH_SD, QUANTITIES, Columns, TubeStretch
from sonorant.models.tube.timeline import FRAME_RATE, take
from sonorant.runtime.compiled import compiled

# A frame has 25 unknowns, and the drivers take 1,000.
_MOST_FRAMES = 39
# Closer frames have windows that overlap, and would count the same samples twice.
_LEAST_STEP = 2
_NEWTON_STEPS = 8


@compiled
def _nearer_mode(problem: Problem, statistics: Array) -> Array:
    log_joint = log_joint_of(problem.gradient_sites(JOINT_SITES), problem.joint_likelihood({}))
    return newton_step(log_joint, statistics, False)


@compiled
def _at_start(problem: Problem) -> Array:
    sites = problem.gradient_sites(JOINT_SITES)
    return sites.near(sites.coordinates_of(problem.start[JOINT_SITES]))


def _near_staged(problem: Problem) -> Position:
    """The normal at the mode that is nearest the staged fit, in whose units the drivers move."""
    statistics = _at_start(problem)
    for _ in range(_NEWTON_STEPS):
        statistics = _nearer_mode(problem, statistics)
    return Position({JOINT_SITES: statistics}, None)


class _StagedNUTS(NUTS):
    def starts(
        self, problem: Any, rng: np.random.Generator, bar: tqdm
    ) -> tuple[list[Position], dict[str, Any]]:
        return [_near_staged(problem)] * self.chains, {}


class _StagedGuide(Guide):
    def first_position(self, problem: Problem, rng: np.random.Generator, bar: tqdm) -> Position:
        return _near_staged(problem)


METHODS: dict[str, Any] = {method.name: method for method in (_StagedNUTS, _StagedGuide)}


@dataclass(frozen=True, eq=False)
class Check:
    """A run of "nuts" or "guide" on one vowel or word, beside the staged fit that started it.

    Attributes:
        analysis: The staged fit of the whole recording.
        frames: The rows of `analysis` that were sampled.
        fit: The run, as an ordinary `Fit`.
        records: The draws, in place of `fit`, if they were read from a file of tube version 1.
    """

    analysis: Analysis
    frames: np.ndarray
    fit: Fit | None = None
    records: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """`f0`, `f1`, `f2`, `f3` and `open_quotient`, each with shape (chains, draws, frames)."""
        if self.fit:
            return self.fit.model.identified_quantities(self.fit.draws())
        return {name: self.records["quantities"][..., n] for n, name in enumerate(QUANTITIES)}

    @property
    def divergences(self) -> int:
        """The number of divergent transitions."""
        records = self.fit.outcome.per_draw if self.fit else self.records
        return int(np.sum(records.get("diverging", 0)))

    def table(self) -> Any:
        """Compare the sampled 90% intervals with the staged ones.

        Returns:
            A DataFrame with a row for each `time` and `quantity`. It has `staged`, `staged_low` and
                `staged_high`; the draws' `median`, `low` and `high`; and `covered`, the share of
                the draws that lie in the staged interval.
        """
        import pandas as pd

        parts = []
        for name, draws in self.draws.items():
            staged = {
                f"staged{end}": self.analysis[name + end][self.frames]
                for end in ("", "_low", "_high")
            }
            low, median, high = np.quantile(draws, [0.05, 0.5, 0.95], (0, 1))
            inside = (staged["staged_low"] <= draws) & (draws <= staged["staged_high"])
            sampled = {"median": median, "low": low, "high": high}
            sampled["covered"] = np.where(np.isnan(staged["staged"]), np.nan, inside.mean((0, 1)))
            parts.append(
                pd.DataFrame(
                    {"time": self.analysis.time[self.frames], "quantity": name, **staged, **sampled}
                )
            )
        return pd.concat(parts, ignore_index=True)

    @property
    def r_hat(self) -> float:
        """The largest rank-normalised R-hat, or NaN if there is only one chain."""
        quantities = np.concatenate([d.reshape(*d.shape[:2], -1) for d in self.draws.values()], -1)
        return convergence.r_hat(quantities) or np.nan


@dataclass(frozen=True)
class Checker:
    """A driver, with the `span` in seconds on which it runs, at no more than so many `frames`."""

    driver: AbstractDriver
    span: tuple[float, float] | None
    frames: int

    @classmethod
    def of(cls, method: str, span: Any = None, frames: int = 20, **settings: Any) -> Self:
        check_count("frames", frames, most=_MOST_FRAMES)
        if span is not None and not (np.shape(span) == (2,) and 0 <= span[0] < span[1]):
            raise ValueError(f"span must be a start and a later end in seconds, not {span!r}")
        return cls(METHODS[method](**settings), span, frames)

    def _chosen(self, analysis: Analysis) -> tuple[np.ndarray, int]:
        """Evenly spaced frames of the span, or by default of the loudest stretch of voice."""
        voiced = analysis.voiced
        if self.span is None:
            inner = np.convolve(voiced, np.ones(5))[2:-2] == 5
            stretch, powers = np.cumsum(~inner), analysis.full_shape().frame_powers
            frames = np.flatnonzero(inner & (stretch == stretch[(inner * powers).argmax()]))
        else:
            first, last = (round(time * FRAME_RATE) for time in self.span)
            frames = np.arange(first, min(last + 1, len(voiced)))
        step = max(_LEAST_STEP, -(-len(frames) // self.frames))
        frames = frames[(len(frames) - 1) % step // 2 :: step]
        if not voiced[frames].any():
            where = "no 50 ms of voice" if self.span is None else f"no voice in {self.span}"
            raise ValueError(f"{analysis.recording}: has {where} for {self.driver.name} to fit")
        return frames, step

    def check(self, analysis: Analysis, seed: int) -> Check:
        frames, step = self._chosen(analysis)
        data, start = _observed(analysis, frames)
        job = make_job(TubeStretch(len(frames), step), data, self.driver.name, seed, start=start)
        return Check(analysis, frames, complete(replace(job, driver=self.driver), Resources()))


def _evidence(analysis: Analysis, rows: np.ndarray) -> Evidence:
    """Of these voiced frames, in a block of the size that the staged fit has compiled."""
    shape, block = analysis.full_shape(), np.resize(rows, shapes.BLOCK)
    found: Any = Harmonics(shape.amplitudes, shape.noise)  # type: ignore[arg-type]
    owner, starts = np.zeros(len(shape.mean), int), np.zeros(len(shape.mean), bool)
    anchor = Anchor(shape.mean, np.zeros_like(shape.mean))
    voiced = shapes.Voiced(analysis.f0[analysis.voiced], found, owner, starts, anchor)
    channels = jax.tree.map(lambda part: np.array([part], np.float32), shape.channel)
    with jax.enable_x64(False):
        evidence, _ = shapes.evidence_of(voiced, channels, block)
    return take(jax.device_get(evidence), slice(len(rows)))


def _observed(analysis: Analysis, frames: np.ndarray) -> tuple[Dataset, dict[str, np.ndarray]]:
    """The frames as `TubeStretch` observes them, and the staged fit as values of its sites."""
    shape, tracks = analysis.full_shape(), take(analysis.full_formants(), frames)
    every, voiced = np.flatnonzero(analysis.voiced), analysis.voiced[frames, None]
    # A frame with no pitch starts from the nearest that has one.
    rows = abs(every - frames[:, None]).argmin(1)
    evidence, staged = _evidence(analysis, rows), shape.mean[rows].astype(float)
    pitch = take(analysis.pitch, every[rows, None])
    turn = evidence.orders * staged[:, DELAY, None] + np.pi * (shape.polarity < 0)
    values = Columns(
        np.log(pitch.f0),
        np.log(tracks.frequency),
        evidence.value.magnitude - staged[:, GAIN, None],
        np.angle(np.exp(1j * (evidence.value.phase + turn))),
    )
    precisions = Columns(
        voiced * _precision(pitch.f0, pitch.low, pitch.high),
        ~voiced * np.nan_to_num(_precision(tracks.frequency, tracks.low, tracks.high)),
        *(voiced * part for part in evidence.precision),
    )
    harmonics = range(1, evidence.orders.shape[1] + 1)
    names = ["log_f0", *(f"log_resonance_{n + 1}" for n in range(COUNT))]
    names += [f"{part}_{n}" for part in ("log_magnitude", "phase") for n in harmonics]
    inputs = *(f"{name}_precision" for name in names), *(f"order_{n}" for n in harmonics)
    data = Dataset(
        (np.where(np.hstack(precisions) > 0, np.hstack(values, dtype=float), np.nan),),
        (analysis.recording.name,),
        tuple(names),
        (analysis.time[frames],),
        LoadSettings(inputs=inputs),
        inputs=(np.hstack([*precisions, evidence.orders], dtype=float),),
    )
    start = {
        "pitch": (values.pitch.T - PITCH_MEAN) / PITCH_SD,
        "shape": spectrum.whiten(staged)[:, :GAIN].T,
        "offsets": np.zeros((len(frames), 2)),
        "misfit": np.zeros(2),
    }
    return data, start


def _precision(value: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Of a logarithm, from the side of its interval that no rival has lengthened."""
    return (INTERVAL_90 / np.log(np.minimum(value / low, high / value))) ** 2
