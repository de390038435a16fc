"""A program's line to a scheduler. It outlasts a restart of the scheduler, or of the whole site."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from clearline.errors import ClearlineError
from clearline.site.attach import NAMESPACE, attach
from clearline.site.endpoint import is_running

_RESTART_SECS = 60
_RETRY_SECS = 0.1


class SiteStopped(ClearlineError):
    """Someone has ended the site on purpose."""


class Link:
    def __init__(
        self,
        name: str,
        *,
        state: Path | None = None,
        address: str | None = None,
        scheduler: Any = None,
    ) -> None:
        """Given a `scheduler`, it never turns to a later site of the same name."""
        self.name = name
        self.address = address
        self._state = state
        self._bound_to = scheduler
        self._attachment = ExitStack()
        self._scheduler: Any = None
        self._calls = 0  # under way, in any thread
        self._lock = threading.RLock()

    def open(self) -> Any:
        """The scheduler's actor."""
        with self._lock:
            if self._scheduler is None:
                with ExitStack() as attachment:
                    attachment.enter_context(attach(state=self._state, address=self.address))
                    self._scheduler = self._bound_to or self._find()
                    self._attachment.push(attachment.pop_all())
            return self._scheduler

    def close(self) -> None:
        """Calls that other threads have under way still get their answers."""
        with self._lock:
            self._scheduler = None
            self._detach_if_unused()

    def call(
        self, verb: str, *arguments: object, timeout: float | None = None, once: bool = False
    ) -> Any:
        """A verb that is lost with its scheduler is asked again, unless `once` forbids it."""
        with self._calling() as scheduler:
            return self._ask(scheduler, "verb", (verb, *arguments), timeout, once)

    def check(self, timeout: float) -> None:
        """Raises unless the scheduler is at work."""
        with self._calling() as scheduler:
            self._ask(scheduler, "check", (), timeout, once=False)

    def restart_scheduler(self) -> None:
        import ray

        ray.kill(self.open(), no_restart=False)

    def end_site(self) -> None:
        """Every other actor goes with the scheduler."""
        scheduler = self.open()
        import ray

        ray.kill(scheduler)
        with suppress(ClearlineError):
            while self.address and self._find() == scheduler:  # until its name is free again
                time.sleep(_RETRY_SECS)
        self.close()

    @contextmanager
    def _calling(self) -> Iterator[Any]:
        """Leaving Ray would raise `SystemExit` in each thread that waits for an answer."""
        with self._lock:
            scheduler = self.open()
            self._calls += 1
        try:
            yield scheduler
        finally:
            with self._lock:
                self._calls -= 1
                self._detach_if_unused()

    def _detach_if_unused(self) -> None:
        if self._scheduler is None and not self._calls:
            self._attachment.close()

    def _ask(
        self,
        scheduler: Any,
        method: str,
        arguments: tuple[object, ...],
        timeout: float | None,
        once: bool,
    ) -> Any:
        import ray
        from ray.exceptions import (
            ActorDiedError,
            ActorUnavailableError,
            GetTimeoutError,
            RayError,
            RayTaskError,
        )

        from clearline.transport import send, unwrapped

        give_up = None
        while True:
            try:
                return ray.get(send(scheduler, method, *arguments), timeout=timeout)
            except ActorDiedError as error:
                raise self._hang_up(str(error)) from None
            except RayTaskError as error:
                raise unwrapped(error) from None
            except GetTimeoutError:
                raise TimeoutError(f"{self.name} did not answer within {timeout} s") from None
            except RayError as error:
                give_up = give_up or time.monotonic() + _RESTART_SECS
                restarting = isinstance(error, ActorUnavailableError) and self._ray_is_up()
                if once or not restarting or time.monotonic() > give_up:
                    raise self._hang_up(str(error)) from None
            time.sleep(_RETRY_SECS)

    def _hang_up(self, rays_account: str) -> ClearlineError:
        self.close()
        if "`ray.kill`" in rays_account:
            return SiteStopped("SITE_NOT_RUNNING", f"{self.name} has been stopped")
        cause = rays_account.strip().rpartition("\n")[2]
        return ClearlineError("SITE_NOT_RUNNING", f"{self.name} has stopped answering: {cause}")

    def _ray_is_up(self) -> bool:
        return bool(self.address) or (self._state is not None and is_running(self._state))

    def _find(self) -> Any:
        import ray
        from ray.exceptions import RayError

        from clearline.transport import scheduler_name

        try:
            return ray.get_actor(scheduler_name(self.name), NAMESPACE)
        except (ValueError, RayError):
            raise ClearlineError(
                "SITE_NOT_RUNNING", f"no site named {self.name} is running"
            ) from None
