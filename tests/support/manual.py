"""The pages of the manual, and the examples on them."""

import glob
import re
import shlex
from pathlib import Path

import numpy as np
from typer.testing import CliRunner

from clearline.cli.app import app

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
TUTORIAL = DOCS / "tutorial.md"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
# These never end, or need a camera, a download or the weights of a ResNet.
CANNOT_RUN = re.compile(r"clearline (run|console|bundle teach)|--follow|rtsp://\w|https://")


def examples(page):
    """Each fenced block, as its language and its code."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text("utf-8"))


def blocks(page, language):
    return [code for its_language, code in examples(page) if its_language == language]


def words_of(command_line):
    """The arguments after `clearline`."""
    return shlex.split(command_line, comments=True)[1:]


def follow_the_manual():
    """Run the tasks and the Python examples. Gives an answer of the model that is opened last."""
    for task in ("streams", "cameras", "models", "monitoring"):  # the first needs the handle 1
        run_commands(task)
    names = {}
    for page in PAGES:
        for code in blocks(page, "python") if page != TUTORIAL else ():
            exec(code, names)
    run_commands("recovery")  # which stops the site
    return names["model"].run({"sound": np.float32([1, 4, 2])}).result


def run_commands(task):
    """In this process, which saves starting Python some thirty times."""
    for line in "".join(blocks(DOCS / f"tasks/{task}.md", "sh")).splitlines():
        if line.startswith("clearline") and not CANNOT_RUN.search(line):
            words = [name for word in words_of(line) for name in glob.glob(word) or [word]]
            done = CliRunner().invoke(app, words, catch_exceptions=False)
            assert done.exit_code == 0, f"{line}\n{done.output}"
