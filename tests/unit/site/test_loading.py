import copy
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from clearline.errors import UsageError
from clearline.records import from_json, to_json
from clearline.site.config import SiteConfig
from clearline.site.loading import default_site_file, load_site

SECRET = "hunter2"
SITE = {
    "models": [{"id": "bottles", "uri": "bundles/bottles.tar"}],
    "routes": [
        {
            "id": "cam-01",
            "model": "bottles",
            "source": {"kind": "spool", "root": "spool/a", "readiness": {"mode": "marker"}},
            "completion": {"archiveDir": "done"},
        },
        {"id": "adhoc", "model": "bottles", "source": {"kind": "trigger", "fileRoot": "inbox"}},
    ],
}
SPOOL = SITE["routes"][0]["source"]
BUS = {"bus.url": "mqtt://broker"}
SIGNALS = "routes[0].outputs.decisionSignals"


def edited(changes):
    document = copy.deepcopy(SITE)
    for key, value in changes.items():
        *parents, last = (int(p) if p.isdigit() else p for p in re.findall(r"[^.\[\]]+", key))
        place = document
        for parent in parents:
            place = place[parent] if isinstance(parent, int) else place.setdefault(parent, {})
        place[last] = copy.deepcopy(value)
    return document


def load(folder, changes=None, name="site.json"):
    (folder / name).write_text(json.dumps(edited(changes or {})))
    return load_site(folder / name)


def test_the_documented_example_loads_alike_in_every_format(tmp_path):
    page = (Path(__file__).parents[3] / "docs/reference/site-file.md").read_text()
    example = re.search(r"```toml\n(.*?)```", page, re.S)[1].replace("spool/", "bobine é/")
    document = tomllib.loads(example)
    texts = {"toml": example, "YAML": yaml.dump(document), "json": json.dumps(document, indent=1)}
    sites = []
    for suffix, text in texts.items():
        (tmp_path / f"plant.{suffix}").write_text(text, "utf-8-sig", newline="\r\n")
        sites.append(load_site(tmp_path / f"plant.{suffix}"))
    assert sites == [from_json(to_json(sites[0]), SiteConfig)] * 3
    assert sites[0].routes[0].source.root == tmp_path / "bobine é" / "cam-01"


def test_paths_start_at_the_site_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/line")
    monkeypatch.chdir(tmp_path.parent)
    changes = {"modelSources.allowedUriPrefixes": ["bundles/"], "paths.modelCache": "~/a/../cache"}
    site = load(Path(tmp_path.name), changes)
    assert (site.paths.state, site.paths.cache) == (tmp_path / "state", Path("/home/line/cache"))
    assert site.models[0].uri == f"{tmp_path}/bundles/bottles.tar"
    assert site.model_sources.allowed_uri_prefixes == (f"{tmp_path}/bundles/",)
    assert site.routes[1].source.inline_staging == tmp_path / "state" / "staging" / "adhoc"


def test_actions_come_from_the_route_then_the_site_then_the_defaults(tmp_path):
    changes = {
        "completionDefaults.onInvalidInput": "delete",
        "routes[0].completion.onInvalidInput": "archive",
    }
    actions = [
        (c.on_success, c.on_invalid_input, c.on_operational_failure, c.on_collision)
        for c in (route.completion for route in load(tmp_path, changes).routes)
    ]
    assert actions == [
        ("archive", "archive", "retainInPlace", "suffix"),
        ("retainInPlace", "delete", "retainInPlace", "suffix"),
    ]


@pytest.mark.parametrize("stem", ["Usine été", "a+b#c...d", "é" * 100])
def test_any_stem_names_a_site_and_its_device(tmp_path, stem):
    site = load(tmp_path, BUS, f"{stem}.json")
    assert site.name == stem
    assert not re.search(r"[+#]|\.\.", site.bus.device)


def test_a_path_that_the_ledger_could_not_record_is_refused(tmp_path):
    with pytest.raises(UsageError, match="its path is not UTF-8"):
        load(tmp_path, BUS, "caf\udce9.json")


