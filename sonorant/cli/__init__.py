"""The command line. Commands import the library when they run, so that help appears at once."""

import atexit
import gc
import sys
import warnings
from typing import Any

import typer

from sonorant.cli import analysis, articulation, fitting, recognition, separation, workflow
from sonorant.cli.programs import cache_programs
from sonorant.runtime.inputs import forget_inputs

app = typer.Typer(
    help="Bayesian sequence models for speech and other time series.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (fitting, workflow, recognition, analysis, separation, articulation):
    app.add_typer(commands.app)


@app.callback()
def _begin() -> None:
    forget_inputs()


def main() -> None:
    """Run a command. Bad input ends in one message, and notices are single lines."""
    # Importing and tracing make millions of lasting objects, which collections would only rescan.
    gc.set_threshold(200_000, 20, 100)
    atexit.register(gc.freeze)
    cache_programs()
    warnings.formatwarning = _one_line
    try:
        app()
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        if isinstance(error, OSError) and error.filename:
            sys.exit(f"error: {error.filename}: {error.strerror}")
        sys.exit(f"error: {str(error) or 'out of memory'}")


def _one_line(message: Warning | str, *_: Any, **__: Any) -> str:
    return f"note: {message}\n"
