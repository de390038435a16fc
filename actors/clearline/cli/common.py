"""What every command shares: the options that find a site, and printing."""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clearline.records import to_json

if TYPE_CHECKING:
    from rich.progress import Progress

    from clearline.client.site import Site

SiteFile = Annotated[
    Path | None,
    typer.Option("--site", envvar="CLEARLINE_SITE", help="The site file; default site.toml."),
]
Address = Annotated[str | None, typer.Option(help="A Ray cluster, in place of --site.")]
SiteName = Annotated[str | None, typer.Option("--name", help="The site's name on that cluster.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RouteOption = Annotated[
    str | None, typer.Option("--route", metavar="ROUTE", help="Only this route.")
]
Cursor = Annotated[str | None, typer.Option(help="Go on from an earlier page's nextCursor.")]
PageSize = Annotated[
    int, typer.Option("--max", metavar="N", min=1, help="Rows in a page; at most 500.")
]


def connected(site: Path | None, address: str | None, name: str | None) -> "Site":
    from clearline.client.site import connect

    return connect(site, address=address, name=name)


def on_site(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that find a site, and that site as its first argument."""

    @wraps(command)
    def connecting(site: Path | None, address: str | None, name: str | None, **own: Any) -> None:
        with connected(site, address, name) as running:
            command(running, **own)

    _, *parameters = signature(command).parameters.values()
    for name, kind in {"site": SiteFile, "address": Address, "name": SiteName}.items():
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind))
    connecting.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    connecting.__annotations__ = {each.name: each.annotation for each in parameters}
    return connecting


def say(answer: object, as_json: bool, summary: str) -> None:
    if as_json:
        print_json(answer)
    else:
        print(printable(summary))


def warn(message: str) -> None:
    print(printable(message), file=sys.stderr)


def short(digest: str | None) -> str | None:
    return digest and digest.removeprefix("sha256:")[:12]


def print_json(value: object) -> None:
    sys.stdout.buffer.write(to_json(value) + b"\n")
    sys.stdout.buffer.flush()


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned plain text that is never cut or wrapped, so that it can be searched and copied."""
    lines = [[name.upper() for name in columns], *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def printable(text: str) -> str:
    """Users' text with anything that a terminal would act on spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def progress_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )


def _cell(value: object) -> str:
    return "-" if value is None else printable(str(value))
