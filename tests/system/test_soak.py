"""Every kind of work at once, with models changing and processes killed. `make soak` runs it.

The kills stop part of the way through, so that a leak has the time to show.
"""

import hashlib
import itertools
import json
import os
import random
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import ip_address

import psutil
import pytest

from clearline.bundles.pack import pack
from clearline.errors import ClearlineError
from tests.support import rtsp
from tests.support.broker import DEVICE, OWN, Broker, Peer
from tests.support.clips import colour_picture, write_clip
from tests.support.graphs import colour_bundle, detection_bundle
from tests.support.pictures import picture
from tests.support.sites import evidence_of, files_in, spool_route, trigger_route
from tests.support.waiting import eventually

SECONDS = 60 * float(os.environ.get("CLEARLINE_SOAK_MINUTES", 30))
KILLS_UNTIL = 0.4
KEPT_DAYS = SECONDS / 15 / 86400
OUTCOMES = {"CLEAR": (0, 255, 0), "FAIL": (255, 0, 0), "HOLD": None}


class Soak:
    def __init__(self, site, broker):
        self.site, self.broker, self.began = site, broker, time.monotonic()
        self.chance = random.Random(1)
        self.spooled, self.triggered, self.samples, self.videos = {}, set(), [], []
        for version in "12":
            bundle = colour_bundle(site.directory / version, version=version)
            pack(bundle, site.directory / f"{version}.tar")
        (site.directory / "broken.tar").write_bytes(b"no archive")
        self.configure("1.tar")

    def configure(self, uri):
        adhoc = trigger_route(source={"subscribe": ["inspect"]}, completion={"onSuccess": "delete"})
        self.site.configure(
            [spool_route(), adhoc],
            [{"id": "colour", "uri": uri}],
            bus={"url": self.broker.url, "device": DEVICE, "format": "json"},
            scheduler={"maxRestarts": 1000},
            retention={"ledgerDays": KEPT_DAYS, "stagingDays": KEPT_DAYS},
        )

    def turns(self, interval, until=1.0):
        for turn in itertools.count():
            if time.monotonic() - self.began > SECONDS * until:
                return
            yield turn
            time.sleep(interval)

    def spool(self):
        for turn in self.turns(0.04):
            (outcome,) = self.chance.choices(list(OUTCOMES), (80, 19, 1))
            data = picture(OUTCOMES[outcome], seed=turn) if OUTCOMES[outcome] else b"cut %d" % turn
            self.spooled[self.site.drop(f"{turn // 500}/{turn}.png", data).name] = outcome

    def trigger(self, peer):
        for turn in self.turns(0.25):
            peer.send("inspect", data := picture(seed=turn)).wait_for_publish(30)
            self.triggered.add(hashlib.sha256(data).hexdigest())

    def video(self):
        clip = write_clip(self.site.directory / "clip.mp4", picture=colour_picture)
        bundle = detection_bundle(self.site.directory / "boxes")
        for turn in self.turns(10):
            with suppress(ClearlineError):  # it may lose more cells than it will wait out
                result = self.site.client.run_video(clip, bundle, self.site.directory / f"v{turn}")
                self.videos.append((result / "detections.jsonl").read_bytes())

    def change_models(self):
        for _, uri in zip(self.turns(20), itertools.cycle(["2.tar", "broken.tar", "1.tar"])):
            self.configure(uri)
            self.site.client.reload()

    def kill(self):
        for _ in self.turns(SECONDS / 120, KILLS_UNTIL):
            kind = self.chance.choice(["Executor", "Source", "SchedulerActor", "Streams"])
            with suppress(psutil.NoSuchProcess):
                self.chance.choice(eventually(lambda kind=kind: self.site.actors(kind))).kill()

    def watch(self):
        for _ in self.turns(SECONDS / 120):
            with suppress(psutil.NoSuchProcess):
                self.samples.append(self.sample())

    def sample(self):
        family = [psutil.Process(self.site.process.pid), *self.site.processes()]
        for connection in (each for process in family for each in process.net_connections()):
            if connection.raddr:
                assert ip_address(connection.raddr.ip.removeprefix("::ffff:")).is_loopback
        state = self.site.directory / "state"
        return {
            "memory MiB": sum(process.memory_full_info().pss for process in family) >> 20,
            "descriptors": sum(process.num_fds() for process in family),
            "threads": sum(process.num_threads() for process in family),
            "ledger KiB": (state / "ledger.db").stat().st_size >> 10,
            "Ray's logs KiB": sum(log.stat().st_size for log in (state / "ray/logs").glob("*"))
            >> 10,
        }


def digests(results):
    return {result["source"]["sha256"] for result in results}


def published(peer, route):
    payloads = defaultdict(set)
    for payload in peer.payloads(f"{OWN}/{route}/app/inference/result"):
        payloads[json.loads(payload)["inferenceId"]].add(payload)
    assert all(len(versions) == 1 for versions in payloads.values())
    return [json.loads(versions.pop()) for versions in payloads.values()]


@pytest.mark.long
@pytest.mark.timeout(SECONDS + 600)
def test_the_promises_hold_and_nothing_keeps_growing(site):
    with (
        Broker(site.directory) as broker,
        Peer(broker, "json", [f"{OWN}/+/app/inference/result"]) as peer,
        rtsp.RtspServer(site.directory) as server,
        rtsp.camera(server.url(), rate=10),
        ThreadPoolExecutor(6) as threads,
    ):
        soak = Soak(site, broker)
        pipeline = site.start().client.pipelines.start(site.directory / "1.tar", server.url())
        work = [soak.spool, soak.video, soak.change_models, soak.kill, soak.watch]
        for each in [threads.submit(soak.trigger, peer), *map(threads.submit, work)]:
            each.result()
        eventually(lambda: len(published(peer, "line")) >= len(soak.spooled))
        eventually(lambda: digests(published(peer, "adhoc")) == soak.triggered)
        latest = site.client.pipelines.result(pipeline).sequence
        eventually(lambda: site.client.pipelines.result(pipeline, after=latest))
        spooled, triggered = published(peer, "line"), published(peer, "adhoc")

    outcomes = [
        (os.path.basename(r["source"]["relativePath"]), r["decision"]["outcome"]) for r in spooled
    ]
    assert sorted(outcomes) == sorted(soak.spooled.items())
    assert {result["decision"]["outcome"] for result in triggered} == {"CLEAR"}
    # The broker sends a trigger again if a kill cut off its acknowledgement, and by then the
    # route may have its other model.
    judged = {(result["source"]["sha256"], result["model"]["digest"]) for result in triggered}
    assert len(judged) == len(triggered)
    eventually(lambda: not files_in(site.spool()))
    images = [*site.done().rglob("*.png"), *site.failed().rglob("*.png")]
    assert {i.name: evidence_of(i)["result"]["decision"]["outcome"] for i in images} == soak.spooled
    assert len(set(soak.videos)) == 1
    assert "Traceback" not in site.log.read_text()

    print(f"{len(images)} images, {len(soak.videos)} videos")
    print(f"{len(soak.triggered)} triggers, with {len(triggered)} results")
    sixth = len(soak.samples) // 6
    growth = {
        name: [
            statistics.median(s[name] for s in part)
            for part in (soak.samples[3 * sixth : 4 * sixth], soak.samples[-sixth:])
        ]
        for name in soak.samples[0]
    }
    print(growth)
    for name, (midway, at_the_end) in growth.items():
        assert at_the_end <= 1.1 * midway + (1024 if "KiB" in name else 0), name
