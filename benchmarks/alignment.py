"""Forced alignment, trained from nothing on the corpus that it aligns.

python benchmarks/alignment.py timit [MFA]   boundaries and time, beside the `mfa` program at MFA
python benchmarks/alignment.py trust         exchanged transcripts, and words with no pronunciation
python benchmarks/alignment.py long          ALLSSTAR's whole recordings, and an hour made of them

To install the Montreal Forced Aligner in the folder ENV, whose program is then ENV/bin/mfa:
micromamba create -p ENV -c conda-forge montreal-forced-aligner "kaldi=*=cpu*"
"""

import csv
import difflib
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import soundfile
from common import corpus, header, row, whole_process

from sonorant.data.formats.audio import read_audio
from sonorant.data.labels import phone_name, read_labels
from sonorant.speech.recognition import read_lexicon, read_manifest, train_aligner

# Settings were chosen on the speakers of the odd dialect regions.
HALVES = {"development": "1357", "held out": "2468", "all": "12345678"}
FOLDED = {
    "ah": "ax ax-h ix ih", "aa": "ao", "er": "axr", "uw": "ux", "hh": "hv", "n": "nx en",
    "ng": "eng", "l": "el", "m": "em", "t": "dx",
}  # fmt: skip
SAME = {phone: name for name, phones in FOLDED.items() for phone in phones.split()}
RELEASES = {"t": ("t", "ch"), "d": ("d", "jh")}
MFA_RECIPE = """training:
  - monophone: {num_iterations: 30, max_gaussians: 1000, boost_silence: 1.25}
  - triphone: {num_iterations: 20, num_leaves: 2000, max_gaussians: 10000, boost_silence: 1.25}
  - sat: {num_iterations: 20, num_leaves: 2500, max_gaussians: 15000}
"""


def folded(labels):
    """Phones and their ends, with each closure joined to its release."""
    names = [phone_name(text).lower() for _, _, text in labels]
    for name, after, (_, end, _) in zip(names, [*names[1:], ""], labels, strict=True):
        if name.endswith("cl") and after in RELEASES.get(name[0], name[:1]) and after:
            continue
        name = name.removesuffix("cl")
        yield SAME.get(name, name), end


def boundaries(found, truth):
    """Pairs of a found and a true time, where the phones on both sides are the same."""
    (true, true_ends), (said, ends) = (zip(*folded(own), strict=True) for own in (truth, found))
    blocks = difflib.SequenceMatcher(None, true, said, False).get_matching_blocks()
    return [(ends[b + i], true_ends[a + i]) for a, b, size in blocks for i in range(size - 1)]


