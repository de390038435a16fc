"""Commands for background pipelines."""

from typing import TYPE_CHECKING, Annotated

import typer

from clearline.cli.common import AsJson, on_site, print_json, print_table, say, warn
from clearline.cli.infer import Bundle, path_or_handle
from clearline.sources.stream_messages import MAX_INTERVAL_MS
from clearline.views import PipelineView

if TYPE_CHECKING:
    from clearline.client.site import Site

app = typer.Typer(no_args_is_help=True)

Pipeline = Annotated[int, typer.Argument(help="The id that `start` printed.")]


@app.command()
@on_site
def start(
    site: "Site",
    bundle: Bundle,
    source: Annotated[str, typer.Argument(help="A picture, stream:cameraN or rtsp://.")],
    limit: Annotated[
        int, typer.Option(min=0, help="Results to give; 0 is one for a file, or endless live.")
    ] = 0,
    interval_ms: Annotated[
        int, typer.Option(min=0, max=MAX_INTERVAL_MS, help="The pause between frames.")
    ] = 0,
    as_json: AsJson = False,
) -> None:
    """Start a pipeline that outlives this command, and print its id."""
    number = site.pipelines.start(
        path_or_handle(bundle), source, limit=limit, interval_ms=interval_ms
    )
    say(site.pipelines.status(number), as_json, str(number))


@app.command()
@on_site
def result(
    site: "Site",
    pipeline: Pipeline,
    after: Annotated[int, typer.Option(min=0, help="Only a result with a higher sequence.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Print the newest result as JSON. With none, print nothing, or null with --json."""
    latest = site.pipelines.result(pipeline, after)
    view = site.pipelines.status(pipeline)
    if latest or as_json:
        print_json(latest)
    if view.last_error or not latest:
        note = view.last_error or "there is no new result"
        warn(f"pipeline {pipeline} is {_state(view)}: {note}")


@app.command()
@on_site
def stop(site: "Site", pipeline: Pipeline, as_json: AsJson = False) -> None:
    """Free a pipeline's source and unpin its model. Its settings and its result stay."""
    view = site.pipelines.stop(pipeline)
    say(view, as_json, f"pipeline {pipeline} has stopped at result {view.sequence}")


@app.command()
@on_site
def restart(site: "Site", pipeline: Pipeline, as_json: AsJson = False) -> None:
    """Run a pipeline that has ended again. Its sequence goes on."""
    view = site.pipelines.restart(pipeline)
    say(view, as_json, f"pipeline {pipeline} is running")


@app.command()
@on_site
def destroy(site: "Site", pipeline: Pipeline, as_json: AsJson = False) -> None:
    """Stop a pipeline and forget it. Its model stays resident."""
    site.pipelines.destroy(pipeline)
    say({"destroyed": pipeline}, as_json, f"pipeline {pipeline} is destroyed")


@app.command("list")
@on_site
def list_pipelines(site: "Site", as_json: AsJson = False) -> None:
    """Show each pipeline, how far it has got, and its last error."""
    views = site.pipelines.list()
    if as_json:
        return print_json({"pipelines": views})
    print_table(
        ("id", "state", "model", "handle", "source", "sequence", "error"),
        [(v.id, _state(v), v.model_id, v.model, v.source, v.sequence, v.last_error) for v in views],
    )


def _state(view: PipelineView) -> str:
    if view.done:
        return "failed" if view.last_error else "done"
    return "reconnecting" if view.last_error else "running"
