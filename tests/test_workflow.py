"""ArviZ export, comparison, calibration and the report."""

import json
from html.parser import HTMLParser

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from oracles import base_data, model_log_likelihood, rotations
from typer.testing import CliRunner

import sonorant
from sonorant import SonorantWarning
from sonorant.cli import app
from sonorant.data.synthetic import FIVE_STATES
from sonorant.inference import Comparison, Ranking, calibrate
from sonorant.inference.misfit import worst_distribution, worst_persistence
from sonorant.models import (
    LDS,
    Categorical,
    GaussianHMM,
    GaussianMixture,
    StickBreakingHMM,
    StickyHDPHMM,
    SupervectorHMM,
    SwitchingLDS,
)
from sonorant.plots import write_report

pytestmark = pytest.mark.usefixtures("quick_compile")

FRAMES, LABELS = base_data()
SHORT = FIVE_STATES.sample(0, 120, 8)[0]


@pytest.fixture(scope="module")
def sampled():
    return {
        f"{count} states": sonorant.fit(GaussianHMM(count, "diagonal"), SHORT, "gibbs")
        for count in (1, 5)
    }


@pytest.fixture(scope="module")
def variational():
    return {f"{count} states": sonorant.fit(GaussianHMM(count), FRAMES) for count in (2, 3)}


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.mark.filterwarnings("ignore")
@pytest.mark.extended
def test_arviz_works_on_the_export_unchanged(sampled, tmp_path):
    trees = {name: fit.to_arviz() for name, fit in sampled.items()}
    tree, fit = trees["5 states"], sampled["5 states"]
    assert tree.posterior["transition"].dims == ("chain", "draw", "state", "next_state")
    assert (
        az.summary(tree, var_names=["means", "sorted_occupancy"], round_to="none").r_hat.max()
        < 1.05
    )
    assert list(az.compare(trees).index) == ["5 states", "1 states"]
    # `compare` takes 1,000 evenly spaced draws, however long the chains grew.
    table = tree.log_likelihood["observations"].to_numpy().reshape(-1, len(SHORT))
    picks = np.linspace(0, len(table) - 1, 1000).round().astype(int)
    same = az.from_dict({"log_likelihood": {"observations": table[None, picks]}})
    assert_allclose(az.loo(same, reff=1).elpd, sonorant.compare(sampled)[0].elpd, atol=0.05)

    draw = {name: tree.posterior[name].to_numpy()[1, 7] for name in fit.parameters}
    expected = model_log_likelihood(draw, SHORT[0][:4])
    steps = tree.one_step_log_likelihood["observations"]
    assert_allclose(steps.sel(chain=1, draw=7)[:4].sum(), expected)
    assert_allclose(
        steps.sel(chain=1, draw=7)[:8].sum(), tree.log_likelihood["observations"][1, 7, 0]
    )
    assert_array_equal(tree.observed_data["observations"], np.vstack(SHORT))
    assert_allclose(tree.posterior_predictive["observations"].std(), np.std(SHORT), rtol=0.05)
    assert tree.prior["means"].std("draw").min() > 10 * tree.posterior["means"].std("draw").max()

    az.plot_trace(tree, var_names=["log_likelihood_total"], backend="none")
    az.plot_ppc_dist(tree, backend="none")
    tree.to_netcdf(tmp_path / "fit.nc")
    assert (
        xarray.open_datatree(tmp_path / "fit.nc").posterior["means"].equals(tree.posterior["means"])
    )


@pytest.mark.parametrize("model", [LDS(2), SupervectorHMM(2, 1)], ids=["lds", "supervector"])
@pytest.mark.extended
@pytest.mark.exhaustive
def test_groups_are_the_unit_of_the_likelihood(model):
    data = sonorant.load(np.split(rotations(0)[0], 4), groups=["a", "b", "a", "c"])
    fit = sonorant.fit(model, data, "em", restarts=1)
    pointwise, scores = fit.to_arviz().log_likelihood["observations"], fit.score()
    assert_allclose(pointwise.sel(group="a").item(), scores[0] + scores[2])


