"""Families, labels, covariates and the table of parameters, against SciPy and published fits."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from tiers import methods
from typer.testing import CliRunner

import sonorant
from sonorant.cli import app
from sonorant.models import HMM, Binomial, Gamma

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning"),
]
STATES = np.repeat(np.arange(20) % 2, 20)
# Each column's family, its two states' parameters, and SciPy's distribution for them.
COLUMNS = {
    "a": ("poisson", {"rates": [2, 9]}, stats.poisson),
    "b": (
        "negative-binomial",
        {"means": [3, 20], "sizes": [2, 2]},
        lambda mean, size: stats.nbinom(size, size / (size + mean)),
    ),
    "c": ("bernoulli", {"probabilities": [0.3, 0.8]}, stats.bernoulli),
    "d": (Binomial(7), {"probabilities": [0.3, 0.8]}, lambda p: stats.binom(7, p)),
    "e": (
        "gamma",
        {"means": [1, 5], "deviations": [0.5, 2]},
        lambda mean, deviation: stats.gamma((mean / deviation) ** 2, scale=deviation**2 / mean),
    ),
    "f": (
        "lognormal",
        {"medians": [10, 40], "log_deviations": [0.3, 0.6]},
        lambda median, deviation: stats.lognorm(deviation, scale=median),
    ),
    "g": (
        "beta",
        {"means": [0.2, 0.7], "precisions": [8, 20]},
        lambda mean, precision: stats.beta(mean * precision, (1 - mean) * precision),
    ),
    "h": (
        "von-mises",
        {"mean_angles": [2.8, -1], "concentrations": [3, 6]},
        lambda angle, concentration: stats.vonmises(concentration, angle),
    ),
}


def forward(initial, steps, scores):
    """The log-likelihood. `steps` has the matrix of the move into each frame."""
    steps = np.broadcast_to(steps, (len(scores), *steps.shape[-2:]))
    logs = np.log(initial) + scores[0]
    for step, score in zip(steps[1:], scores[1:], strict=True):
        logs = special.logsumexp(logs[:, None], 0, b=step) + score
    return special.logsumexp(logs)


@pytest.mark.extended
def test_every_family_recovers_its_parameters_and_scores_as_scipy_does():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            column: law(*np.array([*truth.values()])[:, STATES]).rvs(random_state=rng)
            for column, (_, truth, law) in COLUMNS.items()
        }
    )
    table = table.mask(rng.random(table.shape) < 0.05)
    model = HMM(2, {column: own[0] for column, own in COLUMNS.items()})
    fit = sonorant.fit(model, table, "em", restarts=1)
    found, scores = fit.parameters, 0
    order = np.argsort(found["a.rates"][:, 0])
    for column, (_, truth, law) in COLUMNS.items():
        own = np.array([found[f"{column}.{name}"][:, 0] for name in truth])
        assert_allclose(own[:, order], [*truth.values()], rtol=0.3, err_msg=column)
        each = law(*own)
        density = each.logpdf if hasattr(each, "logpdf") else each.logpmf
        scores += np.nan_to_num(density(table[[column]].to_numpy()))
    expected = forward(found["initial"], found["transition"], scores)
    assert_allclose(fit.score().sum(), expected, atol=1e-3)
    ends = [np.r_[scores[:21], [scores[21] + np.where(own, 0, -np.inf)]] for own in np.eye(2)]
    joint = [forward(found["initial"], found["transition"], own) for own in ends]
    assert_allclose(np.log(fit.filtered()[0][21]), special.log_softmax(joint), atol=1e-3)


@pytest.mark.parametrize(
    ("family", "value"),
    [
        ("poisson", -1),
        ("negative-binomial", 0.5),
        ("bernoulli", 2),
        (Binomial(3), 4),
        ("gamma", -0.1),
        (Gamma(zeros=False), 0),
        ("beta", 1),
        ("von-mises", 90),
    ],
)
def test_a_value_outside_the_support_is_refused_by_its_row(family, value):
    values = np.full(30, 0.5 if family == "beta" else 1.0)
    values[16] = value
    with pytest.raises(ValueError, match=f"row 17 of .* is {value}, but"):
        sonorant.fit(HMM(2, family), values, "em")


def choices(frames=1500):
    """Pay drives a move to the state in which choices follow the stimulus."""
    rng = np.random.default_rng(1)
    pay, stimulus = rng.normal(3, 2, frames), rng.normal(size=frames)
    drug = rng.choice(["none", "some"], frames)
    states = [0]
    for own in pay[1:]:
        leaving = special.expit(-3 + (own - 3) * (-0.5 if states[-1] else 0.7))
        states.append(states[-1] ^ (rng.random() < leaving))
    states = np.array(states)
    right = rng.random(frames) < special.expit(2.5 * states * stimulus)
    speed = rng.normal(100 + 10 * states + 3 * (drug == "some"), 2)
    choice = np.where(right, "right", "left")
    columns = {"choice": choice, "speed": speed, "stimulus": stimulus, "drug": drug, "pay": pay}
    return pd.DataFrame(columns)


DRIVEN = HMM(
    2,
    {"choice": "bernoulli", "speed": "gaussian"},
    emission_inputs=["stimulus", "drug"],
    transition_inputs="pay",
)


@pytest.mark.parametrize("method", methods("em"))
def test_covariates_act_on_emissions_and_on_the_move_into_their_row(method, optimized, tmp_path):
    table = choices()
    brief = {"chains": 1, "warmup": 100, "draws": 100} if method in ("gibbs", "nuts") else {}
    fit = sonorant.fit(DRIVEN, table, method, restarts=1, **brief)
    found = fit.parameters
    idle, engaged = np.argsort(found["speed.means"][:, 0])
    assert_allclose(found["choice.slopes"][[idle, engaged], 0], [[0, 0], [2.5, 0]], atol=0.5)
    assert_allclose(found["speed.slopes"][:, 0], [[0, 3], [0, 3]], atol=0.4)
    moves = found["transition_slopes"][..., 0]
    assert_allclose([moves[idle, engaged], moves[engaged, idle]], [0.7, -0.5], atol=0.25)
    if method != "em":
        return
    inputs = np.c_[table.stimulus, table.drug == "some", table.pay]
    inputs = inputs - inputs.mean(0)
    odds = (
        special.logit(found["choice.probabilities"].T)
        + inputs[:, :2] @ found["choice.slopes"][:, 0].T
    )
    means = found["speed.means"].T + inputs[:, :2] @ found["speed.slopes"][:, 0].T
    scores = stats.bernoulli.logpmf(table[["choice"]] == "right", special.expit(odds))
    scores += stats.norm.logpdf(table[["speed"]], means, found["speed.covariances"].ravel() ** 0.5)
    steps = special.softmax(np.log(found["transition"]) + inputs[:, 2, None, None] * moves, -1)
    assert_allclose(fit.score().sum(), forward(found["initial"], steps, scores), atol=1e-3)

    fit.save(tmp_path / "run")
    again = sonorant.load_fit(tmp_path / "run")
    assert_allclose(again.score(table.iloc[:, ::-1]), fit.score())
    with pytest.raises(ValueError, match="'much' is new in the column drug"):
        again.score(table.replace("some", "much"))


def test_labels_are_numbered_alike_in_every_file(tmp_path):
    (tmp_path / "a.csv").write_text("song,level\nwren,1.5\n wren ,2.5\n,0.1\n")
    (tmp_path / "b.csv").write_text("song,level\nlark,0.5\nwren,1.1\nowl,4.2\n")
    first, second = sonorant.load(tmp_path, columns="song", factors="song")
    assert_allclose(np.c_[first, second].T, [[2, 2, np.nan], [0, 2, 1]])
    (tmp_path / "c.csv").write_text("song,level\nWren,0.5\nlark,0.7\n")
    with pytest.raises(ValueError, match="both 'wren' and 'Wren'"):
        sonorant.load(tmp_path, columns="song", factors="song")


def test_labels_survive_typing_and_never_hide_a_mistyped_first_row(tmp_path):
    def read(rows):
        (tmp_path / "a.csv").write_text("drug,level\n" + rows)
        return sonorant.load(tmp_path / "a.csv", columns=["drug", "level"], factors="drug")[0]

    typed = read("high dose,1.5\nnone,-\n,2\nhigh\u00a0dose,3\n")
    assert_allclose(typed.T, [[0, 1, np.nan, 0], [1.5, np.nan, 2, 3]])
    with pytest.raises(ValueError, match=r"line 2, column level: 'about 1' is not a number"):
        read("low,about 1\nhigh,2\nlow,3\n")


@pytest.mark.extended
def test_summary_gives_the_exact_interval_of_one_rate(tmp_path):
    counts = np.random.default_rng(0).poisson(4, 200)
    pd.DataFrame({"calls": counts}).to_csv(tmp_path / "calls.csv", index=False)
    run = str(tmp_path / "run")
    options = ["--states", "1", "--emission", "calls=poisson", "--method", "em", "--out", run]
    assert (
        not CliRunner().invoke(app, ["fit", "hmm", str(tmp_path / "calls.csv"), *options]).exit_code
    )
    rows = json.loads(CliRunner().invoke(app, ["summary", run, "--json"]).stdout)
    [row] = (row for row in rows if "rates" in row["name"])
    exact = stats.gamma(counts.sum(), scale=1 / 200)
    expected = exact.mean(), *exact.interval(0.9)
    assert_allclose([row["mean"], row["low"], row["high"]], expected, atol=0.05)


@pytest.mark.extended
@pytest.mark.exhaustive
def test_textbook_fits_reach_the_published_likelihoods(corpora):
    def likelihood(model, data):
        return sonorant.fit(model, data, "em").score().sum()

    series = corpora / "series"
    assert_allclose(likelihood(HMM(3, "poisson"), series / "quakes.csv"), -328.528, atol=0.1)
    flat = HMM(3, "poisson", "stationary", priors=["rates=Uniform(0, 60)"])
    stationary = sonorant.fit(flat, series / "quakes.csv", "em")
    assert_allclose(stationary.score().sum(), -329.460, atol=0.1)
    rates = np.sort(stationary.parameters["rates"].ravel())
    assert_allclose(rates, [13.146, 19.721, 29.714], atol=0.1)
    speed = pd.read_csv(series / "speed.csv").assign(series=np.repeat([0, 1, 2], [168, 134, 137]))
    mixed = HMM(2, {"rt": "gaussian", "corr": "categorical"})
    assert_allclose(likelihood(mixed, speed), -296.108, atol=0.1)
    elk = HMM(2, {"step": "gamma", "angle": "von-mises"}, transition_inputs="dist_water")
    assert_allclose(likelihood(elk, series / "elk.csv"), -1887.446, atol=0.3)
