"""The random effects of groups that a fit has not seen, inferred from their own frames.

The fit's draws stay as they are. At each, a new group's effects get Laplace's approximation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sonorant.data.batch import Batch
from sonorant.distributions.families import unwrapped
from sonorant.inference.model import Features
from sonorant.inference.program.program import Program
from sonorant.runtime.compiled import compiled

type Effects = Float[np.ndarray, "groups effects"]
type Matrices = Float[np.ndarray, "groups effects effects"]
type Objective = Callable[[Effects], tuple[Float[np.ndarray, " groups"], Effects]]

_LEAST_DRAWS, _STARTS = 100, 20
# In the prior's standard deviations: the step over which a slope's change is taken.
_PROBE = 1e-3
# The proposals for a density: what share of the evidence each has, and its draws. The wider ones
# serve a group's early frames.
_TEMPERINGS = {1.0: 100, 0.5: 30, 0.1: 30, 0.0: 40}


def count_new(program: Program, batch: Batch) -> int:
    if batch.groups is None or not program.model.takes_new_groups:
        return 0
    return max(0, int(np.max(batch.groups)) + 1 - len(program.group_names))


def at_their_mode(program: Program, features: Features, batch: Batch) -> Features:
    """The features, with each new group's most probable effects."""
    if not count_new(program, batch):
        return features
    posterior = _Laplace(program, features, batch)
    return posterior.with_effects(features, posterior.mode)


def given_their_frames(program: Program, draws: list[Features], batch: Batch) -> list[Features]:
    """The draws, each with the new groups' effects drawn too. A lone estimate becomes many."""
    if not count_new(program, batch):
        return draws
    return _importance_draws(program, draws, batch, {1.0: max(len(draws), _LEAST_DRAWS)}).draws


class Weighted(NamedTuple):
    """Weighted so, each row's draws are from the prior of its group's effects."""

    draws: list[Features]
    log_weights: Float[np.ndarray, "draws rows"]


def weighted_draws(program: Program, draws: list[Features], batch: Batch) -> Weighted:
    """For importance sampling of what depends on only some of a new group's frames."""
    if not count_new(program, batch):
        return Weighted(draws, np.zeros((len(draws), len(batch.lengths))))
    return _importance_draws(program, draws, batch, _TEMPERINGS)


def from_their_prior(program: Program, draws: list[Features], batch: Batch) -> list[Features]:
    """The draws, with effects for a new group of which nothing is known yet."""
    if not count_new(program, batch):
        return draws
    rng, found = np.random.default_rng(0), []
    for number in range(sum(_TEMPERINGS.values())):
        features = draws[number % len(draws)]
        spreads = _spreads(program, features)
        found.append(features | _by_site(program, spreads * rng.normal(size=(1, len(spreads)))))
    return found


def _by_site(program: Program, effects: Any) -> dict[str, Any]:
    sites, first = {}, 0
    for site in program.structure.group_effects:
        size = int(np.prod(site.shape[:-1]))
        sites[site.name] = effects[:, first : first + size].T.reshape(*site.shape[:-1], -1)
        first += size
    return sites


def _spreads(program: Program, features: Features) -> Float[np.ndarray, " effects"]:
    with jax.enable_x64(True):
        return np.concatenate(jax.device_get(_spreads_by_site(program, features)))


@compiled
def _spreads_by_site(program: Program, features: Features) -> list[Array]:
    latent = program.run(features).latent
    return [
        jnp.broadcast_to(unwrapped(latent[site.name]["fn"]).scale, site.shape)[..., 0].ravel()
        for site in program.structure.group_effects
    ]


@compiled
def _with_slope(
    program: Program, features: Features, batch: Batch, effects: Array
) -> tuple[Array, Array]:
    """Each row's log-likelihood, and the slope of their sum."""

    def total(effects: Array) -> tuple[Array, Array]:
        by_row = program.process(features | _by_site(program, effects), batch).log_prob(batch)
        return by_row.sum(), by_row

    slope, by_row = jax.grad(total, has_aux=True)(effects)
    return by_row, slope


