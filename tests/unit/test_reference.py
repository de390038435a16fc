"""The manual agrees with the code: its keys, commands, codes and examples, and its own links."""

import json
import re
import subprocess
import tomllib

import pytest
import typer.main

from clearline.bundles.bundle_json.checks import parse as parse_bundle_json
from clearline.bundles.catalog import Index
from clearline.bundles.manifest.schema import parse_manifest
from clearline.bus.formats import JsonFormat
from clearline.bus.triggers import parse_trigger
from clearline.cli.app import app
from clearline.records import from_json
from clearline.site.loading import load_site
from clearline.vision.rule_types import DecisionRules
from clearline.vision.rules import validate_rules
from docs.generate import pages
from tests.support.manual import DOCS, PAGES, ROOT, blocks, words_of

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
CLEARLINE = typer.main.get_command(app)

# By a key that only that kind of document has.
JSON_PARSERS = {
    "modelId": parse_manifest,
    "schema": parse_bundle_json,
    "bundles": lambda data: from_json(data, Index),
    "pass": lambda data: validate_rules(from_json(data, DecisionRules)),
    "relativePath": lambda data: parse_trigger(JsonFormat().decode(data), max_image_bytes=0),
}


def test_the_reference_pages_match_the_code():
    stale = [path.name for path, text in pages().items() if path.read_text("utf-8") != text]
    assert not stale, "run `python docs/generate.py`"


def test_the_page_of_errors_has_the_codes_of_the_source():
    files = [*ROOT.glob("actors/**/*.py"), ROOT / "bundles/build.py"]
    source = "".join(file.read_text("utf-8") for file in files)
    raised = set(re.findall(r'(?:Error|InvalidInput)\(\s*"([A-Z_]{4,})"', source))
    rows = re.findall(r"(?m)^\| (`.*?) \|", (DOCS / "reference/errors.md").read_text("utf-8"))
    listed = set(re.findall(r"`(\w+)`", " ".join(rows)))

    assert raised - listed == set()
    assert {code for code in listed if code not in source} == set()


def test_the_readme_leads_to_every_page():
    linked = {(ROOT / path).resolve() for path, _ in links(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}


@every_page
def test_every_link_leads_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@every_page
def test_every_document_is_accepted_by_its_parser(page, tmp_path):
    for code in blocks(page, "toml"):
        (tmp_path / "site.toml").write_text(code + models_assumed_by(tomllib.loads(code)))
        load_site(tmp_path / "site.toml")
    for code in blocks(page, "json"):
        (kind,) = JSON_PARSERS.keys() & json.loads(code)
        JSON_PARSERS[kind](code.encode())


@every_page
def test_every_command_is_accepted_by_the_shell_and_the_command_line(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "yolox_nano.onnx").touch()  # `bundle init` parses only a graph that exists
    script = "".join(blocks(page, "sh"))

    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    in_examples = re.findall(r"(?m)(?:^|')(?:until )?(clearline [^'|>\n]*)", script)
    in_prose = re.findall(r"`(clearline \w[^`]* --[\w-]+ [^`]*)`", prose(page))  # with an option
    for line in in_examples + in_prose:
        parse_command(words_of(line))


def parse_command(words):
    command = CLEARLINE
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    command.make_context(command.name, words)


def prose(page):
    """Without its examples, and without what is generated."""
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8")).partition("<!-- Every")[0]


def links(page):
    return re.findall(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)", prose(page))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def models_assumed_by(excerpt):
    named = {route["model"] for route in excerpt.get("routes", ())}
    listed = {model["id"] for model in excerpt.get("models", ())}
    return "".join(f'[[models]]\nid = "{name}"\nuri = "bundle"\n' for name in named - listed)
