"""The commands `compare`, `sweep` and `report`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

import sonorant
from sonorant.cli.fitting import open_fit
from sonorant.cli.options import Cache, CheckpointSeconds, Memory, Overwrite, given

if TYPE_CHECKING:
    from sonorant import Fit

app = typer.Typer()

Runs = Annotated[list[Path], Argument(metavar="RUN...", help="Folders that `sonorant fit` wrote.")]
HeldOut = Annotated[list[Path] | None, Option(help="A file or folder to score; may be repeated.")]
Method = Annotated[
    Literal["auto", "held-out", "loo", "k-fold", "forward"],
    Option(help="By default, the cheapest that can be trusted."),
]
Folds = Annotated[int, Option(help="Refits per run, for k-fold and forward validation.")]


@app.command()
def compare(
    runs: Runs,
    held_out: HeldOut = None,
    method: Method = "auto",
    folds: Folds = 5,
    as_json: Annotated[bool, Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """Rank fits of the same data by how well they predict."""
    result = sonorant.compare(_open(runs), held_out or None, method=method, folds=folds)
    rows = [ranking._asdict() | {"reason": result.reason} for ranking in result]
    typer.echo(json.dumps(rows, indent=2) if as_json else result)


@app.command()
def sweep(
    spec: Annotated[Path, Argument(help="A TOML file of inputs, seeds, folds and [[models]].")],
    out: Annotated[Path, Option(help="A folder for the fits and their comparison.")],
    scheduler: Annotated[str | None, Option(help="The address of a Dask scheduler.")] = None,
    memory: Memory = None,
    cache: Cache = None,
    checkpoint_seconds: CheckpointSeconds = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace fits of other data or settings.")
    ] = False,
) -> None:
    """Fit a grid of models and rank them. Running it again does only what is missing."""
    resources = given(memory=memory, checkpoint_seconds=checkpoint_seconds)
    result = sonorant.sweep(
        spec, out, scheduler=scheduler, cache=cache, overwrite=overwrite, **resources
    )
    typer.echo(f"{result.comparison}\nSaved to {out}")


@app.command()
def report(
    runs: Runs,
    out: Annotated[Path, Option(help="The HTML file to write.")],
    held_out: HeldOut = None,
    method: Method = "auto",
    folds: Folds = 5,
    compare: Annotated[bool, Option(help="Rank the runs, which may refit them.")] = True,
    intervals: Annotated[
        bool, Option(help="After an optimiser, sample briefly for the parameters' intervals.")
    ] = True,
    recordings: Annotated[
        Path | None, Option(help="A phone loop's folder of audio, if it has moved.")
    ] = None,
    clips: Annotated[bool, Option(help="Put clips of a phone loop's units in the page.")] = True,
    overwrite: Overwrite = False,
) -> None:
    """Write one page on what was found and whether to trust it, with tables and pictures."""
    from sonorant.inference.comparison import IncomparableError
    from sonorant.plots import write_report
    from sonorant.runtime.destinations import check_files_free

    fits, ranking = _open(runs), None
    unseen = next(iter(fits.values())).load(held_out) if held_out else None
    check_files_free([out], overwrite)
    if compare and (len(fits) > 1 or held_out):
        try:
            ranking = sonorant.compare(fits, unseen, method=method, folds=folds)
        except IncomparableError as error:
            typer.echo(f"note: the runs are not ranked, because {error}", err=True)
    write_report(
        fits,
        out,
        ranking,
        intervals=intervals,
        recordings=recordings,
        clips=clips,
        overwrite=overwrite,
    )
    typer.echo(f"Wrote {out}", err=True)


def _open(runs: list[Path]) -> dict[str, "Fit"]:
    return {str(run): open_fit(run) for run in runs}
