"""Units of speech from the features of a pretrained model, which needs torch and transformers.

Usage: python pretrained_units.py RECORDINGS FEATURES

RECORDINGS has a folder for each speaker. FEATURES is made if need be, and the command line can
read it too: sonorant fit phone-loop FEATURES --frame-rate 50 --groups folder --out run
"""

import sys
from pathlib import Path

import numpy as np

import sonorant
from sonorant.data.formats.audio import read_audio, to_mono
from sonorant.models import PhoneLoop

MODEL, LAYER, FRAME_RATE = "facebook/wav2vec2-base-960h", 6, 50


def write_features(recordings: Path, folder: Path) -> None:
    """768 numbers for every 20 ms. Middle layers know most about phones and least about words."""
    import torch
    from transformers import Wav2Vec2Model

    network = Wav2Vec2Model.from_pretrained(MODEL, num_hidden_layers=LAYER).eval()
    for path in [*recordings.rglob("*.wav"), *recordings.rglob("*.flac")]:
        signal = to_mono(read_audio(path, 16000)[0])
        samples = torch.tensor((signal - signal.mean()) / signal.std(), dtype=torch.float32)
        with torch.inference_mode():
            frames = network(samples[None]).last_hidden_state[0].numpy()
        target = (folder / path.relative_to(recordings)).with_suffix(".npy")
        target.parent.mkdir(parents=True, exist_ok=True)
        np.save(target, frames)


if __name__ == "__main__":
    recordings, features = map(Path, sys.argv[1:])
    if not features.exists():
        write_features(recordings, features)
    data = sonorant.load(features, frame_rate=FRAME_RATE, groups="folder")
    fit = sonorant.fit(PhoneLoop(), data)
    print(f"Units: {fit.state_count}")
    print(f"{data.names[0]}:", *fit.states()[0])
