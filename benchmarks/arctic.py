"""CMU ARCTIC slt: the sounds that the stick-breaking HMM finds, and held-out likelihoods."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import corpus, header, row

import sonorant
from sonorant.data import AudioFeatures
from sonorant.models import LDS, FactorAnalyzer, GaussianHMM, SwitchingLDS


def phones(folder, data):
    """The corpus's automatic phone label at the centre of every frame."""
    labels = []
    for name, times in zip(data.names, data.times, strict=True):
        table = np.loadtxt(folder / "lab" / f"{name}.lab", str, skiprows=1)
        labels.append(table[np.searchsorted(table[:-1, 0].astype(float), times), 2])
    return np.hstack(labels)


def sounds(folder):
    from hmmlearn import hmm
    from sklearn.cluster import KMeans
    from sklearn.metrics import normalized_mutual_info_score

    data = sonorant.load(folder / "wav")
    truth, frames = phones(folder, data), np.vstack(data.sequences).astype(float)
    standard = (frames - frames.mean(0)) / frames.std(0)
    with tempfile.TemporaryDirectory() as scratch:
        run, table = Path(scratch, "run"), Path(scratch, "states.csv")
        cold = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(Path(scratch, "cache"))}
        command, began = [sys.executable, "-m", "sonorant"], time.perf_counter()
        subprocess.run(
            [*command, "fit", "stick-breaking-hmm", folder / "wav", "--out", run],
            check=True,
            env=cold,
        )
        seconds = time.perf_counter() - began
        subprocess.run([*command, "segment", run, folder / "wav", "--out", table], check=True)
        found, count = pd.read_csv(table).state, sonorant.load_fit(run).states_used
    header("method", "states", "NMI with phones", "seconds")
    row("sonorant, whole command, cold", count, normalized_mutual_info_score(truth, found), seconds)
    learner = hmm.GaussianHMM(count, n_iter=100, random_state=0, implementation="scaling")
    peers = {
        "k-means": lambda: KMeans(count, random_state=0).fit_predict(frames),
        "k-means, standardised": lambda: KMeans(count, random_state=0).fit_predict(standard),
        "hmmlearn, 100 iterations": lambda: learner.fit(frames, data.lengths).predict(
            frames, data.lengths
        ),
    }
    for name, label in peers.items():
        began = time.perf_counter()
        row(name, count, normalized_mutual_info_score(truth, label()), time.perf_counter() - began)


def held_out(folder):
    data = sonorant.load(folder / "wav", features=AudioFeatures(deltas=0))
    train, test = data[:200], data[200:]
    models = {
        "factor analyser, 8 factors": FactorAnalyzer(8),
        "HMM, 8 states": GaussianHMM(8, "full"),
        "LDS, state of 8": LDS(8, "full"),
        "LDS, state of 13": LDS(13),
        "autoregressive HMM, 8 states": GaussianHMM(8, "ar"),
        "switching LDS, 8 regimes, state of 13": SwitchingLDS(8, 13),
    }
    header("model", "held-out nats per frame", "standard error")
    for name, model in models.items():
        settings = {"tolerance": 2e-3} if isinstance(model, SwitchingLDS) else {}
        scores = sonorant.fit(model, train, **settings).score(test)
        mean = scores.sum() / test.num_frames
        error = (scores - mean * test.lengths).std() * len(test) ** 0.5 / test.num_frames
        row(name, f"{mean:.2f}", f"{error:.2f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in sys.argv[1:] or ["sounds", "held_out"]:
        {"sounds": sounds, "held_out": held_out}[part](corpus("cmu_arctic") / "slt")