class _Laplace:
    """The `mode` at some features, and the likelihood's `curvature` there.

    Both are in `units` of those features' spreads, which may be of any size.
    """

    def __init__(self, program: Program, features: Features, batch: Batch) -> None:
        self.program, self.batch, self.units = program, batch, _spreads(program, features)
        self.members = np.asarray(batch.groups) - len(program.group_names)
        shape, rng = (count_new(program, batch), len(self.units)), np.random.default_rng(0)
        objective, unit = self.objective(features, np.ones(shape[1])), np.eye(shape[1])

        # From the typical group, one that lies far off may have its states confused.
        starts = rng.normal(size=(_STARTS, *shape))
        hopeful = _best(objective, starts)
        modes = [_climbed(objective, start, unit[None]) for start in (0 * hopeful, hopeful)]
        self.mode = _best(objective, np.array(modes))

        steps = _PROBE * unit
        changes = [
            objective(self.mode - step)[1] - objective(self.mode + step)[1] for step in steps
        ]
        hessian = np.stack(changes, -1) / (2 * _PROBE)
        sizes, axes = np.linalg.eigh((hessian + hessian.mT) / 2 - unit)
        self.curvature = axes * sizes.clip(0)[:, None] @ axes.mT

    def with_effects(self, features: Features, effects: Effects) -> Features:
        return features | _by_site(self.program, effects * self.units)

    def objective(self, features: Features, precisions: Float[np.ndarray, " effects"]) -> Objective:
        """Each group's log joint density up to a constant, and its slope."""

        def log_joint(effects: Effects) -> tuple[np.ndarray, Effects]:
            with jax.enable_x64(True):
                found = _with_slope(self.program, features, self.batch, effects * self.units)
            (by_row, slope), new = jax.device_get(found), self.members >= 0
            values = np.bincount(self.members[new], by_row[new], len(effects))
            values -= (precisions * effects**2).sum(1) / 2
            slope = np.nan_to_num(slope, posinf=0, neginf=0) * self.units - precisions * effects
            return np.where(values > -1e100, values, -1e100), slope

        return log_joint

    def normals(self, features: Features, shares: list[float]) -> list[tuple[Effects, Matrices]]:
        """At other features: the mean and precision given each share of the evidence."""
        precisions = (self.units / _spreads(self.program, features)) ** 2
        whole = self.curvature + np.diag(precisions)
        axes = np.linalg.inv(np.linalg.cholesky(whole)).mT
        pull = whole @ _climbed(self.objective(features, precisions), self.mode, axes)[..., None]
        each = [share * self.curvature + np.diag(precisions) for share in shares]
        pairs = zip(shares, each, strict=True)
        return [(np.linalg.solve(own, share * pull)[..., 0], own) for share, own in pairs]


def _best(objective: Objective, candidates: Float[np.ndarray, "tries groups effects"]) -> Effects:
    chosen = np.argmax([objective(own)[0] for own in candidates], 0)
    return candidates[chosen, np.arange(len(chosen))]


def _climbed(objective: Objective, start: Effects, axes: Matrices) -> Effects:
    """The mode near the `start`, sought along `axes` in which the posterior is about round."""
    from scipy.optimize import minimize

    def at(flat: np.ndarray) -> Effects:
        return start + (axes @ flat.reshape(*start.shape, 1))[..., 0]

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        values, slope = objective(at(flat))
        return -values.sum(), -(slope[:, None] @ axes).ravel()

    options = {"gtol": 0.02, "ftol": 0, "maxiter": 200}
    return at(minimize(loss, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options).x)


def _log_normal(effects: Effects, mean: Effects, precision: Matrices) -> np.ndarray:
    offsets = (effects - mean)[..., None]
    return (np.linalg.slogdet(precision)[1] - (offsets.mT @ precision @ offsets)[:, 0, 0]) / 2


def _importance_draws(
    program: Program, draws: list[Features], batch: Batch, counts: dict[float, int]
) -> Weighted:
    posterior, rng = _Laplace(program, draws[len(draws) // 2], batch), np.random.default_rng(0)
    sizes = np.array([*counts.values()])
    normals = [posterior.normals(features, [*counts, 0.0]) for features in draws]
    found, log_weights = [], []
    for number, chosen in enumerate(rng.permutation(np.arange(len(sizes)).repeat(sizes))):
        *proposals, prior = normals[number % len(draws)]
        mean, precision = proposals[chosen]
        noise = rng.normal(size=(*mean.shape, 1))
        effects = mean + np.linalg.solve(np.linalg.cholesky(precision).mT, noise)[..., 0]
        each = np.array([_log_normal(effects, *proposal) for proposal in proposals])
        mixture = np.logaddexp.reduce(each + np.log(sizes / sizes.sum())[:, None])
        found.append(posterior.with_effects(draws[number % len(draws)], effects))
        log_weights.append(_log_normal(effects, *prior) - mixture)
    by_row = np.array(log_weights)[:, posterior.members.clip(0)]
    return Weighted(found, np.where(posterior.members >= 0, by_row, 0))
