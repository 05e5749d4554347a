"""Back-off bigram language models: a word loop, an estimate from transcripts, or an ARPA file."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from sonorant.data.formats.lexicons import word_key
from sonorant.data.formats.text import read_text
from sonorant.runtime.notices import notify

START, END = "<s>", "</s>"
# ARPA files write the logarithm of zero as -99.
_ARPA_ZERO = -99


class Bigram(NamedTuple):
    """Natural logarithms. Where `pairs[before]` lacks a word, its unigram backs it up."""

    unigrams: dict[str, float]
    backoffs: dict[str, float]
    pairs: dict[str, dict[str, float]]

    @property
    def words(self) -> list[str]:
        return [word for word in self.unigrams if word not in (START, END, "<unk>")]

    def backed_off(self, before: str, word: str) -> float:
        return self.backoffs.get(before, 0.0) + self.unigrams[word]

    def log_prob(self, before: str, word: str) -> float:
        return self.pairs.get(before, {}).get(word, self.backed_off(before, word))


def word_loop(words: Collection[str]) -> Bigram:
    """Any word is as likely as any other, or as the end."""
    return Bigram(dict.fromkeys([*words, END], -math.log(len(words) + 1)), {}, {})


def single_word(words: Collection[str]) -> Bigram:
    pairs = {START: dict.fromkeys(words, -math.log(len(words)))} | {w: {END: 0.0} for w in words}
    return Bigram(word_loop(words).unigrams, dict.fromkeys(pairs, -math.inf), pairs)


def estimate_bigram(transcripts: Iterable[Sequence[str]]) -> Bigram:
    """Witten-Bell interpolation with the unigram, which needs no tuning on small data."""
    followers: dict[str, Counter[str]] = defaultdict(Counter)
    for words in transcripts:
        for before, word in zip((START, *words), (*words, END), strict=True):
            followers[before][word] += 1
    totals = sum(followers.values(), Counter[str]())
    shares = {word: count / totals.total() for word, count in totals.items()}
    backoffs, pairs = {}, {}
    for before, counts in followers.items():
        kinds, mass = len(counts), len(counts) + counts.total()
        backoffs[before] = math.log(kinds / mass)
        pairs[before] = {w: math.log((n + kinds * shares[w]) / mass) for w, n in counts.items()}
    return Bigram({word: math.log(share) for word, share in shares.items()}, backoffs, pairs)


def read_arpa(path: str | Path) -> Bigram:
    """The unigrams and bigrams of an ARPA file. Higher orders are left out, with a notice."""
    lines = [line.strip() for line in read_text(Path(path)).splitlines()]
    if "\\data\\" not in lines:
        raise ValueError(f"{path}: is not an ARPA language model, since it has no \\data\\ line")
    start, order, highest = lines.index("\\data\\") + 1, 0, 0
    if "\\end\\" not in lines[start:]:
        raise ValueError(f"{path}: is cut short, since it has no \\end\\ line")
    model = Bigram({}, {}, {})
    for number, line in enumerate(lines[start : lines.index("\\end\\", start)], start + 1):
        if heading := re.fullmatch(r"\\(\d+)-grams:", line):
            order = int(heading[1])
            highest = max(highest, order)
        elif line and order in (1, 2):
            try:
                _add_entry(model, line.split(), order)
            except ValueError:
                raise ValueError(f"{path}: line {number} is not a {order}-gram: {line!r}") from None
    model = _without_case(model)
    if END not in model.unigrams:
        raise ValueError(f"{path}: has no unigram for {END}, so no sentence can end")
    if highest > 2:
        notify(f"{path}: is a {highest}-gram model, but only its unigrams and bigrams are used.")
    return model


def _without_case(model: Bigram) -> Bigram:
    """The model in which a word's spellings are one word, with the sum of their probabilities."""
    spellings = defaultdict(list)
    for word in model.unigrams:
        spellings[word_key(word)].append(word)

    def total(logs: Iterable[float]) -> float:
        chance = sum(map(math.exp, logs))
        return math.log(chance) if chance else -math.inf

    merged = Bigram({}, {}, {})
    for key, known in spellings.items():
        whole = merged.unigrams[key] = total(model.unigrams[word] for word in known)
        # As a history, each spelling counts by its share of the word.
        even = -math.log(len(known))
        shares = {w: model.unigrams[w] - whole if whole > -math.inf else even for w in known}
        merged.backoffs[key] = total(share + model.backoffs[w] for w, share in shares.items())
        followers = dict.fromkeys(
            word_key(after) for w in known for after in model.pairs.get(w, ())
        )
        for follower in followers:
            afters = spellings.get(follower, ())
            merged.pairs.setdefault(key, {})[follower] = total(
                share + model.log_prob(w, after) for w, share in shares.items() for after in afters
            )
    return merged


def _add_entry(model: Bigram, fields: list[str], order: int) -> None:
    words = fields[1 : order + 1]
    logs = [float(field) for field in (fields[0], *fields[order + 1 :])]
    if len(words) < order or len(logs) > 2 or not all(log < math.inf for log in logs):
        raise ValueError
    log_prob, *backoff = (log * math.log(10) if log > _ARPA_ZERO else -math.inf for log in logs)
    if order == 2:
        model.pairs.setdefault(words[0], {})[words[1]] = log_prob
    else:
        model.unigrams[words[0]], model.backoffs[words[0]] = log_prob, sum(backoff)
