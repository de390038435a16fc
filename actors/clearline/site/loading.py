"""Reading a site file into a `SiteConfig` that is complete and free of contradictions."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from clearline.bundles.uris import is_url
from clearline.errors import UsageError
from clearline.site.bus_rules import as_topic_level, check_bus
from clearline.site.config import Paths, Route, SiteConfig, TriggerSource
from clearline.site.mistakes import Mistake, explain
from clearline.site.parsing import read_document
from clearline.site.path_rules import check_paths
from clearline.site.rules import check_settings


def default_site_file(given: Path | None) -> Path:
    return given or Path(os.environ.get("CLEARLINE_SITE") or "site.toml")


def load_site(path: Path, *, probe: bool = True) -> SiteConfig:
    """Without `probe` no root or archive is touched, so that one in trouble stops no client."""
    try:
        base = Path(os.path.realpath(path.parent))
        if os.fsencode(base / path.name).decode(errors="ignore") != str(base / path.name):
            raise Mistake("SITE_FILE_UNREADABLE", "", "its path is not UTF-8; move it")
        site = _convert(read_document(path), base)
        site = _fill_in(site, path.stem, base)
        check_settings(site)
        check_bus(site)
        if probe:
            check_paths(site)
    except Mistake as mistake:
        raise UsageError(mistake.code, f"{path}: {mistake.message}") from None
    return site


def state_named_in(path: Path) -> Path:
    """Its `paths.state` whatever else is wrong with it, and the default if that cannot be read."""
    base = Path(os.path.realpath(path.parent))
    with suppress(Mistake, LookupError, TypeError):
        document: Any = read_document(path)
        return _absolute(base, document["paths"]["state"])
    return base / Paths().state


def _convert(document: object, base: Path) -> SiteConfig:
    try:
        return msgspec.convert(document, SiteConfig, dec_hook=partial(_decode_path, base))
    except msgspec.ValidationError as error:
        raise explain(error, document) from None


def _decode_path(base: Path, _: type, text: object) -> Path:
    if not isinstance(text, str) or not text.strip():
        raise ValueError("expected a path, as text")
    if "\\" in text:
        raise ValueError("separate directories with `/`")
    return _absolute(base, text)


def _absolute(base: Path, text: str) -> Path:
    return Path(os.path.normpath(base / os.path.expanduser(text)))


def _locate(base: Path, uri: str) -> str:
    """A URL as it is, and a local file as its absolute path."""
    return uri if is_url(uri) else str(_absolute(base, uri))


def _fill_in(site: SiteConfig, stem: str, base: Path) -> SiteConfig:
    name = site.name or stem
    site = replace(site, name=name, paths=replace(site.paths, state=base / site.paths.state))
    if site.bus and site.bus.device is None:
        site = replace(site, bus=replace(site.bus, device=as_topic_level(name)))
    prefixes = tuple(_locate_prefix(base, text) for text in site.model_sources.allowed_uri_prefixes)
    return replace(
        site,
        model_sources=replace(site.model_sources, allowed_uri_prefixes=prefixes),
        models=tuple(replace(entry, uri=_locate(base, entry.uri)) for entry in site.models),
        routes=tuple(_fill_in_route(route, site) for route in site.routes),
    )


def _locate_prefix(base: Path, prefix: str) -> str:
    located = _locate(base, prefix)
    return os.path.join(located, "") if prefix.endswith("/") else located


def _fill_in_route(route: Route, site: SiteConfig) -> Route:
    own, shared = route.completion, site.completion_defaults
    usual_success = "archive" if own.archive_dir else "retainInPlace"
    completion = replace(
        own,
        on_success=own.on_success or shared.on_success or usual_success,
        on_invalid_input=own.on_invalid_input or shared.on_invalid_input or "quarantine",
        on_operational_failure=(
            own.on_operational_failure or shared.on_operational_failure or "retainInPlace"
        ),
        on_collision=own.on_collision or shared.on_collision or "suffix",
    )
    source = route.source
    if isinstance(source, TriggerSource) and source.inline_staging is None:
        source = replace(source, inline_staging=site.paths.staged / route.id)
    return replace(route, source=source, completion=completion)
