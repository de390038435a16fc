"""Commands that make a bundle from a model or from images."""

import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from clearline.authoring.choices import Choices, Normalization, PresetName
from clearline.cli.bundle import Bundle, Force, Output, report
from clearline.cli.common import AsJson, progress_bar
from clearline.errors import UsageError
from clearline.records import to_json

if TYPE_CHECKING:
    from clearline.authoring.examples import Track

app = typer.Typer()

MaxImages = Annotated[
    int, typer.Option(min=1, help="Use a sample of this many from a larger folder.")
]


@app.command()
def init(
    model: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="An ONNX file.")],
    preset: Annotated[PresetName, typer.Option(help="The kind of export.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The new directory.")],
    labels: Annotated[
        str | None, typer.Option(help="A text, CSV, YAML or JSON file; or coco, coco90 or voc.")
    ] = None,
    size: Annotated[
        str | None, typer.Option(help="640 or 640x480, if the graph takes any.")
    ] = None,
    output_name: Annotated[str | None, typer.Option(help="The graph's output to read.")] = None,
    normalize: Annotated[
        Normalization | None, typer.Option(help="How pixels are scaled, if not as the preset does.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(help="The least score of a detection or an anomaly.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Draft a bundle directory from an ONNX graph."""
    from clearline.authoring.draft import draft_bundle
    from clearline.authoring.labels import read_labels

    choices = Choices(
        preset,
        labels=None if labels is None else read_labels(labels),
        size=None if size is None else _size(size),
        output_name=output_name,
        normalize=normalize,
        threshold=threshold,
    )
    manifest = draft_bundle(model, choices, output)
    ports = (*manifest.inputs, *manifest.outputs)
    names = getattr(manifest.params, "names", ())
    more = ", ..." if len(names) > 6 else ""
    rows = [
        ("family", manifest.family),
        ("graph", " -> ".join(f"{port.name} {list(port.shape)}" for port in ports)),
        ("preprocess", to_json(manifest.preprocess).decode()),
        ("labels", f"{len(names)}: {', '.join(names[:6])}{more}"),
        ("batches", "yes" if manifest.dynamic_batch else "no"),
        ("memory", f"{manifest.estimated_device_mib} MiB"),
    ]
    report(manifest, as_json, rows)
    print(
        f"See its answers: clearline infer {shlex.quote(str(output))} IMAGES --annotate DIR\n"
        "Every decision is HOLD until you set decisionRules, in its manifest.json or on a route.",
        file=sys.stderr,
    )


@app.command()
def teach(
    good_images: Annotated[Path, typer.Argument(help="A folder of images with no defect.")],
    backbone: Annotated[
        str, typer.Option(help="A bundle to take features from, such as ResNet-18.")
    ],
    output: Output,
    long_side: Annotated[
        int, typer.Option(min=64, max=1024, help="Pixels; more finds smaller defects, more slowly.")
    ] = 256,
    max_images: MaxImages = 1000,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Make an anomaly bundle from good images."""
    _refuse_to_replace(output, force)
    from clearline.authoring.teach import teach
    from clearline.bundles.cache import open_bundle

    with _tracking() as track:
        taught = teach(
            good_images,
            open_bundle(backbone),
            output,
            long_side=long_side,
            max_images=max_images,
            force=force,
            track=track,
        )
    images = f"{taught.learnt_from} learnt, {taught.held_out} held out, {taught.skipped} skipped"
    rows = [
        ("digest", taught.digest),
        ("size", "x".join(map(str, taught.size))),
        ("images", images),
        ("held-out scores", f"median {taught.median_score}, highest {taught.highest_score}"),
        ("threshold", taught.threshold),
        *(("would hold", name) for name in taught.would_hold),
    ]
    report(taught, as_json, rows)


@app.command()
def optimize(
    bundle: Bundle,
    images: Annotated[Path, typer.Argument(help="A folder of images like those it will see.")],
    output: Output,
    int8: Annotated[bool, typer.Option("--int8", help="8-bit integers, for CPUs.")] = False,
    fp16: Annotated[bool, typer.Option("--fp16", help="16-bit floats, for GPUs.")] = False,
    max_images: MaxImages = 400,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Make a smaller, lossy copy of a bundle, and report what changed."""
    if int8 == fp16:
        raise UsageError("PRECISION_NEEDED", "give either --int8 or --fp16")
    _refuse_to_replace(output, force)
    from clearline.authoring.optimize import optimize
    from clearline.bundles.cache import open_bundle

    with _tracking() as track:
        made = optimize(
            open_bundle(bundle),
            images,
            "int8" if int8 else "fp16",
            output,
            max_images=max_images,
            force=force,
            track=track,
        )
    loss, speed = made.loss, made.speed
    used = f"{made.calibrated_on} calibrated, {loss.images} held out, {made.skipped} skipped"
    rows = [
        ("digest", made.digest),
        ("images", used),
        ("decisions changed", f"{loss.decisions_changed}, of which {loss.newly_passing} now pass"),
        *(("changed", name) for name in loss.changed),
        ("score change", f"mean {loss.mean_score_change}, largest {loss.max_score_change}"),
        ("a run, exact", f"{speed.before_ms} ms on {speed.device}"),
        ("a run, lossy", f"{speed.after_ms} ms on {speed.device}"),
    ]
    report(made, as_json, rows)


def _refuse_to_replace(output: Path, force: bool) -> None:
    """Packing checks this too, but only after all the work."""
    if output.exists() and not force:
        raise UsageError("OUTPUT_EXISTS", f"{output} exists; --force replaces it")


def _size(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([1-9]\d{0,3})(?:[x×]([1-9]\d{0,3}))?", text.strip().lower()):
        return int(match[1]), int(match[2] or match[1])
    raise UsageError("SIZE_INVALID", f"--size is 640 or 640x480, each under 10,000, not {text!r}")


@contextmanager
def _tracking() -> Iterator["Track"]:
    with progress_bar() as bar:
        yield lambda paths, step: bar.track(paths, description=step)
