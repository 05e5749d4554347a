"""Simulation-based calibration (Talts et al., 2018): is an inference method itself right?"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from tqdm.auto import tqdm

from sonorant.data.batch import one_per_row
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import identity
from sonorant.data.loading import as_dataset
from sonorant.inference.draws import Point, draw_blocks, draw_features, spread
from sonorant.inference.fitting import choose_driver, make_job
from sonorant.inference.model import AbstractModel, Features
from sonorant.inference.part import check_count
from sonorant.inference.problem import Problem
from sonorant.inference.program.program import Program
from sonorant.kernels.keys import new_key
from sonorant.runtime.compiled import compiled

QUANTITIES = ("fit to the data", "fit to unrelated data", "fit to its first frames")
_RANKED_DRAWS = 39


class Calibration(NamedTuple):
    """Where the true parameters fell among the posterior's draws, in each simulated study.

    Three log-likelihoods are ranked: of the data, of unrelated data, and of the first frames of
    that. They depend on every parameter, but not on how states are numbered. Under right inference,
    the ranks of each are uniform.

    Attributes:
        ranks: From 0 to 1, of shape (replicates, 3).
    """

    ranks: Float[np.ndarray, "replicates quantities"]

    @property
    def p_value(self) -> float:
        """That of uniform ranks: the least of three Kolmogorov-Smirnov tests, times three."""
        from scipy.stats import kstest

        return float(min(1, len(QUANTITIES) * kstest(self.ranks, "uniform").pvalue.min()))

    def coverage(self, level: float = 0.9) -> Float[np.ndarray, " quantities"]:
        """How often a central posterior interval held the truth.

        Args:
            level: The interval's probability.

        Returns:
            The share of replicates, for each of the three quantities.
        """
        return (abs(self.ranks - 0.5) < level / 2).mean(0)


def calibrate(
    model: AbstractModel,
    num_features: int,
    lengths: Sequence[int],
    method: str,
    replicates: int = 100,
    seed: int = 0,
    *,
    distort: Callable[[np.ndarray], np.ndarray] = lambda values: values,
    limit: float = np.inf,
    **settings: Any,
) -> Calibration:
    """Check a method of inference by simulation-based calibration (Talts et al., 2018).

    It draws parameters from the prior, simulates data, fits it, and ranks the truth among the
    posterior's draws. The priors are those for data of unit scale. A function, or a model that
    takes covariates or sizes from its data, needs `calibrate_like`.

    Args:
        model: One of `sonorant.models`, or any other `AbstractModel`.
        num_features: The features in each frame.
        lengths: The frames in each sequence.
        method: Any method but "em", which has no posterior.
        replicates: How many data sets to simulate and fit.
        seed: The random seed.
        distort: A function of the simulated values, of shape (sequences, frames, features), to
            apply before each fit. It plants an error that the check should find.
        limit: A data set with a larger absolute value is drawn again, which leaves the ranks
            uniform. It and `distort` see the units in which the model works, which are standard
            ones for Gaussian emissions.
        **settings: Those of the method, such as `chains` and `draws`.

    Returns:
        The `ranks` of the truth, with their `p_value` and `coverage`.

    Example:
        ```py
        check = calibrate(GaussianHMM(2), 1, [8, 8], "gibbs", chains=1, draws=100, limit=10)
        print(check.p_value, check.coverage(0.9))
        ```
    """
    if not isinstance(model, AbstractModel):
        raise ValueError("a function has to be checked on data; give it some with calibrate_like")
    check_count("num_features", num_features)
    empty = as_dataset([np.zeros((length, num_features)) for length in lengths])
    program = Program.of(model, identity(num_features), empty)
    return _calibrated(program, empty, method, replicates, seed, distort, limit, settings)


def calibrate_like(
    model: AbstractModel | Callable,
    data: Any,
    method: str,
    replicates: int = 100,
    seed: int = 0,
    *,
    distort: Callable[[np.ndarray], np.ndarray] = lambda values: values,
    limit: float = np.inf,
    **settings: Any,
) -> Calibration:
    """`calibrate` for a study's own design, with the priors that a fit to its data would have.

    Args:
        model: Anything that `sonorant.fit` takes as a sequence model, a function included.
        data: The study, whose lengths, columns, covariates and groups the simulations take. They
            miss no values. Under a `GroupVector`, each sequence is simulated as a group of its own.
        method: Any method but "em", which has no posterior.
        replicates: How many data sets to simulate and fit.
        seed: The random seed.
        distort: A function of the simulated values, of shape (sequences, frames, features), to
            apply before each fit. It plants an error that the check should find.
        limit: A data set with a larger absolute value is drawn again, which leaves the ranks
            uniform. It and `distort` see the units in which the model works, which are standard
            ones for Gaussian emissions.
        **settings: Those of the method, such as `chains` and `draws`.

    Returns:
        The `ranks` of the truth, with their `p_value` and `coverage`.

    Example:
        ```py
        model = HMM(2, {"count": "poisson"}, transition_inputs="dose")
        check = calibrate_like(model, "study.csv", "gibbs", chains=1, draws=100, limit=200)
        ```
    """
    job = make_job(model, data, method, seed, **settings)
    return _calibrated(job.program, job.data, method, replicates, seed, distort, limit, settings)


def _calibrated(
    program: Program,
    design: Dataset,
    method: str,
    replicates: int,
    seed: int,
    distort: Callable[[np.ndarray], np.ndarray],
    limit: float,
    settings: dict[str, Any],
) -> Calibration:
    check_count("replicates", replicates)
    if method == "em":
        raise ValueError("em has no posterior to calibrate")
    driver, rng = choose_driver(program.model, method, settings), np.random.default_rng(seed)
    packing = one_per_row(design.lengths)
    frames = [np.zeros_like(program.encoding.apply(own)) for own in design]
    groups = None if program.training is None else design.group_index
    batch, ranks = packing.batch(frames, float, inputs=design.inputs, groups=groups), []
    with jax.enable_x64(True):
        template = Problem(program, jax.device_put(batch))
        pairs = (
            [_simulate(template, new_key(rng)) for _ in range(2)] for _ in range(100 * replicates)
        )
        within = (pair for pair in pairs if not abs(np.asarray(pair[0][1])).max() > limit)
        for (truth, data), (_, other) in itertools.islice(within, replicates):
            values = jax.device_put(distort(np.asarray(data)))
            problem = template.with_batch(template.batch._replace(values=values))
            outcome = driver.run(problem, rng, tqdm(disable=True))
            features = outcome.features
            if outcome.statistics is not None:
                features = draw_features(problem, outcome.statistics, rng, _RANKED_DRAWS)
            true, *drawn = (
                _quantities(problem, one, other)
                for one in (truth, *spread(features, _RANKED_DRAWS))
            )
            below = (np.array(drawn) < np.asarray(true)).sum(0)
            ranks.append((below + rng.random(len(below))) / (len(drawn) + 1))
    if len(ranks) < replicates:
        raise ValueError(f"under 1% of the prior's data sets lie within the limit of {limit}")
    return Calibration(np.array(ranks))


@compiled
def _simulate(problem: Problem, key: PRNGKeyArray) -> tuple[Features, Array]:
    """Parameters and data from the prior."""
    prior_key, data_key = jax.random.split(key)
    truth = Point(draw_blocks(problem, None, prior_key), None).features(problem)
    values = problem.process(truth).simulate(data_key, problem.batch)
    return truth, values * problem.batch.valid[..., None]


@compiled
def _quantities(problem: Problem, features: Features, other: Array) -> Array:
    process, batch = problem.process(features), problem.batch
    both = jax.numpy.stack([batch.values, other])
    own, fresh = jax.lax.map(
        lambda values: process.log_predictive(batch._replace(values=values)), both
    )
    return jax.numpy.stack([own.sum(), fresh.sum(), fresh[:, 0].sum()])
