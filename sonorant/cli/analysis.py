"""The commands `analyze`, `enhance` and `resynthesize`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from sonorant.cli.options import Audio, Overwrite

if TYPE_CHECKING:
    from sonorant.models.tube.result import Analysis

app = typer.Typer()

Source = Annotated[Path, Argument(metavar="IN", help="An audio file.")]
Target = Annotated[Path, Argument(metavar="OUT", help="The audio file to write.")]
MinPitch = Annotated[float, Option(help="The lowest pitch to look for, in Hz.")]
MaxPitch = Annotated[float, Option(help="The highest pitch to look for, in Hz.")]


@app.command()
def analyze(
    inputs: Audio,
    out: Annotated[Path, Option(help="A folder for a CSV file per recording.")],
    pitch_only: Annotated[bool, Option("--pitch-only", help="Skip the source and tract.")] = False,
    pitch_tier: Annotated[
        bool, Option("--pitch-tier", help="Also write Praat PitchTiers.")
    ] = False,
    plot: Annotated[bool, Option("--plot", help="Also draw the first 20 s of each.")] = False,
    min_pitch: MinPitch = 55.0,
    max_pitch: MaxPitch = 500.0,
    overwrite: Overwrite = False,
) -> None:
    """Write pitch, voicing, formants and the glottal source every 10 ms, with 90% intervals."""
    from sonorant.data.recording import as_recordings
    from sonorant.models.tube.model import AcousticTube
    from sonorant.runtime.destinations import check_folder_free
    from sonorant.runtime.progress import progress_bar
    from sonorant.speech.analysis import write_pitch_tier, write_table

    writers = {"csv": write_table} | ({"PitchTier": write_pitch_tier} if pitch_tier else {})
    if plot:
        from sonorant.plots.voice import write_picture

        writers["png"] = write_picture
    model, recordings = AcousticTube(min_pitch, max_pitch), as_recordings(inputs)
    check_folder_free(out, [one.name for one in recordings], writers, overwrite)
    analyses = model.analyze(recordings, pitch_only)
    for analysis in progress_bar(None, analyses, total=len(recordings), unit="file"):
        for kind, write in writers.items():
            write(out / f"{analysis.recording.name}.{kind}", analysis)
    typer.echo(f"Wrote the analysis of {len(recordings)} recordings to {out}")


@app.command()
def enhance(
    source: Source,
    target: Target,
    min_pitch: MinPitch = 55.0,
    max_pitch: MaxPitch = 500.0,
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
    pitch_scale: Annotated[float, Option(help="Multiply the pitch, and keep the formants.")] = 1.0,
    min_pitch: MinPitch = 55.0,
    max_pitch: MaxPitch = 500.0,
    overwrite: Overwrite = False,
) -> None:
    """Rebuild speech from its fitted source and tract."""
    from sonorant.data.recording import write_audio
    from sonorant.speech.resynthesis import check_pitch_scale, resynthesized_blocks

    check_pitch_scale(pitch_scale)
    analysis = _analyze_one(source, target, (min_pitch, max_pitch), overwrite, pitch_only=False)
    write_audio(target, resynthesized_blocks(analysis, pitch_scale), analysis.recording.rate, 1)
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
