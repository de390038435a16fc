"""The manual's examples run. tests/unit/test_reference.py parses those that cannot."""

import glob
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from onnx.helper import make_node
from typer.testing import CliRunner

import clearline
from clearline.cli.app import app
from tests.support.bundle_json import graph_of, port, write_bundle_json
from tests.support.clips import colour_picture, write_clip
from tests.support.graphs import detection_bundle
from tests.support.manual import DOCS, PAGES, blocks, examples, words_of
from tests.support.pictures import picture

TUTORIAL = DOCS / "tutorial.md"
SITE_FILE = """
runtime.allowCpuOnly = true
models = [{ id = "bottles", uri = "first-model" }]

[[routes]]
id = "cam-02"
model = "bottles"
source = { kind = "spool", root = "spool/cam-02", readiness = { mode = "marker" } }

[[routes]]
id = "adhoc"
model = "bottles"
source = { kind = "trigger" }
"""
# These never end, or need a camera, a download or the weights of a ResNet.
CANNOT_RUN = re.compile(r"clearline (run|console|bundle teach)|--follow|rtsp://\w|https://")


def test_the_tutorial_works_as_written(tmp_path):
    script = ["set -eo pipefail", "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT"]
    for language, code in examples(TUTORIAL):
        script.append(code if language == "sh" else f"python - <<'END'\n{code}END")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    done = subprocess.run(
        ["bash", "-c", "\n".join([*script, "wait $!"])],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stderr
    assert "cut-short.png IMAGE_UNDECODABLE" in done.stdout
    assert re.search(r"(?m)^CLEAR$", done.stdout)
    assert (tmp_path / "clearline-demo/run-1/done/morning.png.inference.json").exists()


def test_the_tasks_and_the_python_examples_work_as_written(site, data, monkeypatch):
    monkeypatch.chdir(site.directory)
    monkeypatch.setenv("XDG_CACHE_HOME", str(site.directory / "cache"))
    lay_out_what_the_examples_name(data)
    site.file = site.directory / "site.toml"
    site.file.write_text(SITE_FILE)
    site.start()
    site.drop("part.jpg", Path("part.jpg").read_bytes(), "cam-02")
    site.wait_for_state("COMPLETED")

    for task in ("streams", "cameras", "models", "monitoring"):  # the first takes the handle 1
        run_commands(task)
    names = {}
    for page in PAGES:
        for code in blocks(page, "python") if page != TUTORIAL else ():
            exec(code, names)
    run_commands("recovery")  # which stops the site

    with names["model"] as hum:
        assert hum.run({"sound": np.float32([1, 4, 2])}).result == {"band": 1}
    del clearline.INPUT_ADAPTERS["normalised"], clearline.RESULT_ADAPTERS["loudest"]
    assert names["person"]["label"] == "person"
    assert Path("cursor.txt").read_text()
    assert Path("boxes.mp4").exists()
    assert site.process.wait(60) == 0


def run_commands(task):
    """In this process, which saves starting Python some thirty times."""
    for line in "".join(blocks(DOCS / f"tasks/{task}.md", "sh")).splitlines():
        if line.startswith("clearline") and not CANNOT_RUN.search(line):
            words = [name for word in words_of(line) for name in glob.glob(word) or [word]]
            done = CliRunner().invoke(app, words, catch_exceptions=False)
            assert done.exit_code == 0, f"{line}\n{done.output}"


def lay_out_what_the_examples_name(data):
    shutil.copytree(data / "espdl", "people")
    shutil.copy(data / "espdl/pedestrian.jpg", "street.jpg")
    shutil.copy(data / "models/yolox_nano.onnx", ".")
    Path("part.jpg").write_bytes(picture(format="JPEG"))
    Path("photos").mkdir()
    for seed in range(4):
        Path(f"photos/{seed}.png").write_bytes(picture(seed=seed))
    write_clip("line-3.mp4", picture=colour_picture)
    detection_bundle("first-model")
    CliRunner().invoke(app, ["bundle", "pack", "first-model", "-o", "yolox.tar"])

    inputs = {"sound": port("float32", [3], adapter="normalised")}
    outputs = {"levels": port("float32", [3])}
    graph = graph_of([make_node("Identity", ["sound"], ["levels"])], inputs, outputs)
    write_bundle_json(
        Path("hum"), graph, inputs=inputs, outputs=outputs, result={"type": "loudest"}
    )
