"""The commands `demo`, `fit`, `summary`, `segment`, `score` and `score-units`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

import sonorant
from sonorant.cli.options import Cache, CheckpointSeconds, Memory, Overwrite, column_names, given

if TYPE_CHECKING:
    from sonorant import Dataset, Fit

app = typer.Typer()

Run = Annotated[Path, Argument(help="A folder that `sonorant fit` wrote.")]
Inputs = Annotated[
    list[Path], Argument(metavar="INPUT...", help="Audio, table or feature files, or folders.")
]
Columns = Annotated[
    list[str] | None,
    Option(help="Features to use, separated by commas: names, or positions from 0."),
]
SequenceColumn = Annotated[
    list[str] | None,
    Option(help="The columns that split a long table, separated by commas; or 'none'."),
]
Clock = Annotated[str | None, Option(help="The column of times, or 'none' to ignore it.")]
Missing = Annotated[
    list[str] | None,
    Option(help="A mark for a missing value, such as -999; or 'none' if wild values are real."),
]


@app.command()
def demo(
    out: Annotated[
        Path | None, Option(help="Folder for the pictures; by default a new one.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Find the states of a machine and the sounds of an invented language, and draw them."""
    from sonorant.plots.demo import find_sounds, run_demo
    from sonorant.runtime.destinations import check_folder_free

    if out is None:
        out, copy = Path("sonorant-demo"), 1
        while out.exists() and not overwrite:
            copy += 1
            out = Path(f"sonorant-demo-{copy}")
    check_folder_free(out, ["hinton", "states", "sounds"], ["png"], overwrite)
    typer.echo("Fitting 50 sequences from a machine with 5 states, allowing up to 20...", err=True)
    for name, states, score in run_demo(out):
        typer.echo(f"{name}: {states} states in use, {score:.3f} nats per held-out frame")
    typer.echo("Listening to three speakers of a language with 8 sounds and pauses...", err=True)
    found = find_sounds(out)
    typer.echo(
        f"Phone loop: {found.units} units, which match the sounds with an NMI of "
        f"{found.phone_nmi:.2f} and find {found.boundary_recall:.0%} of their boundaries\n\n"
        f"Pictures: {out / 'hinton.png'}, {out / 'states.png'} and {out / 'sounds.png'}\n\n"
        "For your own recordings, with a folder for each speaker:\n"
        "  sonorant fit phone-loop recordings/ --groups folder --out run\n"
        "  sonorant report run --out units.html"
    )


