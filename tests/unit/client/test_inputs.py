"""Option values and input files that are wrong, too large, or saved another way."""

import json
import os
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

from clearline.sources.named_files import read_input
from tests.support.archives import refused
from tests.support.bundle_json import adder
from tests.support.cli import clearline_here

MAP = {"a": "a.bin", "b": "a.bin"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("CLEARLINE_SITE", raising=False)
    adder(tmp_path / "adder", 4)
    np.arange(4, dtype=np.int32).tofile("a.bin")
    Path("huge.bin").touch()
    os.truncate("huge.bin", 2**36)


def infer(text, encoding="utf-8", **expecting):
    Path("map.json").write_text(text, encoding)
    return clearline_here("infer", "adder", "map.json", **expecting)


def test_a_map_from_windows_runs_beside_a_site_file_with_a_mistake_in_it():
    Path("site.toml").write_text("routes = 3")
    done = infer(json.dumps(MAP, indent=2).replace("\n", "\r\n"), "utf-8-sig")
    total = json.loads(done.stdout)["result"]["tensors"]["sum"]["data"]
    assert np.frombuffer(bytes.fromhex(total), np.int32).tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("names", "encoding", "status", "cause"),
    [
        (MAP, "utf-16", 2, "save it as UTF-8"),
        (MAP | {"b": "b" * 2**16}, "utf-8", 2, "over 65536 bytes"),
        (MAP | {"c": "huge.bin"}, "utf-8", 2, "exactly the keys ['a', 'b']"),
        (MAP | {"b": "huge.bin"}, "utf-8", 1, "IMAGE_TOO_LARGE: huge.bin is over 256 MiB"),
        (MAP | {"b": "a:/" * 20_000}, "utf-8", 1, "INPUT_MISSING: a name of 59,999 characters"),
    ],
)
def test_a_wrong_map_is_refused_with_its_cause(names, encoding, status, cause):
    assert cause in infer(json.dumps(names), encoding, expect=status).stderr


def test_a_file_with_no_size_is_read_only_as_far_as_the_limit():
    assert len(read_input("a.bin", 16)) == 16
    for path in ("a.bin", "/dev/zero"):
        with refused("IMAGE_TOO_LARGE"):
            read_input(path, 15)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("infer adder map.json --count 10001", "10000"),
        ("infer adder map.json --max-age 60001", "60000"),
        ("infer adder map.json --annotate drawn", "needs a model whose one input is an image"),
        ("pipeline start adder a.png --interval-ms 60001", "60000"),
        ("queue --max 0", "Invalid value for '--max'"),
        ("run --detach", "--detach needs --address"),
        ("status --address 127.0.0.1:1", "SITE_NOT_NAMED"),
        ("video export result", "NOTHING_TO_EXPORT"),
        ("video export result --annotated a.mp4", "VIDEO_NEEDED"),
        ("video run a.mp4 --bundle adder --results out --every 0", "Invalid value for '--every'"),
    ],
)
def test_a_wrong_option_is_a_usage_error(command, cause):
    assert cause in clearline_here(*command.split(), expect=2).stderr


def test_the_command_gives_its_version():
    assert clearline_here("--version").stdout == f"clearline {metadata.version('clearline')}\n"
