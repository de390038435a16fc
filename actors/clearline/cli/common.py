"""What every command shares: the options that find a site, and printing."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
RouteOption = Annotated[str | None, typer.Option("--route", help="Only this route.")]
Since = Annotated[str | None, typer.Option(help="A date, a time, or an age such as 2h or 7d.")]
Cursor = Annotated[str | None, typer.Option(help="Go on from an earlier page's nextCursor.")]
PageSize = Annotated[int, typer.Option("--max", min=1, help="Rows in a page; at most 500.")]


def connected(site: Path | None, address: str | None, name: str | None) -> "Site":
    from clearline.client.site import connect

    return connect(site, address=address, name=name)


def say(answer: object, as_json: bool, summary: str) -> None:
    if as_json:
        print_json(answer)
    else:
        print(printable(summary))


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