@app.command()
def fit(
    model: Annotated[
        str,
        Argument(
            help="phone-loop, hmm, stick-breaking-hmm, sticky-hdp-hmm, ppca, factor-analyzer, "
            "factor-mixture, lds, slds or supervector-hmm."
        ),
    ],
    inputs: Inputs,
    out: Annotated[Path, Option(help="A new folder for the fit.")],
    method: Annotated[str | None, Option(help="em, vi, svi, gibbs, nuts or guide.")] = None,
    states: Annotated[int | None, Option(help="The number of states, or its limit.")] = None,
    state_dim: Annotated[int | None, Option(help="The size of the continuous state.")] = None,
    rank: Annotated[int | None, Option(help="The size of a group's vector.")] = None,
    durations: Annotated[
        int | None, Option(help="Give visits explicit durations, of up to this many frames.")
    ] = None,
    emission: Annotated[
        str | None,
        Option(
            help="diagonal, full, mixture, stick-breaking-mixture, categorical, ar, isotropic, "
            "student-t, poisson, negative-binomial, bernoulli, gamma, lognormal, beta or "
            "von-mises; or COLUMN=FAMILY,... for one in each column."
        ),
    ] = None,
    emission_inputs: Annotated[
        str | None, Option(help="Columns that act on the emission, separated by commas.")
    ] = None,
    transition_inputs: Annotated[
        str | None, Option(help="Columns that act on the move into their row.")
    ] = None,
    dynamics_inputs: Annotated[
        str | None, Option(help="Columns that act on an LDS's state in their row.")
    ] = None,
    shared: Annotated[
        str | None, Option(help="Parameters with one value for all states, separated by commas.")
    ] = None,
    random_effects: Annotated[
        str | None, Option(help="Parameters that vary among sequences, or among their groups.")
    ] = None,
    prior: Annotated[
        list[str] | None,
        Option(help="A prior as in 'rates=Gamma(2, 0.1)', or a fixed value as in 'dynamics=1'."),
    ] = None,
    lags: Annotated[int | None, Option(help="The order of the emission ar.")] = None,
    transitions: Annotated[
        str | None,
        Option(
            help="dirichlet, sticky, stationary, left-to-right, stick-breaking, hdp, "
            "explicit-durations, or for slds and ar, recurrent."
        ),
    ] = None,
    features: Annotated[str | None, Option(help="For audio: mfcc, plp or log-mel.")] = None,
    frame_rate: Annotated[
        float | None, Option(help="Frames per second, for features that have no clock.")
    ] = None,
    columns: Columns = None,
    sequence_column: SequenceColumn = None,
    clock: Clock = None,
    missing: Missing = None,
    groups: Annotated[
        Literal["folder"] | None, Option(help="Take each folder as one speaker or subject.")
    ] = None,
    seed: int = 0,
    restarts: Annotated[int | None, Option(help="Starts from which to keep the best.")] = None,
    max_iterations: Annotated[int | None, Option(help="For the optimisers.")] = None,
    move_sweeps: Annotated[int | None, Option(help="For vi's search among states.")] = None,
    chains: Annotated[int | None, Option(help="For gibbs and nuts.")] = None,
    warmup: Annotated[int | None, Option(help="For gibbs and nuts.")] = None,
    draws: Annotated[
        int | None, Option(help="For gibbs, nuts and guide; samplers go on until they converge.")
    ] = None,
    memory: Memory = None,
    cache: Cache = None,
    checkpoint_seconds: CheckpointSeconds = None,
    devices: Annotated[
        str | None, Option(help="How many devices share the sequences, or 'all'.")
    ] = None,
    coordinator: Annotated[
        str | None, Option(help="HOST:PORT of process 0, for a fit over several machines.")
    ] = None,
    listen: Annotated[
        str | None, Option(help="ADDRESS:PORT on which process 0 listens; by default the same.")
    ] = None,
    processes: Annotated[int | None, Option(help="How many take part.")] = None,
    process_id: Annotated[int | None, Option(help="This one's number, from 0.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Fit a model and save it. If it is interrupted, the same command resumes it."""
    from sonorant.inference.fitting import choose_driver, make_job
    from sonorant.inference.resources import Resources
    from sonorant.inference.runs import fit_into
    from sonorant.inference.storage import saved_job
    from sonorant.models.catalog import build_model
    from sonorant.runtime.devices import start_devices
    from sonorant.runtime.notices import listing
    from sonorant.runtime.store import FIT

    resources = Resources(
        devices=start_devices(devices, coordinator, processes, process_id, listen),
        **given(memory=memory, checkpoint_seconds=checkpoint_seconds),
    )
    chosen = build_model(
        model,
        states=states,
        state_dim=state_dim,
        rank=rank,
        durations=durations,
        emission=_with_lags(emission, lags),
        emission_inputs=emission_inputs,
        transition_inputs=transition_inputs,
        dynamics_inputs=dynamics_inputs,
        transitions=transitions,
        shared=shared,
        random_effects=random_effects,
        prior=prior or None,
    )
    settings = given(
        restarts=restarts,
        max_iterations=max_iterations,
        move_sweeps=move_sweeps,
        chains=chains,
        warmup=warmup,
        draws=draws,
    )
    driver = choose_driver(chosen, method, settings)
    FIT.check_destination(out, overwrite or saved_job(out) is not None)
    loading: dict[str, Any] = {"columns": column_names(columns)} | chosen.loading
    if columns and "columns" in chosen.loading:
        raise ValueError("--emission has chosen the columns already; leave out --columns")
    if emission in ("categorical", "bernoulli"):
        loading["factors"] = loading["columns"] or ()
    data = sonorant.load(
        inputs,
        **loading,
        features=features,
        sequence_column=sequence_column,
        clock=clock,
        missing=missing,
        groups=groups,
        cache=cache,
        frame_rate=frame_rate,
    )
    typer.echo(f"Fitting {model} by {driver.name} to {data}", err=True)
    audio = data.settings.audio
    features = (
        f"{data.num_features} {audio.kind} features" if audio else listing(data.feature_names, 50)
    )
    typer.echo(f"Modelling {features} in {len(data)} sequence{'s' * (len(data) > 1)}", err=True)
    result = fit_into(out, make_job(chosen, data, method, seed, **settings), resources, overwrite)
    if result:
        count = result.summary().get("number_of_states")
        typer.echo(f"{result}\n" + f"States in use: {count}\n" * bool(count) + f"Saved to {out}")


def _with_lags(emission: str | None, lags: int | None) -> Any:
    from sonorant.models import Autoregressive

    if lags is None:
        return emission
    if emission not in (None, "ar"):
        raise ValueError(f"--lags is for the emission ar, not {emission}")
    return Autoregressive(lags)


@app.command()
def summary(
    run: Run,
    as_json: Annotated[bool, Option("--json", help="Print a JSON list.")] = False,
    level: Annotated[float, Option(help="The probability within each interval.")] = 0.9,
) -> None:
    """Print each parameter in the data's units, with its interval."""
    table = open_fit(run).table(level)
    if as_json:
        typer.echo(table.to_json(orient="records", indent=2, double_precision=15))
    else:
        typer.echo(table.to_string(index=False, float_format="{:.4g}".format))


@app.command()
def segment(
    run: Run,
    inputs: Inputs,
    out: Annotated[Path, Option(help="A CSV file, or a folder for TextGrids.")],
    format: Annotated[
        Literal["csv", "textgrid", "transcript"],
        Option(help="A row for each frame, a TextGrid for each sequence, or a row for each."),
    ] = "csv",
    columns: Columns = None,
    sequence_column: SequenceColumn = None,
    clock: Clock = None,
    missing: Missing = None,
    overwrite: Overwrite = False,
) -> None:
    """Write each frame's most probable state."""
    from sonorant.data.formats import segments
    from sonorant.runtime.destinations import check_files_free

    result, data = _open(
        run, inputs, columns, sequence_column=sequence_column, clock=clock, missing=missing
    )
    if format == "csv":
        check_files_free([out], overwrite)
        segments.write_segment_table(out, data, result.segment(data))
    elif format == "transcript":
        from sonorant.speech.units.transcripts import write_transcripts

        check_files_free([out], overwrite)
        write_transcripts(out, data.names, result.states(data))
    else:
        check_files_free(segments.textgrid_paths(out, data), overwrite)
        segments.write_segment_textgrids(out, data, result.states(data))
    typer.echo(f"Wrote the states of {len(data)} sequences to {out}", err=True)


@app.command()
def score(
    run: Run,
    inputs: Inputs,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every sequence.")] = False,
    columns: Columns = None,
    sequence_column: SequenceColumn = None,
    clock: Clock = None,
    missing: Missing = None,
) -> None:
    """Print the log predictive density of sequences, in nats."""
    result, data = _open(
        run, inputs, columns, sequence_column=sequence_column, clock=clock, missing=missing
    )
    scores = result.score(data)
    lengths = data.observed_lengths
    total, frames = float(scores.sum()), int(lengths.sum())
    if not frames:
        raise ValueError(f"{data.names[0]}: every value is missing, so there is nothing to score")
    each = [
        {"sequence": name, "log_likelihood": float(value), "frames": int(length)}
        for name, value, length in zip(data.names, scores, lengths, strict=True)
    ]
    report = {"log_likelihood": total, "frames": frames, "per_frame": total / frames}
    line = (
        f"log-likelihood {total:.3f} over {frames} observed frames ({total / frames:.4f} per frame)"
    )
    typer.echo(json.dumps(report | {"sequences": each}, indent=2) if as_json else line)


@app.command()
def score_units(
    run: Run,
    inputs: Inputs,
    labels: Annotated[
        Path, Option(help="A folder of TextGrids or label files, named as the recordings are.")
    ],
    tier: Annotated[str | None, Option(help="By default, that of the phones.")] = None,
    out: Annotated[Path | None, Option(help="A CSV file for each unit's frames by phone.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Compare a fit's states with reference phones: their table, NMI and boundary scores."""
    from sonorant.runtime.destinations import check_files_free
    from sonorant.speech.units import agreement, reference_labels

    result, data = _open(run, inputs, None)
    reference = reference_labels(labels, data, tier)
    check_files_free([out] if out else [], overwrite)
    found = agreement(data, result.states(data), reference)
    if out:
        found.save(out, overwrite=overwrite)
    if as_json:
        typer.echo(json.dumps(found.figures(), indent=2))
        return
    for unit, frames in found.table.iterrows():
        main = frames[frames > 0].nlargest(4) / frames.sum()
        shares = ", ".join(f"{phone} {share:.0%}" for phone, share in main.items())
        typer.echo(f"unit {unit:3}  {frames.sum():7} frames  {shares}")
    for name, value in found.figures().items():
        if value is not None:
            typer.echo(f"{name.replace('_', ' ')}: {value:.3g}")


def open_fit(run: Path) -> "Fit":
    """A saved fit that has states and scores."""
    import sonorant.models.catalog  # noqa: F401 (a model is rebuilt from its class)
    from sonorant.inference.result import read_fit

    return read_fit(run)


def _open(
    run: Path, inputs: list[Path], columns: list[str] | None, **choices: Any
) -> tuple["Fit", "Dataset"]:
    result = open_fit(run)
    return result, result.load(inputs, columns=column_names(columns), **choices)
