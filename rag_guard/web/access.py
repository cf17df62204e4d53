"""Who may ask.

Every request passes `RequestFilter` first. A visitor is then known by a trusted proxy's word, a
bearer token, or a browser's session.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from ipaddress import ip_address
from typing import Annotated, NamedTuple
from urllib.parse import unquote

from fastapi import APIRouter, Body, Depends, HTTPException, Request, Response
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rag_guard._util.logs import describe, log
from rag_guard.store import tokens
from rag_guard.store.tokens import Kind
from rag_guard.web.site import address, site_of

router = APIRouter()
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


class Visitor(NamedTuple):
    name: str
    has_session: bool = False


def reviewer(request: Request) -> str:
    return _identify(request, Kind.PERSONAL)


def scraper(request: Request) -> str:
    return _identify(request, Kind.PERSONAL, Kind.METRICS)


Reviewer = Annotated[str, Depends(reviewer)]


@router.post("/sign-in", status_code=204)
def sign_in(request: Request, response: Response, token: Annotated[str, Body(embed=True)]) -> None:
    store = site_of(request).store
    session = tokens.sign_in(store, token)
    if session is None:
        raise HTTPException(401, "This token is unknown or revoked, or the link was already used.")
    if earlier := request.cookies.get(_cookie(request)):
        tokens.sign_out(store, earlier)
    response.set_cookie(
        _cookie(request),
        session,
        max_age=tokens.LIFETIMES[Kind.SESSION],
        path=address(request, "/"),
        # Behind a proxy that ends TLS, only the browser knows the scheme.
        secure=request.headers.get("origin", str(request.url)).startswith("https:"),
        httponly=True,
        # Not strict, or a link to an answer from a chat or a ticket would ask for the token again.
        samesite="lax",
    )


@router.post("/sign-out", status_code=204)
def sign_out(request: Request, response: Response, name: Reviewer) -> None:
    site = site_of(request)
    site.queue.release(name)
    tokens.sign_out(site.store, request.cookies.get(_cookie(request), ""))
    response.delete_cookie(_cookie(request), path=address(request, "/"))


def _identify(request: Request, *bearers: Kind) -> str:
    store, visitor = site_of(request).store, None
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    session = request.cookies.get(_cookie(request))
    if (name := _vouched_for(request)) or (
        scheme.lower() == "bearer" and (name := tokens.holder(store, bearer, *bearers))
    ):
        visitor = Visitor(name)
    elif session and (name := tokens.holder(store, session, Kind.SESSION)):
        visitor = Visitor(name, has_session=True)
    if visitor is None:
        raise HTTPException(401, "You are not signed in.")
    # A tab says whose name it shows. Another tab may have signed the browser in anew since.
    if unquote(request.headers.get("x-shown-reviewer", "")) not in ("", visitor.name):
        raise HTTPException(
            409, f"This browser is now signed in as {visitor.name}. Reload the page."
        )
    request.state.rag_guard_visitor = visitor
    return visitor.name


def _vouched_for(request: Request) -> str | None:
    settings = site_of(request).settings
    if not settings.console_user_header or request.client is None:
        return None
    try:
        peer = ip_address(request.client.host)
    except ValueError:
        return None
    peer = getattr(peer, "ipv4_mapped", None) or peer
    names = request.headers.getlist(settings.console_user_header)
    # Of two, one came from the client, through a proxy that adds to the header.
    if len(names) != 1 or not any(peer in network for network in settings.console_proxies):
        return None
    return names[0].encode("latin-1").decode(errors="replace").strip()


def _cookie(request: Request) -> str:
    """Browsers share cookies between ports, so each console names its own."""
    place = request.headers["host"] + address(request, "/")
    return f"rag_guard_{hashlib.sha256(place.encode()).hexdigest()[:8]}"


class RequestFilter:
    """Refuses a request for its host, origin or size, and sets the headers of every reply."""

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
