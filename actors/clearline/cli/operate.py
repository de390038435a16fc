"""Commands that look at a running site, or tell it to do something."""

import sys
from typing import Annotated

import typer

from clearline.cli.common import (
    Address,
    AsJson,
    Cursor,
    PageSize,
    RouteOption,
    SiteFile,
    SiteName,
    connected,
    print_json,
    print_table,
    printable,
    say,
    short,
)

app = typer.Typer()

RouteArgument = Annotated[str | None, typer.Argument(help="A route; default all of them.")]


@app.command()
def status(
    site: SiteFile = None, address: Address = None, name: SiteName = None, as_json: AsJson = False
) -> None:
    """Show each route's health. Exit 1 if the site is not ready."""
    with connected(site, address, name) as running:
        answer = running.status()
    if as_json:
        print_json(answer)
    else:
        health = "ready" if answer.ready else "NOT READY"
        print(f"{printable(answer.name)} is {health}, up {answer.uptime_secs} s\n")
        print_table(
            ("route", "state", "queued", "oldest", "model", "detail"),
            [
                (
                    r.id,
                    r.state,
                    r.queued,
                    f"{r.oldest_age_secs:.0f} s",
                    short(r.active_generation),
                    r.detail,
                )
                for r in answer.instances
            ],
        )
        for problem in answer.problems:
            print(f"problem: {printable(problem)}")
        for alarm in answer.alarms:
            print(printable(f"alarm: {alarm.type} {alarm.route or ''}: {alarm.message}"))
    raise typer.Exit(not answer.ready)


@app.command()
def queue(
    route: RouteOption = None,
    states: Annotated[
        list[str] | None, typer.Option("--state", help="List these; default the undecided.")
    ] = None,
    cursor: Cursor = None,
    most: PageSize = 100,
    site: SiteFile = None,
    address: Address = None,
    name: SiteName = None,
    as_json: AsJson = False,
) -> None:
    """Show how many jobs are in each state, the lanes, the cells and a page of jobs."""
    with connected(site, address, name) as running:
        answer = running.get_queue(route, [state.upper() for state in states or ()], cursor, most)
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
    for columns, rows in tables.items():
        if rows:
            print_table(columns, rows)
            print()
    if answer.next_cursor:
        print(f"There are more jobs: --cursor {answer.next_cursor}", file=sys.stderr)


@app.command()
def pause(
    route: RouteArgument = None,
    only: RouteOption = None,
    site: SiteFile = None,
    address: Address = None,
    name: SiteName = None,
    as_json: AsJson = False,
) -> None:
    """Run no new jobs until `resume`. Images are still admitted, and jobs in flight finish."""
    with connected(site, address, name) as running:
        answer = running.pause(route or only)
    say(answer, as_json, f"paused: {', '.join(answer.routes)}")


@app.command()
def resume(
    route: RouteArgument = None,
    only: RouteOption = None,
    site: SiteFile = None,
    address: Address = None,
    name: SiteName = None,
    as_json: AsJson = False,
) -> None:
    """Run jobs again after `pause`."""
    with connected(site, address, name) as running:
        answer = running.resume(route or only)
    say(answer, as_json, f"resumed: {', '.join(answer.routes)}")


@app.command()
def rescan(
    route: RouteArgument = None,
    only: RouteOption = None,
    site: SiteFile = None,
    address: Address = None,
    name: SiteName = None,
    as_json: AsJson = False,
) -> None:
    """Walk the spools now."""
    with connected(site, address, name) as running:
        answer = running.rescan(route or only)
    say(answer, as_json, f"{answer.discovered} images discovered")


@app.command()
def retry(
    inference_id: Annotated[str | None, typer.Argument(help="One job; default all.")] = None,
    route: RouteOption = None,
    site: SiteFile = None,
    address: Address = None,
    name: SiteName = None,
    as_json: AsJson = False,
) -> None:
    """Try again whatever an operational failure left: jobs, publication, completion and cells."""
    with connected(site, address, name) as running:
        answer = running.retry(route, inference_id)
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
def reconcile(
    route: RouteArgument = None,
    only: RouteOption = None,
    site: SiteFile = None,
    address: Address = None,
    name: SiteName = None,
    as_json: AsJson = False,
) -> None:
    """Bring the files and the ledger into agreement now: complete what is owed, then walk."""
    with connected(site, address, name) as running:
        answer = running.reconcile(route or only)
    if as_json:
        return print_json(answer)
    print(f"{len(answer.reconciled)} unsettled jobs looked at\n")
    print_table(("state", "jobs"), answer.counts.items())
