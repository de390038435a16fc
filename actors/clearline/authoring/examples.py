"""A folder of example images, split into those to learn from and those to test on."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from wcmatch import glob

from clearline.errors import InvalidInput, UsageError
from clearline.files import sha256_of
from clearline.site.config import IMAGE_GLOBS
from clearline.sources.named_files import read_input

log = logging.getLogger(__name__)

T = TypeVar("T")
Track = Callable[[Sequence[Path], str], Iterable[Path]]  # shows the progress of a named step

_FLAGS = glob.GLOBSTAR | glob.BRACE | glob.IGNORECASE | glob.NODIR


def untracked(paths: Sequence[Path], _: str) -> Iterable[Path]:
    return paths


def shown(path: Path) -> str:
    """A name as JSON can hold it, even if its bytes are not UTF-8."""
    return bytes(path).decode(errors="backslashreplace")


class Examples:
    """Ordered by digest, so that names do not matter and no copy of a learnt image is held out."""

    def __init__(self, folder: Path, *, most: int, held_share: float, track: Track) -> None:
        if not folder.is_dir():
            raise UsageError("TOO_FEW_IMAGES", f"{folder} is not a folder")
        found = [folder / name for name in glob.glob(IMAGE_GLOBS, root_dir=folder, flags=_FLAGS)]
        by_digest = {sha256_of(path): path for path in track(found, "Listing") if path.is_file()}
        paths = [by_digest[digest] for digest in sorted(by_digest)[:most]]
        held = round(len(paths) * held_share)
        self.held_out, self.learning = paths[:held], paths[held:]
        self.skipped: set[Path] = set()
        self._folder, self._track = folder, track

    def require(self, fewest: int) -> None:
        usable = len(self.held_out) + len(self.learning) - len(self.skipped)
        if usable < fewest:
            message = f"{self._folder} has {usable} different readable images; {fewest} are needed"
            raise UsageError("TOO_FEW_IMAGES", message)

    def each(
        self, paths: Sequence[Path], use: Callable[[bytes], T], step: str
    ) -> Iterator[tuple[Path, T]]:
        """A file that is not a sound image is named and passed over."""
        for path in self._track([path for path in paths if path not in self.skipped], step):
            try:
                yield path, use(read_input(path))
            except InvalidInput as error:
                log.warning("Skipped %r: %s", str(path), error)
                self.skipped.add(path)
        if self.skipped.issuperset(paths):
            raise UsageError("TOO_FEW_IMAGES", f"too few images in {self._folder} are readable")

    def used(self, paths: Sequence[Path]) -> int:
        return len(set(paths) - self.skipped)
