"""The connection against a real Mosquitto, with no site behind it."""

import asyncio
import datetime
import ipaddress
import signal
import subprocess
from contextlib import asynccontextmanager

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec.structs import replace

from clearline.bus.connection import Connection, probe
from clearline.bus.formats import Message
from clearline.bus.link import Packet
from clearline.site.config import Bus, Secret
from tests.support.broker import DEVICE, OWN, Broker, Peer
from tests.support.programs import program
from tests.support.waiting import eventually


@pytest.fixture
def broker(tmp_path):
    with Broker(tmp_path) as running:
        yield running


@asynccontextmanager
async def connected(settings, filters=()):
    inbox = asyncio.Queue()
    connection = Connection(settings, DEVICE, inbox.put_nowait)
    connection.listen(dict.fromkeys(filters, 1))
    running = asyncio.create_task(connection.run(lambda: None))
    async with asyncio.timeout(60):
        await connection.established()
        yield connection, inbox
    running.cancel()
    await connection.leave()


def self_signed(directory, name):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(loopback, False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    files = directory / f"{name}.crt", directory / f"{name}.key"
    files[0].write_bytes(certificate.public_bytes(pem))
    files[1].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    return files


def test_tls_checks_both_sides_and_carries_a_burst(tmp_path):
    server, server_key = self_signed(tmp_path, "server")
    client, client_key = self_signed(tmp_path, "client")
    tls = f"certfile {server}", f"keyfile {server_key}", f"cafile {client}"

    async def echo(settings):
        packets = [Packet("echo", bytes([n]) * 20_000 * (n % 3 + 1)) for n in range(100)]
        async with connected(settings, ["echo"]) as (connection, inbox):
            assert all(await connection.link.deliver(packets, 30))
            for packet in packets:
                received = await inbox.get()
                received.acknowledge()
                assert received.payload == packet.payload

    with Broker(tmp_path, *tls, "require_certificate true") as broker:
        url = broker.url.replace("mqtt", "mqtts")
        settings = Bus(url, ca_file=server, cert_file=client, key_file=client_key)
        asyncio.run(echo(settings))
        assert "certificate verify failed" in asyncio.run(probe(replace(settings, ca_file=client)))
        assert asyncio.run(probe(Bus(url, ca_file=server)))
        for mistake, words in [
            ({"ca_file": tmp_path / "absent.crt"}, "absent.crt: No such file"),
            ({"key_file": server_key}, "client.crt, with its unencrypted key"),
        ]:
            assert words in asyncio.run(probe(replace(settings, **mistake)))


def test_a_password_is_read_from_its_file_and_never_shown(tmp_path, monkeypatch):
    users, secret = tmp_path / "users", tmp_path / "secret"
    passwd = program("mosquitto_passwd", required=True)
    subprocess.run([passwd, "-c", "-b", users, "line", "pässword"], check=True)
    with Broker(tmp_path, f"password_file {users}") as broker:
        settings = Bus(broker.url, username=Secret(env="LINE_USER"), password=Secret(file=secret))
        monkeypatch.setenv("LINE_USER", "line")
        assert "SECRET_UNAVAILABLE" in asyncio.run(probe(settings))
        secret.write_text("\ufeffpässword\r\n", "utf-8")
        assert asyncio.run(probe(settings)) is None
        secret.write_text("hunter2")
        problem = asyncio.run(probe(settings))
        assert "refused the connection" in problem
        assert "hunter2" not in problem
        secret.write_text("pässword", "utf-16")
        assert "as UTF-8" in asyncio.run(probe(settings))
        secret.write_bytes(bytes(2**20))
        assert "over 65,535 bytes" in asyncio.run(probe(settings))


def test_only_a_lost_link_leaves_the_last_will(broker):
    async def lose_then_leave():
        async with connected(Bus(broker.url)) as (connection, _):
            connection.link.close("cut")
            await connection.established()

    with Peer(broker) as peer:
        asyncio.run(lose_then_leave())
        peer.send("end", b"x")
        eventually(lambda: peer.payloads("end"))
        states = peer.bodies(f"{OWN}/state")
    assert states == [{"status": "STOPPED", "reason": "CONNECTION_LOST"}, {"status": "STOPPED"}]


def test_the_broker_keeps_what_the_site_has_not_acknowledged(broker):
    async def visit_twice(peer):
        async with connected(Bus(broker.url), ["in"]) as (_, inbox):
            peer.send("in", b"acknowledged")
            peer.send("in", b"only received")
            (await inbox.get()).acknowledge()
            await inbox.get()
        peer.send("in", b"sent meanwhile").wait_for_publish()
        async with connected(Bus(broker.url), ["in"]) as (_, inbox):
            return [(await inbox.get()).payload for _ in range(2)]

    with Peer(broker) as peer:
        assert asyncio.run(visit_twice(peer)) == [b"only received", b"sent meanwhile"]


def test_a_client_id_names_the_session(broker):
    async def visit(peer):
        async with connected(Bus(broker.url, device="old", client_id="mine"), ["in"]):
            pass
        peer.send("in", b"sent meanwhile").wait_for_publish()
        async with connected(Bus(broker.url, device="new", client_id="mine")) as (_, inbox):
            return (await inbox.get()).payload

    with Peer(broker) as peer:
        assert asyncio.run(visit(peer)) == b"sent meanwhile"


def test_a_broker_that_comes_back_empty_is_subscribed_to_again(broker):
    async def outage():
        async with connected(Bus(broker.url, format="json"), ["old"]) as (connection, inbox):
            connection.listen({"new": 1})
            broker.kill()
            await connection.link.keep_alive()
            assert "not connected" in connection.problem()
            connection.send("new", Message(None, "stale"))
            broker.start()
            await connection.deliver("old", Message(None, "unheard"))
            await connection.deliver("new", Message(None, "fresh"))
            return (await inbox.get()).payload

    assert asyncio.run(outage()) == b'"fresh"'


def test_nothing_counts_as_delivered_to_a_frozen_broker(broker):
    async def freeze():
        async with connected(Bus(broker.url)) as (connection, _):
            broker.process.send_signal(signal.SIGSTOP)
            answers = await connection.link.deliver([Packet("a", b"1"), Packet("a", b"2")], 0.1)
            broker.process.send_signal(signal.SIGCONT)
            return answers

    assert asyncio.run(freeze()) == [False, False]
