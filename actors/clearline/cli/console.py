"""The command that serves the operator's page."""

import typer

app = typer.Typer()
