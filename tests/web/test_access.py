"""Who gets in, and which requests are refused."""

import asyncio
import socket
import threading
from pathlib import Path

import httpx
import pytest
import sqlalchemy as sa
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.testclient import TestClient

from rag_guard import ConfigError
from rag_guard.store import tokens
from rag_guard.store.tokens import Kind
from rag_guard.web import console
from tests.review.traffic import DAY, later
from tests.stores import stop_worker, store_of
from tests.web.kit import HOME, Days, ask, bearer, text_of, token_of

PAGES = ["/", "/answer?id=a", "/answers", "/dashboard", "/causes", "/metrics"]
LABEL = {"id": "a", "grounded": True, "seen": 0}


def test_every_route_but_the_sign_in_needs_a_token(guard, stranger):
    ask(guard, 60, id="a")
    paths = stranger.app.openapi()["paths"]
    assert len(paths) == 14
    for path, methods in paths.items():
        for method in methods if path != "/sign-in" else ():
            for headers in ({}, {"Authorization": "Bearer rg_wrong"}, {"X-Forwarded-User": "x"}):
                reply = stranger.request(method, f"{path}?id=a", json=LABEL, headers=headers)
                assert (reply.status_code, "days" in reply.text) == (401, False), path
    assert guard.queue.pending()[0].held_by is None


def test_a_link_signs_in_once_and_only_hashes_are_kept(database, guard, stranger):
    link = token_of(guard, "first", Kind.LINK)
    assert stranger.get("/", headers={"Authorization": f"Bearer {link}"}).status_code == 401
    cookie = stranger.post("/sign-in", json={"token": link}).headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and link not in cookie
    assert "first" in text_of(stranger.get("/"))
    assert stranger.post("/sign-in", json={"token": link}).status_code == 401
    secrets = [link, *stranger.cookies.values(), token_of(guard, "second")]
    stored = b"".join(path.read_bytes() for path in Path().glob("store.db*"))
    assert not [secret for secret in secrets if secret.encode() in stored]


def test_links_and_sessions_run_out(guard, stranger):
    link, personal = token_of(guard, "first", Kind.LINK), token_of(guard, "first")
    with later(3_601):
        assert stranger.post("/sign-in", json={"token": link}).status_code == 401
    stranger.post("/sign-in", json={"token": personal})
    session = {"Cookie": "=".join(*stranger.cookies.items())}
    assert stranger.get("/", headers=session).status_code == 200
    with later(15 * DAY):
        assert stranger.get("/", headers=session).status_code == 401
        assert stranger.post("/sign-in", json={"token": personal}).status_code == 204


def test_signing_out_ends_the_session_and_frees_the_item(guard, stranger):
    ask(guard, 60)
    secure = {"Origin": "https://localhost"}
    token = {"token": f" {token_of(guard, 'first')}\n"}
    assert "Secure" in stranger.post("/sign-in", json=token, headers=secure).headers["set-cookie"]
    stranger.post("/sign-in", json=token)
    session = {"Cookie": "=".join(*stranger.cookies.items())}
    stranger.get("/")
    assert guard.queue.pending()[0].held_by == "first"
    stranger.post("/sign-out", json={})
    assert guard.queue.pending()[0].held_by is None
    assert stranger.get("/", headers=session).status_code == 401


def test_the_token_commands(database, cli, guard, stranger):
    ask(guard, 60)
    token = cli("token", "add", "first").out.strip()
    assert "revoke it first" in " ".join(cli("token", "add", "first").err.split())
    assert stranger.post("/sign-in", json={"token": token}).status_code == 204
    assert [each["kind"] for each in cli("token", "list", "--json").json["tokens"]] == [
        "personal",
        "session",
    ]
    other = bearer(guard, "second")
    assert cli("token", "revoke", "first", "--json").json["revoked"] == 2
    assert stranger.get("/").status_code == 401
    assert stranger.post("/sign-in", json={"token": token}).status_code == 401
    assert stranger.get("/", headers=other).status_code == 200
    assert tokens.revoke(store_of(guard), "first") == 0