@pytest.mark.extended
def test_labels_are_aligned_although_the_sampler_swaps_them():
    fit = sonorant.fit(StickBreakingHMM(6, "diagonal"), FRAMES[:100], "gibbs")
    used = fit.occupancy > 10
    assert used.sum() == 3
    assert (
        az.rhat(fit.draws()["means"][:, :, used].reshape(4, -1, 6), chain_axis=0, draw_axis=1).max()
        < 1.05
    )
    assert fit.draws()["means"][:, :, used].std((0, 1)).max() < 0.35
    assert fit.states_used_posterior[3] > 0.5


@pytest.mark.extended
def test_mixture_components_are_aligned():
    frames = np.random.default_rng(0).normal(np.tile([-3, 3], 50))
    fit = sonorant.fit(GaussianHMM(1, GaussianMixture(2)), frames, "gibbs")
    assert_allclose(np.sort(fit.parameters["means"].ravel()), [-3, 3], atol=0.3)


@pytest.mark.extended
def test_importance_sampling_agrees_with_refitting(sampled, optimized):
    quick, slow = sonorant.compare(sampled), sonorant.compare(sampled, method="k-fold")
    assert (quick.method, slow.method) == ("loo", "k-fold")
    assert [ranking.run for ranking in quick] == ["5 states", "1 states"]
    assert_allclose(
        [ranking.elpd for ranking in quick], [ranking.elpd for ranking in slow], atol=15
    )


@pytest.mark.extended
@pytest.mark.exhaustive
def test_an_influential_sequence_forces_a_refit():
    data = [*SHORT[:-1], SHORT[-1] + 60]
    result = sonorant.compare([sonorant.fit(GaussianHMM(1, "diagonal"), data, "gibbs")])
    assert result.method == "k-fold"
    assert "Pareto k reaches" in result.reason


@pytest.mark.extended
def test_one_long_sequence_is_validated_forwards(variational):
    result = sonorant.compare(variational, folds=2)
    assert (result.method, result[0].run, result[0].frames) == ("forward", "3 states", 150)
    by_hand = [
        sonorant.fit(GaussianHMM(3), FRAMES[:end]).log_predictive(FRAMES)[0][end : end + 75]
        for end in (150, 225)
    ]
    assert_allclose(result[0].elpd, np.sum(by_hand), atol=0.5)
    assert result[1].elpd_diff < -3 * result[1].se_diff


def test_held_out_scores_and_their_errors(variational):
    unseen = list(np.random.default_rng(1).normal(FRAMES.reshape(12, 25, 2), 0.1))
    best, other = sonorant.compare(variational, unseen)
    scores = [variational[ranking.run].score(unseen) for ranking in (best, other)]
    assert_allclose([best.elpd, best.se], [scores[0].sum(), 12**0.5 * scores[0].std(ddof=1)])
    assert_allclose(other.se_diff, 12**0.5 * (scores[0] - scores[1]).std(ddof=1))
    with pytest.warns(SonorantWarning, match="also trained on"):
        sonorant.compare(variational, FRAMES)


@pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning")
def test_fits_of_different_things_are_refused(variational):
    fit = variational["3 states"]
    with pytest.raises(ValueError, match="different data"):
        sonorant.compare([fit, sonorant.fit(GaussianHMM(3), FRAMES[::-1])])
    with pytest.raises(ValueError, match="score different things"):
        sonorant.compare([fit, sonorant.fit(GaussianHMM(3, Categorical(8)), FRAMES)])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


@pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning")
@pytest.mark.extended
def test_a_saved_fit_and_its_pages_keep_every_notice(tmp_path):
    table = pd.DataFrame({"<b>x": FRAMES[:, 0], "flat": 1.0, "remark": "none given"})
    data = sonorant.load(table)
    sonorant.fit(GaussianHMM(3), data, max_iterations=2, restarts=1).save(tmp_path / "run")
    fit = sonorant.load_fit(tmp_path / "run")
    assert len(fit.notices) == 3
    for notice, expected in zip(fit.notices, ("remark", "flat", "did not converge"), strict=True):
        assert expected in notice
    write_report(fit, tmp_path / "report.html", intervals=False)
    assert "differ most in <b>x" in Page(tmp_path / "report.html").text
    (tmp_path / "notebook.html").write_text(fit._repr_html_())
    for name in "report", "notebook":
        page = Page(tmp_path / f"{name}.html")
        assert all(text in page.text for text in [*fit.notices, "do not rely", "means[0, <b>x]"])


