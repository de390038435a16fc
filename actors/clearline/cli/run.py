"""Commands that start, check and stop a site."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from clearline.cli.common import (
    Address,
    AsJson,
    SiteFile,
    SiteName,
    connected,
    print_json,
    print_table,
    printable,
    progress_bar,
)
from clearline.errors import UsageError

if TYPE_CHECKING:
    from clearline.client.running import RunningSite
    from clearline.views import Progress

app = typer.Typer()

SiteArgument = Annotated[
    Path | None, typer.Argument(envvar="CLEARLINE_SITE", help="The site file; default site.toml.")
]


@app.command()
def demo(
    directory: Annotated[Path, typer.Option("--dir", help="Where to keep its site.")] = Path(
        "clearline-demo"
    ),
    images: Annotated[int, typer.Option(min=1, max=10_000, help="How many trays to render.")] = 12,
) -> None:
    """Render trays, run them through a real site, and show the decisions. It works offline."""
    from clearline.client.history import LocalHistory, Results, result_filter
    from clearline.client.running import running
    from clearline.demo.site import write_demo_site
    from clearline.site.loading import load_site

    site_file = write_demo_site(directory, images)
    print(f"Rendered {images} trays. Starting the site {site_file} ...", file=sys.stderr)
    with running(site_file) as site:
        progress = _drain(site) if site.wait_until_ready() else None
    config = load_site(site_file)
    results = Results(LocalHistory(config.paths.ledger), result_filter(), None, follow=False)
    rows = [(r.source.relative_path, r.decision.outcome, r.decision.rule) for r in results]
    print_table(("image", "decision", "rule"), sorted(rows))
    print(f"\nThe images and their evidence are in {config.routes[0].completion.archive_dir}")
    print(f"To keep the site running and drop in your own: clearline run {site_file}")
    _exit_for(progress)


@app.command()
def run(
    site_file: SiteArgument = None,
    until_idle: Annotated[
        bool, typer.Option("--until-idle", help="Drain what is there, then end.")
    ] = False,
    address: Annotated[str | None, typer.Option(help="An existing Ray cluster to run on.")] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Leave it running on that cluster.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run a site. SIGTERM and Ctrl-C finish what is in flight."""
    from clearline.client.running import running
    from clearline.site.loading import default_site_file

    if detach and (until_idle or not address):
        raise UsageError("BAD_ARGS", "--detach needs --address, and does not go with --until-idle")
    with running(default_site_file(site_file), address, detach=detach) as site:
        if not (status := site.wait_until_ready()):
            return None
        line = (
            f"ready {printable(status.name)}: dashboard at {site.dashboard_url or '(not running)'}"
        )
        print(line, file=sys.stderr if as_json and until_idle else sys.stdout, flush=True)
        if not until_idle:
            _warn(status.problems)
            return None if detach else site.serve()
        progress = _drain(site)
    if progress and as_json:
        print_json(progress)
    elif progress:
        counts = ", ".join(
            f"{progress.outcomes.get(name, 0)} {name}" for name in ("CLEAR", "HOLD", "FAIL")
        )
        print(f"{progress.decided} images decided: {counts}")
    _exit_for(progress)


@app.command()
def stop(
    site: SiteFile = None, address: Address = None, name: SiteName = None, as_json: AsJson = False
) -> None:
    """Finish what is in flight, and end the site."""
    with connected(site, address, name) as running:
        running.stop()
    if as_json:
        print_json({"status": "STOPPED"})


@app.command()
def check(site_file: SiteArgument = None, as_json: AsJson = False) -> None:
    """Validate the site file, paths, bundles, providers and broker, and say if the models fit."""
    from clearline.client.checking import check_site
    from clearline.site.loading import default_site_file, load_site

    findings = list(check_site(load_site(default_site_file(site_file))))
    if as_json:
        print_json({"ok": all(each.ok for each in findings), "checks": findings})
    else:
        rows = [(each.subject, "ok" if each.ok else "FAILED", each.detail) for each in findings]
        print_table(("check", "result", "detail"), rows)
    raise typer.Exit(not all(each.ok for each in findings))


def _drain(site: "RunningSite") -> "Progress | None":
    with progress_bar() as bar:
        task = bar.add_task("deciding", total=None)
        return site.drain(
            lambda p: bar.update(task, completed=p.decided, total=p.decided + p.undecided)
        )


def _warn(problems: list[str]) -> None:
    for problem in problems:
        print(f"problem: {printable(problem)}", file=sys.stderr)


def _exit_for(progress: "Progress | None") -> None:
    left = progress.left if progress else ["stopped before the work was done"]
    _warn(left)
    raise typer.Exit(bool(left))
