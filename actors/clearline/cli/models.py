"""Commands for a running site's models."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from clearline.cli.common import (
    Address,
    AsJson,
    Cursor,
    PageSize,
    SiteFile,
    SiteName,
    connected,
    print_json,
    print_table,
    printable,
    say,
    short,
)
from clearline.errors import ClearlineError

if TYPE_CHECKING:
    from clearline.views import ModelView

app = typer.Typer()
model_app = typer.Typer()
app.add_typer(model_app, name="model", help="Load, unload and roll back a site's models.")


@app.command()
@model_app.command("list")
def models(
    cursor: Cursor = None,
    most: PageSize = 500,
    site: SiteFile = None,
    address: Address = None,
    name: SiteName = None,
    as_json: AsJson = False,
) -> None:
    """Show each model, whether it is staged and warmed, and the routes that it serves."""
    with connected(site, address, name) as running:
        answer = running.get_models(cursor, most)
    if as_json:
        return print_json(answer)
    columns = "model", "version", "digest", "handle", "state", "mib", "routes", "error"
    print_table(columns, map(_row, answer.models))
    if answer.next_cursor:
        print(f"There are more models: --cursor {answer.next_cursor}", file=sys.stderr)


@app.command()
def reload(
    site: SiteFile = None, address: Address = None, name: SiteName = None, as_json: AsJson = False
) -> None:
    """Apply the changed site file. A route whose new model fails keeps the old one; then exit 1."""
    with connected(site, address, name) as running:
        answer = running.reload()
    say(answer, as_json, f"switched: {', '.join(answer.routes_switched) or 'nothing'}")
    failed = [model for model in answer.models if model.error]
    for model in failed:
        print(printable(f"error: model {model.id}: {model.error}"), file=sys.stderr)
    raise typer.Exit(bool(failed))


@model_app.command()
def load(
    model: Annotated[str, typer.Argument(help="An id, id@version, digest or bundle's path.")],
    site: SiteFile = None,
    address: Address = None,
    name: SiteName = None,
    as_json: AsJson = False,
) -> None:
    """Stage a model afresh, warm it, and switch its routes to it. Or keep a bundle resident."""
    with connected(site, address, name) as running:
        try:
            answer = running.load_model(model)
        except ClearlineError as error:
            if error.code != "NOT_FOUND" or not ("/" in model or Path(model).exists()):
                raise
            held = running.hold_model(model)
            return say(held, as_json, f"{held.id} {held.version} has the handle {held.handle}")
    switched = ", ".join(answer.routes_switched) or "nothing"
    say(answer, as_json, f"{answer.id} {answer.version} is resident; switched: {switched}")


@model_app.command()
def unload(
    model: Annotated[str, typer.Argument(help="An id, id@version, digest or handle.")],
    site: SiteFile = None,
    address: Address = None,
    name: SiteName = None,
    as_json: AsJson = False,
) -> None:
    """Free a model's memory. A route that uses it loads it again for its next image."""
    with connected(site, address, name) as running:
        answer = running.unload_model(model)
    say(answer, as_json, f"unloaded from {', '.join(answer.cells) or 'no cell'}")


@model_app.command()
def rollback(
    model: Annotated[
        str | None, typer.Argument(help="A model, for all its routes, or a route.")
    ] = None,
    route: Annotated[str | None, typer.Option(help="Only this route.")] = None,
    site: SiteFile = None,
    address: Address = None,
    name: SiteName = None,
    as_json: AsJson = False,
) -> None:
    """Go back to the model that served before, until the bundle changes or `model load`."""
    with connected(site, address, name) as running:
        answer = running.rollback(model, route=route)
    served = (
        f"{route}: {m.id} {m.version} {short(m.digest)}" for route, m in answer.routes.items()
    )
    say(answer, as_json, "; ".join(served))


def _row(model: "ModelView") -> tuple[object, ...]:
    stages = {
        "failed": model.error,
        "kept": model.rollback,
        "warmed": model.warmed,
        "staged": model.staged,
    }
    state = next((stage for stage, reached in stages.items() if reached), "staging")
    digest, routes = short(model.digest), ",".join(model.active_routes) or None
    mib = model.device_mib
    return model.id, model.version, digest, model.handle, state, mib, routes, model.error
