"""Synthetic singers and bands, on which the default melody tracker is trained.

Their settings are drawn from wide ranges, so as to cover many styles of real song.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from sonorant.speech.separation.melodies import hertz
from sonorant.speech.synthetic_voices import RATE, Signal, Voice, random_tract, vowel

_SCALE = np.array([0, 2, 4, 5, 7, 9, 11])


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _note(degree: int) -> int:
    """Semitones above the key note."""
    return int(12 * (degree // 7) + _SCALE[degree % 7])


def _drift(rng: np.random.Generator, length: int, seconds: float) -> Signal:
    """Straight lines between unit normal values, `seconds` apart."""
    place = np.arange(length) / (seconds * RATE) + rng.random()
    return np.interp(place, np.arange(place[-1] + 2), rng.normal(size=int(np.ceil(place[-1] + 2))))


def _noise(rng: np.random.Generator, length: int, centre: float, octaves: float) -> Signal:
    distance = np.log2((np.fft.rfftfreq(length, 1 / RATE) + 1) / centre) / octaves
    noise = np.fft.irfft(np.fft.rfft(rng.normal(size=length)) / (1 + distance**4), length)
    return noise / noise.std()


def _add(track: Signal, start: float, sound: Signal) -> None:
    part = track[max(0, int(start * RATE)) :][: len(sound)]
    part += sound[: len(part)]


def _reverberate(rng: np.random.Generator, samples: Signal, wet: float) -> Signal:
    from scipy.signal import fftconvolve

    length = int(_log_uniform(rng, 0.2, 1.5) * RATE)
    tail = _noise(rng, length, 1000, 3) * np.exp(-6 * np.arange(length) / length)
    return samples + fftconvolve(samples, wet * tail / np.linalg.norm(tail))[: len(samples)]


def _contour(rng: np.random.Generator, notes: Signal, vibrato: float) -> Signal:
    """Sung pitch in semitones: the throat follows the written notes like a damped spring."""
    from scipy.signal import lfilter

    time, damping = np.arange(len(notes)) / RATE, rng.uniform(0.45, 1)
    pole = np.exp(rng.uniform(20, 70) / RATE * complex(-damping, np.sqrt(1 - damping**2)))
    spring = np.poly([pole, pole.conjugate()]).real
    sung = notes[0] + lfilter([spring.sum()], spring, notes - notes[0])
    cycles = np.cumsum(rng.uniform(4.5, 7) + 0.4 * _drift(rng, len(time), 0.2)) / RATE
    sung += vibrato * (0.5 + 0.6 * _drift(rng, len(time), 0.5)).clip(0) * np.sin(2 * np.pi * cycles)
    for seconds, most in ((0.25, 0.3), (0.06, 0.16), (0.015, 0.1)):
        sung += rng.uniform(0.2, 1) * most * _drift(rng, len(time), seconds)
    for edge in (time, time[::-1]):
        sung += rng.normal(-0.7, 1.3) * np.exp(-edge / rng.uniform(0.02, 0.1))
    return sung


def _syllables(rng: np.random.Generator, f0: Signal, edges: np.ndarray, scale: float) -> Signal:
    """A vowel or diphthong between each pair of edges, some beginning with a nasal."""
    from scipy.signal import lfilter

    source: dict[str, Any] = {
        "open_quotient": rng.uniform(0.35, 0.9),
        "tilt": _log_uniform(rng, 200, 6000),
        "breath": _log_uniform(rng, 0.005, 0.3),
    }
    glottis, samples, time = int(rng.integers(2**31)), np.zeros(len(f0)), np.arange(len(f0))
    # Each of a few vowels is sung throughout, on the same pulses, and they fade into each other.
    tracts = [random_tract(rng, scale) for _ in range(3)]
    vowels = [
        vowel(np.random.default_rng(glottis), f0, tract * [[1], [rng.uniform(1, 2)]], **source)
        for tract in tracts
    ]
    vowels.append(lfilter([1], np.poly([0.88, 0.88]), vowels[0]))
    knots = np.sort(np.r_[edges, edges[:-1] + 0.05 * RATE, edges[1:] - 0.05 * RATE])
    shares = rng.dirichlet(np.full(len(vowels), 0.15), len(knots))
    shares *= np.exp(rng.normal(0, 0.3, (len(knots), 1)) - np.isin(knots, edges)[:, None] * 0.4)
    for sound, share in zip(vowels, shares.T, strict=True):
        samples += sound / sound.std() * np.interp(time, knots, share)
    attack, release = (_log_uniform(rng, 0.01, most) * RATE for most in (0.1, 0.3))
    samples *= np.minimum(1, time / attack + 0.05) * np.minimum(1, time[::-1] / release + 0.05)
    return samples * np.exp(0.15 * _drift(rng, len(f0), 0.1) + 0.06 * _drift(rng, len(f0), 0.01))


def singer(rng: np.random.Generator, seconds: float) -> Voice:
    """Phrases of sung syllables, with consonants and breaths, in a room."""
    length = int(seconds * RATE)
    samples, truth = np.zeros(length), np.full(length, np.nan)
    centre = rng.uniform(44, 70) if rng.random() < 0.85 else rng.uniform(40, 79)
    scale = np.clip(1 + (centre - 52) / 70 + rng.normal(0, 0.05), 0.9, 1.3)
    pace, vibrato = _log_uniform(rng, 0.2, 0.55), _log_uniform(rng, 0.05, 1)
    start, degree = rng.uniform(0, 0.8), 0
    while start < seconds:
        durations = (pace * np.exp(rng.normal(0, 0.6, rng.integers(1, 4)))).clip(0.11, 2.5)
        edges, notes = (np.r_[0, durations.cumsum()] * RATE).astype(int), []
        for _ in durations:
            degree = int(np.clip(round(0.8 * degree + rng.normal(0, 1.6)), -5, 5))
            notes.append(centre + _note(degree) + rng.normal(0, 0.2))
        f0 = hertz(_contour(rng, np.repeat(notes, np.diff(edges)), vibrato))
        _add(samples, start, _syllables(rng, f0, edges, scale) * np.exp(rng.normal(0, 0.35)))
        sung = truth[int(start * RATE) :][: len(f0)]
        sung[:] = f0[: len(sung)]
        start += edges[-1] / RATE + (_log_uniform(rng, 0.2, 2.5) if rng.random() < 0.22 else 0.01)
        gap = int(rng.uniform(0.03, 0.16) * RATE)
        if rng.random() < 0.7:
            hiss = _noise(rng, gap, _log_uniform(rng, 1500, 7500), rng.uniform(0.4, 1.5))
            _add(samples, start, hiss * np.hanning(gap) ** 0.5 * _log_uniform(rng, 0.03, 0.5))
        start += gap / RATE
    samples = _reverberate(rng, samples, _log_uniform(rng, 0.01, 0.5))
    return Voice(0.5 * samples / (abs(samples).max() + 1e-9), truth)


def _instrument(rng: np.random.Generator, held: bool) -> Callable[[float, float], Signal]:
    """Gives the sound of a MIDI note for some seconds: bowed or blown if `held`, else struck."""
    orders = np.arange(1, 41)
    timbre = orders ** -rng.uniform(0.3, 2.2) * np.exp(rng.normal(0, rng.uniform(0.2, 1), 40))
    timbre[1::2] *= 1 if rng.random() < 0.8 else rng.uniform(0, 0.5)
    body, corner = rng.normal(0, rng.uniform(0, 0.9), 24), _log_uniform(rng, 800, 8000)
    stiffness = 0 if held else _log_uniform(rng, 1e-6, 6e-4)
    decay, damping = (0.1, 0.0) if held else (_log_uniform(rng, 0.5, 6), rng.uniform(0, 2.5e-3))
    attack = _log_uniform(rng, 0.01, 0.3) if held else 0.003
    release, thump = _log_uniform(rng, 0.03, 0.4), _log_uniform(rng, 0.01, 0.4)
    vibrato = _log_uniform(rng, 0.02, 0.25) * (rng.random() < (0.45 if held else 0.1))
    detunings = rng.normal(0, 0.08 if held else 0.03, rng.choice([1, 1, 2, 3]))
    detunings -= detunings.mean()

    @functools.cache
    def play(note: float, seconds: float) -> Signal:
        time = np.arange(int((seconds + 2 * release) * RATE), dtype=np.float32) / RATE
        partials = hertz(note) * orders * np.sqrt(1 + stiffness * orders**2)
        partials = partials[partials < min(7800, 3 * corner + hertz(note))].astype(np.float32)
        gains = timbre[: len(partials)] / (1 + (partials / corner) ** 2)
        third_octaves = np.log2(partials / 40) * 3
        gains *= np.exp(np.interp(third_octaves, range(24), body))
        gains = (gains / np.linalg.norm(gains)).astype(np.float32)
        fading = np.exp(-np.outer(decay + damping * partials, time))
        sound = np.zeros_like(time)
        for detuning in detunings:
            sway = np.sin(2 * np.pi * rng.uniform(4.5, 6.5) * time) * np.minimum(1, time / 0.3)
            clock = np.cumsum(2 ** ((detuning + vibrato * sway) / 12), dtype=float) / RATE
            phases = np.outer(2 * np.pi * partials, (clock + rng.random()).astype(np.float32))
            sound += gains @ (fading * np.sin(phases))
        sound += thump * rng.normal(size=len(time)) * (0.1 if held else np.exp(-time / 0.01))
        return (
            sound * np.minimum(1, time / attack) * np.exp(-2 * (time - seconds).clip(0) / release)
        )

    return play


def _drums(rng: np.random.Generator, length: int, beat: float) -> Signal:
    track, time = np.zeros(length), np.arange(RATE // 2) / RATE
    # Kick, snare, tom and cymbal: pitch, the centre and share of noise, and strokes per half beat.
    kit = (55, 200, 0.1, 0.3), (190, 2500, 1.0, 0.25), (130, 600, 0.2, 0.08), (400, 7000, 20, 0.8)
    for (pitch, centre, noisiness, density), level in zip(kit, (1, 1, 1, 0.2), strict=True):
        sweep = pitch * rng.uniform(0.7, 1.4) * (1 + rng.random() * np.exp(-time / 0.04))
        sound = np.sin(2 * np.pi * sweep.cumsum() / RATE)
        sound += noisiness * _noise(rng, len(time), centre * rng.uniform(0.6, 1.2), 1.5)
        sound *= level / np.hypot(1, noisiness)
        sound *= np.exp(-time / _log_uniform(rng, 0.02, 0.15)) * _log_uniform(rng, 0.2, 1)
        pattern = rng.random(8) < density
        for step in range(int(2 * length / RATE / beat) + 1):
            if pattern[step % 8]:
                _add(track, step * beat / 2, sound * rng.uniform(0.6, 1))
    return track


def _part(
    rng: np.random.Generator, role: str, roots: np.ndarray, key: float, beat: float
) -> Signal:
    """A bar for each of the chords whose `roots` are given as degrees of the scale."""
    held = role == "pad" or rng.random() < {"lead": 0.55, "bass": 0.3}.get(role, 0.1)
    play, track = _instrument(rng, held), np.zeros(int(len(roots) * 4 * beat * RATE))
    lowest = key + 12 * (-2 if role == "bass" else rng.integers(-1, 2))
    density = {"pad": 0, "arpeggio": 0.9}.get(role, rng.uniform(0.1, 0.7))
    degree = int(rng.integers(8))
    for bar, root in enumerate(roots):
        if rng.random() < 0.12:
            continue
        steps = np.flatnonzero(np.r_[True, rng.random(7) < density])
        for step, count in zip(steps, np.diff(steps, append=8), strict=True):
            degree = int(np.clip(degree + rng.integers(-2, 3), 0, 11))
            degrees = {
                "bass": [root],
                "lead": [degree],
                "arpeggio": [root + rng.choice([0, 2, 4, 7, 9])],
            }.get(role, [root, (root + 2) % 7, (root + 4) % 7, root + 7])
            seconds = (4 if role == "arpeggio" and not held else count) * beat / 2
            for one in degrees:
                sound = play(lowest + _note(one), seconds) * rng.uniform(0.5, 1)
                _add(track, (4 * bar + step / 2) * beat + rng.uniform(0, 0.02), sound)
    if rng.random() < 0.1:
        track = np.tanh(2 * track / (track.std() + 1e-9))
    return track


def band(rng: np.random.Generator, seconds: float) -> Signal:
    """Some of bass, chords, arpeggios, pads, a lead instrument and drums, in one key."""
    length, beat, key = int(seconds * RATE), 60 / rng.uniform(60, 150), rng.uniform(52, 64)
    roots = rng.integers(0, 6, int(seconds / (4 * beat)) + 2)
    chances = {"bass": 0.8, "chords": 0.7, "arpeggio": 0.6, "pad": 0.55, "lead": 0.5}
    roles = [role for role, chance in chances.items() if rng.random() < chance] or ["chords"]
    tracks = [_part(rng, role, roots, key, beat)[:length] for role in roles]
    tracks += [_drums(rng, length, beat)] if rng.random() < 0.7 else []
    tracks = [track / (track.std() + 1e-9) * np.exp(rng.normal(0, 0.5)) for track in tracks]
    hiss = _noise(rng, length, 1000, 3) * _log_uniform(rng, 0.003, 0.2)
    samples = _reverberate(rng, np.sum(tracks, 0) + hiss, _log_uniform(rng, 0.1, 1))
    return 0.5 * samples / abs(samples).max()
