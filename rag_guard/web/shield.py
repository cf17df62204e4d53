"""What every request passes first: its host, its origin and its size."""

from __future__ import annotations

import re
from collections.abc import Iterable

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rag_guard._util.logs import describe, log

LOOPBACK = ("localhost", "127.0.0.1", "::1")

# The longest correction and note, with every character escaped.
_MOST_BYTES = 2_500_000
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d{1,5})?", re.ASCII)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class RequestFilter:
    def __init__(self, app: ASGIApp, hosts: Iterable[str]) -> None:
        self._app, self._hosts = app, {host.lower().strip("[]") for host in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = False

        async def send_guarded(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started, headers = True, MutableHeaders(scope=message)
                headers.update(_HEADERS)
                # Only static files have an ETag. Pages hold users' texts.
                headers["Cache-Control"] = "no-cache" if "etag" in headers else "no-store"
            await send(message)

        refusal = self._refusal(scope["method"], Headers(scope=scope))
        try:
            await (refusal or self._app)(scope, receive, send_guarded)
        except Exception as error:
            # The server would log the error's message, which may quote a user's text.
            log.error("The console failed: %s", describe(error))
            if not started:
                failure = PlainTextResponse("The console failed. Its log says where.", 500)
                await failure(scope, receive, send_guarded)
        return None

    def _refusal(self, method: str, headers: Headers) -> PlainTextResponse | None:
        host = headers.get("host", "").lower()
        match = _HOST.fullmatch(host)
        if not match or (match[1] or match[2]) not in self._hosts:
            advice = "If it is the console's own, add it to the setting console_hosts."
            return PlainTextResponse(f"This host name is not served here. {advice}", 400)
        reading = method in ("GET", "HEAD")
        if _is_foreign(headers, host, reading=reading):
            return PlainTextResponse("Requests from other sites are refused.", 403)
        if reading:
            return None
        # No form can send this type, and a script of another site needs our leave for it.
        if headers.get("content-type", "").partition(";")[0].strip() != "application/json":
            return PlainTextResponse("Send application/json.", 415)
        length = headers.get("content-length", "")
        if "transfer-encoding" in headers or not length.isdecimal():
            return PlainTextResponse("Send a Content-Length.", 411)
        if len(length) > 10 or int(length) > _MOST_BYTES:
            return PlainTextResponse("This is too long to save.", 413)
        return None


def _is_foreign(headers: Headers, host: str, *, reading: bool) -> bool:
    """Reads count too: the application that mounts us may allow every origin through CORS."""
    if site := headers.get("sec-fetch-site"):
        followed_link = reading and headers.get("sec-fetch-dest") == "document"
        return site not in ("same-origin", "none") and not followed_link
    origin = headers.get("origin")
    return origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}")
