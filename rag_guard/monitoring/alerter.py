"""Evaluates the alert rules, and tells the callback and the webhook until each has heard."""

from __future__ import annotations

import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import sqlalchemy as sa

from rag_guard._util import hooks
from rag_guard._util.logs import Warnings, describe
from rag_guard._util.threads import ForkSafe, Pool
from rag_guard.errors import GuardError, StoreError
from rag_guard.monitoring import alerts
from rag_guard.settings import Settings
from rag_guard.store import Store, counters
from rag_guard.store.tables import notices
from rag_guard.types.alerts import Alert

EVERY_SECONDS = 30.0
TIME_LIMIT = 30.0
GIVEN_UP = "alert_notices_lost"

_POST_SECONDS = 10.0
_LONGEST_PAUSE = 900.0
_KEPT_SECONDS = 3 * counters.DAY


class Alerter(ForkSafe):
    """Runs only where there is someone to tell: other processes may have other rules."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._rules = store, settings.alerts
        self.channels: dict[str, Callable[[Alert], object]] = {}
        if settings.on_alert:
            self.channels["on_alert"] = partial(hooks.call, settings.on_alert)
        if secret := settings.alert_webhook:
            self.channels["webhook"] = lambda alert: _post(secret.get_secret_value(), alert)
        self._threads = Pool("alert", 16)
        self._warn = Warnings()
        super().__init__()

    def _reset(self) -> None:
        self._turn = threading.Lock()

    def step(self) -> float:
        """Returns the seconds to rest."""
        with self._turn:
            alerts.evaluate(self._store, self._rules, self.channels)
            while (notice := self._take()) is not None:
                self._send(notice)
        return EVERY_SECONDS

    def flush(self, ends_at: float) -> None:
        """One step now, for a process that may not live until the next."""
        if self.channels:
            with suppress(TimeoutError, StoreError):
                self._threads.submit(self.step).result(max(ends_at - time.monotonic(), 0))

    def close(self) -> None:
        self._threads.close()

    def _take(self) -> sa.Row[Any] | None:
        """The next notice that is due. If this process dies with it, it falls due again."""
        earlier = notices.alias()
        overtakes = sa.exists().where(
            *(earlier.c[name] == notices.c[name] for name in ("guard", "channel", "rule")),
            earlier.c.pk < notices.c.pk,
        )
        due = sa.select(notices.c.pk).where(
            notices.c.guard == self._store.guard,
            notices.c.channel.in_(self.channels),
            notices.c.due_at <= time.time(),
            ~overtakes,
        )
        first = due.order_by(notices.c.pk).limit(1)
        with self._store.read() as connection:
            if connection.scalar(first) is None:
                return None
        with self._store.write(shared=True) as connection:
            pk = connection.scalar(first.with_for_update(skip_locked=True))
            held = {"due_at": time.time() + 2 * TIME_LIMIT, "attempts": notices.c.attempts + 1}
            taken = sa.update(notices).where(notices.c.pk == pk).values(held)
            return connection.execute(taken.returning(notices)).first()

    def _send(self, notice: sa.Row[Any]) -> None:
        cause, alert = None, Alert.model_validate(notice.alert)
        try:
            self._threads.submit(self.channels[notice.channel], alert).result(TIME_LIMIT)
        except BaseException as error:  # Users' code may even call `sys.exit`.
            cause = describe(error)
            self._warn(f"An alert has not reached {notice.channel} yet: {cause}")
        this = notices.c.pk == notice.pk
        with self._store.write(shared=True) as connection:
            if cause and notice.created_at > time.time() - _KEPT_SECONDS:
                pause = min(5 * 2 ** min(notice.attempts, 10), _LONGEST_PAUSE)
                later = {"due_at": time.time() + pause, "error": cause}
                connection.execute(sa.update(notices).where(this).values(later))
            else:
                connection.execute(sa.delete(notices).where(this))
                counters.add(connection, self._store.guard, GIVEN_UP, bool(cause) * 1)


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    """A redirected POST loses its body, and would look delivered."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def _post(url: str, alert: Alert) -> None:
    # Not httpx, which logs the URL of each request. Errors here must not quote it either.
    headers = {"Content-Type": "application/json", "User-Agent": "rag-guard"}
    request = urllib.request.Request(url, alert.model_dump_json().encode(), headers)
    try:
        urllib.request.build_opener(_NoRedirect).open(request, timeout=_POST_SECONDS).close()
    except urllib.error.HTTPError as error:
        error.close()
        raise GuardError(f"the webhook answered {error.code}") from None
    except urllib.error.URLError as error:
        raise GuardError(f"the webhook is out of reach ({type(error.reason).__name__})") from None
