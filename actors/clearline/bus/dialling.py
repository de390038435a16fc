"""Reaching the broker: its address, the site's credentials and TLS."""

import ssl
from urllib.parse import urlsplit

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from clearline.bus.link import Packet
from clearline.errors import UsageError
from clearline.site.config import Bus, Secret
from clearline.site.secrets import reveal

KEEPALIVE_SECS = 60


def address(settings: Bus) -> tuple[str, int]:
    url = urlsplit(settings.url)
    return url.hostname or "", url.port or (8883 if url.scheme == "mqtts" else 1883)


def dial(settings: Bus, session: str | None = None, will: Packet | None = None) -> Client:
    """Blocks to reach the broker and ask for a connection. A named session is persistent."""
    client = Client(
        CallbackAPIVersion.VERSION2,
        session or "",
        clean_session=not session,
        reconnect_on_failure=False,
        manual_ack=True,
    )
    client.max_inflight_messages = 0
    if settings.username:
        password = _line(settings.password) if settings.password else None
        client.username_pw_set(_line(settings.username), password)
    if urlsplit(settings.url).scheme == "mqtts":
        client.tls_set_context(_tls_context(settings))
    if will:
        client.will_set(*will, qos=1)
    client.connect(*address(settings), KEEPALIVE_SECS)
    if client.socket() is None:
        raise ConnectionError("the broker hung up")
    return client


def _line(secret: str | Secret) -> str:
    try:
        return reveal(secret).decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise UsageError("SECRET_UNAVAILABLE", "save the username and password as UTF-8") from None


def _tls_context(settings: Bus) -> ssl.SSLContext:
    """OpenSSL's own errors name no file."""
    in_use = f"`bus.caFile`, {settings.ca_file}"
    try:
        context = ssl.create_default_context(cafile=settings.ca_file)
        if settings.cert_file:
            in_use = f"`bus.certFile`, {settings.cert_file}, with its unencrypted key"
            context.load_cert_chain(settings.cert_file, settings.key_file, password="")
    except OSError as error:
        raise ConnectionError(f"cannot use {in_use}: {error.strerror}") from None
    return context
