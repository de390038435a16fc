"""The watermark, against a simulated camera and a site that only records what it is asked."""

import asyncio
import time

import pytest

from clearline.bus import sweeps
from clearline.bus.connection import Connection
from clearline.bus.sweeps import Sweeper
from clearline.site.config import Bus, Camera
from tests.support.broker import DEVICE, Broker
from tests.support.camera import SimulatedCamera

HOUR_AGO_MS = time.time_ns() // 10**6 - 3_600_000


class RecordingSite:
    def __init__(self):
        self.notes, self.claimed, self.missing = {}, [], set()
        self.on_claims = lambda: None

    async def admit_claims(self, route, claims):
        ids = [claim.capture.capture_id for claim in claims]
        self.claimed += ids
        self.on_claims()
        return ["MISSING" if each in self.missing else None for each in ids]

    def count(self, measure, amount=1):
        pass

    def recall(self, prefix):
        return self.notes

    async def remember(self, key, value):
        self.notes[key] = value

    def watermark(self):
        return max(map(int, self.notes.values()), default=None)


@pytest.fixture(params=["edgecommons", "json"])
def line(request, tmp_path):
    """A camera, a site, and a function that starts a new bus for one sweep."""
    site = RecordingSite()
    binding = Camera("cam-01", reconcile_capture_status_secs=0.001)

    async def sweep():
        def receive(packet):
            sweeper.receive(connection.format.decode(packet.payload))

        connection = Connection(Bus(broker.url, format=request.param), DEVICE, receive)
        sweeper = Sweeper(connection, site, "line", binding)
        site.claimed = []
        connection.listen({connection.topics.inbox("line"): 0})
        running = asyncio.create_task(connection.run(lambda: None))
        await asyncio.wait_for(sweeper.sweep_and_rest(), 60)
        running.cancel()
        await connection.leave()
        return set(site.claimed)

    with (
        Broker(tmp_path, "set_tcp_nodelay true") as broker,
        SimulatedCamera(broker, tmp_path, format=request.param, page=2) as camera,
    ):
        yield camera, site, lambda: asyncio.run(sweep())


def capture_at(camera, *times_ms):
    return [camera.capture(b"image", at_ms=at_ms)["captureId"] for at_ms in times_ms]


def test_a_sweep_follows_every_cursor_and_a_restart_skips_what_it_absorbed(line):
    camera, site, sweep = line
    ids = capture_at(camera, *range(HOUR_AGO_MS, HOUR_AGO_MS + 7))
    assert sweep() == set(ids)
    assert site.watermark() == HOUR_AGO_MS + 6
    same_moment = capture_at(camera, HOUR_AGO_MS + 6)
    assert sweep() == {ids[-1], *same_moment}


def test_a_sweep_that_is_cut_short_leaves_the_watermark(line):
    camera, site, sweep = line
    ids = capture_at(camera, *range(HOUR_AGO_MS, HOUR_AGO_MS + 5))
    camera.fail_later_pages = True
    assert sweep() == set(ids[-2:])
    assert site.watermark() is None
    camera.fail_later_pages = False
    assert sweep() == set(ids)


def test_an_endless_catalog_is_given_up(line, monkeypatch, caplog):
    camera, site, sweep = line
    monkeypatch.setattr(sweeps, "MAX_PAGES", 2)
    ids = capture_at(camera, *range(HOUR_AGO_MS, HOUR_AGO_MS + 9))
    assert (sweep(), site.watermark()) == (set(ids[-4:]), None)
    assert "RESOURCE_LIMIT" in caplog.text


def test_a_camera_that_is_silent_or_talks_nonsense_is_named(line, monkeypatch, caplog):
    camera, site, sweep = line
    camera._answer = lambda _: {"ok": True, "result": {"jobs": 7}}
    sweep()
    assert "MALFORMED_BODY" in caplog.text
    camera.receive = lambda *_: None
    monkeypatch.setattr(sweeps, "PAGE_SECS", 0.01)
    sweep()
    assert "CAMERA_SILENT" in caplog.text
    assert site.watermark() is None


def test_a_slow_capture_on_a_later_page_hides_none_that_came_during_the_sweep(line):
    camera, site, sweep = line
    capture_at(camera, *range(HOUR_AGO_MS, HOUR_AGO_MS + 5))
    slow, late = camera.catalog[0], []
    slow["state"] = "ACQUIRING"

    def after_the_first_page():
        if not late:
            late.extend(capture_at(camera, HOUR_AGO_MS + 10))
            slow.update(state="SUCCEEDED", terminalAtMs=HOUR_AGO_MS + 20)

    site.on_claims = after_the_first_page
    assert sweep() | sweep() >= {slow["captureId"], *late}


def test_a_record_whose_file_shows_late_is_tried_again(line):
    camera, site, sweep = line
    recent_ms = time.time_ns() // 10**6 - 1000
    long_gone, lagging, _ = capture_at(camera, HOUR_AGO_MS, recent_ms, recent_ms + 1)
    site.missing = {long_gone, lagging}
    sweep()
    assert sweep() & site.missing == {lagging}


def test_neither_a_bad_record_nor_a_clock_that_ran_ahead_hides_a_capture(line):
    camera, _, sweep = line
    capture_at(camera, HOUR_AGO_MS, HOUR_AGO_MS + 10**9)
    camera.catalog[0]["result"] = {"image": 7}
    sweep()
    assert set(capture_at(camera, None)) <= sweep()
