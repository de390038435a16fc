"""Commands that look after the ledger."""

import typer

app = typer.Typer()
