"""Finding a site from its file, even after the file has been saved with a mistake in it."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from clearline.errors import UsageError
from clearline.files import write_atomically
from clearline.records import Record, from_json, to_json
from clearline.site.config import SiteConfig
from clearline.site.loading import default_site_file, load_site, state_named_in

_NOTE = "whereabouts.json"


class Whereabouts(Record, frozen=True):
    file: Path
    name: str
    state: Path
    ledger: Path
    address: str | None  # of its cluster, unless Ray is embedded

    @classmethod
    def of(cls, file: Path, config: SiteConfig, address: str | None) -> "Whereabouts":
        return cls(file, config.name, config.paths.state, config.paths.ledger, address)

    def record(self) -> None:
        if _recorded(self.state) != self:  # so that a site can start again on a full disk
            self.state.mkdir(parents=True, exist_ok=True)
            write_atomically(self.state / _NOTE, to_json(self))


def locate_site(given: Path | None) -> Whereabouts:
    """As it was last started from this file, or else as the file says now."""
    path = default_site_file(given)
    file, recorded = Path(os.path.abspath(path)), _recorded(state_named_in(path))
    try:
        config = load_site(path, probe=False)
    except UsageError:
        if recorded and recorded.file == file and file.exists():
            return recorded
        raise
    if recorded and recorded.file == file:
        return recorded
    return Whereabouts.of(file, config, recorded.address if recorded else None)


def _recorded(state: Path) -> Whereabouts | None:
    with suppress(OSError, msgspec.DecodeError):
        recorded = from_json((state / _NOTE).read_bytes(), Whereabouts)
        if recorded.state == state:  # not a copy of another site's directory
            return recorded
    return None
