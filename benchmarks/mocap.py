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
    data, truth = load()
    # Settings were chosen by the labels of the first three sequences.
    later = int(data.lengths[:3].sum())
    header("groups", "states", "median Hamming distance", "range", "on the last three sequences")
    for groups in None, 1:
        model = StickyHDPHMM(emission="ar", groups=groups)
        fits = [sonorant.fit(model, data, seed=seed) for seed in range(5)]
        paths = [np.hstack(fit.states()) for fit in fits]
        whole = [hamming([path], [truth]) for path in paths]
        unseen = [hamming([path[later:]], [truth[later:]]) for path in paths]
        used = sorted(fit.states_used for fit in fits)
        spread = f"{min(whole):.2f} to {max(whole):.2f}"
        row(groups, f"{used[0]} to {used[-1]}", np.median(whole), spread, np.median(unseen))
