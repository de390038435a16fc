"""Commands that make a bundle from a model or from images."""

import typer

app = typer.Typer()
