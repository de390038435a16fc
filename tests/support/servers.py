"""Real HTTPS and S3 servers on loopback."""

import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import trustme


class Reply(NamedTuple):
    body: bytes = b""
    status: int = 200
    headers: dict | None = None  # in place of a true Content-Length


def redirect(location):
    return Reply(status=302, headers={"Location": location})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        reply = self.server.replies.get(self.path.partition("?")[0], Reply(status=404))
        self.send_response(reply.status)
        for name, value in (reply.headers or {"Content-Length": len(reply.body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(reply.body)

    do_PUT = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@contextmanager
def web_server(authority: trustme.CA | None = None):
    """Answers from `.replies` by path at `.url`, and records `.requests`. HTTPS if given a CA."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        if authority:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.url = f"{'https' if authority else 'http'}://127.0.0.1:{server.server_port}"
        server.replies, server.requests = {}, []
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


@contextmanager
def s3_server():
    """Gives the endpoint's address."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield "http://{}:{}".format(*server.get_host_and_port())
    finally:
        server.stop()
