"""Answers with a known fault, tokens, and a console mounted in an application."""

import html
import re
import socket
import threading
from contextlib import contextmanager

import uvicorn

from rag_guard import Assessment, Claim, Evidence
from rag_guard.store import tokens
from rag_guard.store.tokens import Kind
from tests.stores import store_of

HOME = "http://localhost"
PASSAGE = "🧥 Coats are lined. The return window is 30 days. Shipping is free."


class Days:
    """Blocks any number of days but 30, the highest first."""

    name = "days"

    def score(self, exchange):
        said = re.search(r"The return window is ((\d+) days)\.", exchange.answer)
        evidence = [
            Evidence(passage=n, start=found.start(), end=found.end())
            for n, passage in enumerate(exchange.passages)
            if (found := re.search(r"The return window is 30 days\.", passage))
        ]
        where = {"text": said[0], "start": said.start(), "end": said.end(), "evidence": evidence}
        if said[2] == "30":
            return Assessment.of([Claim(**where, status="supported")], risk=0.01)
        reason = f"says {said[1]}, in: {exchange.answer[:80]}"
        claim = Claim(**where, status="contradicted", reason=reason, marks=[said.span(1)])
        return Assessment.of([claim], risk=0.9 + int(said[2]) / 10_000)


def ask(guard, days, before="😀 Yes. ", **options):
    options = {"question": f"Is it {days} days?", "contexts": [PASSAGE], **options}
    return guard.check(answer=f"{before}The return window is {days} days.", **options).id


def token_of(guard, name, kind=Kind.PERSONAL):
    return tokens.issue(store_of(guard), name, kind)


def bearer(guard, name, kind=Kind.PERSONAL):
    return {"Authorization": f"Bearer {token_of(guard, name, kind)}"}


def text_of(response, status=200):
    assert response.status_code == status, response.text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", response.text)).split())


@contextmanager
def served(app):
    """The address of `app` on a real server."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
