"""The commands `separate` and `train-separation`."""

import typer

app = typer.Typer()
