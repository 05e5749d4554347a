"""Learn the weights in sonorant/speech/separation/melody/default.npz, and overwrite that file.

The only material is synthetic singers and bands, so no corpus is needed.
"""

import argparse
from pathlib import Path

import numpy as np

from sonorant.speech.separation import training
from sonorant.speech.separation.melody import network, tracker

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--songs", type=int, default=500)
    parser.add_argument("--steps", type=int, default=8000)
    parser.add_argument("--out", default=Path(tracker.__file__).with_name("default.npz"))
    options = parser.parse_args()
    examples = [training.synthetic_example(seed) for seed in range(options.songs)]
    start = network.random_weights(np.random.default_rng(0))
    weights, losses = training.train_network(start, examples, options.steps, 4e-3, seed=0)
    counts = training.count([one.melody for one in examples])
    np.savez(options.out, **tracker.MelodyTracker(weights, counts).to_arrays())
    print("Loss by tenths:", *(f"{part.mean():.3f}" for part in np.array_split(losses, 10)))
