"""The command line, as a new user meets it."""

import csv
import io
import json
import subprocess
import urllib.error
import urllib.request

import pytest

from clearline.executor.cell import has_working_gpu
from tests.support.cli import COMMAND, clearline
from tests.support.graphs import colour_bundle
from tests.support.pictures import picture
from tests.support.sites import evidence_of, files_in, spool_route

RED = (255, 0, 0)


def test_the_demo_holds_exactly_the_trays_with_a_foreign_object(tmp_path):
    printed = clearline("demo", cwd=tmp_path).stdout

    images = sorted((tmp_path / "clearline-demo/run-1/done").glob("*.png"))
    assert len(images) == 12
    for image in images:
        outcome = evidence_of(image)["result"]["decision"]["outcome"]
        assert outcome == ("HOLD" if "foreign" in image.name else "CLEAR")
        assert [image.name, outcome] in [line.split()[:2] for line in printed.splitlines()]


def test_until_idle_drains_the_spool_and_results_are_read_with_the_site_down(site):
    site.configure(
        [spool_route(), spool_route("other", mode="stability", readiness={"quietSecs": 1})]
    )
    site.drop("good.png", picture())
    site.drop("=cmd(1).png", picture(RED))
    site.drop("unproved.png", picture(), marker=False)
    site.drop("text.png", b"not an image", route="other", marker=False)

    assert "3 images decided: 1 CLEAR, 1 HOLD, 1 FAIL" in site.run_until_idle().stdout

    def names(*filters):
        return sorted(result["source"]["relativePath"] for result in site.results(*filters))

    assert files_in(site.spool()) == ["unproved.png"]
    assert (
        names()
        == names("--model", "colour", "--since", "1h")
        == ["=cmd(1).png", "good.png", "text.png"]
    )
    assert names("--outcome", "hold") == names("--route", "other") == ["text.png"]
    assert (
        names("--model", "other") == names("--capture", "x") == names("--since", "2999-01-01") == []
    )
    table = csv.DictReader(io.StringIO(site.command("results", "--csv").stdout))
    rows = {row["relativePath"]: row for row in table}
    assert rows["'=cmd(1).png"]["outcome"] == "FAIL"
    assert "IMAGE_UNDECODABLE" in site.command("results").stdout
    assert "decided HOLD" in site.command("explain", rows["text.png"]["inferenceId"]).stdout
    assert "NOT_FOUND" in site.command("explain", "nothing", expect=1).stderr
    assert "SITE_NOT_RUNNING" in site.command("status", expect=1).stderr
    assert "BAD_ARGS" in site.command("results", "--since", "yesterday", expect=2).stderr


def test_a_second_process_sees_the_running_site(site):
    site.configure().start()
    site.command("pause")
    for seed in range(5):
        site.drop(f"{seed}.png", picture(seed=seed))
    site.wait_for_state("READY", 5)

    first = site.client.get_queue(max=3)
    rest = json.loads(site.command("queue", "--json", "--cursor", first.next_cursor).stdout)
    names = [job.source.relative_path for job in first.jobs]
    names += [job["source"]["relativePath"] for job in rest["jobs"]]
    assert (sorted(names), rest["nextCursor"]) == ([f"{seed}.png" for seed in range(5)], None)
    (model,) = site.client.get_models().models
    assert (model.id, model.warmed, model.active_routes) == ("colour", True, ["line"])
    assert [(lane.digest, lane.queued) for lane in first.scheduler.lanes] == [(model.digest, 5)]
    for command, expected in {"status": "is ready", "queue": "4.png", "models": "warmed"}.items():
        assert expected in site.command(command).stdout

    dashboard = site.ready_line.split()[-1]
    assert dashboard.startswith("http://127.0.0.1:")
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{dashboard}/api/v0/actors")

    follow = [*COMMAND, "results", "--follow", "--json", "--site", site.file]
    with subprocess.Popen(follow, stdout=subprocess.PIPE) as follower:
        site.command("resume")
        followed = [json.loads(follower.stdout.readline())["inferenceId"] for _ in range(5)]
        follower.terminate()
    results = site.client.results()
    assert next(results).inference_id == followed[0]
    assert [each.inference_id for each in site.client.results(cursor=results.cursor)] == followed[
        1:
    ]

    site.command("stop")
    assert site.process.wait(60) == 0


def test_a_bad_bundle_stops_only_its_route_and_is_named_once(site):
    colour_bundle(site.directory / "colour")
    (colour_bundle(site.directory / "bad") / "model.onnx").write_bytes(b"changed")
    models = [{"id": "colour", "uri": "colour"}, {"id": "bad", "uri": "bad"}]
    no_such_label = {"pass": {"path": "$.classes[0].label", "op": "!=", "value": "purple"}}
    routes = [
        spool_route(),
        spool_route("two", "bad"),
        spool_route("three", decisionRules=no_such_label),
    ]
    site.configure(routes, models)
    for route in ("line", "two", "three"):
        site.drop("a.png", picture(), route)

    checked = clearline("check", site.file, "--json", expect=1)
    failed = [each["detail"] for each in json.loads(checked.stdout)["checks"] if not each["ok"]]
    assert [detail.split(":")[0] for detail in failed] == ["RULES_INVALID", "FILE_DIGEST_MISMATCH"]
    assert not (site.directory / "state").exists()

    done = site.run_until_idle(expect=1)
    assert "problem: route two: model bad: FILE_DIGEST_MISMATCH" in done.stderr
    assert "problem: route three: model colour: RULES_INVALID" in done.stderr
    assert [result["routeId"] for result in site.results()] == ["line"]
    assert files_in(site.spool("two")) == files_in(site.spool("three")) == ["a.png", "a.png.done"]


def test_check_passes_a_sound_site_and_says_when_a_model_can_never_fit(site):
    assert "all fit at once" in clearline("check", site.configure().file).stdout
    colour_bundle(site.directory / "huge", estimatedDeviceMiB=10**8)
    site.configure(models=[{"id": "colour", "uri": "huge"}])
    assert "MODEL_TOO_LARGE" in clearline("check", site.file, expect=1).stdout


@pytest.mark.skipif(has_working_gpu(), reason="this machine has a GPU")
def test_with_no_gpu_it_refuses_and_says_what_to_set(site):
    site.configure(runtime={})
    assert "allowCpuOnly = true" in clearline("run", site.file, expect=2).stderr
    assert "allowCpuOnly = true" in clearline("check", site.file, expect=1).stdout
