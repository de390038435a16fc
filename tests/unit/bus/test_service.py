"""The bus at its limits, on a real Mosquitto, before a site that answers when a test lets it."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from clearline.bus import cameras, commands, link, mirror, outbox, reports, triggers
from clearline.bus.formats import Message, now_ms
from clearline.bus.service import BusService
from clearline.errors import ClearlineError
from clearline.ledger.outbox import Outgoing
from clearline.site.config import (
    Bus,
    Camera,
    DecisionSignal,
    Readiness,
    Route,
    RouteOutputs,
    SiteConfig,
    SpoolSource,
    TriggerSource,
)
from clearline.views import Event, Status
from tests.support.broker import DEVICE, OWN, Broker, Peer
from tests.support.still_site import in_a_loop
from tests.support.waiting import eventually

ADHOC = Route("adhoc", "m", TriggerSource(subscribe=("inspect",), max_inline_bytes=10))
NOW = 2 * 10**12


def outgoing(job, payload, committed_ms, outcome="HOLD", arrived_ms=0):
    return Outgoing(job, "id", "adhoc", committed_ms, "out", payload, outcome, arrived_ms)


class HeldSite:
    def __init__(self, broker, routes, notes):
        self.config = SiteConfig(bus=Bus(broker.url, DEVICE, state_every_secs=1e6), routes=routes)
        self.released = asyncio.Event()
        self.offered, self.refusals, self.rows, self.batches = [], [], [], []
        self.notes = dict(notes)

    def status(self):
        return Status("plant", "RUNNING", True, [], 0, [], [])

    def recall(self, prefix):
        return {key: value for key, value in self.notes.items() if key.startswith(prefix)}

    async def remember(self, key, value):
        self.notes[key] = value

    def count(self, measure, amount=1):
        pass

    def refuse_trigger(self, route, refusal):
        self.refusals.append((refusal.relative_path, refusal.reason))

    async def admit_trigger(self, route, trigger):
        self.offered.append(trigger.image)
        await self.released.wait()
        if not self.config.routes:
            raise ClearlineError("NOT_FOUND", f"no route {route}")
        return "id"

    async def admit_claims(self, route, claims):
        self.offered += [claim.bytes for claim in claims]
        await self.released.wait()
        return []

    async def pause(self, route):
        await self.released.wait()

    async def resume(self, route):
        raise KeyError("a fault in the site")

    def outbox(self, most):
        return self.rows[:most]

    async def confirm(self, jobs):
        self.batches.append(len(jobs))
        del self.rows[: len(jobs)]


@pytest.fixture
def broker(tmp_path):
    with Broker(tmp_path, "set_tcp_nodelay true") as running:
        yield running


@pytest.fixture
def peer(broker):
    with Peer(broker) as listening:
        yield listening


@asynccontextmanager
async def serving(broker, *routes, before=lambda bus, site: None, notes=()):
    site = HeldSite(broker, routes, notes)
    site.bus = bus = BusService(site.config.bus, site)
    before(bus, site)
    bus.start()
    try:
        await until(lambda: not bus.problem())
        yield site
    finally:
        await bus.stop()


def until(condition):
    return asyncio.to_thread(eventually, condition)


async def catch_up(peer):
    """Once it is answered, the site has heard all that was sent before."""
    await asyncio.to_thread(peer.command, "ping")


def image(number):
    return Message("x", b"%d" % number, "opaque")


def test_only_triggers_that_the_broker_cannot_hold_back_are_refused_for_room(
    broker, peer, monkeypatch
):
    monkeypatch.setattr(triggers, "MAX_WAITING_BYTES", 10_000)  # room for two

    async def crowd():
        async with serving(broker, ADHOC) as site:
            for number, qos in enumerate([0, 0, 0, 1, 1, 1]):
                peer.send("inspect", image(number), qos=qos)
            await until(lambda: len(site.offered) + len(site.refusals) == 6)
            assert site.offered == [b"0", b"1", b"3", b"4", b"5"]
            site.released.set()
            await catch_up(peer)
            peer.send("inspect", image(6), qos=0)
            await until(lambda: b"6" in site.offered)
            assert site.refusals == [("", "RESOURCE_LIMIT")]

    asyncio.run(crowd())


def test_a_backlog_of_triggers_is_put_to_the_site_a_few_at_a_time_and_in_order(broker, peer):
    async def flood():
        async with serving(broker, ADHOC) as site:
            for number in range(500):
                peer.send("inspect", image(number), qos=0)
            await catch_up(peer)
            assert len(site.offered) == 64
            site.released.set()
            await until(lambda: len(site.offered) == 500)
            assert list(map(int, site.offered)) == list(range(500))

    asyncio.run(flood())


def test_a_trigger_whose_route_is_removed_while_it_waits_leaves_a_trace(broker, peer, caplog):
    async def reload():
        async with serving(broker, ADHOC) as site:
            reply = peer.request("inspect", image(1))
            await until(lambda: site.offered)
            site.config = SiteConfig()
            site.released.set()
            return await asyncio.to_thread(reply)

    assert asyncio.run(reload())["error"]["code"] == "NOT_FOUND"
    assert "a waiting trigger is dropped" in caplog.text


def test_a_trigger_past_a_limit_is_refused_in_few_words(broker, peer):
    far = {"relativePath": "a" * 500_000, "sha256": "0" * 64, "bytes": 1}

    async def overstep():
        async with serving(broker, ADHOC) as site:
            peer.send("inspect", Message("x", bytes(11), "opaque"))
            peer.send("inspect", Message("x", far))
            peer.send("inspect", image(1)._replace(correlation_id="c" * 129))
            await until(lambda: len(site.refusals) == 3)
            return site.refusals

    assert asyncio.run(overstep()) == [
        ("", "INLINE_TOO_LARGE"),
        ("a" * 1024, "MALFORMED_BODY"),
        ("", "MALFORMED_BODY"),
    ]


def test_every_command_is_answered_through_a_fault_a_flood_and_a_stop(broker, peer, monkeypatch):
    monkeypatch.setattr(commands, "MAX_OPEN", 10)

    def codes():
        return Counter(body["error"]["code"] for body in peer.bodies("answers"))

    async def flood():
        async with serving(broker):
            peer.send(f"{OWN}/cmd/resume", Message("resume", {}, reply_to="answers"))
            await until(codes)
            for _ in range(commands.MAX_OPEN + 5):
                peer.send(f"{OWN}/cmd/pause", Message("pause", {}, reply_to="answers"), qos=0)
            await until(lambda: codes()["RESOURCE_LIMIT"] == 5)

    asyncio.run(flood())
    eventually(lambda: codes()["COMPONENT_STOPPING"] == commands.MAX_OPEN)
    assert codes()["HANDLER_ERROR"] == 1


def test_a_command_that_cannot_be_run_or_answered_is_logged(broker, peer, caplog):
    async def mumble():
        async with serving(broker):
            peer.send(f"{OWN}/cmd/reconcile", Message("reconcile", {}))
            peer.send(f"{OWN}/cmd/pause", Message("pause", [1]))
            peer.send(f"{OWN}/cmd/pause", Message("pause", {"route": 7}))
            peer.send(f"{OWN}/cmd/pause", b"now")
            await catch_up(peer)

    asyncio.run(mumble())
    for words in "no topic for its reply", "must be a map", "by its id", "not a valid envelope":
        assert words in caplog.text


def test_only_the_newest_hints_wait_and_only_of_cameras_that_are_listened_to(broker, peer):
    def route(name, listens):
        camera = Camera(name, subscribe_announcements=listens, reconcile_capture_status_secs=0)
        return Route(name, "m", SpoolSource(Path(name), Readiness("cameraSidecar"), camera=camera))

    def hint(camera, size):
        record = {"image": {"relativePath": "a", "bytes": size, "sha256": "0" * 64}}
        topic = f"ecv1/{DEVICE}/camera-adapter/{camera}/app/image/captured"
        peer.send(topic, Message("ImageCaptured", record), qos=0)

    async def flood():
        async with serving(broker, route("heard", True), route("unheard", False)) as site:
            hint("unheard", 9999)
            hint("heard", 0)
            await until(lambda: site.offered)
            for size in range(1, 1100):
                hint("heard", size)
            await catch_up(peer)
            site.released.set()
            await until(lambda: len(site.offered) > 1)
            return site.offered

    assert asyncio.run(flood()) == [0, *range(1100 - cameras.MAX_WAITING_HINTS, 1100)]


def test_an_outage_holds_the_newest_events_every_alarm_and_the_whole_outbox(broker, peer):
    def during_the_outage(bus, site):
        for active in True, False:
            bus.notify(Event("disk-pressure", "warning", None, "low", {}, active))
        for number in range(1000):
            bus.notify(Event("input-rejected", "warning", None, "é" * 600, {"number": number}))
        site.rows = [outgoing(job, b"x", now_ms()) for job in range(600)]

    async def reconnect():
        async with serving(broker, before=during_the_outage) as site:
            await until(lambda: not site.rows)
            return site.batches

    assert asyncio.run(reconnect()) == [outbox.MAX_IN_FLIGHT, 600 - outbox.MAX_IN_FLIGHT]
    (alarm,) = eventually(lambda: peer.bodies(f"{OWN}/evt/warning/disk-pressure"))
    assert (alarm["active"], "message" in alarm) == (False, False)
    events = peer.bodies(f"{OWN}/evt/warning/input-rejected")
    assert [event["context"]["number"] for event in events] == list(range(744, 1000))
    assert events[0]["message"] == "é" * 512


def test_a_result_is_sent_again_if_its_confirmation_cannot_be_committed(broker, peer):
    def fill_the_disk(bus, site):
        async def fail_once(jobs):
            del site.confirm
            raise OSError("the disk is full")

        site.confirm = fail_once
        site.rows = [outgoing(1, b"result", 0)]

    async def recover():
        async with serving(broker, before=fill_the_disk) as site:
            await until(lambda: not site.rows)

    asyncio.run(recover())
    eventually(lambda: peer.payloads("out") == [b"result"] * 2)


@pytest.fixture
def clock(monkeypatch):
    """The bus's, which stands still unless the test moves it."""
    clock = SimpleNamespace(ms=NOW)
    for module in link, mirror:
        monkeypatch.setattr(module, "now_ms", lambda: clock.ms)
    return clock


