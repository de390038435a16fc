"""Carrying out orders: evidence goes where the image will rest, and then the image follows.

Every step can be repeated, so recovery is the same order given again.
"""

import itertools
import os
from collections.abc import Callable, Sequence

from clearline.errors import ClearlineError
from clearline.messages import Order, Settled
from clearline.site.config import Route
from clearline.sources import content
from clearline.sources.custody import IMAGE, Custody, alternatives
from clearline.sources.durable import Changes, Draft
from clearline.sources.evidence import Sidecars, plain_name, qualified_name
from clearline.sources.paths import as_root, shown, working_name


class Keep:
    """An order that leaves the image where it is."""

    def __init__(self, order: Order, image: bytes, sidecars: Sidecars, changes: Changes) -> None:
        self.order = order
        self.error: str | None = None
        self._image = image
        self._sidecars = sidecars
        self._changes = changes
        self._draft: Draft | None = None

    def begin(self) -> None:
        source = self.order.source
        if self.order.evidence:
            judged = content.holds(self._image, source.bytes, source.sha256, self.order.stat)
            self._place_evidence(self._image, beside_its_image=judged)

    def sync(self) -> None:
        if self._draft:
            self._draft.sync()

    def finish(self) -> None:
        if self._draft:
            self._draft.publish()

    def abandon(self) -> None:
        """Nothing was taken."""

    def settled(self) -> Settled:
        return Settled(self.order.job, error=self.error)

    def _place_evidence(self, image: bytes, *, beside_its_image: bool) -> None:
        evidence, inference_id = self.order.evidence, self.order.inference_id
        if not evidence:
            return
        target = plain_name(image) if beside_its_image else qualified_name(image, inference_id)
        self._changes.make_room(target)
        if beside_its_image and not content.equals(target, evidence):
            self._sidecars.make_way(image)
        copies = [copy for copy in self._installed_copies() if copy != target]
        for copy in copies:
            self._changes.move(copy, target, self._partial(target))
        if not copies and not content.equals(target, evidence):
            self._draft = Draft(self._partial(target), target, evidence)

    def _installed_copies(self) -> list[bytes]:
        evidence = self.order.evidence
        names = (plain_name(self._image), qualified_name(self._image, self.order.inference_id))
        return [name for name in names if evidence and content.equals(name, evidence)]

    def _partial(self, beside: bytes) -> bytes:
        return working_name(beside, self.order.inference_id, b"partial")


class Removal(Keep):
    """An order that takes the image and its companions out of the root."""

    def __init__(
        self, order: Order, image: bytes, sidecars: Sidecars, changes: Changes, route: Route
    ) -> None:
        super().__init__(order, image, sidecars, changes)
        self._route = route
        self._custody = Custody(image, order, route.marker_suffix)
        self._home: bytes | None = None

    def abandon(self) -> None:
        self._custody.put_back()

    def settled(self) -> Settled:
        if self.error:
            return super().settled()
        traces = (IMAGE, self._route.marker_suffix or IMAGE)
        gone = not any(content.exists(self._image + suffix) for suffix in traces)
        return Settled(self.order.job, gone, self._home)


class Delete(Removal):
    def begin(self) -> None:
        self._custody.take()

    def finish(self) -> None:
        for path in (*self._installed_copies(), *self._custody.held.values()):
            self._changes.remove(path)


class Move(Removal):
    """Archive or quarantine."""

    def begin(self) -> None:
        order, directory = self.order, self._route.completion.directory_for(self.order.action)
        assert directory
        relative = (
            order.path if order.source.kind == "spool" else order.source.relative_path.encode()
        )
        wanted = as_root(directory) + relative
        names = itertools.chain([wanted], alternatives(wanted, order.source.sha256[:12]))
        if self._custody.take():
            self._home = next(name for name in names if self._fits(name))
            self._changes.make_room(self._home)
        else:  # moved before a crash, or rewritten since it was judged
            taken = itertools.takewhile(content.exists, names)
            self._home = next((name for name in taken if self._has_the_image(name)), None)
        self._place_evidence(self._home or wanted, beside_its_image=self._home is not None)

    def finish(self) -> None:
        super().finish()
        for suffix, hidden in self._custody.held.items():
            assert self._home
            self._changes.move(hidden, self._home + suffix, self._partial(self._home))

    def _fits(self, name: bytes) -> bool:
        """Whether the image, its evidence and its companions can all go there without harm."""
        fits = all(
            not content.exists(name + suffix) or content.same(hidden, name + suffix)
            for suffix, hidden in self._custody.held.items()
        ) and (
            not content.exists(plain_name(name))
            or content.equals(plain_name(name), self.order.evidence or b"")
            or (content.exists(name) and self._sidecars.owner(name) is not None)
        )
        if not fits and self._route.completion.on_collision == "fail":
            raise ClearlineError("COLLISION", f"{shown(name)} already holds something else")
        return fits

    def _has_the_image(self, name: bytes) -> bool:
        return content.holds(name, self.order.source.bytes, self.order.source.sha256)


def settle(route: Route, root: bytes, orders: Sequence[Order], sidecars: Sidecars) -> list[Settled]:
    changes = Changes()

    def task(order: Order) -> Keep:
        if route.completion.directory_for(order.action):
            return Move(order, root + order.path, sidecars, changes, route)
        if order.action == "delete":
            return Delete(order, root + order.path, sidecars, changes, route)
        return Keep(order, root + order.path, sidecars, changes)

    tasks = [task(order) for order in orders]
    _carry_out(tasks)
    # An image that could not leave still gets its evidence beside it.
    stuck = [task.order for task in tasks if task.error and isinstance(task, Removal)]
    _carry_out([Keep(order, root + order.path, sidecars, changes) for order in stuck])
    changes.sync()
    return [task.settled() for task in tasks]


def _carry_out(tasks: Sequence[Keep]) -> None:
    """Step by step across the batch, so that the disk takes all the evidence at once."""
    for task in tasks:
        _attempt(task, task.begin)
    for task in tasks:
        _attempt(task, task.sync)
    for task in tasks:
        _attempt(task, task.finish)


def _attempt(task: Keep, step: Callable[[], None]) -> None:
    if task.error:
        return
    try:
        step()
    except (OSError, ClearlineError) as error:
        task.error = describe(error)
        try:
            task.abandon()
        except (OSError, ClearlineError) as also:
            task.error += f"; and it stays hidden until the next try: {describe(also)}"


def describe(error: OSError | ClearlineError) -> str:
    if isinstance(error, OSError) and (name := error.filename2 or error.filename):
        return f"{error.strerror}: {shown(os.fsencode(name))}"
    return str(error)
