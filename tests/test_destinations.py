"""No command loses or exposes a file, and damage gives one clear message."""

import json
import os
import shutil
import stat
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import soundfile
from oracles import base_data
from tones import run

import sonorant
from sonorant.data import cache
from sonorant.plots import write_report
from sonorant.runtime.eviction import evict
from sonorant.speech.separation.melodies import Melody, read_melody, write_melody

SAVED = Path(__file__).parent / "saved_fits"
FIT = "fit hmm data --states 3 --method em --restarts 1"
pytestmark = pytest.mark.usefixtures("quick_compile")


def command(line):
    return run(*line.split())


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("data", "k"):
        Path(folder).mkdir()
    for index, frames in enumerate(np.split(base_data()[0], 2)):
        np.savetxt(f"data/{index}.csv", frames, delimiter=",")
        soundfile.write(f"k/{index}.wav", np.sin(np.arange(8000) ** 1.2) / 2, 8000)
    Path("k/wav.scp").write_text("a 0.wav\nb 1.wav\n")
    Path("k/text").write_text("a up\nb down\n")
    shutil.copytree(SAVED / "recognizers-1/supervector-hmm", "asr")
    command(f"{FIT} --out run")


@pytest.mark.parametrize(
    "line",
    [
        "segment run data --out data/1.csv",
        "segment run data --out run/posterior.npz",
        "segment run data --out run/summary.json",
        "segment run data --out link.csv",
        "report run --held-out data --out data/0.csv",
        "report run --out run/fit.json",
        "spot k/0.wav k --out k/1.wav",
        "recognize asr k --out k/text",
        "recognize asr k --out k/1.wav",
        "ivectors asr k --out asr/acoustics.npz",
        "enhance k/0.wav k/../k/0.wav",
    ],
)
@pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning")
def test_no_command_replaces_what_it_read(line):
    Path("link.csv").symlink_to("data/1.csv")
    before = Path(line.split()[-1]).read_bytes()
    with pytest.raises(ValueError, match="is an input"):
        command(f"{line} --overwrite")
    assert Path(line.split()[-1]).read_bytes() == before


def test_a_saver_replaces_only_an_input_of_its_own_kind():
    fit = sonorant.load_fit("run")
    fit.load("data")
    with pytest.raises(ValueError, match="is an input"):
        write_report(fit, "data/0.csv", overwrite=True)
    shutil.copytree("run", "copy")
    sonorant.load_fit("copy").save("copy", overwrite=True)
    Path("sung.csv").write_text("time,f0\n0,100\n0.1,200\n")
    melody = read_melody("sung.csv")
    write_melody("sung.csv", Melody(melody.time, 2 * melody.f0), overwrite=True)
    assert read_melody("sung.csv").f0.tolist() == [200, 400]


def test_the_demo_replaces_no_picture():
    Path("data/states.png").write_text("mine")
    with pytest.raises(FileExistsError, match=r"states\.png: already exists"):
        command("demo --out data")


def test_a_pipe_is_written_through():
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_text()), daemon=True)
    reader.start()
    command("segment run data --out pipe")
    reader.join(10)
    assert Path("pipe").is_fifo()
    assert len(received[0].splitlines()) == 301
    with pytest.raises(NotADirectoryError, match="is a pipe"):
        command(f"{FIT} --out pipe")


def test_permissions_are_kept():
    def mode(path):
        return stat.S_IMODE(Path(path).stat().st_mode)

    Path("private").mkdir(0o700)
    command(f"{FIT} --out private")
    Path("private/data.npz").chmod(0o600)
    command(f"{FIT} --out private --overwrite")
    Path("states.csv").touch(0o640)
    command("segment run data --out states.csv --overwrite")
    assert list(map(mode, ["private", "private/data.npz", "states.csv"])) == [0o700, 0o600, 0o640]


@pytest.mark.parametrize("line", [f"{FIT} --out loop", "segment run data --out loop/a.csv"])
def test_a_loop_of_links_is_named(line):
    Path("loop").symlink_to("loop")
    with pytest.raises(OSError, match="symbolic links"):
        command(line)


@pytest.mark.parametrize("listed", [True, False], ids=["new", "first release"])
def test_a_fit_that_lacks_an_array_says_which(listed):
    description = json.loads(Path("run/fit.json").read_text())
    if not listed:
        del description["arrays"]
        description["format_version"] = 1
    Path("run/fit.json").write_text(json.dumps(description))
    arrays = dict(np.load("run/posterior.npz"))
    del arrays["features/emission"]
    np.savez("run/posterior.npz", **arrays)
    with pytest.raises(
        ValueError, match=r"run: cannot be opened.*lacks the array features/emission"
    ):
        sonorant.load_fit("run")


@pytest.mark.parametrize("name", ["posterior.npz", "data.npz"])
def test_a_rerun_makes_a_cut_fit_again(name):
    score = sonorant.load_fit("run").score()
    os.truncate(f"run/{name}", 300)
    with pytest.raises(ValueError, match="cut short or damaged"):
        command("score run data")
    with pytest.warns(sonorant.SonorantWarning, match="made again"):
        command(f"{FIT} --out run")
    assert sonorant.load_fit("run").score().tolist() == score.tolist()


@pytest.mark.parametrize("name", ["data.npz", "data.json"])
def test_the_feature_cache_repairs_itself_and_stays_bounded(name, monkeypatch):
    first = sonorant.load("data", cache="cache")
    (entry,) = Path("cache").iterdir()
    os.truncate(entry / name, 20)
    assert sonorant.load("data", cache="cache").digest == first.digest
    Path("data/0.csv").touch()
    sonorant.load("data", cache="cache")
    assert list(Path("cache").iterdir()) == [entry]
    Path("cache/notes.txt").write_text("mine")
    monkeypatch.setattr(cache, "MOST_BYTES", 1)
    sonorant.load("data/0.csv", cache="cache")
    assert len(list(Path("cache").iterdir())) == 2 and not entry.exists()


def test_the_entries_used_longest_ago_are_evicted():
    entries = [Path(f"{age}-cache") for age in range(4)]
    for age, entry in enumerate(entries):
        entry.write_bytes(bytes(10))
        os.utime(entry, (100 - age, 100 - age))
    evict(entries, 25)
    assert [entry.exists() for entry in entries] == [True, True, False, False]


@pytest.mark.extended
@pytest.mark.exhaustive
def test_the_program_cache_repairs_itself(child_environment):
    def score():
        line = [sys.executable, "-m", "sonorant", "score", "run", "data"]
        environment = child_environment | {"JAX_COMPILATION_CACHE_DIR": "programs"}
        return subprocess.run(line, env=environment, capture_output=True, text=True, check=True)

    first = score()
    entries = list(Path("programs").rglob("*.program"))
    for entry in entries:
        os.truncate(entry, 50)
    for again in (score(), score()):
        assert (again.stdout, again.stderr) == (first.stdout, "")
    assert entries and all(entry.stat().st_size > 50 for entry in entries)


def test_commands_repair_the_cache_that_jax_keeps(child_environment):
    program = "from sonorant.cli.programs import cache_programs; cache_programs(); "
    program += "import jax; jax.jit(jax.numpy.sin)(1.0)"
    environment = child_environment | {"JAX_COMPILATION_CACHE_DIR": "programs"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    [entry] = Path("programs").glob("*-cache")
    os.truncate(entry, 50)
    again = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert not again.stderr and entry.stat().st_size > 50
