"""From structure to speech: one speaker gives the distances, and another a few sounds."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.inference.part import check_count, check_positive
from sonorant.runtime.notices import notify
from sonorant.speech.structure.events import Events, bhattacharyya, streams

# Towards a plain shift, in units of the target's variance within events.
_RIDGE = 10.0


class Imitation(NamedTuple):
    """One speaker's sounds in another's voice.

    Attributes:
        events: All of the target's events, in the imitator's voice.
        baseline: The same by an affine map alone.
        anchors: The names of the events that the imitator gave.
        misfit: The root mean square difference between the target's structure and that of `events`.
    """

    events: Events
    baseline: Events
    anchors: tuple[str, ...]
    misfit: float


def imitate(
    target: Events,
    anchors: Events,
    *,
    width: int | None = None,
    strength: float = 1.0,
    covariances: Float[np.ndarray, "events features features"] | None = None,
    restarts: int = 3,
    seed: int = 0,
) -> Imitation:
    """Predict all of a speaker's sounds from a few, by copying another speaker's structure.

    It starts from an affine map that is fitted to the anchors, and then moves the other means until
    their distances are the target's.

    Args:
        target: The events whose structure is to be kept.
        anchors: Some events of the same names, in the imitator's voice.
        width: The width of a stream, as for `Events.structure`.
        strength: How firmly each mean is held to the affine map, in units of the spread within
            events. At 0, a stream of w features needs w + 1 anchors.
        covariances: Those of the new events, with shape (events, features, features) and in the
            target's order. By default they are the target's own, recoloured to have the anchors'
            pooled covariance.
        restarts: The number of starts of the least squares search.
        seed: The seed of all the starts but the first.

    Returns:
        The target's events in the imitator's voice.

    Example:
        ```py
        from sonorant.speech.structure import imitate, phone_events

        voices = phone_events("class.csv")
        copy = imitate(voices["teacher"], voices["ann"].only(["iy", "aa", "uw"]))
        ```
    """
    from scipy.optimize import least_squares

    check_positive("strength", strength, or_zero=True)
    check_count("restarts", restarts)
    known = target.only(anchors.names)
    if not len(anchors) or anchors.means.shape != known.means.shape:
        raise ValueError("there must be at least one anchor, with as many features as the target")
    blocks = streams(target.means.shape[1], width)
    if not strength and len(anchors) <= blocks.shape[1]:
        notify(f"{blocks.shape[1] + 1} anchors are needed to fix the means, or some strength.")
    fixed = [target.names.index(name) for name in anchors.names]
    baseline = _mapped(target, known, anchors, fixed)
    if covariances is not None:
        baseline = replace(baseline, covariances=np.asarray(covariances, float))
    problem = _Placement(target, baseline, fixed, blocks, strength)
    best = np.zeros(problem.size)
    if problem.size:
        noise = np.random.default_rng(seed).normal(size=(restarts - 1, problem.size))
        runs = (
            least_squares(problem.residuals, start, problem.jacobian, method="lm", max_nfev=100)
            for start in [best, *noise]
        )
        best = min(runs, key=lambda run: run.cost).x
    events = replace(baseline, means=problem.means(best))
    misfit = np.sqrt(np.mean((events.vector(width) - target.vector(width)) ** 2))
    return Imitation(events, baseline, anchors.names, float(misfit))


def _pooled(events: Events) -> np.ndarray:
    return np.average(events.covariances, 0, events.counts)


def _power(covariance: np.ndarray, exponent: float) -> np.ndarray:
    spreads, directions = np.linalg.eigh(covariance)
    return directions * spreads**exponent @ directions.T


def _mapped(target: Events, known: Events, anchors: Events, fixed: list[int]) -> Events:
    """The target under the ridge-regularised affine map that takes `known` to `anchors`."""
    before, after = (events.means - events.means.mean(0) for events in (known, anchors))
    change = np.linalg.solve(
        before.T @ before + _RIDGE * _pooled(target), before.T @ (after - before)
    )
    offsets = target.means - known.means.mean(0)
    means = anchors.means.mean(0) + offsets + offsets @ change
    colour = _power(_pooled(anchors), 0.5) @ _power(_pooled(known), -0.5)
    covariances = colour @ target.covariances @ colour.T
    means[fixed], covariances[fixed] = anchors.means, anchors.covariances
    return replace(target, means=means, covariances=covariances)


class _Placement:
    """Least squares over the free means' steps from the baseline, in whitened units."""

    def __init__(
        self,
        target: Events,
        baseline: Events,
        fixed: list[int],
        blocks: np.ndarray,
        strength: float,
    ) -> None:
        self.start, self.blocks, self.pull = baseline.means, blocks, strength**0.5
        self.free = np.setdiff1d(range(len(target)), fixed)
        self.root = np.linalg.cholesky(_pooled(baseline))
        self.size = len(self.free) * len(self.root)
        first, second = np.triu_indices(len(target), 1)
        moving = np.isin(first, self.free) | np.isin(second, self.free)
        self.first, self.second = first, second = first[moving], second[moving]
        self.wanted = target.structure(blocks.shape[1])[:, first, second].T
        spreads = baseline.covariances[:, blocks[:, :, None], blocks[:, None]]
        pooled = spreads[first] + spreads[second]
        self.precisions = np.linalg.inv(pooled) / 4
        origin = np.zeros(blocks.shape[1])
        self.floors = bhattacharyya(origin, spreads[first], origin, spreads[second]) + 1e-12

    def means(self, steps: np.ndarray) -> np.ndarray:
        means = self.start.copy()
        means[self.free] += steps.reshape(-1, len(self.root)) @ self.root.T
        return means

    def _distances(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each pair's distance in each stream, and its slope in the first one's mean."""
        means = self.means(steps)
        gaps = (means[self.first] - means[self.second])[:, self.blocks]
        pulls = (self.precisions @ gaps[..., None])[..., 0]
        distances = np.sqrt((gaps * pulls).sum(-1) + self.floors)
        return distances, pulls / distances[..., None]

    def residuals(self, steps: np.ndarray) -> np.ndarray:
        return np.r_[(self._distances(steps)[0] - self.wanted).ravel(), self.pull * steps]

    def jacobian(self, steps: np.ndarray) -> np.ndarray:
        slopes = np.einsum("psw,swf->psf", self._distances(steps)[1], self.root[self.blocks])
        signs = 1.0 * (self.first[:, None] == self.free) - (self.second[:, None] == self.free)
        rows = (signs[:, None, :, None] * slopes[:, :, None]).reshape(-1, self.size)
        return np.vstack([rows, self.pull * np.eye(self.size)])
