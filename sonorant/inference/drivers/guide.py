"""The driver `guide`: a NumPyro autoguide, trained with optax."""

from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from tqdm.auto import tqdm

from sonorant.inference.draws import Point, align, check_finite, observe, starting_point
from sonorant.inference.drivers.ascent import Position
from sonorant.inference.drivers.driver import AbstractDriver
from sonorant.inference.drivers.optimizers import VI
from sonorant.inference.part import check_count, check_positive
from sonorant.inference.problem import NonFiniteError, Outcome, Problem
from sonorant.kernels.keys import new_key
from sonorant.runtime.compiled import compiled
from sonorant.runtime.devices import to_host
from sonorant.runtime.lanes import heavy_step
from sonorant.runtime.parallel import HANDLER_STACK
from sonorant.runtime.progress import begin_stage
from sonorant.runtime.resumable import iterate

_FAMILIES = {
    "normal": "AutoNormal",
    "low-rank": "AutoLowRankMultivariateNormal",
    "multivariate": "AutoMultivariateNormal",
}
_WINDOW = 100
_RATE_CUTS = 4


class Guide(AbstractDriver):
    """The method "guide": a NumPyro autoguide, trained by Adam on the ELBO from a fit by "vi".

    The learning rate is halved whenever the bound's mean over 100 steps rises by less than its
    standard error, and the fourth time is convergence. Pass these settings to `sonorant.fit` as
    keywords.

    Attributes:
        family: The guide's Gaussian: "normal" with independent coordinates, "low-rank", or
            "multivariate" with a full covariance.
        learning_rate: Adam's first rate.
        max_iterations: The most gradient steps, which are taken 100 at a time.
        draws: The draws to take from the trained guide.
        restarts: Those of the first fit by "vi".

    Example:
        ```py
        fit = sonorant.fit(GaussianHMM(3), data, "guide", family="multivariate")
        ```
    """

    name: ClassVar[str] = "guide"
    family: str = "normal"
    learning_rate: float = 0.02
    max_iterations: int = 20_000
    draws: int = 500
    restarts: int | None = None

    def __check_init__(self) -> None:
        if self.family not in _FAMILIES:
            raise ValueError(f"family must be one of {', '.join(_FAMILIES)}, not {self.family!r}")
        check_positive("learning_rate", self.learning_rate)
        check_count("max_iterations", self.max_iterations)
        check_count("draws", self.draws)

    def start(
        self, problem: Problem, point: Point, rate: Array | np.ndarray, key: PRNGKeyArray
    ) -> tuple[Any, Any]:
        import numpyro.infer.autoguide
        import optax

        if not point.sites():
            raise ValueError("every parameter is frozen, so there is nothing to fit")
        start = numpyro.infer.init_to_value(values=point.sites())
        family = getattr(numpyro.infer.autoguide, _FAMILIES[self.family])
        guide = family(problem.unconstrained, init_loc_fn=start, init_scale=0.03)
        trainer = numpyro.infer.SVI(
            problem.unconstrained, guide, optax.adam(rate, b2=0.99), numpyro.infer.Trace_ELBO()
        )
        with HANDLER_STACK:
            return trainer, trainer.init(key)

    def first_position(self, problem: Problem, rng: np.random.Generator, bar: tqdm) -> Position:
        return VI(tolerance=1e-4, restarts=self.restarts).solve(problem, rng, bar)[0].position

    def run(self, problem: Problem, rng: np.random.Generator, bar: tqdm) -> Outcome:
        warm = self.first_position(problem, rng, bar)
        problem = problem.centered_on(warm.statistics)
        point, reference = starting_point(problem, *warm[:2])
        begin_stage(bar, self.name)

        def train(so_far: tuple[Any, int, list[np.ndarray]]) -> tuple[Any, int, list[np.ndarray]]:
            state, cuts, windows = so_far
            state, losses = _train(
                self, problem, point, state, np.array(self.learning_rate / 2**cuts)
            )
            bounds = -np.asarray(losses)
            if not np.isfinite(bounds).all():
                step = len(windows) * _WINDOW + np.isfinite(bounds).argmin() + 1
                raise NonFiniteError(f"the guide's bound was not finite at step {step}")
            standard_error = bounds.std() / _WINDOW**0.5
            if windows and bounds.mean() - windows[-1].mean() < standard_error:
                cuts += 1
            bar.set_postfix(objective=f"{bounds.mean():.1f}", refresh=False)
            bar.update(_WINDOW)
            return state, cuts, [*windows, bounds]

        first: tuple[Any, int, list] = _init(self, problem, point, new_key(rng)), 0, []
        state, cuts, windows = iterate(
            train,
            first,
            lambda s: s[1] >= _RATE_CUTS or len(s[2]) * _WINDOW >= self.max_iterations,
        )
        records = to_host(_sample(self, problem, point, state, reference, new_key(rng)))
        check_finite(records, "drawing from the guide")
        del records["log_likelihood"]
        features, per_draw = align(
            problem, jax.tree.map(lambda values: values[None].copy(), records)
        )
        trace = np.concatenate(windows)[None]
        objective, report = float(windows[-1].mean()), {"iterations": trace.size}
        return Outcome(features, None, objective, cuts >= _RATE_CUTS, trace, per_draw, report)


@compiled
def _init(guide: Guide, problem: Problem, point: Point, key: PRNGKeyArray) -> Any:
    return guide.start(problem, point, jax.numpy.ones(()), key)[1]


@heavy_step
def _train(
    guide: Guide, problem: Problem, point: Point, state: Any, rate: Array | np.ndarray
) -> tuple[Any, Array]:
    trainer, _ = guide.start(problem, point, rate, state.rng_key)
    with HANDLER_STACK:
        return jax.lax.scan(lambda state, _: trainer.update(state), state, length=_WINDOW)


@compiled
def _sample(
    guide: Guide, problem: Problem, point: Point, state: Any, reference: Array, key: PRNGKeyArray
) -> dict[str, Any]:
    trainer, _ = guide.start(problem, point, jax.numpy.ones(()), key)

    def draw(key: PRNGKeyArray) -> dict[str, Any]:
        site_key, path_key = jax.random.split(key)
        with HANDLER_STACK:
            sites = trainer.guide.sample_posterior(site_key, trainer.get_params(state))
        return observe(problem, point.with_sites(sites), reference, path_key)[1]

    return jax.lax.map(draw, jax.random.split(key, guide.draws))
