"""64 small fits, whole process, beside hmmlearn in turn. Both make 50 iterations from one start.

With no argument it times each contender as a process of its own.
"""

import sys

import numpy as np

# Sequences, frames, features and states of each fit.
SHAPES = [(10, 200, 4, 4), (20, 100, 13, 5), (4, 100, 2, 3), (50, 80, 13, 8)]
ITERATIONS = 50


def datasets(sequences, frames, features, states):
    rng = np.random.default_rng(0)
    for _ in range(64):
        paths = np.cumsum(rng.random((sequences, frames)) < 0.1, 1) % states
        values = rng.normal(size=(states, features))[paths] + rng.normal(
            size=(*paths.shape, features)
        )
        yield [row[: rng.integers(frames * 3 // 4, frames + 1)] for row in values]


def ours(shape, lanes=None):
    import sonorant
    from sonorant.models import GaussianHMM

    settings = {"max_iterations": ITERATIONS, "tolerance": 0, "restarts": 1, "lanes": lanes}
    sonorant.fit_many(GaussianHMM(shape[3], "diagonal"), list(datasets(*shape)), "em", **settings)


def peer(shape, implementation):
    from hmmlearn.hmm import GaussianHMM

    for data in datasets(*shape):
        model = GaussianHMM(shape[3], n_iter=ITERATIONS, tol=-np.inf, implementation=implementation)
        model.fit(np.concatenate(data), list(map(len, data)))


CONTENDERS = {
    "sonorant": ours,
    "lanes": lambda shape: ours(shape, 64),
    "hmmlearn": lambda shape: peer(shape, "log"),
    "scaling": lambda shape: peer(shape, "scaling"),
}

if __name__ == "__main__" and len(sys.argv) == 3:
    CONTENDERS[sys.argv[1]](SHAPES[int(sys.argv[2])])
elif __name__ == "__main__":
    from common import cold_and_warm, header, row, whole_process

    header(
        *("sequences, frames, features, states", "sonorant, cold", "warm", "64 lanes, warm"),
        *("hmmlearn", "with scaling", "speed-up, cold and warm", "against scaling"),
    )
    for index, shape in enumerate(SHAPES):
        cold, warm = (run.seconds for run in cold_and_warm(__file__, "sonorant", index))
        lanes = cold_and_warm(__file__, "lanes", index)[1].seconds
        peers = [whole_process(__file__, name, index).seconds for name in ("hmmlearn", "scaling")]
        ratios = (f"{peer / cold:.1f}x, {peer / warm:.1f}x" for peer in peers)
        row(", ".join(map(str, shape)), cold, warm, lanes, *peers, *ratios)
