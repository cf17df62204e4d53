"""Langfuse's public API over plain HTTP."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from rag_guard import ConfigError, Delivery, GuardError
from rag_guard.integration import needs_extra

with needs_extra("langfuse"):
    import httpx

BODY_BYTES = 900_000
"""The server takes 1 MB. The rest is for what wraps the bodies."""
FOREIGN = "the reply is not Langfuse's; check the URL"
_CLOUD = "https://cloud.langfuse.com"
_PAGE = 100
_RATE_WINDOW_SECONDS = 60
_NOT_SERVED = (404, 405, 410, 501)


class Unavailable(GuardError):
    """Langfuse cannot be used now, whatever is sent to it."""

    def __init__(self, detail: str, retry_after: float | None = None, status: int = 0) -> None:
        super().__init__(detail)
        self.delivery = Delivery(status="retry", detail=detail, retry_after=retry_after)
        self.status, self.retry_after = status, retry_after


class Rejected(GuardError):
    """Langfuse works, but will not take this request."""

    def __init__(self, response: httpx.Response) -> None:
        super().__init__(f"HTTP {response.status_code}")
        self.of_the_format = response.status_code in (400, *_NOT_SERVED)
        """Whether the same scores might be taken in another format."""
        self.reply = response.text
        """The server's own words, which may quote the request."""


class LangfuseApi:
    def __init__(
        self,
        public_key: str | None,
        secret_key: str | None,
        base_url: str | None,
        timeout: float | None,
    ) -> None:
        keys = {"LANGFUSE_PUBLIC_KEY": public_key, "LANGFUSE_SECRET_KEY": secret_key}
        found = {name: (given or variable(name)).strip() for name, given in keys.items()}
        if missing := [name for name, key in found.items() if not key]:
            raise ConfigError(f"sinks: Langfuse needs {' and '.join(missing)}")
        public_key, self._secret = found.values()
        self._auth = httpx.BasicAuth(public_key, self._secret)
        self.url = _url(base_url or variable("LANGFUSE_BASE_URL") or variable("LANGFUSE_HOST"))
        self._timeout = _timeout(variable("LANGFUSE_TIMEOUT") or 5 if timeout is None else timeout)
        self._client: tuple[int, httpx.Client] | None = None

    def call(self, method: str, path: str, body: object = None, **query: str | int) -> Any:
        """The reply's JSON."""
        return parsed(self.request(method, path, body, query))

    def request(
        self,
        method: str,
        path: str,
        body: object,
        query: Mapping[str, str | int] | None = None,
        *,
        optional: bool = False,
    ) -> httpx.Response:
        """Raises `Unavailable` or `Rejected`, whose messages quote nothing.

        A missing endpoint means a wrong URL, unless it is `optional`.
        """
        content = None if body is None else encode(body)
        try:
            response = self._http().request(method, path, content=content, params=query)
        except httpx.HTTPError as error:
            raise Unavailable(f"{type(error).__name__} at {self.url.host}") from None
        if optional and response.status_code in _NOT_SERVED:
            raise Rejected(response)
        outcome = Delivery.of_http(response.status_code, response.headers.get("Retry-After"))
        if outcome.status == "retry":
            raise Unavailable(outcome.detail, outcome.retry_after, response.status_code)
        if outcome.status == "refused":
            raise Rejected(response)
        return response

    def pages(self, path: str, **query: str | int) -> Iterator[dict[str, Any]]:
        """Every entry of a listing, which has either numbered pages or a cursor."""
        may_wait = False
        while True:
            try:
                reply = self.call("GET", path, limit=_PAGE, **query)
            except Unavailable as error:
                # Starting over, a listing that is longer than the allowance would never end.
                pause = _RATE_WINDOW_SECONDS if error.retry_after is None else error.retry_after
                if error.status != 429 or not may_wait or pause > _RATE_WINDOW_SECONDS:
                    raise
                time.sleep(pause)
                may_wait = False
                continue
            may_wait = True
            yield from reply["data"]
            meta = reply["meta"]
            if meta.get("cursor"):
                query["cursor"] = meta["cursor"]
            elif meta.get("page", 0) < meta.get("totalPages", 0):
                query["page"] = meta["page"] + 1
            else:
                return

    def quote(self, reply: str) -> str:
        """The start of a reply, fit for a log if the request held no users' text."""
        return " ".join(reply.replace(self._secret, "***").split())[:300]

    def close(self) -> None:
        if self._client:
            self._client[1].close()
            self._client = None

    def _http(self) -> httpx.Client:
        # A forked child must not talk on its parent's connections.
        if self._client is None or self._client[0] != os.getpid():
            self._client = (
                os.getpid(),
                httpx.Client(
                    base_url=f"{str(self.url).rstrip('/')}/api/public",
                    auth=self._auth,
                    headers={
                        "Content-Type": "application/json",
                        "x-langfuse-ingestion-version": "4",
                    },
                    timeout=self._timeout,
                ),
            )
        return self._client[1]


def parsed(response: httpx.Response) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(reply := response.json() if response.content else {}, dict):
            return reply
    # A proxy's login page also comes with status 200.
    raise Unavailable(FOREIGN)


def variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def encode(body: object) -> bytes:
    return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()


def batches(bodies: Mapping[int, Any]) -> Iterator[list[int]]:
    """The keys of `bodies`, in groups that each fit into one request."""
    batch: list[int] = []
    room = BODY_BYTES
    for key, body in bodies.items():
        size = len(encode(body)) + 1
        if batch and size > room:
            yield batch
            batch, room = [], BODY_BYTES
        batch.append(key)
        room -= size
    if batch:
        yield batch


def _url(given: str) -> httpx.URL:
    try:
        url = httpx.URL(given or _CLOUD)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo:
        raise ConfigError("LANGFUSE_BASE_URL: give a URL such as https://host, with no password")
    return url


def _timeout(given: str | float) -> float:
    try:
        if 0 < float(given) < 1e6:
            return float(given)
    except ValueError:
        pass
    raise ConfigError("LANGFUSE_TIMEOUT: give a number of seconds above 0")
