"""Commands that look at a running site, or tell it to do something."""

from typing import TYPE_CHECKING, Annotated

import typer

from clearline.cli.common import (
    AsJson,
    Cursor,
    PageSize,
    RouteOption,
    on_site,
    print_json,
    print_table,
    printable,
    say,
    short,
    warn,
)
from clearline.errors import UsageError

if TYPE_CHECKING:
    from clearline.client.site import Site
    from clearline.views import RouteStatus

app = typer.Typer()

RouteArgument = Annotated[str | None, typer.Argument(help="A route; default all of them.")]


@app.command()
@on_site
def status(site: "Site", as_json: AsJson = False) -> None:
    """Show each route's health. Exit 1 if the site is not ready."""
    answer = site.status()
    if as_json:
        print_json(answer.as_reply())
    else:
        health = "ready" if answer.ready else "NOT READY"
        print(f"{printable(answer.name)} is {health}, up {answer.uptime_secs} s\n")
        columns = "route", "state", "queued", "oldest", "model", "detail"
        print_table(columns, map(_route_row, answer.instances))
        for problem in answer.problems:
            print(f"problem: {printable(problem)}")
        for alarm in answer.alarms:
            print(printable(f"alarm: {alarm.type} {alarm.route or ''}: {alarm.message}"))
    raise typer.Exit(not answer.ready)


@app.command()
@on_site
def queue(
    site: "Site",
    route: RouteOption = None,
    states: Annotated[
        list[str] | None,
        typer.Option("--state", metavar="STATE", help="List these; default the undecided."),
    ] = None,
    cursor: Cursor = None,
    most: PageSize = 100,
    as_json: AsJson = False,
) -> None:
    """Show how many jobs are in each state, the lanes, the cells and a page of jobs."""
    answer = site.get_queue(route, [state.upper() for state in states or ()], cursor, most)
    if as_json:
        return print_json(answer)
    lanes, cells = answer.scheduler.lanes, answer.scheduler.cells
    tables: dict[tuple[str, ...], list[tuple[object, ...]]] = {
        ("state", "jobs"): list(answer.counts.items()),
        ("lane", "queued", "oldest", "blocked"): [
            (short(lane.digest), lane.queued, f"{lane.oldest_ms} ms", lane.blocked_reason)
            for lane in lanes
        ],
        ("cell", "device", "alive", "models", "mib"): [
            (c.cell_id, c.device, c.alive, len(c.resident), sum(c.resident_mib.values()))
            for c in cells
        ],
        ("inference", "route", "state", "attempts", "image", "error"): [
            (j.inference_id, j.route, j.state, j.attempts, j.source.relative_path, j.last_error)
            for j in answer.jobs
        ],
    }
    for number, columns in enumerate(columns for columns, rows in tables.items() if rows):
        if number:
            print()
        print_table(columns, tables[columns])
    if answer.next_cursor:
        warn(f"There are more jobs: --cursor {answer.next_cursor}")


@app.command()
@on_site
def pause(
    site: "Site", route: RouteArgument = None, only: RouteOption = None, as_json: AsJson = False
) -> None:
    """Run no new jobs until `resume`. Images are still admitted, and jobs in flight finish."""
    answer = site.pause(_one_route(route, only))
    say(answer, as_json, f"paused: {', '.join(answer.routes)}")


@app.command()
@on_site
def resume(
    site: "Site", route: RouteArgument = None, only: RouteOption = None, as_json: AsJson = False
) -> None:
    """Run jobs again after `pause`."""
    answer = site.resume(_one_route(route, only))
    say(answer, as_json, f"resumed: {', '.join(answer.routes)}")


@app.command()
@on_site
def rescan(
    site: "Site", route: RouteArgument = None, only: RouteOption = None, as_json: AsJson = False
) -> None:
    """Walk the spools now."""
    answer = site.rescan(_one_route(route, only))
    say(answer, as_json, f"{answer.discovered} images discovered")


@app.command()
@on_site
def retry(
    site: "Site",
    inference_id: Annotated[str | None, typer.Argument(help="One job; default all.")] = None,
    route: RouteOption = None,
    as_json: AsJson = False,
) -> None:
    """Try again whatever an operational failure left: jobs, publication, completion and cells."""
    answer = site.retry(route, inference_id)
    cleanup, publication = answer.cleanup, answer.publication
    summary = (
        f"{len(answer.requeued)} jobs queued again, {publication.published} of "
        f"{len(publication.returned)} results published, {len(cleanup.repaired)} files completed, "
        f"{len(cleanup.still_failed)} still failing"
    )
    say(answer, as_json, summary)
    raise typer.Exit(
        bool(cleanup.still_failed) or publication.published < len(publication.returned)
    )


@app.command()
@on_site
def reconcile(
    site: "Site", route: RouteArgument = None, only: RouteOption = None, as_json: AsJson = False
) -> None:
    """Bring the files and the ledger into agreement now: complete what is owed, then walk."""
    answer = site.reconcile(_one_route(route, only))
    if as_json:
        return print_json(answer)
    print(f"{len(answer.reconciled)} unsettled jobs looked at\n")
    print_table(("state", "jobs"), answer.counts.items())


def _one_route(argument: str | None, option: str | None) -> str | None:
    """An empty name, as from a shell variable that is not set, must not mean every route."""
    if argument is None:
        return option
    if option not in (None, argument):
        raise UsageError("BAD_ARGS", f"give one route, not both {argument!r} and {option!r}")
    return argument


def _route_row(route: "RouteStatus") -> tuple[object, ...]:
    oldest, model = f"{route.oldest_age_secs:.0f} s", short(route.active_generation)
    return route.id, route.state, route.queued, oldest, model, route.detail
