"""The commands `train-inversion`, `invert`, `articulate`, `repair-sensors` and `spot`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sonorant.cli.options import Audio, Overwrite, column_names, given

app = typer.Typer()

Run = Annotated[Path, Argument(help="A folder that `sonorant train-inversion` wrote.")]
Movements = Annotated[
    list[Path], Argument(metavar="INPUT...", help="Tables with a time column, or a corpus's files.")
]
Coordinates = Annotated[
    list[str] | None, Option(help="The coordinates to use, separated by commas; by default all.")
]


@app.command()
def train_inversion(
    manifest: Annotated[Path, Argument(help="A CSV with the columns path and articulation.")],
    out: Annotated[Path, Option(help="A new folder for the model.")],
    columns: Coordinates = None,
    components: Annotated[int | None, Option(help="The size of each mixture.")] = None,
    members: Annotated[int | None, Option(help="How many mixtures to average.")] = None,
    seed: int = 0,
    overwrite: Overwrite = False,
) -> None:
    """Learn how one speaker's sound and movements go together."""
    from sonorant.runtime.store import INVERTER
    from sonorant.speech import articulation

    INVERTER.check_destination(out, overwrite)
    settings = given(columns=column_names(columns), components=components, members=members)
    inverter = articulation.train_inversion(manifest, seed=seed, **settings)
    inverter.save(out, overwrite=overwrite)
    typer.echo(f"{inverter}\nSaved to {out}")


@app.command()
def invert(
    run: Run,
    inputs: Audio,
    out: Annotated[Path, Option(help="A folder for a CSV file per recording.")],
    truth: Annotated[
        Path | None, Option(help="A manifest of measured movements, to score and draw against.")
    ] = None,
    plot: Annotated[bool, Option("--plot", help="Also draw the first 20 s of each.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Write the movements behind each recording every 10 ms, with standard deviations."""
    from sonorant.runtime.destinations import check_folder_free
    from sonorant.runtime.progress import progress_bar
    from sonorant.speech.articulation import Accuracy, load_inverter, read_articulation
    from sonorant.speech.articulation.corpus import measured_files, recordings_of

    inverter, recordings = load_inverter(run), recordings_of(inputs)
    measured = measured_files(truth, inputs) if truth else {}
    names, suffixes = [one.name for one in recordings], ["csv"] + ["png"] * plot
    check_folder_free(out, names, suffixes, overwrite)
    tracks = {name: read_articulation(file, inverter.columns) for name, file in measured.items()}
    scored, movements = [], inverter.movements(recordings)
    for movement in progress_bar(None, movements, total=len(recordings), unit="file"):
        movement.save(out / f"{movement.name}.csv", overwrite=overwrite)
        if track := tracks.get(movement.name):
            scored.append((movement, movement.truth(track)))
        if plot:
            from sonorant.plots.movement import write_picture

            write_picture(out / f"{movement.name}.png", movement, track)
    typer.echo(f"Wrote the movements of {len(recordings)} recordings to {out}")
    if scored:
        typer.echo(Accuracy.of(*zip(*scored, strict=True)))


@app.command()
def articulate(
    run: Run,
    inputs: Movements,
    out: Annotated[Path, Option(help="A folder for a WAV file per input.")],
    pitch: Annotated[float | None, Option(help="A steady pitch in Hz, or else a whisper.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the sound that movements would make."""
    from sonorant.data.recording import write_audio
    from sonorant.runtime.destinations import check_folder_free
    from sonorant.speech.articulation import load_articulation, load_inverter

    inverter = load_inverter(run)
    data = load_articulation(inputs, inverter.columns)
    check_folder_free(out, data.names, ["wav"], overwrite)
    for index, name in enumerate(data.names):
        ((samples, rate),) = inverter.synthesize(data[[index]], pitch)
        write_audio(out / f"{name}.wav", [samples], rate, 1)
    typer.echo(f"Wrote {len(data)} recordings to {out}")


@app.command()
def repair_sensors(
    inputs: Movements,
    out: Annotated[Path, Option(help="A folder for a CSV file per input.")],
    columns: Coordinates = None,
    axes: Annotated[
        int | None, Option(help="Columns per sensor, if they are not named like tip_x.")
    ] = None,
    seed: int = 0,
    overwrite: Overwrite = False,
) -> None:
    """Undo swaps and fill in lost sensors in one speaker's movements."""
    from sonorant.runtime.destinations import check_folder_free
    from sonorant.speech.articulation import learn_shapes, load_articulation
    from sonorant.speech.articulation.repair import write_repairs

    data = load_articulation(inputs, column_names(columns))
    check_folder_free(out, data.names, ["csv"], overwrite)
    typer.echo(write_repairs(out, data, learn_shapes(data, axes=axes, seed=seed).repair(data)))


@app.command()
def spot(
    template: Annotated[Path, Argument(help="One example of the word: movements or audio.")],
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Files of the same kind.")],
    out: Annotated[Path, Option(help="A CSV file for the matches, best first.")],
    threshold: Annotated[
        float | None, Option(help="0 is a copy and 1 chance; default 0.4.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Find a word wherever it is said, by dynamic time warping."""
    from sonorant.runtime.destinations import check_files_free
    from sonorant.speech.articulation import spotting

    example, streams = spotting.load_pair(template, inputs)
    check_files_free([out], overwrite)
    matches = spotting.spot(example, streams, **given(threshold=threshold))
    spotting.write_matches(out, matches)
    typer.echo(f"Wrote {len(matches)} matches to {out}", err=True)
