"""The page, and the few things that it asks for. Nothing here can change a site."""

import re
import socketserver
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from pathlib import PurePath
from typing import Annotated, Literal, NamedTuple, TypeVar
from urllib.parse import parse_qsl

import msgspec
from msgspec import Meta

from clearline.console.line import Line
from clearline.console.thumbnails import Thumbnails
from clearline.errors import ClearlineError, UsageError
from clearline.ledger.search import Search
from clearline.records import Document, to_json

T = TypeVar("T")

# Any port, so that an SSH tunnel may use another. A name that DNS could point here is refused.
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
_MEDIA = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
_STATUSES = {
    "BAD_ARGS": HTTPStatus.BAD_REQUEST,
    "WRONG_HOST": HTTPStatus.FORBIDDEN,
    "NOT_FOUND": HTTPStatus.NOT_FOUND,
    "INPUT_MISSING": HTTPStatus.GONE,
    "INPUT_CHANGED": HTTPStatus.GONE,
    "IMAGE_UNDECODABLE": HTTPStatus.UNPROCESSABLE_ENTITY,
    "IMAGE_TOO_LARGE": HTTPStatus.UNPROCESSABLE_ENTITY,
    "MULTI_FRAME_IMAGE": HTTPStatus.UNPROCESSABLE_ENTITY,
}


class _Span(Document, frozen=True):
    secs: Annotated[int, Meta(ge=60, le=31 * 86400)] = 3600


class _Job(Document, frozen=True):
    id: Annotated[str, Meta(max_length=64)]


class _Image(_Job, frozen=True):
    side: Literal[480, 1280] = 480


class Reply(NamedTuple):
    body: bytes
    media: str = "application/json"
    status: HTTPStatus = HTTPStatus.OK
    caching: str = "no-store"


class Console(socketserver.ThreadingTCPServer):
    """Not `ThreadingHTTPServer`, which asks DNS for its own name."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, line: Line, port: int) -> None:
        self._line = line
        self._thumbnails = Thumbnails(line)
        self._page = {
            f"/{file.name}": Reply(file.read_bytes(), f"{media}; charset=utf-8")
            for file in files("clearline.console").joinpath("page").iterdir()
            if (media := _MEDIA.get(PurePath(file.name).suffix))
        }
        self._page["/"] = self._page["/index.html"]
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise ClearlineError(
                "PORT_UNAVAILABLE", f"cannot listen on port {port}: {error.strerror}; try --port 0"
            ) from None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}/"

    def reply(self, host: str, target: str) -> Reply:
        path, _, query = target.partition("?")
        try:
            if not _LOOPBACK.fullmatch(host):
                raise ClearlineError("WRONG_HOST", f"open the console as {self.url}")
            return self._page.get(path) or self._answer(path, query)
        except ClearlineError as error:
            body = to_json({"code": error.code, "message": error.message})
            return Reply(body, status=_STATUSES.get(error.code, HTTPStatus.SERVICE_UNAVAILABLE))

    def _answer(self, path: str, query: str) -> Reply:
        match path:
            case "/api/overview":
                return self._ask("overview")
            case "/api/trend":
                return self._ask("trend", _parsed(query, _Span).secs)
            case "/api/search":
                return self._ask("search", _parsed(query, Search))
            case "/api/job":
                return self._ask("explain", _parsed(query, _Job).id)
            case "/api/image":  # an id names its bytes for ever
                wanted = _parsed(query, _Image)
                jpeg = self._thumbnails.of(wanted.id, wanted.side)
                return Reply(jpeg, "image/jpeg", caching="private, max-age=86400, immutable")
        raise ClearlineError("NOT_FOUND", "the console has no such page")

    def _ask(self, verb: str, *arguments: object) -> Reply:
        return Reply(to_json(self._line.ask(verb, *arguments)))


class _Handler(BaseHTTPRequestHandler):
    server: Console
    protocol_version = "HTTP/1.1"
    timeout = 60
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):  # the page was closed
            super().handle()

    def do_GET(self) -> None:
        reply = self.server.reply(self.headers.get("Host", ""), self.path)
        self.send_response(reply.status)
        own = {
            "Content-Type": reply.media,
            "Content-Length": str(len(reply.body)),
            "Cache-Control": reply.caching,
        }
        for name, value in (_HEADERS | own).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.body)

    def log_message(self, format: str, *arguments: object) -> None:
        """A page asks several times a second."""


def _parsed(query: str, kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(parse_qsl(query)), kind, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError("BAD_ARGS", str(error)) from None
