"""The commands `train-inversion` and `invert`."""

import typer

app = typer.Typer()
