"""Back-off n-gram language models: a word loop, an estimate from transcripts, or an ARPA file."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from sonorant.data.formats.lexicons import word_key
from sonorant.data.formats.text import read_text

START, END = "<s>", "</s>"
# ARPA files write the logarithm of zero as -99.
_ARPA_ZERO = -99


class NGram(NamedTuple):
    """Natural logarithms. A history is its words joined by spaces. Where `pairs[history]` lacks a
    word, the history backs off by losing its oldest word.
    """

    unigrams: dict[str, float]
    backoffs: dict[str, float]
    pairs: dict[str, dict[str, float]]

    @property
    def words(self) -> list[str]:
        return [word for word in self.unigrams if word not in (START, END, "<unk>")]

    def backed_off(self, history: str, word: str) -> float:
        return self.backoffs.get(history, 0.0) + self.log_prob(history.partition(" ")[2], word)

    def log_prob(self, history: str, word: str) -> float:
        if not history:
            return self.unigrams[word]
        listed = self.pairs.get(history, {}).get(word)
        return self.backed_off(history, word) if listed is None else listed

    def histories(self) -> set[str]:
        """Those that make a difference to what follows, now or after more words."""
        found = {""}
        for history in (*self.pairs, *(own for own, log in self.backoffs.items() if log)):
            while history not in found:
                found.add(history)
                history = history.rpartition(" ")[0]
        return found


def remembered(history: str, word: str, histories: set[str]) -> str:
    """The longest of the `histories` with which `history` and then `word` end."""
    longest = f"{history} {word}" if history else word
    while longest not in histories:
        longest = longest.partition(" ")[2]
    return longest


def word_loop(words: Collection[str]) -> NGram:
    """Any word is as likely as any other, or as the end."""
    return NGram(dict.fromkeys([*words, END], -math.log(len(words) + 1)), {}, {})


def single_word(words: Collection[str]) -> NGram:
    pairs = {START: dict.fromkeys(words, -math.log(len(words)))} | {w: {END: 0.0} for w in words}
    return NGram(word_loop(words).unigrams, dict.fromkeys(pairs, -math.inf), pairs)


def estimate_bigram(transcripts: Iterable[Sequence[str]]) -> NGram:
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
    return NGram({word: math.log(share) for word, share in shares.items()}, backoffs, pairs)


def read_arpa(path: str | Path) -> NGram:
    """An ARPA file of any order."""
    lines = [line.strip() for line in read_text(Path(path)).splitlines()]
    if "\\data\\" not in lines:
        raise ValueError(f"{path}: is not an ARPA language model, since it has no \\data\\ line")
    start, order = lines.index("\\data\\") + 1, 0
    if "\\end\\" not in lines[start:]:
        raise ValueError(f"{path}: is cut short, since it has no \\end\\ line")
    model = NGram({}, {}, {})
    for number, line in enumerate(lines[start : lines.index("\\end\\", start)], start + 1):
        if line.startswith("\\") and (heading := re.fullmatch(r"\\(\d+)-grams:", line)):
            order = int(heading[1])
        elif line and order:
            try:
                _add_entry(model, line.split(), order)
            except ValueError:
                raise ValueError(f"{path}: line {number} is not a {order}-gram: {line!r}") from None
    # No word follows the longest n-grams, so any back-off weights that they have mean nothing.
    for history in [own for own in model.backoffs if own.count(" ") + 1 >= order]:
        del model.backoffs[history]
    model = _without_case(model)
    if END not in model.unigrams:
        raise ValueError(f"{path}: has no unigram for {END}, so no sentence can end")
    return model


def _without_case(model: NGram) -> NGram:
    """The model in which a word's spellings are one word, with the sum of their probabilities."""
    spellings = defaultdict(list)
    for word in model.unigrams:
        spellings[word_key(word)].append(word)
    keys = {word: key for key, known in spellings.items() for word in known}

    def total(logs: Iterable[float]) -> float:
        chance = sum(map(math.exp, logs))
        return math.log(chance) if chance else -math.inf

    def likelihood(words: tuple[str, ...]) -> float:
        return sum(model.log_prob(" ".join(words[:i]), word) for i, word in enumerate(words))

    merged = NGram(
        {k: total(map(model.unigrams.__getitem__, own)) for k, own in spellings.items()}, {}, {}
    )
    histories = (own.split() for own in dict.fromkeys([*model.backoffs, *model.pairs]))
    known = (
        tuple(map(keys.__getitem__, own)) for own in histories if all(map(keys.__contains__, own))
    )
    for history in dict.fromkeys(known):
        # Each way to spell the history counts by its share of it.
        ways = list(itertools.product(*map(spellings.__getitem__, history)))
        logs = [max(likelihood(way), _ARPA_ZERO) for way in ways] if len(ways) > 1 else [0.0]
        shares = {" ".join(way): log - total(logs) for way, log in zip(ways, logs, strict=True)}
        name = " ".join(history)
        merged.backoffs[name] = total(
            share + model.backoffs.get(way, 0) for way, share in shares.items()
        )
        followers = (
            keys[word] for way in shares for word in model.pairs.get(way, ()) if word in keys
        )
        for follower in dict.fromkeys(followers):
            merged.pairs.setdefault(name, {})[follower] = total(
                share + model.log_prob(way, word)
                for way, share in shares.items()
                for word in spellings[follower]
            )
    return merged


def _add_entry(model: NGram, fields: list[str], order: int) -> None:
    words = fields[1 : order + 1]
    logs = [float(field) for field in (fields[0], *fields[order + 1 :])]
    if len(words) < order or len(logs) > 2 or not all(log < math.inf for log in logs):
        raise ValueError
    log_prob, *backoff = (log * math.log(10) if log > _ARPA_ZERO else -math.inf for log in logs)
    if order > 1:
        model.pairs.setdefault(" ".join(words[:-1]), {})[words[-1]] = log_prob
    else:
        model.unigrams[words[0]] = log_prob
    if any(backoff):
        model.backoffs[" ".join(words)] = backoff[0]
