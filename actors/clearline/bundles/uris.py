"""Where a bundle may come from. Nothing here touches a disk or a network."""

import os
import re
from typing import NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

from clearline.errors import UsageError
from clearline.site.config import ModelSources

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")


class Location(NamedTuple):
    """An address with its dot segments resolved: what is checked is what is fetched."""

    scheme: str
    host: str  # with a port other than 443; a bucket; empty for a file
    path: str
    query: str = ""

    def join(self, reference: str) -> str:
        """The address that a reference found at this one stands for."""
        if is_url(reference):
            return reference
        if self.scheme == "file":
            return os.path.join(os.path.dirname(self.path), reference)
        try:
            return urljoin(self.url, reference)
        except ValueError:
            raise UsageError("MODEL_URI_INVALID", "the address has a malformed host") from None

    def __str__(self) -> str:
        """Leaves out the query, which may hold a token."""
        return self.path if self.scheme == "file" else f"{self.scheme}://{self.host}{self.path}"

    @property
    def url(self) -> str:
        return f"{self}?{self.query}" if self.query else str(self)

    @property
    def origin(self) -> tuple[str, str]:
        return self.scheme, self.host


def is_url(uri: str) -> bool:
    return _SCHEME.match(uri) is not None


def check_uri(uri: str, sources: ModelSources) -> Location:
    """Raises `UsageError` unless the site's `modelSources` allow this address."""
    location = locate(uri)
    if location.scheme not in sources.allowed_schemes:
        raise UsageError(
            "MODEL_URI_SCHEME_NOT_ALLOWED",
            f"{location} has the scheme {location.scheme}; "
            f"modelSources.allowedSchemes allows {', '.join(sources.allowed_schemes)}",
        )
    prefixes = sources.allowed_uri_prefixes
    if prefixes and not any(_is_under(location, locate(prefix)) for prefix in prefixes):
        raise UsageError(
            "MODEL_URI_NOT_ALLOWED", f"{location} is outside modelSources.allowedUriPrefixes"
        )
    return location


def locate(uri: str) -> Location:
    if "\0" in uri:
        raise UsageError("MODEL_URI_INVALID", "the address holds a NUL")
    if not (match := _SCHEME.match(uri)):
        return Location("file", "", _without_dots(uri))
    scheme = match[1].lower()
    host, slash, rest = uri[match.end() :].partition("/")
    if "@" in host:
        raise UsageError(
            "MODEL_URI_NOT_ALLOWED", "an address may not hold a password; use `credentials`"
        )
    if scheme == "s3":
        return Location(scheme, host, _without_dots(slash + rest))
    if scheme != "file":
        return _locate_on_web(uri)
    if host not in ("", "localhost"):
        raise UsageError("MODEL_URI_INVALID", f"{uri} names a host; write file:///absolute/path")
    return locate(unquote(slash + rest, errors="surrogateescape"))


def absolute(path_or_url: str | os.PathLike[str]) -> str:
    uri = os.fspath(path_or_url)
    return uri if is_url(uri) else os.path.abspath(uri)


def _locate_on_web(uri: str) -> Location:
    try:
        parts = urlsplit(uri)
        _ = parts.port
    except ValueError:
        raise UsageError("MODEL_URI_INVALID", "the address has a malformed host or port") from None
    host = parts.netloc.lower().removesuffix(":443")
    return Location(parts.scheme, host, _without_dots(parts.path or "/"), parts.query)


def _without_dots(path: str) -> str:
    if not path.startswith("/"):
        return path
    kept: list[str] = []
    for segment in path.split("/")[1:]:
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    return "/" + "/".join(kept)


def _is_under(location: Location, prefix: Location) -> bool:
    # A server may decode `%2e%2e` or `..%2f` and climb out of the prefix.
    climbs = ".." in re.split(r"[/\\;]", unquote(location.path))
    return (
        location.scheme == prefix.scheme
        and prefix.host in ("", location.host)
        and location.path.startswith(prefix.path)
        and not climbs
    )
