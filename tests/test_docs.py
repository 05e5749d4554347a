"""The manual's Python examples run as written."""

import ast
import importlib
import inspect
import pkgutil
import re
import runpy
import textwrap
from graphlib import TopologicalSorter
from pathlib import Path

import numpy as np
import pytest
import soundfile
import typer.main
from tiers import methods

from sonorant.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Their blocks marked "py" read a user's corpus. On other pages, such blocks are fragments.
ON_CORPORA = "articulation", "durations", "structure", "recognition", "segment-model", "alignment"
# Other tests make the same calls.
SLOW_PAGES = "adding-a-model", "families", "kernels", "lds", "programs", "workflow"
# These take minutes, and other tests train small ones.
TRAIN_RECOGNIZERS = "recognition", "segment-model", "alignment"
pytestmark = pytest.mark.usefixtures("quick_compile")


def examples(page, mark="python"):
    return re.findall(rf"^```{mark}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.exhaustive] * (page.stem in SLOW_PAGES))
        for page in PAGES
        if examples(page)
    ],
    ids=lambda page: page.name,
)
@pytest.mark.extended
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
    return namespace


@pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.exhaustive] * (page.stem in TRAIN_RECOGNIZERS))
        for page in PAGES
        if page.stem in ON_CORPORA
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


def test_the_readmes_links_lead_somewhere():
    """The site's strict build checks those of the other pages."""
    links = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / "README.md").read_text())
    assert [link for link in links if not (ROOT / link).exists()] == []


def test_pages_show_the_actual_programs():
    marked = r"<!-- source: (\S+) -->\n```python3\n(.*?)```"
    shown = [pair for page in PAGES for pair in re.findall(marked, page.read_text(), re.DOTALL)]
    assert len(shown) > 10
    for name, code in shown:
        source = textwrap.dedent(inspect.getsource(pkgutil.resolve_name(name)))
        assert code == re.sub(r'    """.*?"""\n', "", source, count=1, flags=re.DOTALL), name


def docstring_examples(path):
    nodes = ast.walk(ast.parse(path.read_text()))
    owners = (node for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef))
    texts = "\n".join(ast.get_docstring(owner) or "" for owner in owners)
    return list(map(textwrap.dedent, re.findall(r"```python\n(.*?) *```", texts, re.DOTALL)))


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning")
def test_the_references_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sources = sorted((ROOT / "sonorant").rglob("*.py"))
    found = [(path, example) for path in sources for example in docstring_examples(path)]
    assert len(found) > 30
    for path, example in found:
        exec(compile(example, str(path), "exec"), {"__name__": "example"})


@pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning")
@pytest.mark.parametrize(
    ("script", "source", "expected"),
    [
        ("posterior_experiment", "fsdd/recordings", r"concentration 3.0: R-hat 1\."),
        ("own_model", "cmu_arctic/slt/wav/arctic_a0001.flac", r"from 0\.[12]\d s to [23]\."),
    ],
)
@pytest.mark.extended
@pytest.mark.exhaustive
def test_example_scripts_run_on_real_data(
    script, source, expected, optimized, corpora, tmp_path, monkeypatch, capsys
):
    path = ROOT / "examples" / f"{script}.py"
    monkeypatch.setattr("sys.argv", [str(path), str(corpora.resolve() / source)])
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path))
    assert re.search(expected, capsys.readouterr().out)


def test_the_manual_lists_every_public_name_and_command():
    commands = (ROOT / "docs/command-line.md").read_text()
    reference = "".join(page.read_text() for page in (ROOT / "docs/reference").iterdir())
    entries = re.findall(r"^::: (\S+)", reference, re.MULTILINE)
    documented = [pkgutil.resolve_name(entry) for entry in entries]
    for module in {entry.rpartition(".")[0] for entry in entries}:
        for name in getattr(importlib.import_module(module), "__all__", ()):
            public = pkgutil.resolve_name(f"{module}.{name}")
            assert inspect.ismodule(public) or public in documented, f"{module}.{name}"
    listed = typer.main.get_command(app).commands
    assert [name for name in listed if f"`sonorant {name} " not in commands] == []


def test_no_modules_import_each_other_in_a_circle():
    import grimp

    graph = grimp.build_graph("sonorant", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 200
