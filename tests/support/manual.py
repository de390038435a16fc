"""The pages of the manual, and the examples on them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def examples(page):
    """Each fenced block, as its language and its code."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text("utf-8"))


def blocks(page, language):
    return [code for its_language, code in examples(page) if its_language == language]


def words_of(command_line):
    """The arguments after `clearline`."""
    return shlex.split(command_line, comments=True)[1:]
