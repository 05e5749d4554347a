"""The commands `analyze`, `measure`, `enhance` and `resynthesize`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from sonorant.cli.options import Audio, Overwrite, column_names

if TYPE_CHECKING:
    from sonorant.data.recording import Recording
    from sonorant.models.tube.result import Analysis

app = typer.Typer()

Source = Annotated[Path, Argument(metavar="IN", help="An audio file.")]
Target = Annotated[Path, Argument(metavar="OUT", help="The audio file to write.")]
MinPitch = Annotated[float, Option(help="The lowest pitch to look for, in Hz.")]
MaxPitch = Annotated[float, Option(help="The highest pitch to look for, in Hz.")]
TextGrids = Annotated[
    Path | None, Option(help="The TextGrids' folder, if they are not beside the audio.")
]
_SPEAKERS = (
    "Who speaks in a recording: its folder, the file alone, one for all, or as many of the file's "
    "first characters as a number says."
)


@app.command()
def analyze(
    inputs: Audio,
    out: Annotated[Path, Option(help="A folder for a CSV file per recording.")],
    pitch_only: Annotated[bool, Option("--pitch-only", help="Skip the source and tract.")] = False,
    pitch_tier: Annotated[
        bool, Option("--pitch-tier", help="Also write Praat PitchTiers.")
    ] = False,
    closures: Annotated[
        bool, Option("--closures", help="Also write glottal closures, as Praat PointProcesses.")
    ] = False,
    speakers: Annotated[str, Option(help=_SPEAKERS)] = "file",
    plot: Annotated[bool, Option("--plot", help="Also draw each.")] = False,
    start: Annotated[float, Option(help="Where the picture starts, in seconds.")] = 0.0,
    end: Annotated[float | None, Option(help="Where it ends; by default 20 s later.")] = None,
    tier: Annotated[str | None, Option(help="A tier of the TextGrids to draw in it.")] = None,
    textgrids: TextGrids = None,
    min_pitch: MinPitch = 55.0,
    max_pitch: MaxPitch = 1200.0,
    overwrite: Overwrite = False,
) -> None:
    """Write pitch, voicing, formants and the glottal source every 10 ms, with 90% intervals."""
    from sonorant.data.recording import as_recordings
    from sonorant.models.tube.model import AcousticTube
    from sonorant.runtime.destinations import check_folder_free
    from sonorant.runtime.progress import progress_bar
    from sonorant.speech import analysis as tasks
    from sonorant.speech.vowels.tokens import speaker_of

    if not plot and (start or end is not None or tier or textgrids):
        raise ValueError("--start, --end, --tier and --textgrids describe the picture; add --plot")
    model = AcousticTube(min_pitch, max_pitch)
    recordings = tasks.recordings_beside_labels(inputs) if tier else as_recordings(inputs)
    writers: dict[str, Callable] = {"csv": tasks.write_table}
    if pitch_tier:
        writers["PitchTier"] = tasks.write_pitch_tier
    if closures:
        writers["PointProcess"] = tasks.write_closures
    if plot:
        writers["png"] = _picture_writer(recordings, start, end, tier, textgrids)
    check_folder_free(out, [one.name for one in recordings], writers, overwrite)
    names = [speaker_of(one.name, speakers) for one in recordings]
    analyses = model.analyze(recordings, pitch_only, names)
    for analysis in progress_bar(None, analyses, total=len(recordings), unit="file"):
        for kind, write in writers.items():
            write(out / f"{analysis.recording.name}.{kind}", analysis)
    typer.echo(f"Wrote the analysis of {len(recordings)} recordings to {out}")


def _picture_writer(
    recordings: list["Recording"],
    start: float,
    end: float | None,
    tier: str | None,
    textgrids: Path | None,
) -> Callable[[Path, "Analysis"], None]:
    """It reads the labels and checks the times first, so that a mistake costs no analysis."""
    from sonorant.data.labels import read_labels
    from sonorant.plots.voice import check_span, write_picture
    from sonorant.speech.vowels.tokens import find_textgrids

    for recording in recordings:
        check_span(recording, start, end)
    grids = find_textgrids(recordings, textgrids) if tier or textgrids else []
    labels = {recording: read_labels(path, tier) for recording, _, path in grids}
    return lambda path, one: write_picture(path, one, start, end, labels.get(one.recording, ()))


@app.command()
def measure(
    inputs: Audio,
    out: Annotated[Path, Option(help="The CSV file to write, with a row per vowel.")],
    textgrids: TextGrids = None,
    tier: Annotated[str | None, Option(help="The tier of phones.")] = None,
    phones: Annotated[
        list[str] | None, Option(help="Labels, or patterns such as '*1'; by default the vowels.")
    ] = None,
    at: Annotated[
        list[str] | None, Option(help="Points besides the middle, in percent, such as 20,80.")
    ] = None,
    speakers: Annotated[
        str | None, Option(help=f"{_SPEAKERS} By default, the tier's name or else the folder.")
    ] = None,
    plot: Annotated[Path | None, Option(help="A PNG file for the vowel space.")] = None,
    min_pitch: MinPitch = 55.0,
    max_pitch: MaxPitch = 1200.0,
    overwrite: Overwrite = False,
) -> None:
    """Measure every vowel of recordings that have TextGrids, with 90% intervals."""
    from sonorant.models.tube.model import AcousticTube
    from sonorant.runtime.destinations import check_files_free
    from sonorant.speech.vowels.measurement import Study, write_vowels

    if plot and (plot.suffix.lower() != ".png" or plot.resolve() == out.resolve()):
        raise ValueError(f"{plot}: the picture needs a name of its own that ends in .png")
    model, points = AcousticTube(min_pitch, max_pitch), _numbers("--at", at)
    study = Study.of(inputs, textgrids, tier, column_names(phones), points, speakers)
    check_files_free([out, plot] if plot else [out], overwrite)
    table = study.measure(model)
    write_vowels(out, table)
    if plot:
        from sonorant.plots.vowels import write_vowel_space

        write_vowel_space(plot, table)
    typer.echo(
        f"Wrote {len(table)} vowels by {table['speaker'].nunique()} speakers to {out}; "
        f"{table['doubtful'].sum()} are doubtful",
        err=True,
    )


def _numbers(option: str, given: list[str] | None) -> list[float]:
    try:
        return [float(text.rstrip("%")) for text in column_names(given) or ()]
    except ValueError:
        raise ValueError(f"{option} takes numbers with commas between them, not {given}") from None


@app.command()
def enhance(
    source: Source,
    target: Target,
    min_pitch: MinPitch = 55.0,
    max_pitch: MaxPitch = 1200.0,
    overwrite: Overwrite = False,
) -> None:
    """Reduce steady background noise, which is estimated from the recording's pauses."""
    from sonorant.data.recording import write_audio
    from sonorant.speech.enhancement import enhanced_blocks

    analysis = _analyze_one(source, target, (min_pitch, max_pitch), overwrite, pitch_only=True)
    write_audio(
        target, enhanced_blocks(analysis), analysis.recording.rate, analysis.recording.channels
    )
    typer.echo(f"Wrote {target}", err=True)


