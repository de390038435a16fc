"""Reading jobs' files for a cell, so that a mount that hangs fails its own jobs and no others."""

import asyncio
import errno
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from clearline.errors import InvalidInput
from clearline.messages import FileWork
from clearline.results import Failure
from clearline.sources import content
from clearline.sources.paths import as_root
from clearline.vision.limits import MAX_IMAGE_BYTES

ROOT_UNREACHABLE = "ROOT_UNREACHABLE"

_NO_LONGER_PLAIN = Failure("INPUT_CHANGED", "it is no longer a plain file", "permanent")
_TOO_SLOW = Failure(ROOT_UNREACHABLE, "its root is slow", "transient")


class Reader:
    def __init__(self, timeout_secs: float) -> None:
        self._timeout_secs = timeout_secs
        self._roots: dict[Path, _RootReader] = {}

    async def read(self, root: Path, files: list[FileWork]) -> list[bytes | Failure]:
        reader = self._roots.get(root) or self._roots.setdefault(root, _RootReader(root))
        if reader.silent_secs() < self._timeout_secs:
            until = time.monotonic() + self._timeout_secs
            reading = asyncio.wrap_future(reader.thread.submit(reader.read, files, until))
            while (patience := self._timeout_secs - reader.silent_secs()) > 0:
                await asyncio.wait([reading], timeout=patience)
                if reading.done():
                    return reading.result()
            reading.cancel()
        return [Failure(ROOT_UNREACHABLE, f"{root} does not answer", "transient")] * len(files)


class _RootReader:
    """One thread for the root, which is all that a hang can cost."""

    def __init__(self, root: Path) -> None:
        self.thread = ThreadPoolExecutor(1, "read")
        self._root = as_root(root)
        self._reading_since: float | None = None

    def silent_secs(self) -> float:
        since = self._reading_since
        return 0 if since is None else time.monotonic() - since

    def read(self, files: list[FileWork], until: float) -> list[bytes | Failure]:
        """What a slow mount leaves unread waits for another batch, or the cell would look hung."""
        contents: list[bytes | Failure] = []
        for file in files:
            contents.append(self._read_one(file))
            if time.monotonic() >= until:
                break
        return contents + [_TOO_SLOW] * (len(files) - len(contents))

    def _read_one(self, file: FileWork) -> bytes | Failure:
        if file.bytes > MAX_IMAGE_BYTES:
            message = f"the file has {file.bytes:,} bytes, and the limit is {MAX_IMAGE_BYTES:,}"
            return Failure("IMAGE_TOO_LARGE", message, "permanent")
        self._reading_since = time.monotonic()
        try:
            return content.read(self._root + file.path, file.bytes + 1)  # one more shows growth
        except (FileNotFoundError, NotADirectoryError):
            return Failure("INPUT_MISSING", "the file is no longer there", "permanent")
        except InvalidInput:
            return _NO_LONGER_PLAIN
        except OSError as error:
            if error.errno == errno.ELOOP:
                return _NO_LONGER_PLAIN
            return Failure("INPUT_UNREADABLE", str(error.strerror), "transient")
        finally:
            self._reading_since = None
