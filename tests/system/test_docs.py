"""The manual's examples run. tests/unit/test_reference.py parses those that cannot."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from onnx.helper import make_node

from tests.support import cli
from tests.support.bundle_json import graph_of, port, write_bundle_json
from tests.support.clips import colour_picture, write_clip
from tests.support.graphs import detection_bundle
from tests.support.manual import TUTORIAL, examples, follow_the_manual
from tests.support.pictures import picture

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

    # The examples attach to Ray, load models and register adapters, so they get a process.
    with ProcessPoolExecutor(1, get_context("spawn")) as apart:
        from_custom_adapters = apart.submit(follow_the_manual).result()

    assert from_custom_adapters == {"band": 1}
    assert Path("cursor.txt").read_text()
    assert Path("boxes.mp4").exists()
    assert site.process.wait(60) == 0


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
    cli.clearline("bundle", "pack", "first-model", "-o", "yolox.tar")

    inputs = {"sound": port("float32", [3], adapter="normalised")}
    outputs = {"levels": port("float32", [3])}
    graph = graph_of([make_node("Identity", ["sound"], ["levels"])], inputs, outputs)
    write_bundle_json(
        Path("hum"), graph, inputs=inputs, outputs=outputs, result={"type": "loudest"}
    )
