"""The commands `train`, `recognize` and `align`."""

import typer

app = typer.Typer()
