"""The commands `analyze`, `enhance` and `resynthesize`."""

import typer

app = typer.Typer()
