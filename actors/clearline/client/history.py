"""Past results, from the ledger itself where it is at hand, so that the site need not be up."""

import re
import sqlite3
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from typing import Protocol, cast, get_args

from clearline.client.link import Link
from clearline.errors import ClearlineError, UsageError
from clearline.ledger import results
from clearline.ledger.database import Database, position_of, read_ledger
from clearline.ledger.generations import Generations
from clearline.ledger.results import ResultFilter, ResultPage, StoredResult
from clearline.results import Result
from clearline.site.loading import load_site
from clearline.site.whereabouts import Whereabouts
from clearline.views import Explanation
from clearline.vision.outputs import Verdict

_PAGE = 500
_FOLLOW_EVERY_SECS = 0.02
_UNIT_SECS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class History(Protocol):
    def results(self, wanted: ResultFilter, after: int, most: int) -> ResultPage: ...

    def explain(self, inference_id: str) -> Explanation: ...

    def require_route(self, route: str) -> None:
        """Raises NOT_FOUND unless the site has that route, or once had it."""


class RemoteHistory:
    def __init__(self, link: Link) -> None:
        self._link = link

    def results(self, wanted: ResultFilter, after: int, most: int) -> ResultPage:
        return cast(ResultPage, self._link.call("results", wanted, after, most))

    def explain(self, inference_id: str) -> Explanation:
        return cast(Explanation, self._link.call("explain", inference_id))

    def require_route(self, route: str) -> None:
        self._link.call("get_queue", route, None, None, 1)


class LocalHistory:
    """The scheduler's own `results` and `explain`, on a connection that only reads."""

    def __init__(self, site: Whereabouts) -> None:
        self._site = site

    def results(self, wanted: ResultFilter, after: int, most: int) -> ResultPage:
        with self._reading() as db:
            return results.page(db, Generations(db), wanted, after, most)

    def explain(self, inference_id: str) -> Explanation:
        with self._reading() as db:
            return results.explain(db, Generations(db), inference_id)

    def require_route(self, route: str) -> None:
        with self._reading() as db:
            if Generations(db).numbers(route):
                return
        if all(each.id != route for each in load_site(self._site.file, probe=False).routes):
            raise ClearlineError("NOT_FOUND", f"there is no route {route!r}")

    @contextmanager
    def _reading(self) -> Iterator[Database]:
        ledger = self._site.ledger
        try:
            with closing(read_ledger(ledger)) as db:
                yield db
        except sqlite3.DatabaseError as error:
            raise ClearlineError("LEDGER_UNUSABLE", f"cannot read {ledger}: {error}") from None


class Results(Iterator[Result]):
    """Oldest first. `cursor` names the last one given, for a later call to go on from."""

    def __init__(
        self, history: History, wanted: ResultFilter, cursor: str | None, follow: bool
    ) -> None:
        if wanted.route is not None:
            history.require_route(wanted.route)
        self._history = history
        self._wanted = wanted
        self._follow = follow
        self._given = self._fetched = position_of(cursor)
        self._ready: deque[StoredResult] = deque()
        self.decided_at_ms = 0  # of the last one given

    @property
    def cursor(self) -> str:
        return str(self._given)

    @property
    def caught_up(self) -> bool:
        """Whether the next result has yet to be fetched."""
        return not self._ready

    def __next__(self) -> Result:
        while not self._ready:
            page = self._history.results(self._wanted, self._fetched, _PAGE)
            self._ready.extend(page.results)
            self._fetched = page.cursor
            if not page.results:
                if not self._follow:
                    raise StopIteration
                time.sleep(_FOLLOW_EVERY_SECS)
        stored = self._ready.popleft()
        self._given, self.decided_at_ms = stored.cursor, stored.at_ms
        return stored.result


def result_filter(
    route: str | None = None,
    outcome: str | None = None,
    model: str | None = None,
    capture: str | None = None,
    since: datetime | str | None = None,
) -> ResultFilter:
    verdict = next((each for each in get_args(Verdict) if each == (outcome or "").upper()), None)
    if outcome is not None and not verdict:
        raise UsageError("BAD_ARGS", f"the outcome {outcome!r} is not CLEAR, HOLD or FAIL")
    return ResultFilter(route, verdict, model, capture, _moment_ms(since))


def _moment_ms(since: datetime | str | None) -> int | None:
    """A date or time (local unless it says otherwise), or an age such as `90m` or `7d`."""
    if since is None:
        return None
    if isinstance(since, str) and (age := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhd])", since)):
        return round((time.time() - float(age[1]) * _UNIT_SECS[age[2]]) * 1000)
    try:
        moment = datetime.fromisoformat(since) if isinstance(since, str) else since
        return round(moment.timestamp() * 1000)
    except (ValueError, OverflowError):
        raise UsageError(
            "BAD_ARGS", f"write {since!r} as 2027-01-31, 2027-01-31T08:00:00Z or an age such as 2h"
        ) from None