def test_the_default_file_comes_from_the_environment(monkeypatch):
    monkeypatch.delenv("CLEARLINE_SITE", raising=False)
    assert default_site_file(None) == Path("site.toml")
    monkeypatch.setenv("CLEARLINE_SITE", "a.yaml")
    assert [default_site_file(given) for given in (None, Path("b"))] == [Path("a.yaml"), Path("b")]


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("routes[0].source.roots", "x", "did you mean `root`"),
        ("routes[1].source.file_root", "x", "did you mean `fileRoot`"),
        ("routes[0].modelRef", {}, "with `model`"),
        ("component", {"global": {}}, "at the top"),
        ("routes[0].source.kind", "folder", "one of `spool`, `trigger`"),
        ("routes[0].source.readiness.mode", "Marker", "did you mean `marker`"),
        ("routes[0].completion.onSuccess", "move", "`retainInPlace`"),
        ("routes[0].source.root", "", "expected a path"),
        ("routes[0].source.root", "C:\\spool", "with `/`"),
        ("routes[0].id", "Cam 1", "lower-case"),
        ("routes[0].priority", 1001, "a whole number <= 1000"),
        ("discovery.rescanSecs", float("nan"), "a number > 0"),
        ("models[0].version", 1.2, "in quotes"),
        ("models[0].digest", "abc", "64 lower-case hex"),
        ("models[0].credentials", SECRET, "env"),
        ("models[0].credentials", {}, "exactly one"),
        ("models[0].uri", "ftp://host/a", "MODEL_URI_SCHEME_NOT_ALLOWED"),
        ("models[0].uri", f"https://me:{SECRET}@host/a", "use `credentials`"),
        ("routes[1].id", "cam-01", "DUPLICATE_ROUTE_ID"),
        ("routes[1].id", "cmd", "RESERVED_ROUTE_ID"),
        ("routes[1].model", "botles", "did you mean `bottles`"),
        ("routes[0].decisionRules", {"pass": {"path": "$.a"}}, "RULES_INVALID"),
        ("routes[1].source.fileRoot", "spool/a/b", "OVERLAPPING_MUTATING_ROOTS"),
        ("routes[1].source.fileRoot", "state", "INLINE_STAGING_NOT_CONTAINED"),
        ("routes[1].source.inlineStaging", "elsewhere", "INLINE_STAGING_NOT_CONTAINED"),
        ("routes[1].completion.failedDir", "spool/a/bad", "OUTPUT_INSIDE_SOURCE_ROOT"),
        ("paths.state", "spool/x/../a/state", "OUTPUT_INSIDE_SOURCE_ROOT"),
        ("routes[0].source.root", "state/models/in", "OUTPUT_INSIDE_SOURCE_ROOT"),
        ("routes[0].completion.archiveDir", "site.json/done", "COMPLETION_DIR_NOT_CREATABLE"),
        ("runtime.requiredProvider", "TensorrtExecutionProvider", "PROVIDER_POLICY_UNSATISFIED"),
        ("bus.url", f"mqtt://me:{SECRET}@broker", "`bus.password`"),
        ("bus.url", "broker:1883", "mqtt://HOST:PORT"),
        ("bus.url", "mqtt://broker:99999", "mqtt://HOST:PORT"),
        ("bus.url", "mqtt://broker..plant", "mqtt://HOST:PORT"),
        ("routes[1].source.subscribe", ["é" * 129], "1 to 256 bytes"),
        ("routes[0].id", "a" * 65, "64"),
        ("scheduler.hotTtlSecs", 1e300, "<= 1000000000"),
        ("routes[0].deadlineMs", 10**30, "<= 1000000000000"),
        ("routes[0].source.readiness.markerSuffix", "/done", "remove the `/`"),
        ("routes[0].source.include", [], "list a glob"),
        ("modelSources.allowedSchemes", [], "at least one"),
        ("models[0].uri", "a\0b", "NUL"),
        (SIGNALS, [{"id": f"s{n}", "value": "$.a"} for n in range(33)], "at most 32"),
        ("bus.device", "a/b", "no /"),
        ("bus.password", {"env": "A", "file": "b"}, "exactly one"),
        ("bus.password", {"$secret": SECRET}, "env"),
        ("routes[1].source.maxInlineBytes", 65537, "at most 65536"),
    ],
)
def test_a_wrong_value_is_reported_with_file_key_and_fix(tmp_path, key, value, words):
    with pytest.raises(UsageError) as caught:
        load(tmp_path, BUS | {key: value})
    assert caught.value.message.startswith(f"{tmp_path}/site.json: {key}")
    assert words in str(caught.value)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"routes[0].source": {"root": "a"}}, "routes[0].source.kind: missing; use one of `spool`"),
        ({"routes[0].source.readiness": {}}, "readiness.mode: missing; use one of `cameraSidecar`"),
        ({"models": SITE["models"] * 2}, "DUPLICATE_MODEL_ID"),
        ({"models": [{"id": "bottles", "uri": "a", "version": v} for v in "12"]}, "`bottles@2`"),
        ({"models[0].uri": "s3://bucket/a"}, "models[0].digest"),
        ({"modelSources.allowedUriPrefixes": ["bundle/"]}, "MODEL_URI_NOT_ALLOWED"),
        ({"signing.required": True}, "NO_TRUSTED_KEYS"),
        ({"signing.trustedKeys": [{"keyId": "a", "publicKey": "b"}] * 2}, "DUPLICATE_KEY_ID"),
        ({"gpu.devices": []}, "runtime.allowCpuOnly"),
        ({"completionDefaults.onSuccess": "archive"}, "routes[1].completion.archiveDir"),
        ({"routes[0].source.readiness.mode": "cameraStatus"}, "CAMERA_BINDING_REQUIRED"),
        (
            {
                "routes[0].source.readiness.mode": "cameraStatus",
                "routes[0].source.camera.instance": "a",
            },
            "BUS_REQUIRED",
        ),
        (
            {
                "routes[0].source.readiness.mode": "stability",
                "routes[0].source.camera.instance": "a",
            },
            "STABILITY_NOT_PERMITTED_ON_CAMERA_ROUTE",
        ),
        (
            BUS
            | {
                "routes[0].source.readiness.mode": "cameraStatus",
                "routes[0].source.camera.instance": "a",
                "routes[0].source.camera.subscribeAnnouncements": False,
                "routes[0].source.camera.reconcileCaptureStatusSecs": 0,
            },
            "leave hints or sweeps on",
        ),
        (
            {"routes[0].source": {"kind": "trigger", "inlineStaging": "state/staging/adhoc"}},
            "is within routes[1].source.inlineStaging",
        ),
        (BUS | {"bus.password": "a"}, "needs a username"),
        (BUS | {"bus.keyFile": "a"}, "needs its certificate"),
        ({"models": []}, "add 'bottles' to `models`"),
        ({"routes[0].source.include": ["/spool/*.png"]}, "include[0]"),
        ({"routes[1].source": SPOOL}, "OVERLAPPING_MUTATING_ROOTS"),
        ({"routes[1].source.fileRoot": "spool"}, "OVERLAPPING_MUTATING_ROOTS"),
        ({"routes[1].source.subscribe": ["a/+/#", "a/#/b"]}, "subscribe[1]"),
        (BUS | {"bus.caFile": "ca.pem"}, "mqtts://"),
        ({SIGNALS: [{"id": "a", "value": "$.a"}] * 2}, "decisionSignals[1].id"),
        ({SIGNALS: [{"id": "a/#", "value": "$.a"}]}, "decisionSignals[0].id"),
        ({SIGNALS: [{"id": "a", "value": "$.["}]}, "decisionSignals[0].value"),
        (BUS | {SIGNALS: [{"id": "a/b/c/d", "value": "$.a"}]}, "8 levels"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(tmp_path, changes, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        load(tmp_path, changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"routes[1].source": SPOOL | {"node": "line-2"}},
        {"routes[1].source": SPOOL | {"root": "spool/ab"}},
        {"routes[1].source": SPOOL, "routes[0].completion": {}}
        | {"completionDefaults.onInvalidInput": "retainInPlace"},
        {"routes[0].source.camera.instance": "a", "routes[1].source.subscribe": ["a/+/#"]},
        {"routes[0].completion.archiveDir": "inbox/done"},
    ],
)
def test_what_only_looks_like_a_clash_is_accepted(tmp_path, changes):
    assert len(load(tmp_path, changes).routes) == 2


