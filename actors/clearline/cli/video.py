"""Commands for recorded video."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from clearline.cli.common import (
    Address,
    AsJson,
    SiteFile,
    SiteName,
    connected,
    print_json,
    progress_bar,
    warn,
)
from clearline.errors import ClearlineError, UsageError

app = typer.Typer(no_args_is_help=True)

PipelineName = Literal["detection", "tracking", "segmentation"]


@app.command()
def seal(
    file: Annotated[Path, typer.Argument(help="An MP4, MOV, MKV, WebM, AVI or TS file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The new session's directory.")],
) -> None:
    """Turn an ordinary video into a sealed session."""
    from clearline.video.seal import seal

    print(seal(file, output))


@app.command()
def prepare_camera_job(
    session: Annotated[Path, typer.Argument(help="A sealed session.")],
    jobs: Annotated[Path, typer.Option(help="The directory of jobs.")],
    source: Annotated[str | None, typer.Option(help="The camera, if there are several.")] = None,
    epoch: Annotated[int | None, typer.Option(help="The epoch, if there are several.")] = None,
) -> None:
    """Verify one epoch of a session, publish it as a job, and print the job's directory."""
    from clearline.video.jobs import prepare_camera_job

    print(prepare_camera_job(session, jobs, source=source, epoch=epoch))


@app.command()
def run(
    video: Annotated[
        Path, typer.Argument(metavar="JOB_OR_FILE", help="A job, a session or a video.")
    ],
    bundle: Annotated[str, typer.Option(help="The model: an archive or a directory.")],
    results: Annotated[Path, typer.Option(help="The directory of results.")],
    pipeline: Annotated[
        PipelineName | None, typer.Option(help="Default: the model's own family.")
    ] = None,
    every: Annotated[int, typer.Option(min=1, help="Infer one frame in this many.")] = 1,
    site: SiteFile = None,
    address: Address = None,
    name: SiteName = None,
    as_json: AsJson = False,
) -> None:
    """Run a model over a video and print the result's directory. A stopped run resumes."""
    from clearline.video.results import read_report
    from clearline.video.run import run_video

    with ExitStack() as stack:
        runner = None
        if site or address or name:
            runner = stack.enter_context(connected(site, address, name)).video_runner()
        progress = stack.enter_context(_watched("frames"))
        directory = run_video(
            video, bundle, results, pipeline=pipeline, every=every, runner=runner, progress=progress
        )
    report = read_report(directory)
    if as_json:
        print_json({"directory": directory, "report": report})
        return
    peak = max(report.peak_memory_mib, report.peak_cell_memory_mib)
    warn(f"{report.frames} frames, {report.frames_per_second} a second; peak memory {peak} MiB")
    print(directory)


@app.command()
def export(
    result: Annotated[Path, typer.Argument(help="A result's directory.")],
    video: Annotated[
        Path | None, typer.Option("--from", help="The job or file that was run, for its pictures.")
    ] = None,
    rerun: Annotated[Path | None, typer.Option(help="Write a Rerun recording (.rrd).")] = None,
    annotated: Annotated[Path | None, typer.Option(help="Write an annotated MP4.")] = None,
) -> None:
    """Export a result as a Rerun recording or an annotated video."""
    from clearline.video.export import export_annotated, export_rerun

    if not rerun and not annotated:
        raise UsageError("NOTHING_TO_EXPORT", "give --rerun FILE, --annotated FILE or both")
    if annotated:
        if video is None:
            raise UsageError("VIDEO_NEEDED", "--annotated needs --from JOB_OR_FILE")
        with _watched("drawing") as progress:
            print(export_annotated(result, annotated, video, progress=progress))
    if rerun:
        with _watched("logging") as progress:
            print(export_rerun(result, rerun, video, progress=progress))


@contextmanager
def _watched(label: str) -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar, and let SIGTERM and Ctrl-C unwind the work."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress_bar() as bar:
            task = bar.add_task(label, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
    except KeyboardInterrupt:
        raise ClearlineError("CANCELLED", "stopped; give the same command to finish") from None
    finally:
        signal.signal(signal.SIGTERM, earlier)
