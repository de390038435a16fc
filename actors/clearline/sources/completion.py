"""Carrying out orders: evidence goes where the image will rest, and then the image follows.

Every step can be repeated, so recovery is the same order given again.
"""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from clearline.errors import ClearlineError
from clearline.messages import Order, Settled
from clearline.names import EVIDENCE_SUFFIX, current_name, plain_name, qualified_name, shown
from clearline.site.config import Route
from clearline.sources import content, paths
from clearline.sources.custody import IMAGE, Custody
from clearline.sources.durable import Changes, Draft
from clearline.sources.evidence import Sidecars


class _Batch(NamedTuple):
    """What the orders of one message share."""

    root: bytes
    marker_suffix: bytes | None
    may_rename: bool  # an image whose name is taken where it is going
    sidecars: Sidecars
    changes: Changes


class _Keep:
    """An order that leaves the image where it is."""

    def __init__(self, order: Order, batch: _Batch) -> None:
        self.order = order
        self.error: str | None = None
        self._batch = batch
        self._image = batch.root + order.path
        self._draft: Draft | None = None

    def begin(self) -> None:
        if not self.order.evidence:
            return
        source = self.order.source
        judged = content.holds(self._image, source.bytes, source.sha256, self.order.stat)
        if judged or os.path.isdir(paths.directory_of(self._image)):
            self._place_evidence(self._image, self._installed_copies(), beside_its_image=judged)

    def sync(self) -> None:
        if self._draft:
            self._draft.sync()

    def finish(self) -> None:
        if self._draft:
            self._draft.publish()

    def abandon(self) -> None:
        if self._draft:
            self._draft.discard()

    def settled(self) -> Settled:
        return Settled(self.order.job, error=self.error)

    def _place_evidence(self, image: bytes, copies: list[bytes], *, beside_its_image: bool) -> None:
        """Move the copies that earlier steps installed, or else draft it."""
        assert self.order.evidence
        name = current_name if beside_its_image else qualified_name
        target = name(image, self.order.inference_id)
        self._batch.changes.touch(target)
        occupied = content.exists(target)
        installed = occupied and self._is_the_evidence(target)
        if occupied and not installed and target == plain_name(image):
            self._batch.sidecars.make_way(image)
        partial = self._partial(target)
        if not installed and not copies:
            self._draft = Draft(partial, target, self.order.evidence)
        elif content.exists(partial):  # of a try that was cut
            self._batch.changes.remove(partial)
        for copy in copies:
            if copy != target:
                self._batch.changes.move(copy, target, partial)

    def _installed_copies(self) -> list[bytes]:
        names = (plain_name(self._image), qualified_name(self._image, self.order.inference_id))
        return list(filter(self._is_the_evidence, names))

    def _is_the_evidence(self, path: bytes) -> bool:
        return self.order.evidence is not None and content.equals(path, self.order.evidence)

    def _partial(self, beside: bytes) -> bytes:
        return paths.working_name(beside, self.order.inference_id, b"partial")


class _Removal(_Keep):
    """An order that takes the image and its companions out of the root."""

    def __init__(self, order: Order, batch: _Batch) -> None:
        super().__init__(order, batch)
        self._custody = Custody(self._image, order, batch.marker_suffix)
        self._home: bytes | None = None

    def finish(self) -> None:
        self._custody.require_unchanged()
        super().finish()
        if content.exists(plain_name(self._image)) and not content.exists(self._image):
            self._batch.sidecars.set_aside(self._image)  # or the next image would arrive beside it

    def abandon(self) -> None:
        super().abandon()
        self._custody.release()

    def settled(self) -> Settled:
        if self.error:
            return super().settled()
        marker = self._image + (self._batch.marker_suffix or IMAGE)
        gone = not content.exists(self._image) and not content.exists(marker)
        return Settled(self.order.job, gone, self._home)


class _Delete(_Removal):
    def begin(self) -> None:
        self._custody.take()
        for copy in self._installed_copies():
            self._batch.changes.remove(copy)

    def finish(self) -> None:
        super().finish()
        for hidden in self._custody.held.values():
            self._batch.changes.remove(hidden)


