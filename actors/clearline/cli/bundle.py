"""Commands that pack, sign, check and fetch bundles."""

import typer

app = typer.Typer()
