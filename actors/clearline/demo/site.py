"""The demo's site: a bundle, a spool of rendered trays and a site file."""

import itertools
from pathlib import Path

from clearline.demo.model import write_demo_bundle
from clearline.demo.scenes import render_tray

_FOREIGN_EVERY = 4
_SITE_FILE = """\
name = "demo"

[runtime]
allowCpuOnly = true

[[models]]
id = "trays"
uri = "bundle"

[[routes]]
id = "line-1"
model = "trays"
source = { kind = "spool", root = "spool", readiness = { mode = "stability", quietSecs = 0.5 } }
completion = { archiveDir = "done", failedDir = "failed" }
"""


def write_demo_site(parent: Path, images: int) -> Path:
    """In a new directory, so that no earlier run is touched. Gives the site file."""
    directory = next(d for n in itertools.count(1) if not (d := parent / f"run-{n}").exists())
    (directory / "spool").mkdir(parents=True)
    write_demo_bundle(directory / "bundle")
    for number in range(1, images + 1):
        foreign = number % _FOREIGN_EVERY == 0
        name = f"tray-{number:02}{'-foreign-object' if foreign else ''}.png"
        render_tray(number, foreign=foreign).save(directory / "spool" / name)
    (directory / "site.toml").write_text(_SITE_FILE)
    return directory / "site.toml"
