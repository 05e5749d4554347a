"""The number of states: the moves that change it, its limit, and what is said of it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import gammaln, softmax
from scipy.stats import chisquare

import sonorant
from sonorant.data.batch import one_per_row
from sonorant.distributions.process import Assignment
from sonorant.inference.drivers.split_merge import split_or_merge
from sonorant.inference.problem import Outcome, Problem
from sonorant.inference.program.program import Program
from sonorant.kernels.keys import new_key
from sonorant.models import Categorical, StickBreakingHMM

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning"),
]


def log_joint(path, symbols):
    """Three states with sticks of concentration 1, and two symbols with Dirichlet(1/2)."""
    rows, emitted = np.zeros((4, 3)), np.zeros((3, 2))
    np.add.at(rows, ([3, *path[:-1]], path), 1)
    np.add.at(emitted, (path, symbols), 1)
    taken, left = 1 + rows[:, :2], 1 + rows[:, :0:-1].cumsum(1)[:, ::-1]
    sticks = gammaln(taken) + gammaln(left) - gammaln(taken + left)
    return sticks.sum() + gammaln(emitted + 0.5).sum() - gammaln(emitted.sum(1) + 1).sum()


@pytest.mark.extended
def test_splits_and_merges_leave_the_exact_posterior_unchanged(x64):
    symbols, count = [0, 0, 1, 1], 8000
    data = sonorant.load([np.array(symbols, float)])
    program = Program.of(*StickBreakingHMM(3, Categorical(2)).adapt(data))
    problem = Problem(
        program, jax.device_put(program.batch(data, one_per_row(data.lengths), float))
    )
    paths = np.array(list(itertools.product(range(3), repeat=4)), np.int32)
    exact = softmax([log_joint(path, symbols) for path in paths])
    starts = paths[np.random.default_rng(0).choice(len(paths), count, p=exact)]

    def moved(inputs):
        def move(path, key):
            return split_or_merge(problem, problem.priors(), path, key), None

        return jax.lax.scan(move, Assignment(inputs[0][None]), inputs[1])[0].states[0]

    keys = jax.random.split(new_key(np.random.default_rng(0)), (count, 5))
    ends = np.asarray(jax.lax.map(moved, (jnp.asarray(starts), keys)))
    assert (ends != starts).any(1).mean() > 0.5
    assert chisquare(np.bincount(ends @ [27, 9, 3, 1], minlength=81), count * exact).pvalue > 1e-3


@pytest.fixture(scope="module")
def crowded():
    """26 plain states, which the default limit of 20 cannot hold."""
    rng = np.random.default_rng(0)
    means = 10.0 * np.array(list(itertools.product(range(6), range(5))))[:26]
    frames = rng.normal(means[np.repeat(np.arange(78) % 26, 12)])
    return sonorant.fit(StickBreakingHMM(emission="diagonal"), frames, restarts=2, move_sweeps=0)


@pytest.mark.extended
def test_a_default_limit_grows_until_there_is_room(crowded):
    assert crowded.states_used > 20 and len(crowded.occupancy) == 40
    assert not crowded.states_used_posterior
    assert str(crowded.state_count).endswith("the range over 2 independent fits")


def with_counts(counts, starts, method="gibbs"):
    """A fit of at most 12 states whose draws have these numbers of states."""
    data = sonorant.load([np.arange(50.0) % 7.3])
    program = Program.of(*StickBreakingHMM(12).adapt(data))
    occupancy = 100.0 * (np.arange(12) < np.array(counts)[..., None])
    trace = np.random.default_rng(0).normal(size=np.shape(counts))
    outcome = Outcome(
        {}, None, 0, True, trace, {"occupancy": occupancy}, {"states_by_start": starts}
    )
    return sonorant.Fit(program, method, {}, data, {}, outcome)


MIXING = np.random.default_rng(1).choice([4, 5, 6], (2, 400), p=[0.6, 0.35, 0.05])


@pytest.mark.parametrize(
    ("counts", "starts", "method", "said"),
    [
        (MIXING, [4, 4, 5], "gibbs", "4 to 5, with posterior probability of 90% or more"),
        ([[4] * 400, [6] * 400], [4, 6], "gibbs", "4 to 6, the range over 2 independent fits"),
        ([[4] * 400] * 2, [4, 7, 8], "gibbs", "4 to 8, the range over 3 independent fits"),
        (MIXING[:1], [4], "gibbs", "4, in one fit"),
        ([[5]], [5], "vi", "5, in one fit"),
        ([[12]], [12], "vi", "at least 12, which is near the limit"),
    ],
    ids=["agree", "stuck apart", "stuck together", "one chain", "optimum", "full"],
)
def test_only_chains_that_agree_give_probabilities(counts, starts, method, said):
    fit = with_counts(counts, starts, method)
    assert str(fit.state_count) == said
    assert bool(fit.states_used_posterior) == ("probability" in said)