def mirroring(**paths):
    signals = tuple(DecisionSignal(name, path) for name, path in paths.items())
    return Route("adhoc", "m", TriggerSource(), outputs=RouteOutputs(decision_signals=signals))


def decided(peer, outcome, arrived_ms, committed_ms=NOW):
    payload = peer.format.encode(Message("x", {"status": "SUCCEEDED", "arrived": arrived_ms}))
    return outgoing(1, payload, committed_ms, outcome, arrived_ms)


async def publish(site, peer, *rows):
    site.rows += rows
    site.bus.wake()
    await until(lambda: not site.rows)
    await catch_up(peer)


def mirrored(peer):
    return [signal["samples"][0]["value"] for signal in peer.bodies(f"{OWN}/adhoc/data/#")]


@in_a_loop
async def test_a_failed_result_mirrors_its_single_values_as_bad(broker, peer, clock):
    route = mirroring(ok="$.pass", table="$", absent="$.score", void="$.`parent`.`parent`")
    payload = peer.format.encode(Message("x", {"status": "FAILED", "pass": False}))
    async with serving(broker, route) as site:
        await publish(site, peer, outgoing(1, payload, NOW))

    (signal,) = peer.bodies(f"{OWN}/adhoc/data/#")
    (sample,) = signal["samples"]
    assert (signal["signal"]["id"], sample["value"], sample["quality"]) == ("ok", False, "BAD")


