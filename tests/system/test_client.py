"""The commands and the Python client, against one site that they share."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from clearline.client import running
from clearline.client.history import RemoteHistory, Results, result_filter
from tests.support.archives import refused
from tests.support.cli import clearline_here
from tests.support.graphs import colour_bundle
from tests.support.pictures import picture
from tests.support.sites import SiteFolder, spool_route, trigger_route
from tests.support.waiting import eventually

ROUTES = [spool_route(), spool_route("swapped"), trigger_route()]
NEVER_GREEN = {"pass": {"path": "$.classes[0].label", "op": "!=", "value": "green"}}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with closing(SiteFolder(tmp_path_factory.mktemp("client"))) as folder:
        colour_bundle(folder.directory / "colour")
        colour_bundle(folder.directory / "strict", decisionRules=NEVER_GREEN)
        (folder.directory / "green.png").write_bytes(picture())
        folder.models = [{"id": name, "uri": name} for name in ("colour", "strict")]
        folder.configure(ROUTES, folder.models).start()
        yield folder


@pytest.fixture(autouse=True)
def beside_the_site(site, monkeypatch):
    monkeypatch.chdir(site.directory)
    monkeypatch.setenv("CLEARLINE_SITE", str(site.file))
    site.client.resume()


def command(line, **expecting):
    return clearline_here(*line.split(), **expecting)


def answer(line):
    return json.loads(command(f"{line} --json").stdout)


@pytest.mark.parametrize("verb", ["pause", "resume", "rescan", "reconcile"])
def test_a_verb_takes_one_route_and_an_empty_name_is_not_every_route(site, verb):
    assert "not both 'line' and 'adhoc'" in command(f"{verb} line --route adhoc", expect=2).stderr
    assert "NOT_FOUND" in clearline_here(verb, "", expect=1).stderr
    assert not any(route.paused for route in site.client.status().instances)
    assert command(f"{verb} line").stdout == command(f"{verb} --route line").stdout != ""


def test_status_gives_each_route_as_the_bus_does():
    routes = answer("status")["instances"]
    assert [route["instance"] for route in routes] == ["line", "swapped", "adhoc"]
    assert not any(route["attributes"]["paused"] for route in routes)


def test_a_program_that_never_closes_its_site_ends_quietly():
    program = (
        "import clearline\n"
        "site = clearline.connect()\n"
        "def total(): return site.get_models().total\n"  # a cycle: only the last collection ends it
        "print(total())"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert (ended.stdout, ended.stderr) == (b"2\n", b"")


def test_jobs_are_listed_by_page_and_replayed_through_another_model(site):
    for seed in range(3):
        site.drop(f"{seed}.png", picture(seed=seed))
    site.wait_for_state("COMPLETED", 3, "line")
    listing = "queue --route line --state completed --state ready"
    first = command(f"{listing} --max 2")
    rest = command(f"{listing} --cursor {first.stderr.split()[-1]}")
    assert [(first.stdout + rest.stdout).count(f"{seed}.png") for seed in range(3)] == [1, 1, 1]
    assert (rest.stdout.count(".png"), rest.stderr) == (1, "")
    assert "BAD_ARGS" in command("queue --state done", expect=2).stderr

    (site.done() / "1.png").unlink()
    replayed = command("replay --route line --model ./strict")
    assert replayed.stdout.endswith("\n2 of 2 decisions would change\n")
    assert "1 images could not be run; the first is '1.png'" in replayed.stderr
    assert [image.changed for image in site.client.replay("line", "./strict")].count(True) == 2


def test_models_are_listed_by_page_loaded_unloaded_and_rolled_back(site):
    first = command("model list --max 1")
    rest = answer(f"models --cursor {first.stderr.split()[-1]}")["models"]
    assert {first.stdout.splitlines()[1].split()[0], rest[0]["id"]} == {"colour", "strict"}
    assert "is resident; switched: nothing" in command("model load strict").stdout
    assert len(answer("model unload strict")["cells"]) == 1
    assert "NOT_FOUND" in command("model load absent", expect=1).stderr

    site.configure([ROUTES[0], spool_route("swapped", "strict"), ROUTES[2]], site.models)
    assert command("reload").stdout == "switched: swapped\n"
    assert command("model rollback --route swapped").stdout.startswith("swapped: colour ")


def test_a_pipeline_is_started_read_stopped_restarted_and_destroyed():
    number = answer("pipeline start colour green.png --limit 1000000 --interval-ms 50")["id"]
    assert eventually(lambda: answer(f"pipeline result {number}"))["pipeline"] == number
    last = answer(f"pipeline stop {number}")["sequence"]
    nothing = command(f"pipeline result {number} --after {last}")
    assert not nothing.stdout and "is done: there is no new result" in nothing.stderr
    command(f"pipeline restart {number}")
    eventually(lambda: answer(f"pipeline result {number} --after {last}"))
    assert [each["id"] for each in answer("pipeline list")["pipelines"]] == [number]
    assert answer(f"pipeline destroy {number}") == {"destroyed": number}
    assert answer("pipeline list") == {"pipelines": []}


def test_an_image_that_cannot_be_sent_is_refused_with_a_code(site):
    for image, code in [
        ("absent.png", "INPUT_MISSING"),
        (b"", "EMPTY_BODY"),
        (bytes(2**26 + 1), "IMAGE_TOO_LARGE"),
        (7, "BAD_ARGS"),
    ]:
        with refused(code):
            site.client.infer("adhoc", image)


def test_the_scheduler_tells_the_same_history_as_its_ledger(site):
    decided = site.client.infer("adhoc", "green.png")
    for history in (site.client.history, RemoteHistory(site.client.link)):
        assert decided in Results(history, result_filter("adhoc"), None, follow=False)
        assert history.explain(decided.inference_id).results == [decided]
        with refused("NOT_FOUND"):
            history.require_route("lien")


def test_infer_uses_the_site_of_this_directory_if_it_is_up(site, monkeypatch):
    monkeypatch.delenv("CLEARLINE_SITE")
    (site.directory / "site.toml").write_text('name = "site"')
    handle = json.loads(command("infer colour green.png").stdout)["model_handle"]
    assert json.loads(command(f"infer {handle} green.png").stdout)["decision"]["outcome"] == "CLEAR"
    command(f"model unload {handle}")


def test_closing_lets_another_threads_call_finish(site):
    site.client.pause("adhoc")
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(site.client.infer, "adhoc", picture(seed=9), timeout=300)
        site.wait_for_state("READY", route="adhoc")
        site.client.close()
        site.command("resume")
        assert waiting.result().decision.outcome == "CLEAR"


def test_a_scheduler_that_hangs_is_started_again(site, monkeypatch):
    monkeypatch.setattr(running, "_WATCH_SECS", 0.01)
    monkeypatch.setattr(running, "_MOST_UNANSWERED", 1)
    watched = running.RunningSite(site.client.link, None)
    [hung] = site.actors("SchedulerActor")
    hung.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as thread:
        serving = thread.submit(watched.serve)
        try:
            eventually(lambda: not hung.is_running())
            assert not watched.interrupted.is_set()
        finally:
            watched.interrupted.set()
        serving.result()
    assert site.client.infer("adhoc", "green.png", timeout=300).decision.outcome == "CLEAR"
    assert site.process.poll() is None
