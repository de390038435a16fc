"""The page in Chromium, on what would take a real site too long to become."""

from contextlib import closing

import pytest

from clearline.ledger import search as searching
from clearline.ledger.database import read_ledger
from clearline.ledger.search import PAGE, search
from clearline.scheduler.events import alarm
from clearline.scheduler.monitoring.console_views import (
    DeviceView,
    Overview,
    Resident,
    RouteActivity,
)
from clearline.views import RouteStatus, Status
from tests.support.browser import chromium, visiting
from tests.support.pasts import Past, write_past

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def route(name, state="ONLINE", detail=None, paused=False):
    return RouteStatus(name, state, not detail, detail, True, True, 0, 0, paused, None, None)


def overview(routes, alarms=(), problems=(), devices=()):
    status = Status("plant", "RUNNING", not problems, list(problems), 5, routes, list(alarms))
    activity = {each.id: RouteActivity("model", None) for each in routes}
    return Overview(0, status, 0, activity, list(devices))


def test_among_300_routes_the_trouble_comes_first(browser, line, console):
    lost = [f"cam-{n}" for n in range(200, 240)]
    routes = {f"cam-{n}": route(f"cam-{n}") for n in range(300)}
    routes |= {name: route(name, "DEGRADED", "<i>nas</i> is gone") for name in lost}
    routes["cam-90"] = route("cam-90", "DEGRADED", "it is paused", paused=True)
    routes["cam-0"] = route("cam-0", "DISABLED", "it is disabled")
    alarms = [alarm("input-silent", "cam-150", "no image has arrived for 90 s")]
    alarms += [alarm("route-degraded", name, routes[name].detail) for name in lost]
    devices = [
        DeviceView("a/gpu-0", "L4", None, 20480, 3, [Resident("caps", 2048, False)]),
        DeviceView("b/gpu-0", "GPU", "keeps dying", 0, 0, []),
    ]
    problems = ["the broker is not connected"]
    line.verbs["overview"] = lambda: overview(list(routes.values()), alarms, problems, devices)

    with visiting(browser, console.url) as page:
        expect(page.locator("#headline")).to_have_text("42 of 299 routes need attention")
        kinds = page.locator("#problems .badge").all_inner_texts()
        assert kinds == ["not ready", "route-degraded", "input-silent", "paused"]
        assert "and 34 more · cam-200: <i>nas</i> is gone" in page.inner_text("#problems")
        order = page.locator(".route strong").all_inner_texts()
        assert order[:44] == [*lost, "cam-90", "cam-150", "cam-1", "cam-2"]
        assert "1 model, 2 GiB of 20 GiB" in page.inner_text("#devices")
        assert "keeps dying" in page.inner_text("#devices")

        page.get_by_label("Find a route").fill("CAM-29")
        expect(page.locator(".route")).to_have_count(11)


def test_results_are_followed_paged_and_searched_far_back(
    browser, line, console, db, tmp_path, monkeypatch
):
    def look(asked):
        with closing(read_ledger(tmp_path / "ledger.db")) as reader:
            return search(reader, asked)

    def newest(last, count):
        return [f"{n}.jpg" for n in range(last, last - count, -1)]

    monkeypatch.setattr(searching, "STRETCH", 50)
    write_past(db, [Past("rare\u202egpj.exe"), *(Past(f"{n}.jpg") for n in range(200))])
    line.verbs = {"overview": lambda: overview([route("line")]), "search": look}

    with visiting(browser, console.url) as page:
        names = page.locator(".card strong")
        expect(names).to_have_text(newest(199, PAGE))
        write_past(db, [Past("200.jpg"), Past("201.jpg")])
        expect(names).to_have_text(newest(201, PAGE))
        write_past(db, [Past(f"{n}.jpg") for n in range(202, 300)])
        expect(names).to_have_text(newest(299, PAGE))
        page.get_by_text("Show older").click()
        expect(names).to_have_text(newest(299, 2 * PAGE))

        page.locator("[name=text]").fill("rare")
        expect(names).to_have_text(["rare\\u202egpj.exe"])
        page.locator("[name=text]").fill("absent")
        expect(page.locator("#note")).to_have_text("No result matches.")
