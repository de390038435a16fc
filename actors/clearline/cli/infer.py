"""The runner: one model on a picture, a folder, a map of inputs or a stream."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal

import typer

from clearline.cli.common import Address, SiteFile, SiteName, connected, print_json, warn
from clearline.errors import ClearlineError

app = typer.Typer()

Bundle = Annotated[str, typer.Argument(help="A bundle's path, or a resident model's handle.")]


def path_or_handle(bundle: str) -> str | int:
    return int(bundle) if bundle.isdecimal() and not Path(bundle).exists() else bundle


@app.command()
def infer(
    bundle: Bundle,
    source: Annotated[
        str,
        typer.Argument(
            help="A picture, a folder, a JSON map of inputs, stream:cameraN or rtsp://."
        ),
    ],
    count: Annotated[
        int,
        typer.Option(min=0, max=10_000, help="Results to give; 0 is one a file, or endless live."),
    ] = 0,
    max_age: Annotated[
        int, typer.Option(min=0, max=60_000, help="Drop frames older than this, in ms; 0 is off.")
    ] = 250,
    mode: Annotated[
        Literal["single", "auto", "dual"],
        typer.Option(help="One thread, up to four, or two. A site's cells choose for themselves."),
    ] = "single",
    annotate: Annotated[
        Path | None, typer.Option(file_okay=False, help="Draw each result into this folder.")
    ] = None,
    site: SiteFile = None,
    address: Address = None,
    name: SiteName = None,
    as_json: Annotated[bool, typer.Option("--json", help="It always prints JSON.")] = False,
) -> None:
    """Run a model, and print one JSON record for each result."""
    from clearline.client.hosts import LocalHost
    from clearline.client.model_bundle import ModelBundle
    from clearline.client.runner import Runner

    wanted = path_or_handle(bundle)
    failed = False
    with ExitStack() as stack:
        site = site if site or address or name else _running_here()
        if site or address or name:
            client = stack.enter_context(connected(site, address, name))
            model = ModelBundle(wanted, site=client)
        else:
            model = ModelBundle(wanted, host=LocalHost(mode))
        stack.enter_context(model)
        runner = Runner(model, count=count, max_age_ms=max_age, annotate=annotate)
        for outcome in runner.run(source):
            if isinstance(outcome, ClearlineError):
                warn(f"error: {outcome}")
                failed = True
            else:
                print_json(outcome)
    raise typer.Exit(int(failed))


def _running_here() -> Path | None:
    """The site file in this directory, if there is one and its site is up."""
    path = Path("site.toml")
    if not path.is_file():
        return None
    from clearline.site.endpoint import is_running
    from clearline.site.loading import state_named_in

    return path if is_running(state_named_in(path)) else None
