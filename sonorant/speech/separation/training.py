"""Teaching the melody tracker from labelled songs, which are remixed into many more."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import soxr
from jaxtyping import Array, Float

from sonorant.data.recording import as_recording
from sonorant.data.spectra import ShortTime
from sonorant.runtime.progress import progress_bar
from sonorant.speech.separation import synthetic_music as music
from sonorant.speech.separation.melodies import ACCOMPANIMENT, UNVOICED, Melody, midi
from sonorant.speech.separation.melody import network
from sonorant.speech.separation.melody.cues import HOP_SECONDS, NOTES, STEPS_PER_SEMITONE, measure
from sonorant.speech.separation.melody.tracker import BLOCK, Counts, MelodyTracker
from sonorant.speech.separation.songs import Song, read_songs
from sonorant.speech.synthetic_voices import RATE, Signal

_HOP = round(RATE * HOP_SECONDS)
# A step learns from `_ROWS` stretches of `_ROW` frames, out of a pool of `_POOL` mixtures.
_ROW, _ROWS, _POOL = 64, 4, 32
_PITCH_BLUR = 0.22
_LEARNING_RATE = 2e-3
_SYNTHETIC_SONGS = 30


class Example(NamedTuple):
    """A `Song` with a label for each of its frames."""

    lead: Signal
    accompaniment: Signal | None
    melody: Melody


def train_separation(
    songs: str | Path | Sequence[Song],
    *,
    voice_channel: str | None = None,
    steps: int = 1500,
    seed: int = 0,
) -> MelodyTracker:
    """Train the default melody tracker further on your own songs. The NMF needs no training.

    The songs' speed, colour and balance are varied, and lone voices are remixed over other songs'
    accompaniments. A lone voice without a melody is labelled by the default tracker.

    Args:
        songs: A list of `Song`, or a table of files relative to it. Each row has two of `path` (the
            mixture), `voice` and `accompaniment`, or else a `path` and its `melody`.
        voice_channel: "left" or "right", if each `path` in the table has the voice in that channel
            and the accompaniment in the other.
        steps: The number of gradient steps.
        seed: The seed of the remixing.

    Returns:
        A tracker, for the `model` of `separate` and `track_melody`.

    Example:
        ```py
        from sonorant.speech.separation import save_tracker, separate, train_separation

        tracker = train_separation("songs.csv")
        save_tracker(tracker, "run")
        parts = separate("song.wav", model=tracker)
        ```
    """
    if steps < 1 or seed < 0:
        raise ValueError("there must be at least one step, and the seed cannot be negative")
    name = f"{songs}: " if isinstance(songs, str | Path) else ""
    given = read_songs(songs, voice_channel) if isinstance(songs, str | Path) else songs
    examples = list(map(_labelled, given))
    if not any(example.melody.voiced.any() for example in examples):
        raise ValueError(f"{name}none of the songs has a sung pitch to learn from")
    if min(len(part) for one in examples for part in one[:2] if part is not None) < _HOP:
        raise ValueError(f"{name}one of the songs is shorter than a frame")
    seconds = sum(len(example.lead) for example in examples) / RATE
    # Synthetic songs keep the tracker from forgetting the voices that a few real ones lack.
    examples += map(synthetic_example, range(min(_SYNTHETIC_SONGS, steps // 50)))
    weights, losses = train_network(
        MelodyTracker.default().weights, examples, steps, _LEARNING_RATE, seed
    )
    record = {"songs": len(given), "seconds": seconds, "steps": steps, "seed": seed}
    final = {"loss": float(np.mean(losses[-100:]))}
    return MelodyTracker(weights, count([one.melody for one in examples]), record | final)


def _labelled(song: Song) -> Example:
    lead = as_recording(song.lead, RATE)
    if song.accompaniment is None:
        if song.melody is None:
            raise ValueError("a song needs its melody, or its voice and accompaniment apart")
        return Example(lead.mono(RATE), None, song.melody.at(ShortTime(lead, HOP_SECONDS).times))
    voice, backing = lead.mono(RATE), as_recording(song.accompaniment, RATE).mono(RATE)
    melody = song.melody or MelodyTracker.default().track(lead)
    return Example(voice, backing, with_unvoiced(melody, voice))


def synthetic_example(seed: int, seconds: float = 11) -> Example:
    rng = np.random.default_rng(seed)
    voice, f0 = music.singer(rng, seconds)
    melody = with_unvoiced(Melody(np.arange(0, len(f0), 80) / RATE, f0[::80]), voice)
    return Example(voice.astype("f"), music.band(rng, seconds).astype("f"), melody)


def with_unvoiced(melody: Melody, voice: Signal) -> Melody:
    """Mark the frames without a pitch where the lone voice is within 17 dB of its singing."""
    frames = np.pad(voice, (_HOP // 2, _HOP))[: (len(voice) // _HOP + 1) * _HOP].reshape(-1, _HOP)
    power = (frames.astype(float) ** 2).mean(1)
    melody = melody.at(np.arange(len(power)) * HOP_SECONDS)
    sung = power[melody.voiced].mean() if melody.voiced.any() else np.inf
    return Melody(melody.time, melody.f0, ~melody.voiced & (power > 0.02 * sung))


def count(melodies: Sequence[Melody]) -> Counts:
    switches, moves = np.zeros((3, 3)), np.zeros(len(NOTES))
    for melody in melodies:
        np.add.at(switches, (melody.states[:-1], melody.states[1:]), 1)
        steps = abs(np.diff(np.round(midi(melody.f0) * STEPS_PER_SEMITONE)))
        np.add.at(moves, steps[steps < len(NOTES)].astype(int), 1)
    return Counts(switches, moves)


def _excerpt(rng: np.random.Generator, samples: Signal) -> tuple[Signal, np.ndarray, float]:
    """A block at another speed and through a random equaliser, its frames' times, and the speed."""
    from scipy.fft import irfft, rfft

    speed, length = 2 ** rng.normal(0, 0.15), BLOCK * _HOP
    start = rng.integers(max(0, len(samples) - int(speed * length)) + 1)
    part = soxr.resample(samples[start:][: int(speed * length)], speed * RATE, RATE, "LQ")
    octaves = np.log2(np.fft.rfftfreq(length, 1 / RATE).clip(50) / 500)
    decibels = rng.normal(0, 3, 9) + rng.normal(-1, 2) * np.arange(-4, 5)
    gains = 10 ** (np.interp(octaves, np.arange(-4, 5), decibels) / 20)
    coloured = irfft(rfft(part, length) * gains.astype("f"))[: len(part)]
    level = coloured.std() + 1e-12
    times = start / RATE + speed * HOP_SECONDS * np.arange(BLOCK)
    return coloured / level, times, speed


