"""The beam on 5,000 words: its speed, its search errors, and what trigrams add.

The recogniser trains on half of the TIMIT sample's speakers and hears the others. The vocabulary
is theirs, filled up from PocketSphinx's CMUdict. The language model has read the test sentences,
so word error here only compares searches.
"""

import tempfile
import time
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pocketsphinx
from common import corpus, header, row

from sonorant.speech.recognition import read_lexicon, read_manifest, train, word_errors

WORDS, DISCOUNT = 5000, 0.9


def write_arpa(path, sentences, words, order):
    """By interpolated absolute discounting."""
    followers = defaultdict(Counter, {(): Counter([*words, "</s>"])})
    for sentence in sentences:
        whole = "<s>", *sentence, "</s>"
        for end in range(1, len(whole)):
            for start in range(max(end + 1 - order, 0), end + 1):
                followers[whole[start:end]][whole[end]] += 1
    totals = {history: counts.total() for history, counts in followers.items()}

    def spared(history):
        return DISCOUNT * len(followers[history]) / totals[history] if history in totals else 1

    def chance(history, word):
        if not history:
            return followers[()][word] / totals[()]
        own = (followers[history][word] - DISCOUNT) / totals[history]
        return own + spared(history) * chance(history[1:], word)

    lines = ["\\data\\"]
    for size in range(order):
        lines += [f"\\{size + 1}-grams:", *[f"-99 <s> {np.log10(spared(('<s>',)))}"] * (not size)]
        for gram in ((*h, word) for h in totals if len(h) == size for word in followers[h]):
            logs = np.log10([chance(gram[:-1], gram[-1]), spared(gram)])
            lines.append(f"{logs[0]} {' '.join(gram)} {logs[1]}")
    path.write_text("\n".join([*lines, "\\end\\"]))
    return path


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "With 8 speakers")
    root, rng = corpus("timit_sample"), np.random.default_rng(0)
    lexicon = read_lexicon(root / "lexicon.txt")
    more = read_lexicon(Path(pocketsphinx.get_model_path(), "en-us/cmudict-en-us.dict"))
    others = rng.choice(sorted(more.keys() - lexicon.keys()), WORDS - len(lexicon), replace=False)
    lexicon |= {str(word): more[word] for word in others}
    whole = read_manifest(root / "corpus").analyzed(detailed=True)
    recognizer = train(whole.where(lambda u: u.speaker[2] in "1357"), lexicon)
    test = whole.where(lambda u: u.speaker[2] in "2468" and "/sa" not in u.name)
    seconds = sum(utterance.seconds for utterance in test)
    header("order", "beam", "most tokens", "word error", "times real time, by CPU, in one pass")
    with tempfile.TemporaryDirectory() as scratch:
        for order, beam, most in ((2, 220, 3000), (3, 220, 3000), (3, 300, 10_000)):
            lm = write_arpa(Path(scratch, "lm"), {u.words for u in whole}, lexicon, order)
            began = time.process_time()
            texts = recognizer.recognize(test, lm=lm, adapt="none", beam=beam, most_tokens=most)
            speed = seconds / (time.process_time() - began)
            row(order, beam, most, f"{word_errors(test, texts).rate:.1%}", speed)
