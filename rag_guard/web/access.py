"""Who is asking: a trusted proxy's word, a bearer token, or a browser's session."""

from __future__ import annotations

import hashlib
from ipaddress import ip_address
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Body, Depends, HTTPException, Request, Response

from rag_guard.store import tokens
from rag_guard.store.tokens import Kind
from rag_guard.web.site import address, site_of

router = APIRouter()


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
