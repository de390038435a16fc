"""The command that tries another model on past images."""

import typer

app = typer.Typer()