def _targets(melody: Melody, speed: float) -> Float[np.ndarray, "frames states"]:
    """Rows that sum to one, or to zero where the pitch is off the grid."""
    distance = np.nan_to_num(midi(melody.f0 * speed))[:, None] - NOTES
    pitches = np.exp(-((distance / _PITCH_BLUR) ** 2) / 2) * (abs(distance) < 1)
    pitches /= pitches.sum(1, keepdims=True) + 1e-30
    return np.c_[melody.states == ACCOMPANIMENT, melody.states == UNVOICED, pitches].astype("f")


def _remix(
    rng: np.random.Generator, example: Example, backings: Sequence[Signal]
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of cues and targets. A lone voice is put over any song's accompaniment."""
    mixture, times, speed = _excerpt(rng, example.lead)
    targets = _targets(example.melody.at(times), speed)
    if example.accompaniment is not None:
        backing = _excerpt(rng, backings[int(rng.integers(len(backings)))])[0]
        backing = np.resize(backing, len(mixture)) * 10 ** (rng.normal(0, 4.5) / 20)
        # Songs also have passages of the band alone, and of the voice nearly alone.
        kind = rng.random()
        if kind < 0.06:
            mixture, targets = backing, np.eye(targets.shape[1], dtype="f")[[ACCOMPANIMENT] * BLOCK]
        else:
            mixture = mixture + backing * (1 if kind > 0.1 else 10 ** rng.uniform(-3, -1))
    rate = RATE if rng.random() > 0.05 else RATE // 2
    cues, audible = measure(as_recording(soxr.resample(mixture, RATE, rate), rate), 0, BLOCK)
    targets *= audible[:, None]
    used = slice(-(-len(mixture) // (_HOP * _ROW)))
    cues, targets = (part.reshape(-1, _ROW, *part.shape[1:])[used] for part in (cues, targets))
    return cues, targets


def _batches(rng: np.random.Generator, examples: Sequence[Example]) -> Iterator[tuple]:
    lengths = np.array([len(example.lead) for example in examples]).clip(BLOCK * _HOP)
    backings = [one.accompaniment for one in examples if one.accompaniment is not None]
    while True:
        chosen = rng.choice(len(examples), _POOL, p=lengths / lengths.sum())
        remixes = [_remix(rng, examples[index], backings) for index in chosen.tolist()]
        cues, targets = map(np.concatenate, zip(*remixes, strict=True))
        order = rng.permutation(len(cues))[: len(cues) // _ROWS * _ROWS]
        yield from ((cues[rows], targets[rows]) for rows in order.reshape(-1, _ROWS))


def _loss(weights: network.Weights, cues: Array, targets: Array) -> Array:
    return -(targets * network.log_probabilities(weights, cues)).sum(-1).mean()


def train_network(
    weights: network.Weights, examples: Sequence[Example], steps: int, rate: float, seed: int
) -> tuple[network.Weights, list[float]]:
    """Lower the cross-entropy of the labels by Adam. Gives the weights and each step's loss."""
    import optax

    schedule = optax.warmup_cosine_decay_schedule(rate / 10, rate, steps // 20, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(2), optax.adamw(schedule, weight_decay=0.02))

    @jax.jit
    def step(weights: network.Weights, state: optax.OptState, *batch: Array) -> tuple:
        loss, gradient = jax.value_and_grad(_loss)(weights, *batch)
        updates, state = optimizer.update(gradient, state, weights)
        return optax.apply_updates(weights, updates), state, loss

    state, losses = jax.jit(optimizer.init)(weights), []
    batches = _batches(np.random.default_rng(seed), examples)
    for _ in progress_bar(None, range(steps), unit="step"):
        weights, state, loss = step(weights, state, *next(batches))
        # Not waiting for the loss lets the next mixtures be made meanwhile.
        losses.append(loss)
    return jax.device_get(weights), list(map(float, losses))