def table(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def accuracy(errors):
    errors = 1000 * np.abs(errors)
    return len(errors), f"{np.mean(errors <= 20):.1%}", f"{errors.mean():.1f}"


def report(name, grids, labels, seconds):
    intervals = defaultdict(dict)
    for phone in table(grids / "boundaries.csv") if (grids / "boundaries.csv").exists() else ():
        for edge in ("start", "end"):
            span = float(phone[f"{edge}_low"]), float(phone[f"{edge}_high"])
            intervals[phone["file"]][round(float(phone[edge]), 4)] = span
    for half, regions in HALVES.items():
        errors, covered = [], []
        for grid in grids.glob(f"dr[{regions}]*/*.TextGrid"):
            file = f"{grid.parent.name}/{grid.stem}"
            for found, true in boundaries(read_labels(grid), read_labels(labels / f"{file}.phn")):
                errors.append(found - true)
                if span := intervals[file].get(round(found, 4)):
                    covered.append(span[0] <= true <= span[1])
        row(name, half, *accuracy(errors), f"{np.mean(covered):.1%}" if covered else "", seconds)


def timit(scratch, mfa=None):
    root = corpus("timit_sample")
    source, lexicon = root / "corpus", ("--lexicon", root / "lexicon.txt")
    header("aligner", "speakers", "boundaries", "within 20 ms", "mean, ms", "intervals cover", "s")
    usage = whole_process("-m", "sonorant", "align", source, *lexicon, "--out", scratch / "one")
    report("sonorant align", scratch / "one", root / "labels", usage.seconds)
    seconds = sum(
        whole_process("-m", "sonorant", *command).seconds
        for command in (
            ("train", source, *lexicon, "--out", scratch / "run"),
            ("align", scratch / "run", source, "--out", scratch / "two"),
        )
    )
    report("sonorant train, then align", scratch / "two", root / "labels", seconds)
    if mfa:
        report("MFA", scratch / "mfa", root / "labels", run_mfa(Path(mfa), root, scratch))


def run_mfa(program, root, scratch):
    (scratch / "recipe.yaml").write_text(MFA_RECIPE)
    command = [program, "train", root / "corpus", root / "lexicon.txt", scratch / "model.zip"]
    command += ["--output_directory", scratch / "mfa", "--config_path", scratch / "recipe.yaml"]
    command += ["--num_jobs", str(os.cpu_count())]
    path = f"{program.parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "MFA_ROOT_DIR": str(scratch / "mfa-work")}
    began = time.perf_counter()
    subprocess.run(command, env=environment, check=True, stdout=sys.stderr)
    return time.perf_counter() - began


def exchanged(manifest, count, rng):
    """`count` utterances take each other's transcripts. Returns which now have the wrong one."""
    utterances = list(manifest)
    chosen = rng.permutation(len(utterances))[:count]
    for taker, giver in zip(chosen, np.roll(chosen, 1), strict=True):
        utterances[taker] = utterances[taker].saying(" ".join(manifest.utterances[giver].words))
    wrong = [new.words != old.words for new, old in zip(utterances, manifest, strict=True)]
    return replace(manifest, utterances=tuple(utterances)), np.array(wrong)


def trust(scratch):
    root, rng = corpus("timit_sample"), np.random.default_rng(0)
    manifest, lexicon = (
        read_manifest(root / "corpus").analyzed(detailed=True),
        read_lexicon(root / "lexicon.txt"),
    )
    halves = {h: np.array([u.speaker[2] in own for u in manifest]) for h, own in HALVES.items()}
    clean, (spoilt, wrong) = train_aligner(manifest, lexicon), exchanged(manifest, 32, rng)
    cases = {
        "all right": (clean, *exchanged(manifest, 0, rng)),
        "all exchanged, after training": (clean, *exchanged(manifest, len(manifest), rng)),
        "a fifth exchanged, in training too": (train_aligner(spoilt, lexicon), spoilt, wrong),
    }
    header("transcripts", "speakers", "wrong ones marked", "right ones marked")
    for name, (aligner, given, wrong) in cases.items():
        marked = np.array([not own or own.verdict.doubtful for own in aligner.align(given)])
        for half, chosen in halves.items():
            kinds = (marked[chosen & kind] for kind in (wrong, ~wrong))
            row(name, half, *(f"{own.sum()} of {len(own)}" for own in kinds))
    unknown_words(clean, manifest, rng)


def unknown_words(aligner, manifest, rng):
    """One word of each sentence is respelt. How far do the edges of the other words move?"""
    places, respelt = [rng.integers(len(u.words)) for u in manifest], []
    for place, utterance in zip(places, manifest, strict=True):
        respelt.append(
            utterance.saying(
                " ".join(w + "qq" * (i == int(place)) for i, w in enumerate(utterance.words))
            )
        )
    moves = defaultdict(list)
    after = aligner.align(replace(manifest, utterances=tuple(respelt)))
    for place, *pair in zip(places, aligner.align(manifest), after, strict=True):
        old, new = (np.array([word[:2] for word in own.words if word[2]]) for own in pair)
        for index, move in enumerate(new - old):
            moves[min(abs(index - place), 2)] += list(move)
    header("with one word unknown", "edges", "moved under 20 ms", "mean, ms")
    for distance, name in enumerate(("that word", "its neighbours", "the other words")):
        row(name, *accuracy(moves[distance]))


def spoken(grid, tier):
    return [label for label in read_labels(grid, tier) if phone_name(label.text)]


def long(scratch):
    """The reference is the corpus's own forced alignment, which also gives the pronunciations."""
    grids, entries = sorted(corpus("allsstar").glob("*.TextGrid")), {}
    words = {grid: spoken(grid, "Speaker - word") for grid in grids}
    for grid in grids:
        phones = spoken(grid, "Speaker - phone")
        for start, end, word in words[grid]:
            said = " ".join(text for a, b, text in phones if start <= (a + b) / 2 < end)
            entries[f"{word}\t{said}\n"] = bool(said)
    (scratch / "lexicon").write_text("".join(filter(entries.get, entries)))
    (scratch / "hour").mkdir()
    hour, seconds = [], 0
    with soundfile.SoundFile(scratch / "hour/hour.flac", "w", 16000, 1) as file:
        while seconds < 3600:
            for grid in grids:
                file.write(signal := read_audio(grid.with_suffix(".flac"), 16000)[0].clip(-1, 1))
                hour += [(start + seconds, end + seconds, word) for start, end, word in words[grid]]
                if (seconds := seconds + len(signal) / 16000) >= 3600:
                    break
    (scratch / "hour/hour.lab").write_text(" ".join(word for *_, word in hour))
    lexicon, files = ("--lexicon", scratch / "lexicon"), {grid.stem: words[grid] for grid in grids}
    whole_process("-m", "sonorant", "train", corpus("allsstar"), *lexicon, "--out", scratch / "run")
    header("recordings", "word edges", "within 50 ms", "within 250 ms", "doubtful", "s", "GB")
    for name, inputs, truth in (
        ("seven, trained on themselves", (corpus("allsstar"), *lexicon), files),
        ("the same, with no lexicon", (corpus("allsstar"),), files),
        ("an hour, by that model", (scratch / "run", scratch / "hour"), {"hour": hour}),
        ("an hour, trained on itself", (scratch / "hour", *lexicon), {"hour": hour}),
    ):
        usage = whole_process("-m", "sonorant", "align", *inputs, "--out", out := scratch / name)
        found = [word[:2] for stem in truth for word in spoken(out / f"{stem}.TextGrid", "words")]
        errors = abs(np.subtract(found, [word[:2] for own in truth.values() for word in own]))
        doubtful = sum(line["doubtful"] == "true" for line in table(out / "scores.csv"))
        row(
            name,
            errors.size,
            *(f"{np.mean(errors <= x):.1%}" for x in (0.05, 0.25)),
            doubtful,
            *usage,
        )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Not aligned|With no pronunciation|Left out")
    jobs = {"timit": timit, "trust": trust, "long": long}
    if len(sys.argv) < 2 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        jobs[sys.argv[1]](Path(folder), *sys.argv[2:])
