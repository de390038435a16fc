"""Whether there is room for more work: on the ledger's disk, and in the outbox."""

import shutil
from collections.abc import Iterator

from clearline.ledger import outbox
from clearline.scheduler.context import Context
from clearline.scheduler.events import alarm
from clearline.site.config import Retention
from clearline.views import Event

MIB = 1 << 20

_MOST_OF_A_DISK_BY_DEFAULT = 0.05
_FREE_AGAIN_ABOVE_FLOOR = 1.1  # so that a disk on the brink does not stop and start intake
_OUTBOX_WARNING_SHARE = 0.8
_OUTBOX_ROWS_READ_PER_SEC = 10_000


class Storage:
    def __init__(self, context: Context) -> None:
        self.free_mib = self.floor_mib = self.outbox_rows = self.outbox_bytes = 0
        self._context = context
        self._disk_is_low = False
        self._weigh_outbox_at = 0.0

    def measure(self) -> None:
        config, now = self._context.config, self._context.stopwatch()
        disk = shutil.disk_usage(config.paths.ledger.parent)
        self.free_mib, self.floor_mib = disk.free // MIB, config.retention.min_free_disk_mib
        if self.floor_mib == Retention().min_free_disk_mib:
            self.floor_mib = min(self.floor_mib, int(disk.total * _MOST_OF_A_DISK_BY_DEFAULT / MIB))
        margin = _FREE_AGAIN_ABOVE_FLOOR if self._disk_is_low else 1
        self._disk_is_low = self.free_mib < self.floor_mib * margin
        if now >= self._weigh_outbox_at:
            self.outbox_rows, self.outbox_bytes = outbox.size(self._context.db)
            self._weigh_outbox_at = now + self.outbox_rows / _OUTBOX_ROWS_READ_PER_SEC

    @property
    def outbox_share(self) -> float:
        """How full it is, by rows or by bytes."""
        limits = self._context.config.publish
        by_bytes = self.outbox_bytes / (limits.outbox_reserve_budget_mib * MIB)
        return max(self.outbox_rows / limits.outbox_capacity, by_bytes)

    def lack(self) -> str | None:
        """Why intake must pause."""
        if self._disk_is_low:
            return self._disk_message()
        if self.outbox_share >= 1 and self._context.config.bus:
            return f"the outbox is full, with {self.outbox_rows} results"
        return None

    def alarms(self) -> Iterator[Event]:
        config = self._context.config
        if self._disk_is_low:
            yield alarm(
                "disk-pressure",
                None,
                self._disk_message(),
                path=str(config.paths.ledger.parent),
                freeMiB=self.free_mib,
                floorMiB=self.floor_mib,
            )
        if self.outbox_share >= _OUTBOX_WARNING_SHARE:
            pending, capacity = self.outbox_rows, config.publish.outbox_capacity
            message = f"{pending} results wait for the broker"
            yield alarm("publish-backlog", None, message, pending=pending, capacity=capacity)

    def _disk_message(self) -> str:
        place = self._context.config.paths.ledger.parent
        return f"the disk is nearly full: {self.free_mib} MiB are free in {place}"
