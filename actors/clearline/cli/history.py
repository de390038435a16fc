"""Commands for past results. With a site file they read the ledger, so the site may be down."""

import csv
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from clearline.cli.common import (
    Address,
    AsJson,
    RouteOption,
    Since,
    SiteFile,
    SiteName,
    connected,
    print_json,
    print_table,
    printable,
)
from clearline.errors import UsageError
from clearline.records import to_json

if TYPE_CHECKING:
    from clearline.client.history import History, Results
    from clearline.results import Result

app = typer.Typer()

_CSV_COLUMNS = (
    *("decidedAt", "inferenceId", "routeId", "relativePath", "sha256", "captureId", "status"),
    *("outcome", "confidence", "threshold", "rule", "modelId", "modelVersion", "modelDigest"),
    *("errorCode", "errorMessage", "totalMs"),
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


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
        for _ in (_json_lines if as_json else _csv_rows if as_csv else _table_rows)(found):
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
        ("state", f"{job.state}, after {job.attempts} attempts"),
        ("route", f"{job.route}, generation {job.config_generation}"),
        ("model", f"{model.id} {model.version} {model.digest}"),
        ("image", answer.location),
        ("sha256", job.source.sha256),
        ("error", job.last_error),
    ]
    print_table(("fact", "value"), facts)
    print()
    print_table(("time", "what"), [(_moment(step.at_ms), step.what) for step in answer.history])


@contextmanager
def _history(site: Path | None, address: str | None, name: str | None) -> Iterator["History"]:
    from clearline.client.history import LocalHistory
    from clearline.site.whereabouts import locate_site

    if address:
        with connected(site, address, name) as running:
            yield running.history
    else:
        yield LocalHistory(locate_site(site).ledger)


def _json_lines(found: "Results") -> Iterator[None]:
    for result in found:
        sys.stdout.buffer.write(to_json(result) + b"\n")
        yield


def _csv_rows(found: "Results") -> Iterator[None]:
    writer = csv.writer(sys.stdout)
    writer.writerow(_CSV_COLUMNS)
    for result in found:
        writer.writerow(map(_inert, (_moment(found.decided_at_ms), *_fields(result))))
        yield


def _table_rows(found: "Results") -> Iterator[None]:
    """With fixed widths, so that a million rows need not be held to be measured."""
    row = "{:29}  {:26}  {:7}  {:12}  {}  {}".format
    print(row("DECIDED", "INFERENCE", "OUTCOME", "ROUTE", "IMAGE", ""))
    for result in found:
        decision, error = result.decision, result.error
        why = f"({error})" if error else "" if decision.passed else f"({decision.rule})"
        names = (
            result.inference_id,
            decision.outcome,
            result.route_id,
            result.source.relative_path,
        )
        print(printable(row(_moment(found.decided_at_ms), *names, why).rstrip()))
        yield


def _fields(result: "Result") -> Sequence[object]:
    source, decision, model, error = result.source, result.decision, result.model, result.error
    return (
        *(result.inference_id, result.route_id, source.relative_path, source.sha256),
        *(source.capture_id, result.status, decision.outcome, decision.confidence),
        *(decision.threshold, decision.rule, model.id, model.version, model.digest),
        *(error and error.code, error and error.message, result.timings_ms.total),
    )


def _inert(value: object) -> object:
    """A spreadsheet would run a file's name as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def _moment(at_ms: int) -> str:
    return datetime.fromtimestamp(at_ms / 1000).astimezone().isoformat(timespec="milliseconds")
