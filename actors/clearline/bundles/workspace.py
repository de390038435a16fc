"""Locks and scratch directories that processes share, and that no crash leaves stuck."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from clearline.files import locked


class Workspace:
    def __init__(self, root: Path) -> None:
        self._locks = root / "locks"
        self._scratch = root / "scratch"

    def lock(self, name: str, *, wait: bool = True) -> AbstractContextManager[None]:
        self._locks.mkdir(parents=True, exist_ok=True)
        return locked(self._locks / name, wait=wait)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A directory on the root's filesystem, locked for as long as its owner lives."""
        self.sweep()
        with ExitStack() as stack:
            with self.lock("scratch"):
                self._scratch.mkdir(exist_ok=True)
                directory = Path(tempfile.mkdtemp(prefix="staging-", dir=self._scratch))
                stack.enter_context(locked(directory / "owner"))
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
            yield directory

    def sweep(self) -> None:
        """Remove what crashed processes left."""
        with self.lock("scratch"):
            for directory in self._scratch.glob("staging-*"):
                with suppress(OSError), locked(directory / "owner", wait=False):
                    shutil.rmtree(directory)