def test_predictive_checks_name_the_feature_that_a_model_misses():
    rng = np.random.default_rng(0)
    frames, replicas = rng.normal(size=(2000, 3)), rng.normal(size=(40, 2000, 3))
    frames[::7, 0] = np.nan

    def worst(frames):
        given = sonorant.load(np.split(frames, 4)), replicas, (0, 1, 2)
        return worst_distribution(*given), worst_persistence(*given)

    # Rounding is no misfit.
    assert all(misfit.size < 1 for misfit in worst(np.round(2 * frames) / 2))
    frames[:, 1] = rng.exponential(size=2000) - 1
    frames[1:, 2] = (frames[1:, 2] + frames[:-1, 2]) / 2**0.5
    shape, memory = worst(frames)
    assert (shape.feature, memory.feature) == (1, 2)
    assert min(shape.size, memory.size) > 1
    assert_allclose([memory.observed, memory.simulated], [0.5, 0], atol=0.05)


@pytest.mark.parametrize(("error", "expected"), [(4, "It leads <b> by 10.0"), (6, "cannot tell")])
def test_a_comparison_says_whether_its_lead_could_be_chance(error, expected):
    rows = Ranking("a", -90, 20, 0, 0, 50, "loo"), Ranking("<b>", -100, 20, -10, error, 50, "loo")
    comparison = Comparison(rows, "")
    assert expected in comparison.conclusion
    assert "<b>" not in comparison._repr_html_()


@pytest.mark.extended
def test_the_commands_rank_and_report_with_names_as_text(tmp_path):
    name, table = r"<script>$\x$", tmp_path / "a$^$b.csv"
    np.savetxt(table, FRAMES, delimiter=",", header=f"{name},y", comments="")
    runs = [tmp_path / "<i>$two_$", tmp_path / "three"]
    for folder, states in zip(runs, (2, 3), strict=True):
        run("fit", "hmm", table, "--out", folder, "--states", states)
    ranking = json.loads(run("compare", *runs, "--json"))
    assert [row["run"] for row in ranking] == [str(runs[1]), str(runs[0])]
    assert ranking[0]["elpd"] > ranking[1]["elpd"] + ranking[0]["se"]
    run("report", *runs, "--out", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert not page.tags & {"script", "i", "link"}
    assert name in page.text
    assert f"{runs[1]} predicts unseen data best. It leads {runs[0]}" in page.text
    assert f"means[0, {name}]" in page.text
    assert len(page.sources) == 13
    assert all(source.startswith("data:image/png") for source in page.sources)


@pytest.mark.extended
@pytest.mark.parametrize(
    "model",
    [
        GaussianHMM(2, "diagonal"),
        StickBreakingHMM(3, "diagonal"),
        StickyHDPHMM(3, "diagonal"),
        SupervectorHMM(2, 1),
        LDS(1),
        SwitchingLDS(2, 1),
    ],
    ids=lambda model: model.name,
)
def test_calibration_passes(model, optimized):
    assert calibrated(model).p_value > 0.01


@pytest.mark.extended
def test_calibration_catches_a_planted_error(optimized):
    distorted = calibrated(GaussianHMM(2, "diagonal"), distort=lambda values: 1.5 * values)
    assert distorted.p_value < 0.001


def calibrated(model, **others):
    settings = {"chains": 1, "warmup": 25, "draws": 50, "restarts": 1, "limit": 10}
    return calibrate(model, 1, [8, 8], "gibbs", 100, **settings, **others)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda data: None, "calibrate_like"),
        (GaussianHMM(2, "categorical"), "needs num_symbols"),
        (GaussianHMM(2, emission_inputs=0), "takes covariates"),
    ],
)
def test_calibration_names_what_a_model_needs_from_data(model, message):
    with pytest.raises(ValueError, match=message):
        calibrated(model)
