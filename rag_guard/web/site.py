"""What the pages share: the store, the templates, and addresses under the prefix."""

from __future__ import annotations

from datetime import datetime
from functools import cache, partial
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse

from rag_guard._util import display
from rag_guard._util.logs import Warnings
from rag_guard.review.queue import ReviewQueue
from rag_guard.settings import Settings
from rag_guard.store import Store


class Site:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings, self.store = settings, store
        self.queue = ReviewQueue(store, settings)
        self.warn = Warnings()
        self.templates = _templates()


@cache
def _templates() -> jinja2.Environment:
    """Compiled at the start, so that no page waits for it."""
    templates = display.templates("rag_guard.web")
    for name in templates.list_templates():
        templates.get_template(name)
    return templates


def site_of(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


def address(request: Request, path: str, /, **query: object) -> str:
    """A path from the host's root. It names no host, so a proxy has nothing to rewrite."""
    prefix = request.scope.get("root_path", "").strip("/")
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
    return quote(f"/{prefix}{path}" if prefix else path) + (f"?{given}" if given else "")


def in_address(moment: datetime) -> str:
    """A time in UTC, as `since` and `until` take it."""
    return f"{moment:%Y-%m-%dT%H:%M}" if moment.hour else f"{moment:%Y-%m-%d}"


def page(request: Request, template: str, status_code: int = 200, **values: Any) -> HTMLResponse:
    site = site_of(request)
    html = site.templates.get_template(template).render(
        url=partial(address, request),
        guard=site.settings.name,
        visitor=getattr(request.state, "rag_guard_visitor", None),
        **values,
    )
    return HTMLResponse(html, status_code)
