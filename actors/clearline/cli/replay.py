"""The command that tries another model on past images."""

import os
import sys
from typing import Annotated

import typer

from clearline.cli.common import (
    Address,
    AsJson,
    Since,
    SiteFile,
    SiteName,
    connected,
    print_json,
    print_table,
    progress_bar,
)

app = typer.Typer()


@app.command()
def replay(
    route: Annotated[str, typer.Option(help="The route whose past images to run.")],
    model: Annotated[str, typer.Option(help="A model of the site, or the path of a bundle.")],
    since: Since = None,
    site: SiteFile = None,
    address: Address = None,
    name: SiteName = None,
    as_json: AsJson = False,
) -> None:
    """List the decisions that another model would change. Nothing is published or moved."""
    is_path = os.sep in model or os.path.isfile(model)
    with connected(site, address, name) as running, progress_bar() as bar:
        images = running.replay(route, os.path.abspath(model) if is_path else model, since)
        replayed, notable = 0, []
        for image in bar.track(images, description="replaying"):
            replayed += not image.skipped
            notable += [image] if image.changed or image.skipped else []
    changed = [image for image in notable if image.changed]
    skipped = [image for image in notable if image.skipped]
    if as_json:
        return print_json({"replayed": replayed, "changed": changed, "skipped": skipped})
    rows = [
        (i.relative_path, i.before.outcome, i.after.outcome, i.after.rule, i.inference_id)
        for i in changed
        if i.after
    ]
    print_table(("image", "was", "would be", "rule", "inference"), rows)
    print(f"\n{len(changed)} of {replayed} decisions would change")
    if skipped:
        first = f"{skipped[0].relative_path!r}: {skipped[0].skipped}"
        print(f"{len(skipped)} images could not be run; the first is {first}", file=sys.stderr)
