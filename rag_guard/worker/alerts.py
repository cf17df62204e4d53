"""Tells `on_alert` and the webhook of each start and end of an alert."""

from __future__ import annotations

import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from rag_guard._util import hooks
from rag_guard.settings import Settings
from rag_guard.store import Store
from rag_guard.store.alerts import NoticeQueue
from rag_guard.store.counters import DAY
from rag_guard.store.work import WorkRow
from rag_guard.types.alerts import Alert
from rag_guard.types.sinks import Delivery
from rag_guard.worker.loop import Attempt, Handler

_POST_SECONDS = 10.0


class AlertSender(Handler):
    attempts = 5
    keep_seconds = 3 * DAY
    timeout = 30.0

    def __init__(self, notices: NoticeQueue, tell: Callable[[Alert], Attempt]) -> None:
        self.queue, self.title, self._tell = notices, f"An alert for {notices.name}", tell

    def run(self, rows: Sequence[WorkRow]) -> list[Attempt]:
        return [self._tell(Alert.model_validate(row.alert)) for row in rows]


def alert_senders(store: Store, settings: Settings) -> Iterator[AlertSender]:
    if settings.on_alert:
        yield AlertSender(NoticeQueue(store, "on_alert"), partial(_call, settings.on_alert))
    if url := settings.alert_webhook:
        yield AlertSender(NoticeQueue(store, "webhook"), partial(_post, url.get_secret_value()))


def _call(on_alert: Callable[[Alert], object], alert: Alert) -> Attempt:
    hooks.call(on_alert, alert)
    return Attempt()


def _post(url: str, alert: Alert) -> Attempt:
    # Not httpx, which logs the URL of each request. Errors here must not quote it either.
    headers = {"Content-Type": "application/json", "User-Agent": "rag-guard"}
    request = urllib.request.Request(url, alert.model_dump_json().encode(), headers)
    try:
        urllib.request.build_opener(_NoRedirect).open(request, timeout=_POST_SECONDS).close()
    except urllib.error.HTTPError as error:
        error.close()
        asked = Delivery.of_http(error.code, error.headers.get("Retry-After")).retry_after
        return Attempt("retry", f"the webhook answered {error.code}", asked)
    except urllib.error.URLError as error:
        return Attempt("retry", f"the webhook is out of reach ({type(error.reason).__name__})")
    return Attempt()


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    """A redirected POST loses its body, and would look delivered."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None
