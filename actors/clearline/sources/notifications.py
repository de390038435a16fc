"""Filesystem notifications. They only make a look happen sooner, so losing one costs no image.

watchdog's observer holds every event back for half a second behind a file that was moved away,
which is how each job here ends. So this listens one layer below it, with one reader for all routes.
"""

import logging
import threading
import time
import warnings
from collections.abc import Callable
from functools import cache

from watchdog.observers.inotify_c import (
    CallbackId,
    InotifyConstants,
    InotifyEvent,
    InotifyFD,
    Mask,
    WatchDescriptor,
)

from clearline.names import EVIDENCE_SUFFIX
from clearline.sources.paths import WORKING_PREFIX

log = logging.getLogger(__name__)

# A directory that was renamed is watched again, under its new name.
warnings.filterwarnings("ignore", "Callback with id", RuntimeWarning, __name__)

# Our own renames are events too. Waking for each would take the GIL from the thread that renames.
_GATHER_SECS = 0.003
_EVENTS = Mask(
    InotifyConstants.IN_CREATE
    | InotifyConstants.IN_CLOSE_WRITE
    | InotifyConstants.IN_MOVED_TO
    | InotifyConstants.IN_ATTRIB
)


@cache
def _inotify() -> InotifyFD:
    inotify = InotifyFD()
    threading.Thread(target=_listen, args=(inotify,), name="notifications", daemon=True).start()
    return inotify


def _listen(inotify: InotifyFD) -> None:
    while True:
        for event in inotify.read_events():
            inotify.handle_event(event)
        time.sleep(_GATHER_SECS)


class Notifications:
    """Watches each directory that the walk enters."""

    def __init__(
        self, root: bytes, changed: Callable[[bytes, bool], None], lost: Callable[[], None]
    ) -> None:
        self._root = root
        self._changed = changed
        self._lost = lost
        self._id = CallbackId(id(self))
        self._directories: dict[WatchDescriptor, bytes] = {}
        self._inodes: dict[bytes, int] = {}
        self._warned = False

    def watch(self, directory: bytes, inode: int) -> None:
        if self._inodes.get(directory) == inode:
            return
        try:
            descriptor = _inotify().add_callback(self._root + directory, _EVENTS, self, self._id)
        except OSError as error:
            if not self._warned:
                log.warning("only walks will find new files in %r: %s", self._root, error)
            self._warned = True
            return
        self.on_watch_deleted(descriptor)  # if it had another name
        self._directories[descriptor] = directory
        self._inodes[directory] = inode

    def close(self) -> None:
        watches = [(descriptor, self._id) for descriptor in list(self._directories)]
        self._directories.clear()
        self._inodes.clear()
        if watches:
            _inotify().remove_callbacks(watches)

    def on_event(self, event: InotifyEvent) -> None:
        name, directory = event.name, self._directories.get(event.wd)
        if directory is None or not name:
            return
        if not name.startswith(WORKING_PREFIX) and not name.endswith(EVIDENCE_SUFFIX):
            self._changed(directory + name, event.is_directory)

    def on_watch_deleted(self, wd: WatchDescriptor) -> None:
        if (directory := self._directories.pop(wd, None)) is not None:
            self._inodes.pop(directory, None)

    def on_queue_overflow(self) -> None:
        """The watches survive an overflow."""

    def on_events_lost(self) -> None:
        self._lost()
