"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Audio = Annotated[list[Path], Argument(metavar="INPUT...", help="Audio files or folders.")]
Memory = Annotated[
    float | None, Option(help="Gigabytes for a pass over the data, past which it goes in parts.")
]
Cache = Annotated[str | None, Option(help="A folder that keeps the features for later commands.")]
CheckpointSeconds = Annotated[float | None, Option(help="Between checkpoints; by default 10.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier results.")]


def given(**options: Any) -> dict[str, Any]:
    """The options that the user set, so that the others keep the library's defaults."""
    return {name: value for name, value in options.items() if value is not None}


def column_names(columns: list[str] | None) -> tuple[str, ...] | None:
    return tuple(name.strip() for group in columns or () for name in group.split(",")) or None
