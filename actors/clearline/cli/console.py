"""The command that serves the operator's page."""

import signal
import sys
from contextlib import closing, suppress
from typing import Annotated

import typer

from clearline.cli.common import Address, SiteFile, SiteName, connected
from clearline.errors import ClearlineError

app = typer.Typer()


@app.command()
def console(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8420,
    site: SiteFile = None,
    address: Address = None,
    name: SiteName = None,
) -> None:
    """Serve the operator's read-only page on loopback, and print its address."""
    from clearline.console.line import Line
    from clearline.console.server import Console

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    line = Line(lambda: connected(site, address, name).link)
    with suppress(KeyboardInterrupt), closing(line), Console(line, port) as server:
        try:
            line.ask("status")
        except ClearlineError as error:
            if error.code not in ("SITE_NOT_RUNNING", "SITE_NOT_ANSWERING"):
                raise
            print(f"waiting for the site: {error.message}", file=sys.stderr)
        print(server.url, flush=True)
        server.serve_forever()