class _Move(_Removal):
    """Archive or quarantine."""

    def __init__(self, order: Order, batch: _Batch, directory: bytes) -> None:
        super().__init__(order, batch)
        source = order.source
        relative = order.path if source.kind == "spool" else source.relative_path.encode()
        self._wanted = directory + relative

    def begin(self) -> None:
        held = self._custody.take()
        used, free = self._names()
        # Where an earlier try may have left evidence with no image beside it.
        apart = [qualified_name(self._wanted, self.order.inference_id)]
        if held:
            self._home = next(filter(self._fits, used), free)
            if self._home != self._wanted and not self._batch.may_rename:
                name = shown(self._wanted)
                raise ClearlineError("COLLISION", f"{name} already holds something else")
        else:  # moved before a crash, or rewritten since it was judged
            self._home = next(filter(self._has_the_image, used), None)
            apart += map(plain_name, used)
        place = self._home or self._wanted
        self._batch.changes.make_room(place)
        if self.order.evidence:
            copies = [*self._installed_copies(), *filter(self._is_the_evidence, apart)]
            self._place_evidence(place, copies, beside_its_image=self._home is not None)

    def finish(self) -> None:
        super().finish()
        if self._home:
            partial = self._partial(self._home)
            for suffix, hidden in self._custody.held.items():
                self._batch.changes.move(hidden, self._home + suffix, partial)

    def _names(self) -> tuple[list[bytes], bytes]:
        """Those in use, led by any that an earlier try began to fill, and the first free one."""
        suffixes = (IMAGE, EVIDENCE_SUFFIX, *self._custody.companions)
        tags = (self.order.source.sha256[:12], self.order.inference_id)
        used: list[bytes] = []
        for name in paths.alternatives(self._wanted, *tags):
            if not any(content.exists(name + suffix) for suffix in suffixes):
                break
            begun = self._is_the_evidence(plain_name(name))
            used.insert(0 if begun else len(used), name)
        return used, name

    def _fits(self, name: bytes) -> bool:
        """Whether the image, its companions and its evidence can all go there without harm."""
        for suffix, hidden in self._custody.held.items():
            if content.exists(name + suffix) and not content.same(hidden, name + suffix):
                return False
        if not content.exists(plain_name(name)) or self._is_the_evidence(plain_name(name)):
            return True
        return content.exists(name) and self._batch.sidecars.owner(name) is not None

    def _has_the_image(self, name: bytes) -> bool:
        return content.holds(name, self.order.source.bytes, self.order.source.sha256)


def settle(
    route: Route,
    root: bytes,
    orders: Sequence[Order],
    sidecars: Sidecars,
    on_progress: Callable[[], None],
) -> list[Settled]:
    """No two of the orders may name one file."""
    may_rename = route.completion.on_collision != "fail"
    batch = _Batch(root, route.marker_suffix, may_rename, sidecars, Changes())
    destinations = {
        action: paths.as_root(directory)
        for action in {order.action for order in orders}
        if (directory := route.completion.directory_for(action))
    }
    tasks = [_task(order, batch, destinations.get(order.action)) for order in orders]
    _carry_out(tasks, on_progress)
    # An image that could not leave still gets its evidence beside it.
    stuck = [task for task in tasks if task.error and isinstance(task, _Removal)]
    _carry_out([_Keep(task.order, batch) for task in stuck], on_progress)
    batch.changes.sync()
    return [task.settled() for task in tasks]


def _task(order: Order, batch: _Batch, destination: bytes | None) -> _Keep:
    if destination:
        return _Move(order, batch, destination)
    return _Delete(order, batch) if order.action == "delete" else _Keep(order, batch)


def _carry_out(tasks: Sequence[_Keep], on_progress: Callable[[], None]) -> None:
    """Step by step across the batch, so that the disk takes all the evidence at once."""
    steps = [(task.begin, task.sync, task.finish) for task in tasks]
    for stage in zip(*steps, strict=True):
        for task, step in zip(tasks, stage, strict=True):
            if not task.error:
                _attempt(task, step)
                on_progress()


def _attempt(task: _Keep, step: Callable[[], None]) -> None:
    try:
        step()
    except (OSError, ClearlineError) as error:
        task.error = paths.describe(error)
        try:
            task.abandon()
        except (OSError, ClearlineError) as also:
            task.error += f"; and it stays hidden until the next try: {paths.describe(also)}"
