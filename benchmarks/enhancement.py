"""Enhancement beside a decision-directed Wiener filter, and resynthesis beside WORLD and LPC.

Enhancement is on fda, or with --tune on the material that its constants were chosen on. With
--resynthesis, the first 10 s of each allsstar speaker are copied instead.
"""

import sys

import numpy as np
import speech
from common import corpus, header, row
from known_vowels import lpc
from pesq import pesq
from pystoi import stoi
from scipy.signal import ShortTimeFFT, lfilter
from speech import RATE

from sonorant.speech.analysis import analyze
from sonorant.speech.enhancement import enhance
from sonorant.speech.resynthesis import resynthesize


def material(tune):
    if not tune:
        return [speech.read(path) for path in sorted(corpus("fda").glob("*.wav"))]
    paths = speech.spread((corpus("an4") / "wav/an4_clstk").rglob("*.flac"), 7)
    paths += speech.spread((corpus("cmu_arctic") / "slt/wav").glob("*.flac"), 4)
    return [speech.read(path) for path in paths]


def si_sdr(clean, estimate):
    clean, estimate = clean - clean.mean(), estimate - estimate.mean()
    target = clean * (clean @ estimate) / (clean @ clean)
    return 10 * np.log10((target @ target) / ((estimate - target) ** 2).sum())


def wiener(noisy, noise):
    """Ephraim and Malah's decision-directed rule, which is told the noise's true spectrum."""
    transform = ShortTimeFFT(np.sqrt(np.hanning(513)[:-1]), 256, RATE)
    spectra, level = transform.stft(noisy), transform.spectrogram(noise)[:, 1:-2].mean(1)
    previous = np.ones(len(level))
    for frame in spectra.T:
        posterior = abs(frame) ** 2 / level
        prior = np.maximum(0.98 * previous + 0.02 * np.maximum(posterior - 1, 0), 10**-2.5)
        frame *= prior / (1 + prior)
        previous = abs(frame) ** 2 / level
    return transform.istft(spectra, k1=len(noisy))


def lpc_vocoder(samples, f0):
    """Order 18 every 10 ms, driven by pulses at the pitch `f0`, or by noise where it is NaN."""
    emphasized = np.pad(lfilter([1, -0.97], 1, samples), (200, 400))
    pitch = np.repeat(f0, 160)[80:]
    pulses = np.diff(np.floor(np.nancumsum(pitch) / RATE), prepend=0) * np.sqrt(RATE / pitch)
    drive = np.where(np.isnan(pitch), np.random.default_rng(0).normal(size=len(pitch)), pulses)
    drive, result = np.pad(drive, (480, 400)), np.zeros(len(samples) + 640)
    for start in range(0, len(samples), 160):
        predictor, energy = lpc(emphasized[start : start + 400] + 1e-9, 18)
        shaped = lfilter([np.sqrt(energy / 159)], predictor, drive[start : start + 640])
        result[start : start + 320] += shaped[320:] * np.hanning(321)[:-1]
    return lfilter([1], [1, -0.97], result[160:][: len(samples)])


def scores(clean, estimates):
    pairs = list(zip(clean, estimates, strict=True))
    ratio = np.mean([si_sdr(*pair) for pair in pairs])
    return f"{ratio:.2f}", f"{np.mean([stoi(*pair, RATE) for pair in pairs]):.3f}"


def main():
    clean = material("--tune" in sys.argv)
    header(
        "noise",
        *(
            f"{who} {what}"
            for who in ("noisy", "sonorant", "Wiener")
            for what in ("SI-SDR", "STOI")
        ),
    )
    for kind in ("white", "pink", "babble"):
        for snr in (0, 10):
            rng = np.random.default_rng(0)
            noisy = [speech.add_noise(rng, samples, kind, snr) for samples in clean]
            ours = [enhance(one)[0] for one in analyze(noisy, RATE, pitch_only=True)]
            theirs = [wiener(mixed, mixed - own) for mixed, own in zip(noisy, clean, strict=True)]
            row(
                f"{kind}, {snr} dB",
                *(cell for one in (noisy, ours, theirs) for cell in scores(clean, one)),
            )


def resynthesis():
    import pyworld

    clean = [speech.read(path)[: 10 * RATE] for path in sorted(corpus("allsstar").glob("*.flac"))]
    analyses = analyze(clean, RATE)
    copies = {
        "sonorant": [resynthesize(one)[0] for one in analyses],
        "WORLD": [pyworld.synthesize(*pyworld.wav2world(np.float64(x), RATE), RATE) for x in clean],
        "LPC vocoder, given sonorant's pitch": map(lpc_vocoder, clean, [a.f0 for a in analyses]),
    }
    header("copy synthesis", "PESQ", "STOI")
    for name, copy in copies.items():
        pairs = [(old, np.float32(new[: len(old)])) for old, new in zip(clean, copy, strict=True)]
        quality = np.mean([pesq(RATE, *pair, "wb") for pair in pairs])
        row(name, f"{quality:.2f}", f"{np.mean([stoi(*pair, RATE) for pair in pairs]):.3f}")


if __name__ == "__main__":
    resynthesis() if "--resynthesis" in sys.argv else main()
