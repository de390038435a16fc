"""Commands for past results. `results` and `explain` read the ledger, so the site may be down."""

import csv
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from clearline.cli.common import (
    Address,
    AsJson,
    RouteOption,
    SiteFile,
    SiteName,
    connected,
    on_site,
    print_json,
    print_table,
    printable,
    progress_bar,
    warn,
)
from clearline.errors import UsageError
from clearline.records import to_json

if TYPE_CHECKING:
    from clearline.client.history import History
    from clearline.client.site import Site
    from clearline.results import Result

app = typer.Typer()

Since = Annotated[str | None, typer.Option(help="A date, a time, or an age such as 2h or 7d.")]

# Each column, and where a result has it.
_CSV_COLUMNS = {
    "inferenceId": "inference_id",
    "routeId": "route_id",
    "relativePath": "source.relative_path",
    "sha256": "source.sha256",
    "captureId": "source.capture_id",
    "status": "status",
    "outcome": "decision.outcome",
    "confidence": "decision.confidence",
    "threshold": "decision.threshold",
    "rule": "decision.rule",
    "modelId": "model.id",
    "modelVersion": "model.version",
    "modelDigest": "model.digest",
    "totalMs": "timings_ms.total",
}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_TABLE_ROW = "{:29}  {:26}  {:7}  {:12}  {}"  # so that no row need be held to be measured


@app.command()
def results(
    route: RouteOption = None,
    outcome: Annotated[str | None, typer.Option(help="CLEAR, HOLD or FAIL.")] = None,
    model: Annotated[str | None, typer.Option(help="An id, id@version or a digest.")] = None,
    capture: Annotated[str | None, typer.Option(help="A camera's captureId.")] = None,
    since: Since = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new results.")
    ] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    site: SiteFile = None,
    address: Address = None,
    name: SiteName = None,
    as_json: AsJson = False,
) -> None:
    """Print results, oldest first. With --json, one result body a line."""
    from clearline.client.history import Results, result_filter

    if as_csv and as_json:
        raise UsageError("BAD_ARGS", "give --csv or --json, not both")
    wanted = result_filter(route, outcome, model, capture, since)
    with _history(site, address, name) as history:
        found = Results(history, wanted, None, follow)
        if as_json:
            show = _print_json_line
        elif as_csv:
            show = _print_csv_row
            csv.writer(sys.stdout).writerow(
                ["decidedAt", *_CSV_COLUMNS, "errorCode", "errorMessage"]
            )
        else:
            show = _print_table_row
            print(_TABLE_ROW.format("DECIDED", "INFERENCE", "OUTCOME", "ROUTE", "IMAGE"))
        for result in found:
            show(result, found.decided_at_ms)
            if found.caught_up:
                sys.stdout.flush()


@app.command()
def explain(
    inference_id: Annotated[str, typer.Argument(help="The job's inferenceId.")],
    site: SiteFile = None,
    address: Address = None,
    name: SiteName = None,
    as_json: AsJson = False,
) -> None:
    """Show one job: its image, its model, and everything that happened to it."""
    with _history(site, address, name) as history:
        answer = history.explain(inference_id)
    if as_json:
        return print_json(answer)
    job, model = answer.job, answer.job.model
    facts = [
        ("state", job.state),
        ("attempts", job.attempts),
        ("route", f"{job.route}, generation {job.config_generation}"),
        ("model", f"{model.id} {model.version} {model.digest}"),
        ("image", answer.location),
        ("sha256", job.source.sha256),
        ("error", job.last_error),
    ]
    print_table(("fact", "value"), facts)
    print()
    print_table(("time", "what"), [(_moment(step.at_ms), step.what) for step in answer.history])


@app.command()
@on_site
def replay(
    site: "Site",
    route: Annotated[str, typer.Option(help="The route whose past images to run.")],
    model: Annotated[str, typer.Option(help="A model of the site, or the path of a bundle.")],
    since: Since = None,
    as_json: AsJson = False,
) -> None:
    """List the decisions that another model would change. Nothing is published or moved."""
    replayed, changed, skipped = 0, [], []
    with progress_bar() as bar:
        for image in bar.track(site.replay(route, model, since), description="replaying"):
            replayed += not image.skipped
            if image.skipped:
                skipped.append(image)
            elif image.changed:
                changed.append(image)
    if as_json:
        return print_json({"replayed": replayed, "changed": changed, "skipped": skipped})
    rows = [
        (i.relative_path, i.before.outcome, i.after.outcome, i.after.rule, i.inference_id)
        for i in changed
        if i.after
    ]
    if rows:
        print_table(("image", "was", "would be", "rule", "inference"), rows)
        print()
    print(f"{len(changed)} of {replayed} decisions would change")
    if skipped:
        first = f"{skipped[0].relative_path!r}: {skipped[0].skipped}"
        warn(f"{len(skipped)} images could not be run; the first is {first}")


@contextmanager
def _history(site: Path | None, address: str | None, name: str | None) -> Iterator["History"]:
    from clearline.client.history import LocalHistory
    from clearline.site.whereabouts import locate_site

    if address:
        with connected(site, address, name) as running:
            yield running.history
    else:
        yield LocalHistory(locate_site(site))


def _print_json_line(result: "Result", decided_ms: int) -> None:
    sys.stdout.buffer.write(to_json(result) + b"\n")


def _print_csv_row(result: "Result", decided_ms: int) -> None:
    error = result.error
    values = attrgetter(*_CSV_COLUMNS.values())(result)
    row = _moment(decided_ms), *values, error and error.code, error and error.message
    csv.writer(sys.stdout).writerow(map(_inert, row))


def _print_table_row(result: "Result", decided_ms: int) -> None:
    decision, image = result.decision, result.source.relative_path
    if not decision.passed:
        image += f"  ({result.error or decision.rule})"
    cells = _moment(decided_ms), result.inference_id, decision.outcome, result.route_id, image
    print(printable(_TABLE_ROW.format(*cells)))


def _inert(value: object) -> object:
    """A spreadsheet would run a file's name as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def _moment(at_ms: int) -> str:
    return datetime.fromtimestamp(at_ms / 1000).astimezone().isoformat(timespec="milliseconds")
