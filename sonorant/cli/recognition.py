"""The commands `train`, `recognize`, `align` and `ivectors`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from sonorant.cli.options import CheckpointSeconds, Memory, Overwrite, given

app = typer.Typer()

_CORPUS = (
    "Folders by speaker of audio with .lab, .txt or TextGrid transcripts, a CSV of "
    "path,speaker,text, or a Kaldi or Sphinx folder."
)

Run = Annotated[Path, Argument(help="A folder that `sonorant train` wrote.")]
Source = Annotated[
    Path,
    Argument(metavar="CORPUS", help=_CORPUS),
]
Adapt = Annotated[
    Literal["none", "utterance", "speaker"] | None,
    Option(help="What adapts together; by default a speaker."),
]
Grouping = Literal["utterance", "speaker"]


@app.command()
def train(
    manifest: Source,
    out: Annotated[Path, Option(help="A new folder for the recogniser.")],
    lexicon: Annotated[
        Path | None, Option(help="Pronunciations. Without them, see --units.")
    ] = None,
    model: Literal["supervector-hmm", "ldm", "structure"] = "supervector-hmm",
    units: Annotated[
        Literal["words", "letters"] | None,
        Option(help="What has a model if there is no lexicon; by default words, if they are few."),
    ] = None,
    features: Annotated[
        Literal["mfcc", "plp", "log-mel"] | None, Option(help="By default mfcc.")
    ] = None,
    components: Annotated[int | None, Option(help="Gaussians per state.")] = None,
    rank: Annotated[int | None, Option(help="The size of a speaker's vector.")] = None,
    states: Annotated[int | None, Option(help="States per phone, or per whole word.")] = None,
    context_count: Annotated[
        int | None, Option(help="Occurrences that earn a phone in context a model; 0 for never.")
    ] = None,
    normalize: Annotated[
        Literal["utterance", "speaker", "none"] | None,
        Option(help="Whose mean is taken from the features."),
    ] = None,
    group_by: Annotated[Grouping | None, Option(help="What shares a vector in training.")] = None,
    iterations: Annotated[int | None, Option(help="Sweeps per stage.")] = None,
    epochs: Annotated[int | None, Option(help="The perceptron's passes; 0 for none.")] = None,
    state_dim: Annotated[int | None, Option(help="ldm: the size of the continuous state.")] = None,
    regions: Annotated[
        int | None, Option(help="ldm: regions per phone; by default by its class.")
    ] = None,
    dynamics: Annotated[
        Literal["reset", "pass", "none"] | None,
        Option(help="ldm: the state between regions; none is a factor analyser."),
    ] = None,
    noise: Annotated[
        Literal["full", "diagonal"] | None, Option(help="ldm: the frames' noise.")
    ] = None,
    durations: Annotated[
        Literal["gamma", "histogram"] | None, Option(help="ldm: their law.")
    ] = None,
    max_duration: Annotated[int | None, Option(help="ldm: the frames in a segment.")] = None,
    passes: Annotated[int | None, Option(help="ldm: realignments of the transcripts.")] = None,
    tier: Annotated[str | None, Option(help="ldm: the TextGrids' tier of phones.")] = None,
    events: Annotated[int | None, Option(help="structure: events per utterance.")] = None,
    width: Annotated[int | None, Option(help="structure: cepstra per stream.")] = None,
    seed: int = 0,
    memory: Memory = None,
    checkpoint_seconds: CheckpointSeconds = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a speech recogniser from transcripts, or an ldm from a column of label files.

    If a supervector HMM's training is interrupted, the same command resumes it.
    """
    from sonorant.runtime.checkpoint import folder_beside, tidy_beside
    from sonorant.runtime.store import RECOGNIZER
    from sonorant.speech import recognition

    settings = given(components=components, rank=rank, states=states, iterations=iterations)
    settings |= given(context_count=context_count, normalize=normalize, group_by=group_by)
    settings |= given(state_dim=state_dim, regions=regions, dynamics=dynamics, noise=noise)
    settings |= given(durations=durations, max_duration=max_duration, passes=passes, tier=tier)
    settings |= given(events=events, width=width, features=features, units=units)
    settings |= given(memory=memory, checkpoint_seconds=checkpoint_seconds, epochs=epochs)
    if model == "supervector-hmm":
        settings["checkpoint"] = folder_beside(out)
    RECOGNIZER.check_destination(out, overwrite)
    utterances = recognition.read_manifest(manifest, "train")
    typer.echo(f"Training {model} on {utterances}", err=True)
    recognizer = recognition.train(utterances, lexicon, model=model, seed=seed, **settings)
    recognizer.save(out, overwrite=overwrite)
    tidy_beside(out, "training")
    typer.echo(f"{recognizer}\nSaved to {out}")


