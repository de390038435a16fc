"""Commands that look after the ledger."""

from pathlib import Path
from typing import Annotated

import typer

from clearline.cli.common import Address, AsJson, SiteFile, SiteName, connected, say

app = typer.Typer()


@app.command()
def backup(
    file: Annotated[
        Path, typer.Argument(help="A new file; with --address, on the scheduler's machine.")
    ],
    site: SiteFile = None,
    address: Address = None,
    name: SiteName = None,
    as_json: AsJson = False,
) -> None:
    """Copy the ledger as of one moment, whether the site is running or not."""
    from clearline.ledger.backup import back_up
    from clearline.names import shown
    from clearline.site.whereabouts import locate_site

    target = file.absolute()
    if address:
        with connected(site, address, name) as running:
            running.backup(target)
    else:
        back_up(locate_site(site).ledger, target)
    written = shown(bytes(target))
    say({"backup": written}, as_json, f"the ledger is copied to {written}")