def test_a_link_does_not_hide_an_overlap(tmp_path):
    (tmp_path / "done").symlink_to("spool/a/below")
    with pytest.raises(UsageError, match="OUTPUT_INSIDE_SOURCE_ROOT"):
        load(tmp_path)


def alias_bomb(level):
    return "a0: &a0 {k: v}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {level % ', '.join([f'*a{n}'] * 9)}\n" for n in range(20)
    )


UNREADABLE = [
    ("a.ini", "a", "must end in"),
    ("a.toml", "name = 'a'\nname = 'b'\n", "line 2"),
    ("a.toml", "name = 'é'".encode("cp1252"), "UTF-8"),
    ("a.toml", "a." * 400_000 + "a = 1", "nested"),
    ("a.toml", "a = " + "[" * 100_000, "nested"),
    ("a.toml", "#" * (2**20 + 1), "1 MiB"),
    ("a.json", '{"name": "a", "name": "b"}', "twice"),
    ("a.json", "[" * 100_000, "nested"),
    ("a.json", "[" * 70 + "]" * 70, "nested"),
    ("a.json", '{"name": "\\ud800"}', "surrogate"),
    ("a.yaml", "bus:\n  url: a\n  url: b", "line 3: the key 'url' is given twice"),
    ("a.yaml", "[" * 500_000, "nest"),
    ("a.yaml", alias_bomb("[%s]"), "aliases"),
    ("a.yaml", alias_bomb("{<<: [%s]}"), "aliases"),
    ("a.yaml", "a: &a [*a]", "aliases"),
    ("a.yaml", f"bus: {{password: !{SECRET} }}", "line 1"),
    ("a.yaml", f"bus: {{password: !!int {SECRET} }}", "in quotes"),
    ("a.yaml", "1: 2", "key must be text"),
    ("a.yaml", "[]", "expected a table"),
    ("a.yaml", "routes: [{decisionRules: {pass: {value: {on: 1}}}}]", "pass.value: every key"),
    ("a.toml", "\ufeff\r\n", "empty"),
    ("a.toml", "name = 'a'".encode("utf-16"), "save it as UTF-8"),
    ("a.toml", b"\xef\xbb\xbf\n\n\xe9", "line 3 is not UTF-8"),
    ("a.json", '{"x - at `$.routes[9].id": 1}', "SCHEMA_INVALID"),
]


