"""The commands `separate` and `train-separation`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sonorant.cli.options import Audio, Overwrite

app = typer.Typer()


@app.command()
def separate(
    inputs: Audio,
    out: Annotated[Path, Option(help="A folder for each song's voice, accompaniment and melody.")],
    model: Annotated[
        Path | None, Option(metavar="RUN", help="A tracker from train-separation.")
    ] = None,
    melody: Annotated[
        Path | None,
        Option(help="The sung pitch, as a table of time and f0; or a folder with one per song."),
    ] = None,
    plot: Annotated[bool, Option("--plot", help="Also draw the first 30 s of each.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Split songs into voice and accompaniment, and write the sung melody."""
    from sonorant.data.recording import as_recordings
    from sonorant.runtime.progress import progress_bar
    from sonorant.speech.separation.files import separate_files

    recordings = as_recordings(inputs)
    results = separate_files(recordings, out, model, melody, overwrite, [".png"] if plot else [])
    for stem, outputs in progress_bar(None, results, total=len(recordings), unit="song"):
        if plot:
            from sonorant.plots.separation import write_picture

            write_picture(Path(f"{stem}.png"), outputs)
    typer.echo(f"Wrote each song's voice, accompaniment and melody to {out}")


@app.command()
def train_separation(
    manifest: Annotated[
        Path,
        Argument(help="A table of path and melody, or of voice and accompaniment, or all four."),
    ],
    out: Annotated[Path, Option(metavar="RUN", help="The folder to save the tracker in.")],
    voice_channel: Annotated[
        str | None, Option(metavar="left|right", help="The channel that holds the voice alone.")
    ] = None,
    steps: Annotated[int, Option(help="Gradient steps, each on five seconds of song.")] = 1500,
    seed: Annotated[int, Option(help="Seeds the remixing.")] = 0,
    overwrite: Overwrite = False,
) -> None:
    """Adapt the melody tracker to labelled songs, for `separate --model`."""
    from sonorant.runtime.store import TRACKER
    from sonorant.speech.separation import save_tracker, training

    TRACKER.check_destination(out, overwrite)
    tracker = training.train_separation(
        manifest, voice_channel=voice_channel, steps=steps, seed=seed
    )
    save_tracker(tracker, out, overwrite)
    typer.echo(
        f"Trained on {tracker.training['seconds']:.0f} s of song, and saved the tracker to {out}"
    )