@app.command()
def recognize(
    run: Run,
    manifest: Source,
    out: Annotated[Path, Option(help="A CSV file for the columns path and text.")],
    adapt: Adapt = None,
    lm: Annotated[
        str | None, Option(help="An ARPA file or 'loop'; by default the training bigram.")
    ] = None,
    single_word: Annotated[bool, Option("--single-word", help="One word an utterance.")] = False,
    method: Annotated[str | None, Option(help="supervector, map, mllr or eigenvoice.")] = None,
    lm_weight: Annotated[float | None, Option(help="Scales the language model.")] = None,
    word_penalty: Annotated[float | None, Option(help="Raise it for fewer insertions.")] = None,
    beam: Annotated[float | None, Option(help="Raise it for a wider, slower search.")] = None,
    words: Annotated[
        Path | None, Option(help="Another CSV file, for each word's times and confidence.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the words of each utterance, and print the word error if there are transcripts."""
    from sonorant.data.formats.writers import as_text, write_csv
    from sonorant.runtime.destinations import check_files_free

    recognizer, utterances = _open(run, manifest)
    check_files_free(filter(None, [out, words]), overwrite)
    if words and words.resolve() == out.resolve():
        raise ValueError(f"{out}: --out and --words must name different files")
    settings = given(adapt=adapt, method=method, lm_weight=lm_weight, word_penalty=word_penalty)
    settings |= given(beam=beam, lm=lm, single_word=single_word)
    utterances = recognizer.transcribed(utterances)
    if words:
        found = recognizer.words(utterances, **settings)
        texts = [" ".join(word.text for word in own) for own in found]
        timed = (
            [as_text(utterance.name), as_text(word.text), *(round(x, 4) for x in word[1:])]
            for utterance, own in zip(utterances, found, strict=True)
            for word in own
        )
        write_csv(words, ["path", "word", "start", "end", "confidence"], timed)
    else:
        texts = recognizer.recognize(utterances, **settings)
    rows = ((as_text(u.name), as_text(text)) for u, text in zip(utterances, texts, strict=True))
    write_csv(out, ["path", "text"], rows)
    typer.echo(f"Wrote the text of {len(texts)} utterances to {out}", err=True)
    if any(utterance.words for utterance in utterances):
        typer.echo(recognizer.errors(utterances, texts))


@app.command()
def align(
    inputs: Annotated[
        list[Path],
        Argument(
            metavar="[RUN] CORPUS",
            help=f"{_CORPUS} With no RUN from `sonorant train`, a model is trained on it.",
        ),
    ],
    out: Annotated[Path, Option(help="A folder for the TextGrids and the tables of scores.")],
    lexicon: Annotated[
        Path | None,
        Option(help="Pronunciations, to add to RUN's. With neither, letters serve as phones."),
    ] = None,
    adapt: Annotated[str | None, Option(hidden=True)] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the times of each transcript's words and phones, and name the doubtful transcripts."""
    from sonorant.runtime.notices import listing, notify
    from sonorant.speech import recognition

    if adapt:
        notify("Aligning normalises each speaker and adapts no further, so --adapt has no effect.")
    if len(inputs) > 2:
        raise ValueError(f"give one corpus, after any trained model, and not {listing(inputs)}")
    aligner = recognition.load_recognizer(inputs[0]) if len(inputs) == 2 else None
    utterances = recognition.read_manifest(inputs[-1], "test")
    folder = recognition.AlignmentFolder(out, utterances, overwrite)
    if aligner is None:
        typer.echo(f"Training on {utterances}", err=True)
        utterances = utterances.analyzed(detailed=True)
        aligner, lexicon = recognition.train_aligner(utterances, lexicon), None
    alignments = aligner.align(utterances, lexicon=lexicon)
    typer.echo(f"Wrote {folder.write(alignments)} TextGrids to {out}")
    pairs = list(zip(utterances, alignments, strict=True))
    if doubtful := [u.name for u, own in pairs if own and own.verdict and own.verdict.doubtful]:
        typer.echo(
            f"Doubtful, so check the transcript ({out / 'scores.csv'}): {listing(doubtful, 50)}"
        )
    if failed := [u.name for u, own in pairs if u.words is not None and not own]:
        raise ValueError(f"the audio is too short for its transcript in {listing(failed)}")


@app.command()
def ivectors(
    run: Run,
    manifest: Source,
    out: Annotated[Path, Option(help="A CSV file.")],
    by: Annotated[Grouping, Option(help="What shares a vector.")] = "utterance",
    overwrite: Overwrite = False,
) -> None:
    """Write each utterance's or speaker's vector, with its standard deviations."""
    from sonorant.runtime.destinations import check_files_free

    recognizer, utterances = _open(run, manifest)
    check_files_free([out], overwrite)
    vectors = recognizer.ivectors(utterances, by)
    vectors.save(out, overwrite=overwrite)
    typer.echo(f"Wrote {len(vectors.names)} vectors to {out}", err=True)


def _open(run: Path, manifest: Path) -> tuple[Any, Any]:
    from sonorant.speech import recognition

    return recognition.load_recognizer(run), recognition.read_manifest(manifest, "test")
