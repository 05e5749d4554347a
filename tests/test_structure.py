"""Speech structure: its invariances, and what is built on them."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.signal import lfilter, welch
from scipy.stats import multivariate_normal
from tones import run, write_manifest, write_words

from sonorant import SonorantWarning
from sonorant.data import AudioFeatures
from sonorant.data.labels import Label
from sonorant.plots import structure as plots
from sonorant.speech import structure
from sonorant.speech.recognition import Manifest, Utterance, load_recognizer
from sonorant.speech.structure import Events

pytestmark = pytest.mark.usefixtures("quick_compile")
NAMES = tuple("abcdefgh")


def speaker(seed, size=3, frames=30):
    rng = np.random.default_rng(seed)
    centers = np.repeat(4 * rng.normal(size=(8, size)), frames, 0)
    return centers + rng.normal(size=centers.shape)


def events_of(frames):
    return Events.of(NAMES, frames, np.repeat(np.eye(8), len(frames) // 8, 0))


def moved(frames, seed):
    rng, size = np.random.default_rng(seed), frames.shape[1]
    return frames @ (np.eye(size) + rng.normal(size=(size, size)) / 4) + 20 * rng.normal(size=size)


def test_the_distance_equals_quadrature():
    first, second = ([0, 1], [[2, 0.5], [0.5, 1]]), ([1, -1], [[1, -0.3], [-0.3, 0.5]])
    grid = np.stack(np.meshgrid(*[np.arange(-10, 10, 0.1)] * 2), -1)
    overlap = np.sqrt(
        multivariate_normal(*first).pdf(grid) * multivariate_normal(*second).pdf(grid)
    )
    assert_allclose(
        structure.bhattacharyya(*map(np.array, first + second)), -np.log(overlap.sum() / 100)
    )


@pytest.mark.parametrize("seed", range(3))
def test_an_affine_map_changes_neither_the_alignment_nor_the_structure(seed):
    sizes = [6, 10, 7, 9, 8, 6, 8, 9, 7, 10, 8, 8]
    rng = np.random.default_rng(seed)
    frames = np.repeat(9 * rng.normal(size=(12, 12)), sizes, 0) + rng.normal(size=(96, 12))
    scaled = frames * 10 ** rng.uniform(-3, 3, 12) + 5
    plain, mixed, scaled = (
        structure.find_events(f, 12) for f in (frames, moved(frames, 9), scaled)
    )
    assert_allclose(mixed.counts, plain.counts, atol=1e-8)
    assert_allclose(mixed.structure(), plain.structure(), rtol=1e-8)
    assert_allclose(scaled.structure(2), plain.structure(2), rtol=1e-8)
    assert abs(mixed.vector(2) / plain.vector(2) - 1).mean() > 0.1


def test_events_find_planted_boundaries():
    sizes, rng = [18, 22, 19, 21], np.random.default_rng(0)
    frames = np.repeat([[0, 0], [9, 0], [9, 9], [0, 9]], sizes, 0) + rng.normal(size=(80, 2))
    found = structure.find_events(frames, 4)
    assert_allclose([label.end for label in found.timing], np.cumsum(sizes), atol=0.05)
    with pytest.raises(ValueError, match="do not vary in all 3 dimensions"):
        structure.find_events(np.c_[frames, frames.sum(1)], 4)


def test_intervals_cover_the_distances_of_far_more_data():
    truth, covered = events_of(speaker(0, frames=20_000)).vector(), []
    for part in speaker(0, frames=20_000).reshape(8, 20, 1000, 3).swapaxes(0, 1):
        draws = events_of(part.reshape(-1, 3)).draws(100)[:, *np.triu_indices(8, 1)]
        low, high = np.quantile(draws, [0.05, 0.95], 0)
        covered.append((low < truth) & (truth < high))
    assert 0.8 < np.mean(covered) < 0.96


def test_structures_group_accents_and_plain_distances_group_voices():
    teacher, accent = speaker(0), speaker(0)
    accent[60:90] += 6
    assert structure.assess(events_of(moved(teacher, 1)), events_of(teacher)).distance < 1e-9
    learner = events_of(moved(accent, 1)).only(NAMES[:0:-1])
    assert structure.assess(learner, events_of(teacher)).ranking[0][0] == "c"
    speakers = {
        f"{a}{v}": events_of(moved([teacher, accent][a], v)) for a in (0, 1) for v in (0, 1)
    }
    tree = structure.cluster_speakers(speakers)
    assert [*tree.groups(2).values()] == [0, 0, 1, 1]
    assert_allclose(tree.distances[0, 3], structure.assess(speakers["00"], speakers["11"]).distance)
    assert_allclose(
        np.linalg.norm(tree.coordinates() - tree.coordinates()[0], axis=1),
        tree.distances[0],
        atol=1e-6,
    )
    assert [*structure.cluster_speakers(speakers, structural=False).groups(2).values()] == [
        0,
        1,
        0,
        1,
    ]


def test_imitation_recovers_the_hidden_means_of_an_affine_copy():
    target, voice = events_of(speaker(1)), events_of(moved(speaker(1), 2))
    found = structure.imitate(
        target, voice.only(NAMES[:4]), strength=0, covariances=voice.covariances
    )
    assert_allclose(found.events.means, voice.means, atol=1e-5)
    assert abs(found.baseline.means - voice.means).max() > 0.1


def resonance(frequency, seconds=1.0):
    noise, angle = (
        np.random.default_rng(0).normal(size=int(8000 * seconds)),
        np.pi * frequency / 4000,
    )
    return lfilter([0.01], [1, -1.8 * np.cos(angle), 0.81], noise)


def peak(signal):
    frequencies, power = welch(signal, 8000, nperseg=64, nfft=1024)
    return frequencies[power.argmax()]


@pytest.mark.parametrize("alpha", [-0.3, 0.0, 0.3])
def test_warping_moves_a_formant_as_the_all_pass_filter_does(alpha):
    point = np.exp(1j * np.pi * 1500 / 4000)
    expected = np.angle((point - alpha) / (1 - alpha * point)) * 4000 / np.pi
    assert_allclose(peak(structure.warp_audio(resonance(1500), 8000, alpha)), expected, atol=60)


@pytest.mark.parametrize("kind", ["mfcc", "plp"])
def test_labelled_sounds_are_spoken_again_with_their_formants_and_a_new_pitch(tmp_path, kind):
    soundfile.write(tmp_path / "a.wav", np.r_[resonance(800), resonance(2000)], 8000)
    manifest = Manifest((Utterance("a", tmp_path / "a.wav"),))
    labels, features = [[Label(0, 1, "low"), Label(1, 2, "high")]], AudioFeatures(kind, deltas=0)
    events = structure.phone_events(manifest, labels=labels, features=features)["a"]
    pitch = np.repeat([100, np.nan], 100)
    voiced, noisy = structure.synthesize(events, 8000, pitch, features=features).reshape(2, -1)
    assert_allclose([peak(voiced[:4000]), peak(noisy[4000:])], [800, 2000], atol=100)
    assert np.corrcoef(voiced[800:3000], voiced[1600:3800])[0, 1] > 0.8


def test_words_are_recognised_and_a_blip_is_named(tmp_path):
    run("train", write_words(tmp_path, 0, 8), "--out", tmp_path / "run", "--model", "structure")
    test = write_words(tmp_path, 1, 3)
    assert "word error 0.00%" in run(
        "recognize", tmp_path / "run", test, "--out", tmp_path / "a.csv"
    )
    soundfile.write(tmp_path / "blip.wav", resonance(500, 0.03), 8000)
    mixed = write_manifest(tmp_path / "m.csv", [("blip.wav", "", ""), ("1-0.wav", "", "")])
    with pytest.warns(SonorantWarning, match="blip.wav: is too short"):
        assert load_recognizer(tmp_path / "run").recognize(mixed) == ["", "up"]


def test_every_picture_draws(tmp_path):
    speakers = {f"$\\no{seed}$": events_of(speaker(seed)) for seed in range(3)}
    (target, other, _), tree = speakers.values(), structure.cluster_speakers(speakers)
    timed = replace(target, timing=(Label(0, 1, "a"), Label(1, 3, "b")))
    pictures = [
        (plots.events_in_time, timed),
        (plots.structure_matrix, target, 10),
        (plots.stream_structures, target),
        (plots.word_scores, np.array([[0, 1], [np.nan] * 2]), ["no", "yes"]),
        (plots.sounds_to_practise, structure.assess(other, target)),
        (plots.speaker_tree, tree),
        (plots.speaker_map, tree),
        (plots.imitation_map, target, structure.imitate(target, other.only(NAMES[:4]))),
        (plots.accuracy_under_warping, [0, 0.1], {"a": [1, 0.5]}),
    ]
    figure = Figure((14, 11))
    for axes, (draw, *arguments) in zip(figure.subplots(3, 3).flat, pictures, strict=True):
        draw(axes, *arguments)
        assert axes.has_data()
    figure.savefig(tmp_path / "all.png", dpi=70)
