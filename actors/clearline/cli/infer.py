"""The runner: one model on a picture, a folder, a map of inputs or a stream."""

import typer

app = typer.Typer()
