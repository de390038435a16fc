"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from clearline.site.loading import load_site

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"(?ms)^ *```(\w+)\n(.*?)^ *```", page.read_text())


def test_the_tutorial_works_as_written(tmp_path):
    script = ["set -eo pipefail", "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT"]
    for language, code in blocks(ROOT / "docs/tutorial.md"):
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
    assert done.stdout.endswith("CLEAR\n")
    assert (tmp_path / "clearline-demo/run-1/done/morning.png.inference.json").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_example_is_sound(page, tmp_path):
    for target in re.findall(r"\]\((?!https?://)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    for language, code in blocks(page):
        if language == "python":
            compile(code, page.name, "exec")
        elif language == "toml":
            (tmp_path / "site.toml").write_text(code + whatever_it_assumes(tomllib.loads(code)))
            assert load_site(tmp_path / "site.toml").name


def whatever_it_assumes(excerpt):
    named = {route["model"] for route in excerpt.get("routes", ())}
    listed = {model["id"] for model in excerpt.get("models", ())}
    return "".join(f'[[models]]\nid = "{name}"\nuri = "bundle"\n' for name in named - listed)
