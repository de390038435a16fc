"""The console's line to its site. It connects again whenever it must."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from clearline.client.link import Link
from clearline.errors import ClearlineError
from clearline.results import Failure
from clearline.scheduler.monitoring.console_views import ImageAddress
from clearline.site.attach import NAMESPACE

T = TypeVar("T")

_VERB_SECS = 8
_READ_SECS = 3  # so that a hung mount leaves time for the other questions
_TURN_SECS = 15


class Line:
    """One question at a time, on one thread: Ray cannot be left while another thread uses it."""

    def __init__(self, connect: Callable[[], Link]) -> None:
        self._connect = connect
        self._link: Link | None = None
        self._thread = ThreadPoolExecutor(1, "line")

    def ask(self, verb: str, *arguments: object) -> Any:
        return self._in_turn(
            lambda link: link.call(verb, *arguments, timeout=_VERB_SECS, once=True)
        )

    def read(self, address: ImageAddress) -> bytes:
        return self._in_turn(lambda _: _read(address))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._hang_up()

    def _in_turn(self, question: Callable[[Link], T]) -> T:
        answer = self._thread.submit(self._put, question)
        try:
            return answer.result(_TURN_SECS)
        except TimeoutError:
            answer.cancel()
            raise ClearlineError("SITE_NOT_ANSWERING", "the site does not answer") from None

    def _put(self, question: Callable[[Link], T]) -> T:
        self._link = self._link or self._connect()
        try:
            return question(self._link)
        except TimeoutError:  # after a kill, Ray may take a minute to admit that the site is gone
            self._hang_up()
            raise
        except ClearlineError as error:
            if error.code != "SITE_NOT_RUNNING":
                raise
            self._hang_up()
            raise ClearlineError(error.code, "the site has stopped answering") from error

    def _hang_up(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()


def _read(address: ImageAddress) -> bytes:
    import ray  # only once `connect` has set Ray up
    from ray.exceptions import RayError

    from clearline.transport import send

    try:
        source = ray.get_actor(address.source, NAMESPACE)
        reading = send(source, "read", address.directory, [address.file])
        data: bytes | Failure = ray.get(reading, timeout=_READ_SECS)[0]
    except (RayError, ValueError):
        raise ClearlineError("SOURCE_UNAVAILABLE", "the image's source does not answer") from None
    if isinstance(data, Failure):
        raise ClearlineError(data.code, data.message)
    return data
