"""A real Mosquitto on loopback, and a peer that talks to a site through it."""

import getpass
import socket
import subprocess
import threading
import uuid

from paho.mqtt.client import CallbackAPIVersion, Client, topic_matches_sub

from clearline.bus.formats import EnvelopeFormat, JsonFormat, Message
from clearline.bus.topics import Topics
from tests.support.programs import program
from tests.support.waiting import eventually

DEVICE = "edge-7"
OWN = f"ecv1/{DEVICE}/image-processor"


class Broker:
    """It stores nothing, so it comes back empty. `settings` are lines of mosquitto.conf."""

    def __init__(self, directory, *settings):
        # Bound but not listening, so that only Mosquitto gets the port, even after a kill.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self.process = None
        self._file = directory / f"mosquitto-{self.port}.conf"
        lines = [f"listener {self.port} 127.0.0.1", f"user {getpass.getuser()}", "log_dest none"]
        lines += ["allow_anonymous true", "max_queued_messages 100000", *settings]
        self._file.write_text("\n".join(lines) + "\n")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._reservation.close()

    def start(self):
        self.process = subprocess.Popen([program("mosquitto", required=True), "-c", self._file])
        eventually(self._is_listening)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _is_listening(self):
        assert self.process.poll() is None, "Mosquitto did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Peer:
    """Hears everything on the broker, or only `filters`."""

    def __init__(self, broker, format="edgecommons", filters=("#",)):
        self.format = JsonFormat() if format == "json" else EnvelopeFormat(Topics("peer"), {})
        self.packets = []
        subscribed = threading.Event()
        self._client = client = Client(CallbackAPIVersion.VERSION2)
        client.reconnect_delay_set(0.02, 0.02)
        client.on_connect = lambda *_: client.subscribe([(each, 1) for each in filters])
        client.on_subscribe = lambda *_: subscribed.set()
        client.on_message = lambda _c, _u, packet: self.receive(packet.topic, packet.payload)
        client.connect("127.0.0.1", broker.port)
        client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.loop_start()
        assert subscribed.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.disconnect()
        self._client.loop_stop()

    def receive(self, topic, payload):
        self.packets.append((topic, payload))

    def send(self, topic, message, retain=False, qos=1):
        payload = self.format.encode(message) if isinstance(message, Message) else message
        return self._client.publish(topic, payload, qos=qos, retain=retain)

    def payloads(self, topic_filter):
        return [data for topic, data in self.packets[:] if topic_matches_sub(topic_filter, topic)]

    def bodies(self, topic_filter):
        return [self.format.decode(payload).body for payload in self.payloads(topic_filter)]

    def request(self, topic, message):
        """Sends it, and gives a function that waits for the reply."""
        inbox = f"edgecommons/reply-{uuid.uuid4()}"
        message = message._replace(reply_to=inbox, correlation_id=str(uuid.uuid4()))
        self.send(topic, message).wait_for_publish(30)

        def reply():
            answer = self.format.decode(eventually(lambda: self.payloads(inbox))[0])
            assert answer.correlation_id == message.correlation_id
            return answer.body

        return reply

    def trigger(self, topic, body):
        field = "opaque" if isinstance(body, bytes) else "structured"
        return self.request(topic, Message("InspectRequest", body, field))()

    def command(self, verb, on=None, **arguments):
        scope = f"{OWN}/{on}" if on else OWN
        return self.request(f"{scope}/cmd/{verb}", Message(verb, arguments))()
