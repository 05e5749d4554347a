"""Finding the exercises in mocap6, without being told how many there are."""

import warnings

import numpy as np
from common import corpus, hamming, header, row

import sonorant
from sonorant.models import StickyHDPHMM


def load():
    folder = corpus("mocap6")
    data = sonorant.load(folder / "sensor_data_per_tstep.csv", sequence_column="seq_id")
    actions = np.loadtxt(folder / "actions_per_tstep.csv", str, delimiter=",", skiprows=1)[:, -1]
    return data, np.unique(actions, return_inverse=True)[1]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    (data, truth), distances = load(), []
    header("seed", "states", "ELBO", "Hamming distance")
    for seed in range(10):
        fit = sonorant.fit(StickyHDPHMM(emission="ar"), data, seed=seed)
        distances.append(hamming(fit.states(), truth))
        row(seed, fit.states_used, fit.objective, distances[-1])
    print(f"\nMedian: {np.median(distances):.3f}")
