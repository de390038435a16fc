"""Triggered images. Their producer keeps its own, so each is copied to staging under its digest."""

import hashlib
import logging
import math
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from msgspec.structs import replace

from clearline.errors import InvalidInput
from clearline.messages import (
    Admission,
    Assignment,
    Capture,
    Claim,
    Known,
    Order,
    Settle,
    Settled,
    Trigger,
)
from clearline.site.config import Discovery, Route, TriggerSource
from clearline.sources import completion, content, paths
from clearline.sources.custody import hidden_image
from clearline.sources.durable import Changes, Draft
from clearline.sources.ledger_link import LedgerLink
from clearline.sources.readiness import Proof
from clearline.sources.signatures import image_suffix
from clearline.sources.worker import Worker
from clearline.vision.limits import MAX_IMAGE_BYTES

log = logging.getLogger(__name__)

_TURN_TRIGGERS = 64
_OFFER_AGAIN_SECS = 0.005


class TriggerWorker(Worker):
    def __init__(
        self,
        assignment: Assignment,
        discovery: Discovery,
        ledger: LedgerLink,
        clock: Callable[[], float],
    ) -> None:
        super().__init__(assignment, discovery, ledger, clock)
        self._offers: deque[tuple[Trigger, Future[str]]] = deque()

    def offer(self, trigger: Trigger) -> Future[str]:
        """The `inferenceId`, once the job is committed. It waits while intake is paused."""
        answer: Future[str] = Future()
        self._offers.append((trigger, answer))
        self.wake.set()
        return answer

    def check_root(self) -> bool:
        with suppress(OSError):  # staging is our own, so it is simply made again
            os.makedirs(self.root.path, exist_ok=True)
        return super().check_root()

    def discover(self) -> float:
        if not (self._offers and self.takes_input()):
            return math.inf
        staged: list[tuple[Trigger, Future[str], Admission]] = []
        while self._offers and len(staged) < _TURN_TRIGGERS and not self.unwritable:
            trigger, answer = self._offers.popleft()
            self.note_progress()
            try:
                staged.append((trigger, answer, self._stage(trigger)))
            except InvalidInput as refusal:
                answer.set_exception(refusal)
            except OSError as error:
                image = trigger.image
                size = image.bytes if isinstance(image, Claim) else len(image)
                self.suspect(self.root.directory, size)
                self._check_writable()
                if self.unwritable:  # no fault of this trigger, so it waits for the disk
                    self._offers.appendleft((trigger, answer))
                else:
                    answer.set_exception(InvalidInput("STAGING_FAILED", paths.describe(error)))
        ids = self.admit([admission for *_, admission in staged])
        for (trigger, answer, _), inference_id in zip(staged, ids, strict=True):
            if inference_id:
                answer.set_result(inference_id)
            else:
                self._offers.append((trigger, answer))
        return _OFFER_AGAIN_SECS if self._offers else math.inf

    def settle(self, message: Settle) -> list[Settled]:
        self._install_beside_originals(message.route, message.orders)
        if message.route.completion.mutates:
            self._spare_shared_files(message.route, message.orders)
        return super().settle(message)

    def close(self) -> None:
        for _, answer in self._offers:
            answer.set_exception(self._closed())
        super().close()

    def _stage(self, trigger: Trigger) -> Admission:
        image = trigger.image
        claim = image if isinstance(image, Claim) else None
        data = self._read_original(image) if isinstance(image, Claim) else image
        sha256 = hashlib.sha256(data).hexdigest()
        Proof(claim).check(len(data), sha256)
        name = f"{sha256[:2]}/{sha256}{image_suffix(data)}"
        file = Known(self._write(self.root.path + name.encode(), data), sha256, None)
        capture = Capture(correlation_id=trigger.correlation_id)
        if claim and (root := _file_root(self.assignment.route)):
            original = paths.normalised(claim.relative_path)
            self.sidecars.set_aside_unless_of(root + original, sha256)
            source = capture.source("reference", original.decode(), len(data), sha256)
        else:
            source = capture.source("inline", name, len(data), sha256)
        return Admission(name.encode(), file, source)

    def _read_original(self, claim: Claim) -> bytes:
        root, path = _file_root(self.assignment.route), paths.normalised(claim.relative_path)
        if root is None:
            raise InvalidInput("NO_FILE_ROOT", "the route has no fileRoot")
        status = paths.contained_stat(root, path)
        if status.st_size > MAX_IMAGE_BYTES:
            raise InvalidInput("IMAGE_TOO_LARGE", f"it is over {MAX_IMAGE_BYTES:,} bytes")
        try:
            data = content.read(root + path, status.st_size)
            after = os.lstat(root + path)
        except OSError as error:
            raise InvalidInput("STAGING_FAILED", paths.describe(error)) from None
        if content.signature(after) != content.signature(status):
            raise InvalidInput("CHANGED_DURING_READ", "the file changed while it was read")
        return data

    def _write(self, target: bytes, data: bytes) -> str:
        changes = Changes()
        changes.make_room(target)
        if content.equals(target, data):
            os.utime(target)  # or it might expire under its new job
        else:
            if content.exists(target):  # a damaged copy of our own
                changes.remove(target)
            draft = Draft(paths.working_name(target, "staging", b"partial"), target, data)
            draft.sync()
            draft.publish()
        changes.sync()
        return content.signature(os.lstat(target))

    def _spare_shared_files(self, route: Route, orders: list[Order]) -> None:
        """Hand completion a second link to a file that another job still needs."""
        shared = self.ledger.shared_paths(route.id)
        for order in orders:
            leaves = order.action == "delete" or route.completion.directory_for(order.action)
            if leaves and order.path in shared:
                image = self.root.path + order.path
                with suppress(FileNotFoundError, FileExistsError):
                    os.link(image, hidden_image(image, order.inference_id))

    def _install_beside_originals(self, route: Route, orders: list[Order]) -> None:
        """A courtesy to the producer: the staged copy has the same evidence whatever happens."""
        if not (root := _file_root(route)):
            return
        originals = [
            replace(order, path=order.source.relative_path.encode(), stat="", action=None)
            for order in orders
            if order.source.kind == "reference" and order.evidence
        ]
        errors: list[str | None]
        try:
            present = [order for order in originals if _is_inside(root, order.path)]
            settled = completion.settle(route, root, present, self.sidecars, self.note_progress)
            errors = [outcome.error for outcome in settled]
        except OSError as error:
            errors = [paths.describe(error)]
        for why in filter(None, errors):
            log.warning("%s: no evidence beside a producer's file: %s", route.id, why)


def _is_inside(root: bytes, path: bytes) -> bool:
    try:
        paths.contained_stat(root, path)
    except InvalidInput:
        return False
    return True


def _file_root(route: Route) -> bytes | None:
    assert isinstance(route.source, TriggerSource)
    return paths.as_root(route.source.file_root) if route.source.file_root else None
