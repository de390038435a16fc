"""Commands that start, check and stop a site."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from clearline.cli.common import (
    AsJson,
    on_site,
    print_json,
    print_table,
    printable,
    progress_bar,
    say,
    warn,
)
from clearline.errors import UsageError

if TYPE_CHECKING:
    from clearline.client.running import RunningSite
    from clearline.client.site import Site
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
    images: Annotated[
        int, typer.Option(metavar="N", min=1, max=10_000, help="How many trays to render.")
    ] = 12,
) -> None:
    """Render trays, run them through a real site, and show the decisions. It works offline."""
    from clearline.client.history import LocalHistory, Results, result_filter
    from clearline.client.running import running
    from clearline.demo.site import write_demo_site
    from clearline.site.loading import load_site
    from clearline.site.whereabouts import locate_site

    site_file = write_demo_site(directory, images)
    warn(f"Rendered {images} trays. Starting the site {site_file} ...")
    with running(site_file) as site:
        progress = _drain(site) if site.wait_until_ready() else None
    results = Results(LocalHistory(locate_site(site_file)), result_filter(), None, follow=False)
    rows = [(r.source.relative_path, r.decision.outcome, r.decision.rule) for r in results]
    print_table(("image", "decision", "rule"), sorted(rows))
    archive = load_site(site_file).routes[0].completion.archive_dir
    print(f"\nThe images and their evidence are in {archive}")
    command = shlex.join(["clearline", "run", str(site_file)])
    print(f"To keep the site running and drop in your own: {command}")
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
        dashboard = site.dashboard_url or "(not running)"
        stream = sys.stderr if as_json and until_idle else sys.stdout
        print(f"ready {printable(status.name)}: dashboard at {dashboard}", file=stream, flush=True)
        if not until_idle:
            _report(status.problems)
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
@on_site
def stop(site: "Site", as_json: AsJson = False) -> None:
    """Finish what is in flight, and end the site."""
    site.stop()
    say({"status": "STOPPED"}, as_json, f"{site.link.name} has stopped")


@app.command()
def check(site_file: SiteArgument = None, as_json: AsJson = False) -> None:
    """Validate the site file, paths, bundles, providers and broker, and say if the models fit."""
    from clearline.client.checking import check_site
    from clearline.site.loading import default_site_file, load_site

    findings = list(check_site(load_site(default_site_file(site_file))))
    ok = all(each.ok for each in findings)
    if as_json:
        print_json({"ok": ok, "checks": findings})
    else:
        rows = [(each.subject, "ok" if each.ok else "FAILED", each.detail) for each in findings]
        print_table(("check", "result", "detail"), rows)
    raise typer.Exit(not ok)


def _drain(site: "RunningSite") -> "Progress | None":
    with progress_bar() as bar:
        task = bar.add_task("deciding", total=None)
        return site.drain(
            lambda p: bar.update(task, completed=p.decided, total=p.decided + p.undecided)
        )


def _report(problems: list[str]) -> None:
    for problem in problems:
        warn(f"problem: {problem}")


def _exit_for(progress: "Progress | None") -> None:
    left = progress.left if progress else ["stopped before the work was done"]
    _report(left)
    raise typer.Exit(bool(left))
