"""The entry point. Command modules import what is heavy only when their command runs."""

import sys
from typing import Annotated

import typer

from clearline.cli import (
    authoring,
    bundle,
    console,
    history,
    infer,
    models,
    operate,
    pipeline,
    run,
    upkeep,
    video,
)
from clearline.errors import ClearlineError, UsageError

app = typer.Typer(
    help="Durable image inference on Ray.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
bundle.app.add_typer(authoring.app)
for commands in (run, operate, models, history, upkeep, console, infer):
    app.add_typer(commands.app)
app.add_typer(bundle.app, name="bundle", help="Make, check and fetch model bundles.")
app.add_typer(pipeline.app, name="pipeline", help="Run a model on a stream in the background.")
app.add_typer(video.app, name="video", help="Run models over recorded video.")


@app.callback(invoke_without_command=True)
def _top(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        from importlib import metadata

        print(f"clearline {metadata.version('clearline')}")
        raise typer.Exit


def main() -> None:
    try:
        app(prog_name="clearline")
    except (ClearlineError, OSError, UnicodeError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError | UnicodeError) else 1)
