"""Commands for recorded video."""

import typer

app = typer.Typer()