@pytest.mark.parametrize(("name", "text", "words"), UNREADABLE, ids=range(len(UNREADABLE)))
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, text, words):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(UsageError, match=words) as caught:
        load_site(tmp_path / name)
    assert SECRET not in str(caught.value)


def test_yaml_anchors_share_settings(tmp_path):
    (tmp_path / "a.yml").write_text("models: [&m {id: a, uri: x}, {<<: *m, id: b}]")
    assert [(m.id, m.uri) for m in load_site(tmp_path / "a.yml").models] == [
        (name, str(tmp_path / "x")) for name in "ab"
    ]


def keys_of(value, key=""):
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for name, child in children:
        yield f"{key}.{name}"
        if isinstance(child, dict | list):
            yield from keys_of(child, f"{key}.{name}")


@given(
    key=st.sampled_from([*keys_of(SITE), "bus", "bus.url", "bus.tags", "routes.0.decisionRules"]),
    value=st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
        lambda inner: (
            st.lists(inner) | st.dictionaries(st.sampled_from(["kind", "pass"]) | st.text(), inner)
        ),
        max_leaves=4,
    ),
)
def test_any_value_anywhere_loads_or_is_explained(tmp_path_factory, key, value):
    folder = tmp_path_factory.mktemp("site")
    try:
        assert load(folder, {key: value}).name == "site"
    except UsageError as error:
        assert error.message.startswith(f"{folder}/site.json: ")


def test_loading_and_finding_a_site_import_nothing_heavy():
    script = "import sys, clearline.site.loading, clearline.site.attach; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"ray", "numpy", "onnxruntime"} & set(modules)