@app.command()
def resynthesize(
    source: Source,
    target: Target,
    contour: Annotated[
        Path | None, Option(help="A PitchTier, or a table of time and any of f0 to f3, to follow.")
    ] = None,
    pitch_scale: Annotated[float, Option(help="Multiply the pitch, and keep the formants.")] = 1.0,
    duration_scale: Annotated[float, Option(help="Multiply the duration.")] = 1.0,
    formant_scale: Annotated[
        str, Option(help="Multiply all formants, or F1, F2 and F3 each, as in 1,1.2,1.")
    ] = "1",
    min_pitch: MinPitch = 55.0,
    max_pitch: MaxPitch = 1200.0,
    overwrite: Overwrite = False,
) -> None:
    """Rebuild speech from its fitted source and tract."""
    from sonorant.data.recording import write_audio
    from sonorant.speech.edits import Edits
    from sonorant.speech.resynthesis import resynthesized_blocks

    scales = _numbers("--formant-scale", [formant_scale])
    edits = Edits.of(contour, pitch_scale, duration_scale, scales)
    analysis = _analyze_one(source, target, (min_pitch, max_pitch), overwrite, pitch_only=False)
    write_audio(target, resynthesized_blocks(analysis, edits), analysis.recording.rate, 1)
    typer.echo(f"Wrote {target}", err=True)


def _analyze_one(
    source: Path, target: Path, pitches: tuple[float, float], overwrite: bool, pitch_only: bool
) -> "Analysis":
    """The analysis of `source`, once it is clear that `target` can be written."""
    from sonorant.data.recording import as_recording, audio_format
    from sonorant.models.tube.model import AcousticTube
    from sonorant.runtime.destinations import check_files_free
    from sonorant.speech.analysis import analysis_of

    if source.is_dir():
        raise IsADirectoryError(f"{source}: is a folder, but IN is one audio file")
    audio_format(target)
    recording = as_recording(source)
    check_files_free([target], overwrite)
    return analysis_of(recording, None, AcousticTube(*pitches), pitch_only)
