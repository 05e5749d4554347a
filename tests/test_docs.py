"""The manual's Python examples run as written."""

import importlib
import re
import runpy
from graphlib import TopologicalSorter
from pathlib import Path

import numpy as np
import pytest
import soundfile
import typer.main
from tiers import methods

import sonorant
from sonorant.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These take minutes, and other tests train small ones.
TRAIN_RECOGNIZERS = "recognition", "segment-model", "alignment"
pytestmark = pytest.mark.usefixtures("quick_compile")


def examples(page, mark="python"):
    """Blocks marked "py" need a corpus, and take longer."""
    return re.findall(rf"^```{mark}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[] if page.stem == "README" else pytest.mark.extended)
        for page in PAGES
        if examples(page)
    ],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("recordings").mkdir()
    soundfile.write("recordings/noise.wav", np.random.default_rng(0).uniform(-1, 1, 8000), 16000)
    run_examples(page, "python")


@pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning")
@pytest.mark.parametrize("method", methods(among=["em", "svi", "gibbs", "nuts", "guide"]))
def test_a_new_family_and_a_new_model_run_under_every_method(method, optimized):
    source = "\n".join(examples(ROOT / "docs/adding-a-model.md"))
    assert source.count('method="vi"') == 2
    exec(source.replace('method="vi"', f"method={method!r}"), {"__name__": "example"})


def run_examples(page, mark):
    namespace = {"__name__": "example"}
    for example in examples(page, mark):
        exec(compile(example, str(page), "exec"), namespace)


@pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.exhaustive] * (page.stem in TRAIN_RECOGNIZERS))
        for page in PAGES
        if examples(page, "py")
    ],
    ids=lambda page: page.name,
)
@pytest.mark.extended
def test_examples_run_on_corpora(page, optimized, corpora, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    audio = sorted((corpora / "cmu_arctic/slt/wav").iterdir())[:40]
    labels = sorted((corpora / "cmu_arctic/slt/lab").iterdir())[:40]
    speakers = ["ann", "bob", "cy", "teacher"] * 10
    rows = ["path,labels,speaker", *map("{},{},{}".format, audio, labels, speakers)]
    if page.stem == "articulation":
        tracks = sorted((corpora / "stem_e2va").rglob("*.mat"))[:16]
        sounds = {path.stem: path for path in (corpora / "stem_e2va").rglob("*.flac")}
        rows = ["path,articulation", *(f"{sounds[track.stem]},{track}" for track in tracks)]
    for name in ("train", "test", "class"):
        Path(f"{name}.csv").write_text("\n".join(rows))
    for name in ("word", "new"):
        soundfile.write(f"{name}.wav", *soundfile.read(audio[0]))
    Path("an4").symlink_to(corpora / "an4")
    run_examples(page, "py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning")
@pytest.mark.parametrize(
    ("script", "source", "expected"),
    [
        pytest.param(
            "posterior_experiment",
            "fsdd/recordings",
            r"concentration 3.0: R-hat 1\.",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            "comparison_study",
            "mocap6/sensor_data_per_tstep.csv",
            r"se_diff\nautoregressive HMM",
            marks=pytest.mark.exhaustive,
        ),
        ("own_model", "cmu_arctic/slt/wav/arctic_a0001.flac", r"from 0\.[12]\d s to [23]\."),
    ],
)
@pytest.mark.extended
def test_example_scripts_run_on_real_data(
    script, source, expected, optimized, corpora, tmp_path, monkeypatch, capsys
):
    path = ROOT / "examples" / f"{script}.py"
    monkeypatch.setattr("sys.argv", [str(path), str(corpora.resolve() / source)])
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path))
    assert re.search(expected, capsys.readouterr().out)


def test_the_manual_lists_every_public_name_and_command():
    api, commands = ((ROOT / f"docs/{page}.md").read_text() for page in ("api", "command-line"))
    names = list(sonorant.__all__)
    for module in re.findall(r"^\| `(\.[\w.]+)`", api, re.MULTILINE):
        names += importlib.import_module(module, "sonorant").__all__
    assert [name for name in names if not re.search(rf"[`.]{name}`", api)] == []
    listed = typer.main.get_command(app).commands
    assert [name for name in listed if f"`sonorant {name} " not in commands] == []


def test_no_modules_import_each_other_in_a_circle():
    import grimp

    graph = grimp.build_graph("sonorant", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 200