def test_the_command_starts_a_missing_store_and_explains_a_taken_port(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("review", "--port", str(taken.getsockname()[1]))
    assert (result.code, "cannot listen" in result.err, result.out) == (2, True, "")
    assert "starts an empty one" in " ".join(result.err.split())


def test_a_token_holds_for_one_guard_and_a_metrics_token_for_one_page(guard, make_guard, stranger):
    ask(guard, 60, id="a")
    token = token_of(guard, "prometheus", Kind.METRICS)
    scraper = {"Authorization": f"Bearer {token}"}
    assert [stranger.get(page, headers=scraper).status_code for page in PAGES] == [401] * 5 + [200]
    metrics = stranger.get("/metrics", headers=scraper).text
    assert 'rag_guard_answers_total{action="block",guard="default"} 1.0' in metrics
    assert stranger.post("/sign-in", json={"token": token}).status_code == 401
    assert stranger.get("/", headers=bearer(make_guard(name="other"), "x")).status_code == 401


@pytest.mark.parametrize(
    ("peer", "names", "status"),
    [
        ("10.1.2.3", ["zoë@example.com"], 200),
        ("::ffff:10.1.2.3", ["zoë@example.com"], 200),
        ("127.0.0.1", ["zoë@example.com"], 401),
        ("10.1.2.3", ["forged", "zoë@example.com"], 401),
        ("10.1.2.3", [" "], 401),
        ("10.1.2.3", [], 401),
    ],
)
def test_only_a_trusted_proxy_names_the_reviewer(make_guard, peer, names, status):
    guard = make_guard(inline=Days(), console_proxies="10.0.0.0/8", console_user_header="X-User")
    ask(guard, 60, id="a")

    async def label():
        transport = httpx.ASGITransport(console(guard), client=(peer, 1))
        headers = [(b"x-user", n.encode()) for n in names] + [(b"x-forwarded-for", b"10.1.2.3")]
        async with httpx.AsyncClient(transport=transport, base_url=HOME) as client:
            return await client.post("/label", json=LABEL, headers=headers)

    assert asyncio.run(label()).status_code == status
    assert [each.reviewer for each in guard.get("a").labels] == names * (status == 200)


@pytest.mark.parametrize(
    "settings",
    [
        {"console_user_header": "X-User"},
        {"console_proxies": ["10.0.0.1"]},
        {"console_hosts": ["*"]},
        {"console_hosts": ["https://review.example"]},
        {"console_hosts": ["review.example:8443"]},
        {"trace_url": "javascript:alert(1)//{trace_id}"},
        {"trace_url": "https://{trace_id}/"},
        {"trace_url": "https://traces.example/{trace}"},
        {"trace_url": "https://traces.example/"},
        {"store": False},
    ],
)
def test_unsafe_or_useless_settings_are_refused(make_guard, settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        console(make_guard(**settings))


def test_foreign_hosts_are_refused(make_guard):
    guard = make_guard(console_hosts="Review.example")
    client = TestClient(console(guard), HOME, headers=bearer(guard, "first"))
    for host in ("localhost:8765", "127.0.0.1", "[::1]:80", "review.example:8443"):
        assert client.get("/", headers={"Host": host}).status_code == 200
    for host in ("evil.example", "localhost.evil.example", "localhost:80@evil.example", ""):
        assert "console_hosts" in text_of(client.get("/", headers={"Host": host}), 400)


def test_forged_requests_are_refused_even_where_the_host_application_allows_cors(guard):
    ask(guard, 60, id="a")
    app = FastAPI()
    anyone = {"allow_origin_regex": ".*", "allow_methods": ["*"], "allow_credentials": True}
    app.add_middleware(CORSMiddleware, **anyone)
    app.mount("/r", console(guard))
    client = TestClient(app, HOME)
    client.post("/r/sign-in", json={"token": token_of(guard, "first")})
    for headers in (
        {"Origin": "https://evil.example"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
    ):
        assert client.post("/r/label", json=LABEL, headers=headers).status_code == 403
        assert client.get("/r/answers", headers=headers).status_code == 403
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert client.get("/r/answer?id=a", headers=link).status_code == 200
    assert client.post("/r/label", json=LABEL, headers=link).status_code == 403
    assert client.post("/r/label", data=LABEL).status_code == 415
    assert client.post("/r/label", json=LABEL | {"note": "x" * 3_000_000}).status_code == 413
    assert guard.get("a").label is None
    assert client.post("/r/label", json=LABEL, headers={"Origin": HOME}).status_code == 200


def test_nothing_redirects_and_every_reply_has_the_policy(guard, client, stranger):
    ask(guard, 60, id="a")
    for path in [*PAGES, "/answers/", "/?next=//evil.example", "/%2Fevil.example/", "/static"]:
        for each in (client, stranger):
            reply = each.get(path, follow_redirects=False)
            assert "location" not in reply.headers
            assert "default-src 'none'" in reply.headers["content-security-policy"]
            assert reply.headers["cache-control"] == "no-store"


async def test_the_store_is_never_used_on_the_event_loop(guard, request):
    ask(guard, 60, id="a")
    token, threads = token_of(guard, "first"), set()
    stop_worker(guard)

    def note(*_):
        threads.add(threading.current_thread())

    sa.event.listen(sa.Pool, "checkout", note)
    request.addfinalizer(lambda: sa.event.remove(sa.Pool, "checkout", note))
    transport = httpx.ASGITransport(console(guard))
    async with httpx.AsyncClient(transport=transport, base_url=HOME) as client:
        posts = {"/label": LABEL, "/undo": {"id": "a", "seen": 1}, "/skip": {"id": "a"}}
        posts |= {"/archive": {"older_than_days": 0}, "/sign-out": {}}
        replies = [await client.post("/sign-in", json={"token": token})]
        replies += [await client.get(page) for page in PAGES]
        replies += [await client.post(path, json=body) for path, body in posts.items()]
    assert all(reply.is_success for reply in replies)
    assert threads and threading.current_thread() not in threads
