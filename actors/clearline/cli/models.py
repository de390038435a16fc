"""Commands for a running site's models."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from clearline.cli.common import (
    AsJson,
    Cursor,
    PageSize,
    on_site,
    print_json,
    print_table,
    say,
    short,
    warn,
)
from clearline.errors import ClearlineError

if TYPE_CHECKING:
    from clearline.client.site import Site
    from clearline.views import ModelView

app = typer.Typer()
model_app = typer.Typer()
app.add_typer(model_app, name="model", help="Load, unload and roll back a site's models.")


@app.command()
@model_app.command("list")
@on_site
def models(
    site: "Site", cursor: Cursor = None, most: PageSize = 500, as_json: AsJson = False
) -> None:
    """Show each model, whether it is staged and warmed, and the routes that it serves."""
    answer = site.get_models(cursor, most)
    if as_json:
        return print_json(answer)
    columns = "model", "version", "digest", "handle", "state", "mib", "routes", "error"
    print_table(columns, map(_row, answer.models))
    if answer.next_cursor:
        warn(f"There are more models: --cursor {answer.next_cursor}")


@app.command()
@on_site
def reload(site: "Site", as_json: AsJson = False) -> None:
    """Apply the changed site file. A route whose new model fails keeps the old one; then exit 1."""
    answer = site.reload()
    say(answer, as_json, f"switched: {', '.join(answer.routes_switched) or 'nothing'}")
    failed = [model for model in answer.models if model.error]
    for model in failed:
        warn(f"error: model {model.id}: {model.error}")
    raise typer.Exit(bool(failed))


@model_app.command()
@on_site
def load(
    site: "Site",
    model: Annotated[str, typer.Argument(help="An id, id@version, digest or bundle's path.")],
    as_json: AsJson = False,
) -> None:
    """Stage a model afresh, warm it, and switch its routes to it. Or keep a bundle resident."""
    try:
        answer = site.load_model(model)
    except ClearlineError as error:
        if error.code != "NOT_FOUND" or not ("/" in model or Path(model).exists()):
            raise
        held = site.hold_model(model)
        return say(held, as_json, f"{held.id} {held.version} has the handle {held.handle}")
    switched = ", ".join(answer.routes_switched) or "nothing"
    say(answer, as_json, f"{answer.id} {answer.version} is resident; switched: {switched}")


@model_app.command()
@on_site
def unload(
    site: "Site",
    model: Annotated[str, typer.Argument(help="An id, id@version, digest or handle.")],
    as_json: AsJson = False,
) -> None:
    """Free a model's memory. A route that uses it loads it again for its next image."""
    answer = site.unload_model(model)
    say(answer, as_json, f"unloaded from {', '.join(answer.cells) or 'no cell'}")


@model_app.command()
@on_site
def rollback(
    site: "Site",
    model: Annotated[
        str | None, typer.Argument(help="A model, for all its routes, or a route.")
    ] = None,
    route: Annotated[str | None, typer.Option(help="Only this route.")] = None,
    as_json: AsJson = False,
) -> None:
    """Go back to the model that served before, until the bundle changes or `model load`."""
    answer = site.rollback(model, route=route)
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