@in_a_loop
async def test_an_older_images_clear_never_follows_a_newer_ones_fail(broker, peer, clock):
    soon = NOW + 600_000  # from before the clock was set back, or by a file server's clock
    images = [("FAIL", 30), ("HOLD", 10), ("CLEAR", 20), ("CLEAR", 50), ("CLEAR", 40)]
    images += [("FAIL", soon), ("CLEAR", soon - 1), ("CLEAR", 60), ("FAIL", 80), ("CLEAR", 70)]
    async with serving(broker, mirroring(arrived="$.arrived")) as site:
        await publish(site, peer, *(decided(peer, *image) for image in images))
    assert mirrored(peer) == [30, 10, 50, 40, soon, 60, 80]


@in_a_loop
async def test_a_fail_from_before_a_restart_still_silences_an_older_clear(broker, peer, clock):
    route = mirroring(arrived="$.arrived")
    async with serving(broker, route) as first:
        await publish(first, peer, decided(peer, "FAIL", 30))
    async with serving(broker, route, notes=first.notes) as second:
        await publish(second, peer, decided(peer, "CLEAR", 20), decided(peer, "CLEAR", 40))
    assert mirrored(peer) == [30, 40]


@in_a_loop
async def test_a_fail_that_is_too_old_to_mirror_still_silences_an_older_clear(broker, peer, clock):
    async with serving(broker, mirroring(arrived="$.arrived")) as site:
        await publish(site, peer, decided(peer, "CLEAR", 20), decided(peer, "FAIL", 30, NOW - 1))
    assert mirrored(peer) == []


@in_a_loop
async def test_after_the_clock_is_set_back_only_fresh_results_are_mirrored(broker, peer, clock):
    async with serving(broker, mirroring(arrived="$.arrived")) as site:
        clock.ms -= 3_600_000
        backlog, fresh = decided(peer, "CLEAR", 20, NOW), decided(peer, "FAIL", 30, clock.ms)
        await publish(site, peer, backlog, fresh)
    assert mirrored(peer) == [30]


def test_a_flood_of_broadcasts_is_answered_once(broker, peer, monkeypatch):
    monkeypatch.setattr(reports, "REPUBLISH_SPREAD_SECS", 0)
    monkeypatch.setattr(reports, "REPUBLISH_EVERY_SECS", 1e6)

    async def flood():
        async with serving(broker):
            for _ in range(50):
                peer.send(f"ecv1/{DEVICE}/_bcast/cmd/republish-state", Message("x", {}))
            await catch_up(peer)

    asyncio.run(flood())
    eventually(lambda: {"status": "STOPPED"} in peer.bodies(f"{OWN}/state"))
    states = [state["status"] for state in peer.bodies(f"{OWN}/state")]
    assert states == ["RUNNING", "RUNNING", "STOPPED"]
