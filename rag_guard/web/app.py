"""Puts the console together, and turns errors into pages."""

from __future__ import annotations

import mimetypes
from http import HTTPStatus
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from rag_guard.errors import ConfigError, InputError, StoreError
from rag_guard.settings import Settings
from rag_guard.store import Store
from rag_guard.web import access, dashboard, listing, reviewing
from rag_guard.web.access import LOOPBACK, RequestFilter
from rag_guard.web.site import Site, page, site_of

if TYPE_CHECKING:
    from rag_guard.guard import Guard


def console(guard: Guard) -> FastAPI:
    """The console of `guard`, to mount under any prefix. It brings its own sign-in.

    Add the application's host name to `console_hosts`, and sign in with a token from `rag-guard
    token add`. A browser's session lasts 14 days. While the store is down no token can be checked,
    so every page answers 503.

    `console_proxies` is compared with the client address that the server reports, so run uvicorn
    with `--no-proxy-headers`. The server's access log will hold what reviewers search for.
    """
    return build(guard.settings, guard._store)


def build(settings: Settings, store: Store, *, also_host: str | None = None) -> FastAPI:
    if not settings.store:
        raise ConfigError("the console works from the store, but store is false")
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.site = Site(settings, store)
    for part in (access, reviewing, listing, dashboard):
        app.include_router(part.router)
    # Windows' registry may call these plain text, which a browser would then refuse.
    mimetypes.add_type("text/javascript", ".js")
    mimetypes.add_type("text/css", ".css")
    app.mount("/static", StaticFiles(packages=[(__package__, "static")]))
    for kind in (HTTPException, RequestValidationError, InputError, StoreError):
        app.add_exception_handler(kind, _explain)
    hosts = {*LOOPBACK, *settings.console_hosts, *filter(None, [also_host])}
    app.add_middleware(RequestFilter, hosts=hosts)
    return app


def _explain(request: Request, error: Exception) -> Response:
    status, title, message = 400, None, str(error)
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        field = [part for part in fault["loc"] if isinstance(part, str)][-1]
        message = f"{field}: {fault['msg']}"
    elif isinstance(error, StoreError):
        # Without the store, nobody can be told from a stranger, so the cause goes to the log.
        site_of(request).warn(f"The console cannot work, because {error}.")
        status, title = 503, "The store cannot be reached"
        message = "The store did not answer. The server's log and “rag-guard status” say why."
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    if request.method != "GET" or request.url.path.endswith("/metrics"):
        return JSONResponse({"message": message}, status, headers)
    title = title or HTTPStatus(status).phrase.capitalize()
    # The sign-in form stands in for the page that was asked for, so no redirect is needed.
    template = "sign_in.html" if status == 401 else "error.html"
    response = page(request, template, status_code=status, title=title, message=message)
    response.headers.update(headers)
    return response
