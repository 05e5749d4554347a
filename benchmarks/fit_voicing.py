"""Learn the weights in sonorant/models/tube/voicing.npz, and overwrite that file.

The material is synthetic voices, whose truth is known, and the training speakers of an4 with
cmu_arctic. Those are model-labelled, before noise is added, by a vote of three trackers.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import soxr
import speech
from common import corpus
from scipy.signal import butter, fftconvolve, sosfilt
from speech import HIGHEST, LOWEST, RATE

from sonorant.data.recording import as_recordings
from sonorant.models.tube import comb, tracking
from sonorant.models.tube.timeline import Timeline, in_blocks, take
from sonorant.speech import synthetic_voices as voices

GRID = comb.pitch_grid(LOWEST, HIGHEST).astype(np.float32)
ROW = 64


@speech.remembered
def vote(samples):
    """Per millisecond: the share of trackers that hear a voice, and the pitch if they agree."""
    import parselmouth
    from parselmouth.praat import call

    times = np.arange(len(samples) * 1000 // RATE + 20) / 1000
    first = speech.nearest(*speech.praat(samples), times)
    # SwiftF0 has a frame every 16 ms, so four delays are interleaved.
    delayed = [speech.swift(samples[64 * step :]) for step in range(4)]
    ticks = np.concatenate([own + 0.004 * step for step, (own, _) in enumerate(delayed)])
    order = ticks.argsort()
    pitches = np.concatenate([f0 for _, f0 in delayed])[order]
    second = speech.nearest(ticks[order], pitches, times)
    heard = np.interp(
        times, ticks[order], np.convolve(np.isfinite(pitches), np.ones(3) / 3, "same")
    )
    sound = parselmouth.Sound(samples, RATE)
    marks = call(
        [sound, sound.to_pitch_cc(0.005, 60.0, pitch_ceiling=HIGHEST)], "To PointProcess (cc)"
    )
    pulses = call(marks, "To Matrix").values[0] if call(marks, "Get number of points") else []
    pulses = np.r_[-1.0, pulses, 1e9]
    third = 1 / np.diff(pulses)[np.searchsorted(pulses, times) - 1]
    votes = 0.2 * np.isfinite(first) + 0.45 * heard + 0.35 * (third > LOWEST)
    agreed = (abs(np.log(first / second)) < 0.1) | (abs(np.log(third / second)) < 0.1)
    return np.interp(votes, [0, 0.25, 0.75, 1], [0, 0.1, 0.9, 1]), np.where(agreed, second, np.nan)


def degrade(rng, samples):
    if rng.random() < 0.15:
        samples = sosfilt(butter(4, [300, 3400], "band", fs=RATE, output="sos"), samples)
    elif rng.random() < 0.4:
        cutoff = rng.uniform(40, 200)
        samples = sosfilt(butter(1, cutoff, "high", fs=RATE, output="sos"), samples)
    elif rng.random() < 0.5:
        samples = samples + rng.uniform(0, 3) * sosfilt(
            butter(1, 300, fs=RATE, output="sos"), samples
        )
    if rng.random() < 0.15:
        echo = rng.normal(size=2000) * np.exp(-np.arange(2000) / rng.uniform(100, 400))
        echo *= rng.uniform(0.1, 0.4) / np.linalg.norm(echo)
        samples = samples + fftconvolve(samples, echo)[: len(samples)]
    if rng.random() < 0.07:
        samples = np.clip(samples, *np.quantile(samples, [0.03, 0.97]))
    if rng.random() < 0.65:
        kind = rng.choice(["white", "pink", "brown", "babble"], p=[0.45, 0.25, 0.1, 0.2])
        snr = rng.uniform(*((0, 25) if kind == "babble" else rng.choice([(-5, 5), (0, 30)])))
        samples = speech.add_noise(rng, samples, kind, snr, part="an4_clstk")
    return samples.astype(np.float32)


def examples(rng):
    """Samples, and the probability of voicing and the pitch at each frame."""
    paths = speech.spread((corpus("an4") / "wav/an4_clstk").rglob("*.flac"), 400)
    paths += speech.spread((corpus("cmu_arctic") / "slt/wav").glob("*.flac"), 200)[:150]
    for samples in map(speech.read, paths):
        voiced, f0 = vote(samples)
        for speed in np.exp(rng.uniform(-0.22, 0.3, 2)):
            played = soxr.resample(samples, RATE * speed, RATE)
            ticks = (np.arange(-(-len(played) // 160)) * 10 * speed).round().astype(int)
            yield degrade(rng, played), voiced[ticks], f0[ticks] * speed
    for pitch in np.exp(rng.uniform(np.log(62), np.log(450), 500)):
        samples, f0 = voices.utterance(rng, pitch)
        yield degrade(rng, samples), np.isfinite(f0[::160]), f0[::160]
    # Held vowels and bare noise have no contrast in level to go by.
    for pitch in np.exp(rng.uniform(np.log(57), np.log(490), 120)):
        f0 = pitch * np.exp(rng.uniform(0, 0.02) * np.sin(np.arange(RATE // 2) / 450))
        held = voices.vowel(rng, f0, voices.random_tract(rng), tilt=rng.uniform(100, 3000))
        if rng.random() < 0.25:
            orders = np.arange(1, rng.choice([2, 4, 12]))[:, None]
            held = (np.sin(orders * np.cumsum(f0) * 2 * np.pi / RATE) / orders).sum(0)
        yield degrade(rng, held), np.ones(50), f0[::160]
        hiss = speech.noise(rng, rng.choice(["white", "pink", "brown"]), RATE // 2)
        if rng.random() < 0.4:
            hiss = voices.vowel(rng, f0, voices.random_tract(rng), breath=100)
        yield hiss.astype(np.float32), np.zeros(50), np.full(50, np.nan)


def descend(loss, weights, draw, steps, rate, decay=0.0):
    optimizer = optax.adamw(optax.cosine_decay_schedule(rate, steps), weight_decay=decay)

    @jax.jit
    def step(weights, state, batch):
        value, gradient = jax.value_and_grad(loss)(weights, *batch)
        change, state = optimizer.update(gradient, state, weights)
        return optax.apply_updates(weights, change), state, value

    state, values = optimizer.init(weights), []
    for _ in range(steps):
        weights, state, value = step(weights, state, draw())
        values.append(float(value))
    print(
        f"{loss.__name__}: {np.mean(values[:20]):.4f} to {np.mean(values[-100:]):.4f}", flush=True
    )
    return weights


def fit_pitch(rng, timeline, f0):
    chosen = rng.choice(np.flatnonzero((f0 > LOWEST) & (f0 < HIGHEST)), 20000, replace=False)
    windows, evidence = comb.combs(LOWEST, HIGHEST), jax.jit(comb.evidence)
    kinds = in_blocks(
        lambda i: evidence(timeline.signal.windows(chosen[i], 448), windows), 20000, 128
    )
    near = abs(np.log(GRID[None] / f0[chosen, None])) < 0.025

    def pitch_loss(weights, kinds, near):
        scores = jax.nn.log_softmax(tracking.pitch_scores(kinds, GRID, weights))
        return -jnp.log((jnp.exp(scores) * near).sum(1) + 1e-3).mean()

    def draw():
        rows = rng.integers(len(near), size=256)
        return [kind[rows] for kind in kinds], near[rows]

    start = jnp.zeros((2 * comb.KINDS + 1, 3)).at[:-1, 0].set(0.3)
    return descend(pitch_loss, {"kinds": start}, draw, 800, 0.03)


def fit_voicing(rng, cues, voiced, audible):
    shapes = {"frame": (cues.shape[1], 32), "near": (5 * 32, 48), "far": (3 * 48, 48)}
    start = {
        name: rng.normal(0, inputs**-0.5, (inputs + 1, outputs)).astype(np.float32)
        for name, (inputs, outputs) in (shapes | {"odds": (48, 1)}).items()
    }
    inner = np.arange(16 * ROW) % ROW
    inner = (inner >= tracking.CONTEXT) & (inner < ROW - tracking.CONTEXT)

    def voicing_loss(weights, cues, voiced, counted):
        losses = optax.sigmoid_binary_cross_entropy(
            tracking.voicing_log_odds(cues, weights), voiced
        )
        return (losses * counted).sum() / counted.sum()

    def draw():
        rows = (rng.integers(len(cues) - ROW, size=(16, 1)) + np.arange(ROW)).ravel()
        return cues[rows], voiced[rows], audible[rows] & inner

    return descend(voicing_loss, start, draw, 12000, 0.004, decay=0.03)


def fit_chain(rng, weights, frames, voiced, f0):
    """The constants that make the chain's posterior the best forecast of voicing and pitch."""
    from scipy.optimize import minimize

    rows = (rng.integers(len(f0) - 256, size=(96, 1)) + np.arange(256)).ravel()
    (scores, cues, audible), target = take(frames, rows), voiced[rows]
    odds = tracking.voicing_log_odds(cues, weights)
    wrong = abs(np.log(GRID[None] / f0[rows, None].clip(1))) > 0.05

    @jax.jit
    def loss(constants, scores, wrong):
        emission = tracking.state_scores(scores, odds, audible, {"chain": constants})
        rows_of = emission.reshape(96, 256, -1)
        marginals = tracking.pitch_marginals(rows_of, None, {"chain": constants})
        marginals = marginals.reshape(len(rows), -1)
        unvoiced, right = 1 - marginals.sum(1), (marginals * ~wrong).sum(1)
        return -(target * jnp.log(right + 1e-2) + (1 - target) * jnp.log(unvoiced + 1e-2)).mean()

    start = np.array([0.9, 0.7, 0.5, -3.0, -0.7])
    simplex = np.r_[[start], start + np.diag([0.2, 0.3, 0.25, -1, 0.4])]
    options = {"maxfev": 70, "initial_simplex": simplex}
    best = minimize(loss, start, (scores, jnp.asarray(wrong)), "Nelder-Mead", options=options)
    print(f"chain {best.x}: {best.fun:.4f}")
    return best.x


def main():
    rng = np.random.default_rng(0)
    material = list(examples(rng))
    timeline = Timeline(as_recordings([samples for samples, *_ in material], RATE), comb.RATE)
    voiced, f0 = np.zeros((2, timeline.num_frames), np.float32)
    for span, (_, *labels) in zip(timeline.spans, material, strict=True):
        voiced[span], f0[span] = labels
    print(f"{timeline.num_frames} frames", flush=True)
    weights = fit_pitch(rng, timeline, f0)
    scores, cues, audible = tracking.measure(timeline, LOWEST, HIGHEST, weights)
    extend = jax.jit(tracking.with_continuity)
    cues = in_blocks(lambda i: extend(scores[i], cues[i], audible[i]), len(cues), 1024, 4)
    weights |= fit_voicing(rng, cues, voiced, audible)
    weights["chain"] = fit_chain(rng, weights, (scores, cues, audible), voiced, f0)
    arrays = {name: np.asarray(values, np.float32) for name, values in weights.items()}
    np.savez(Path(tracking.__file__).with_name("voicing.npz"), **arrays)


if __name__ == "__main__":
    main()
