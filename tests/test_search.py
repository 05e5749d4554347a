"""Language models and the searches, against enumeration of every sentence or path."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_graph_kernels import all_paths

from sonorant.data.formats.lexicons import Pronunciation
from sonorant.kernels.band import band_viterbi
from sonorant.kernels.graph import graph_viterbi
from sonorant.speech.recognition import Decoding, language, routes
from sonorant.speech.recognition.beam import BeamSearch
from sonorant.speech.recognition.networks import language_network, transcript_network
from sonorant.speech.recognition.units import Units

pytestmark = pytest.mark.usefixtures("quick_compile")

ARPA = """A preamble that mentions \\data\\ in passing.
\\data\\
ngram 1=4

\\1-grams:
-99 <s> -0.2
-0.7 </s>
-0.4 A -0.3
-0.5 b -0.1

\\2-grams:
-0.1 <s> A
-2.0 A A -0.1
-0.2 A b
-0.3 b </s>

\\3-grams:
-0.1 A A b
\\end\\
"""


def random_arpa(rng, words, order, path):
    """A model with about half of all n-grams, and the log probability that its lines define."""
    grams = {(word,): rng.uniform(-2, 0, 2).round(3) for word in ("<s>", "</s>", *words)}
    for size in range(2, order + 1):
        for gram in itertools.product(("<s>", *words), *[words] * (size - 2), ("</s>", *words)):
            if gram[:-1] in grams and rng.random() < 0.5:
                grams[gram] = rng.uniform(-2, 0, 2).round(3)
    lines = ["\\data\\"]
    for size, group in itertools.groupby(grams.items(), lambda item: len(item[0])):
        lines += [f"\\{size}-grams:", *(f"{p} {' '.join(gram)} {b}" for gram, (p, b) in group)]
    path.write_text("\n".join([*lines, "\\end\\"]))
    highest = max(map(len, grams))

    def log10(gram):
        if gram in grams:
            return grams[gram][0]
        return grams.get(gram[:-1], (0, 0))[1] + log10(gram[1:])

    def log_prob(sentence):
        whole = "<s>", *sentence, "</s>"
        ends = range(2, len(whole) + 1)
        return np.log(10) * sum(log10(whole[max(end - highest, 0) : end]) for end in ends)

    return language.read_arpa(path), log_prob


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_the_beam_finds_the_best_sentence_under_the_whole_order(tmp_path, order):
    rng = np.random.default_rng(order)
    lexicon = {"x": (("a",),), "y": (("a", "b"),), "z": (("b",),)}
    units, words = Units.of(lexicon, lexicon, 2, None), list(lexicon)
    durations = np.log(rng.dirichlet([3, 3], len(units.parents)))
    for _ in range(3):
        model, log_prob = random_arpa(rng, words, order, tmp_path / "lm")
        scores = [4 * rng.normal(size=(size, len(durations))) for size in (9, 1, 6, 8)]
        search = BeamSearch(units, model, words, Decoding(lm_weight=2, word_penalty=-3))
        for own, found in zip(scores, search.sentences(scores, durations), strict=True):
            totals = {
                said: routes.best_route(transcript_network(units, said), durations, own).log_score
                + 2 * log_prob(said)
                + 3 * len(said)
                for size in range(len(own) // 2 + 1)
                for said in itertools.product(words, repeat=size)
            }
            if len(own) == 1:
                assert found is None
            else:
                assert_allclose([found.log_score, totals[found.words]], max(totals.values()), 1e-4)


def test_a_beam_that_loses_every_path_is_widened():
    units = Units.of({"x": (("a", "b"),)}, "x", 1, None)
    scores = np.zeros((4, 5))
    scores[:, 4] = -50
    search = BeamSearch(units, language.single_word("x"), ["x"], Decoding(beam=1, most_tokens=1))
    assert search.sentences([scores], np.zeros((5, 2)))[0].words == ("x",)


def test_words_that_sound_alike_share_their_confidence_by_their_odds():
    lexicon = {"two": (("t",),), "too": (("t",),), "no": (("n",),)}
    units = Units.of(lexicon, lexicon, 1, None)
    chances = {"two": 0.3, "too": 0.1, "no": 0.3, "</s>": 0.3}
    model = language.NGram({word: math.log(p) for word, p in chances.items()}, {}, {})
    scores = np.where(np.array([4, 0, 1, 2, 3])[:, None] == np.arange(5), 0.0, -500)
    search = BeamSearch(units, model, list(lexicon), Decoding())
    (found,) = search.sentences([scores], np.zeros((5, 2)), rated=True)
    assert (found.words, found.spans) == (("two", "no"), [(0, 1), (4, 5)])
    assert_allclose(found.confidences, [0.75, 1], atol=1e-6)


def test_the_network_gives_every_sentence_its_probability(tmp_path):
    (tmp_path / "lm").write_text(ARPA)
    arpa = language.read_arpa(tmp_path / "lm")
    asked = ("a", "a"), ("b", "a"), ("a a", "b"), ("a a", "a")
    assert_allclose([arpa.log_prob(*own) / np.log(10) for own in asked], [-2, -0.5, -0.1, -2.1])
    estimated = language.estimate_bigram([["a", "b"], ["a"], ["b", "b", "b"]])
    for before in ("<s>", "a", "b"):
        assert_allclose(sum(math.exp(estimated.log_prob(before, w)) for w in estimated.unigrams), 1)
    units = Units.of({word: ((word,),) for word in "ab"}, "ab", 1, None)
    for model in (arpa, estimated, language.word_loop("ab"), language.single_word("ab")):
        network = language_network(units, model, ["a", "b"], 2.0, 0.5)
        # With no staying, each frame is a word; the pause takes three frames.
        graph = network.graph._replace(log_stay=network.graph.log_stay - np.inf)
        for size in (1, 2, 3):
            for words in itertools.product("ab", repeat=size):
                labels = np.array([words[0], "", "", "", *words[1:]])
                emission = np.where(labels[:, None] == network.words, 0, -np.inf)
                padded = np.pad(emission, ((0, 3 - size), (0, 0)))
                said = "<s>", *words, "</s>"
                logs = (model.log_prob(" ".join(said[:i]), said[i]) for i in range(1, len(said)))
                expected = 2 * sum(logs) - size / 2 - np.log(2)
                assert_allclose(
                    graph_viterbi(graph, padded, len(labels)).log_score, expected, atol=1e-5
                )


def test_a_broken_arpa_file_is_refused(tmp_path):
    for text, message in [
        ("a b", "not an ARPA"),
        (ARPA[:-7], "cut short"),
        (ARPA.replace("-0.4", "x"), "line 8"),
        (ARPA.replace("-0.1 A A b", "-0.1 A A"), "line 18 is not a 3-gram"),
    ]:
        (tmp_path / "lm").write_text(text)
        with pytest.raises(ValueError, match=message):
            language.read_arpa(tmp_path / "lm")


def test_spellings_in_a_language_model_are_summed(tmp_path):
    def lines(*rows):
        return "".join(
            f"{np.log10(p)} {words} {' '.join(map(str, np.log10(b)))}\n" for p, words, *b in rows
        )

    unigrams = lines((0.2, "</s>"), (0.6, "the", 0.5), (0.2, "The"))
    text = f"\\data\\\n\\1-grams:\n{unigrams}\\2-grams:\n{lines((0.6, 'the </s>'))}\\end\\\n"
    (tmp_path / "lm").write_text(text)
    model = language.read_arpa(tmp_path / "lm")
    found = model.unigrams["the"], model.log_prob("the", "</s>"), model.log_prob("the", "the")
    assert_allclose(np.exp(found), [0.8, 0.5, 0.5])


@pytest.fixture
def units():
    either = Pronunciation("a", probability=0.2), Pronunciation("ba", probability=0.6)
    return Units.of({"x": either, "y": (("b",),)}, "xy", 1, None)


def test_the_band_finds_the_best_of_all_paths(units):
    rng = np.random.default_rng(0)
    for _ in range(30):
        graph = transcript_network(units, rng.choice(["x", "y"], rng.integers(4))).graph
        emission = rng.normal(size=(rng.integers(1, 9), len(graph.log_stay)))
        found = band_viterbi(graph, lambda *at, own=emission: own[at], len(emission), 64)
        score, nodes, entered = max(all_paths(graph, emission), default=(-np.inf, (), ()))
        assert_allclose(found.log_score, score, atol=1e-4)
        assert (tuple(found.nodes), tuple(found.entered)) == (nodes, entered)


def test_pronunciations_are_chosen_by_their_probabilities(units):
    graph = transcript_network(units, ["x"]).graph
    logs = [score for score, _, _ in all_paths(graph, np.zeros((2, len(graph.log_stay))))]
    assert_allclose(sorted(np.exp(logs)), [0.25, 0.75], 1e-6)


def test_a_narrow_band_follows_a_long_transcript_and_its_mistakes_are_noticed(units, monkeypatch):
    rng, durations = np.random.default_rng(0), np.zeros((5, 2), np.float32)
    words = rng.choice(["x", "y"], 60)
    network = transcript_network(units, words)
    states = np.repeat([state for word in words for state in (0, 1, 2, 3 + (word == "y"))], 3)
    clear = 6 * np.eye(5)[states] + rng.normal(size=(len(states), 5))
    # Here it pays to rush through the words at first, and only the end shows that to be wrong.
    misleading = np.r_[0.1 * clear[::3] + np.eye(5)[states[::3]], clear]
    exact = [routes.best_route(network, durations, own) for own in (clear, misleading)]
    monkeypatch.setattr(routes, "BAND_WIDTHS", (48, 96))
    route, settled = routes.checked_route(network, durations, clear)
    assert settled
    assert_array_equal(route.nodes, exact[0].nodes)
    assert not routes.checked_route(network, durations, misleading)[1]
    monkeypatch.setattr(routes, "BAND_WIDTHS", (48, 96, 512))
    route, settled = routes.checked_route(network, durations, misleading)
    assert settled
    assert_allclose(route.log_score, exact[1].log_score, 1e-5)
