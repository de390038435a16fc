"""What publishing costs, and how soon a camera's hint becomes a result."""

import queue
import statistics
import time

from clearline.bus.formats import Message
from tests.benchmarks.harness import Figure, bench
from tests.benchmarks.throughput import measure_clearline
from tests.support.broker import DEVICE, OWN, Broker, Peer
from tests.support.camera import SimulatedCamera
from tests.support.sites import spool_route


class Listener(Peer):
    def __init__(self, broker):
        self.arrivals = queue.SimpleQueue()
        super().__init__(broker, filters=[f"{OWN}/+/app/inference/result"])

    def receive(self, topic, payload):
        self.arrivals.put(time.perf_counter())


def bus_rate(workloads):
    small = workloads["small"]
    with Broker(small.folder) as broker:
        bus = {"url": broker.url, "device": DEVICE}
        without = measure_clearline(small, 7)["rate"]
        rate = measure_clearline(small, 7, bus=bus)["rate"]
    value = f"{rate:.0f} a second against {without:.0f}: {rate / without:.0%}"
    yield Figure("The small workload with the bus on", value, "80%", rate >= 0.8 * without)


def hint_and_trigger(workloads):
    small = workloads["small"]
    camera_route = spool_route(
        "r0", "m0", "cameraStatus", source={"camera": {"instance": "cam-01"}}
    )
    trigger_route = {
        "id": "adhoc",
        "model": "m0",
        "source": {"kind": "trigger", "subscribe": ["ask"]},
    }
    with Broker(small.folder, "set_tcp_nodelay true") as broker, bench(small) as site:
        site.serve(small, [camera_route, trigger_route], bus={"url": broker.url, "device": DEVICE})
        with Listener(broker) as listener, SimulatedCamera(broker, site.spool("r0")) as camera:

            def until_published(send):
                time.sleep(0.02)
                started = time.perf_counter()
                send()
                return (listener.arrivals.get(timeout=30) - started) * 1000

            hints, triggers = [], []
            for image in small.images[:100]:
                record = camera.capture(image.read_bytes())
                hints.append(until_published(lambda record=record: camera.announce(record)))
                request = Message("InspectRequest", image.read_bytes(), "opaque")
                triggers.append(
                    until_published(lambda request=request: camera.send("ask", request))
                )
    hint, trigger = statistics.median(hints), statistics.median(triggers)
    yield Figure("Hint to published result", f"median {hint:.1f} ms", "30 ms", hint < 30)
    yield Figure("Inline trigger to published result", f"median {trigger:.1f} ms")
