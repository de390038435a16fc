"""A program's line to a scheduler. It outlasts a restart of the scheduler, or of the whole site."""

import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from clearline.errors import ClearlineError
from clearline.site.attach import NAMESPACE, attach, is_running

_RESTART_SECS = 20


class Link:
    def __init__(self, name: str, *, state: Path | None = None, address: str | None = None) -> None:
        self.name = name
        self._state = state
        self.address = address
        self._attachment = ExitStack()
        self._scheduler: Any = None
        self._lock = threading.Lock()

    def open(self) -> Any:
        """The scheduler's actor."""
        with self._lock:
            if self._scheduler is None:
                with ExitStack() as attachment:
                    attachment.enter_context(attach(state=self._state, address=self.address))
                    self._scheduler = self._find()
                    self._attachment = attachment.pop_all()
            return self._scheduler

    def close(self) -> None:
        with self._lock:
            self._scheduler = None
            self._attachment.close()

    def call(
        self, verb: str, *arguments: object, timeout: float | None = None, once: bool = False
    ) -> Any:
        """A verb that is lost with its scheduler is asked again, unless `once` forbids it."""
        scheduler, give_up = self.open(), None
        import ray
        from ray.exceptions import ActorUnavailableError, GetTimeoutError, RayError, RayTaskError

        from clearline.transport import send, unwrapped

        while True:
            try:
                return ray.get(send(scheduler, "verb", verb, *arguments), timeout=timeout)
            except RayTaskError as error:
                raise unwrapped(error) from None
            except GetTimeoutError:
                raise TimeoutError(f"{self.name} did not answer within {timeout} s") from None
            except RayError as error:
                give_up = give_up or time.monotonic() + _RESTART_SECS
                restarting = isinstance(error, ActorUnavailableError) and self._ray_is_up()
                if once or not restarting or time.monotonic() > give_up:
                    self.close()
                    raise ClearlineError(
                        "SITE_NOT_RUNNING", f"{self.name} has stopped answering"
                    ) from None
            time.sleep(0.1)

    def site_exists(self) -> bool:
        try:
            self._find()
        except ClearlineError:
            return False
        return True

    def end_site(self) -> None:
        """Every other actor goes with the scheduler."""
        scheduler = self.open()
        import ray

        ray.kill(scheduler)
        self.close()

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
