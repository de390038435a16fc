"""Commands for background pipelines."""

import typer

app = typer.Typer()
