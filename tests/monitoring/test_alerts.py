import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from rag_guard import ConfigError, Pipeline
from rag_guard.settings import Settings
from rag_guard.types.alerts import DEFAULTS
from tests.review.traffic import DAY, ask, later, store_at

ONLY_QUEUE = dict.fromkeys(DEFAULTS, False) | {"full": {"metric": "queue_size", "above": 0}}


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.received += [body] if server.status == 200 else []
            self.send_response(server.status)
            self.send_header("Location", "/elsewhere")
            if server.status == 429:
                self.send_header("Retry-After", "600")
            self.end_headers()

        def do_GET(self):
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.status, server.received = 200, []
    server.url = f"http://127.0.0.1:{server.server_port}/hook/s3cret"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def firing(guard):
    return {alert.rule: alert.severity for alert in guard.status().alerts}


def test_the_default_rules(make):
    guard = make()
    for _ in range(19):
        ask(guard, 0.4, pipeline=Pipeline(total_ms=6_000))
    assert firing(guard) == {}
    ask(guard, 0.4)
    assert firing(guard) == {"low_faithfulness": "warning", "slow": "warning"}
    for _ in range(10):
        ask(guard, 0.8)
    ask(guard, 0.1, contexts=None)
    ask(guard, 0.1, contexts=None)
    assert firing(guard) == {
        "low_faithfulness": "warning",
        "very_low_faithfulness": "critical",
        "unchecked": "warning",
    }
    with later(4 * DAY):
        assert firing(guard) == {"queue_age": "warning"}


def test_a_few_blocks_are_no_jump_and_many_are(make):
    guard = make(alerts={"low_faithfulness": False})
    with store_at(7_200):
        for _ in range(20):
            ask(guard, 0.1)
    for n in range(20):
        ask(guard, 0.95 if n < 2 else 0.1)
    assert firing(guard) == {}
    for _ in range(4):
        ask(guard, 0.95)
    assert firing(guard) == {"block_rate_jump": "warning"}


def test_an_alert_is_told_once_at_each_end_across_guards_and_restarts(database, make):
    told = []
    guards = [make(alerts=ONLY_QUEUE, on_alert=told.append) for _ in range(3)]
    id = ask(guards[0], 0.6)
    threads = [threading.Thread(target=guard.flush) for guard in guards]
    for thread in threads:
        thread.start()
    for thread, guard in zip(threads, guards, strict=True):
        thread.join()
        guard.close()
    restarted = make(alerts=ONLY_QUEUE, on_alert=told.append)
    restarted.flush()
    assert [alert.state for alert in told] == ["started"]
    restarted.queue.resolve(id, grounded=True, reviewer="a")
    restarted.flush()
    restarted.flush()
    assert [(alert.state, alert.id) for alert in told] == [
        ("started", told[0].id),
        ("ended", told[0].id),
    ]


def test_an_alert_outlasts_a_lull_and_a_figure_at_its_limit(make):
    told = []
    guard = make(alerts={"low_faithfulness": {"min_answers": 1}}, on_alert=told.append)
    ask(guard, 0.32)
    guard.flush()
    with later(7_200):
        guard.flush()
    ask(guard, 0.27)
    guard.flush()
    assert [alert.state for alert in told] == ["started"]
    ask(guard, 0.0)
    guard.flush()
    assert [alert.state for alert in told] == ["started", "ended"]


@pytest.mark.parametrize("status", [500, 302])
def test_a_failing_webhook_is_retried_in_order_and_stays_secret(make, webhook, caplog, status):
    caplog.set_level(logging.DEBUG)
    told, webhook.status = [], status
    guard = make(alerts=ONLY_QUEUE, on_alert=told.append, alert_webhook=webhook.url)
    id = ask(guard, 0.6)
    guard.flush()
    webhook.status = 200
    guard.queue.resolve(id, grounded=True, reviewer="a")
    guard.flush()
    found = guard.status()
    assert f"the webhook answered {status}" in found.problems[0].message
    with later(1_000):
        guard.flush()
    assert (
        [body["state"] for body in webhook.received]
        == [a.state for a in told]
        == ["started", "ended"]
    )
    assert webhook.received[0]["text"] == told[0].text
    assert not guard.status().problems
    stored = b"".join(path.read_bytes() for path in Path(".rag_guard").iterdir())
    assert "s3cret" not in f"{caplog.text}{found!r}{guard.settings!r}{stored!r}"


def test_a_webhook_is_left_alone_for_as_long_as_it_asks(make, webhook):
    webhook.status = 429
    guard = make(alerts=ONLY_QUEUE, alert_webhook=webhook.url)
    ask(guard, 0.6)
    guard.flush()
    webhook.status = 200
    for seconds, received in ((300, 0), (700, 1)):
        with later(seconds):
            guard.flush()
        assert len(webhook.received) == received


def test_a_notice_is_given_up_after_three_days_and_counted(database, make):
    guard = make(alerts=ONLY_QUEUE, on_alert=lambda alert: 1 / 0)
    ask(guard, 0.6)
    for hours in range(6):
        with later(hours * 3_600):
            guard.flush()
    assert [each.failing for each in guard.status().notices] == [1]
    with later(3 * DAY):
        guard.flush()
    found = guard.status()
    assert (found.notices, found.counters["alert_notices_lost"]) == ((), 1)


def test_a_callback_that_raises_is_called_again(make, caplog):
    calls = []

    async def on_alert(alert):
        calls.append(alert)
        if len(calls) == 1:
            raise RuntimeError("private words")

    guard = make(alerts=ONLY_QUEUE, on_alert=on_alert)
    ask(guard, 0.6)
    guard.flush()
    with later(60):
        guard.flush()
    assert len(calls) == 2
    assert calls[0] == calls[1]
    assert "private words" not in caplog.text


def test_a_guard_without_the_rule_ends_its_alert_only_after_a_long_silence(make):
    told = []
    first = make(alerts=ONLY_QUEUE, on_alert=told.append)
    ask(first, 0.6)
    first.flush()
    first.close()
    second = make(on_alert=told.append)
    second.flush()
    assert [alert.state for alert in told] == ["started"]
    with later(7_200):
        second.flush()
    assert "its rule was removed" in told[1].text


def test_rules_come_from_the_file_and_from_variables(monkeypatch):
    Path("rag_guard.toml").write_text("[alerts]\nqueue_age = false\nslow.window_minutes = 5\n")
    monkeypatch.setenv("RAG_GUARD_ALERTS__SLOW__ABOVE", "9")
    monkeypatch.setenv("RAG_GUARD_ALERTS__UNCHECKED", "false")
    rules = Settings.load().alerts
    assert (rules["slow"].above, rules["slow"].window_minutes) == (9, 5)
    assert DEFAULTS.keys() - rules.keys() == {"queue_age", "unchecked"}
    assert Settings.load(alerts=False).alerts == {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alerts": {"slwo": False}}, "no rule 'slwo'"),
        ({"alerts": {"mine": {"metric": "block_rate"}}}, "either above or below"),
        ({"alert_webhook": "file:///s3cret"}, "alert_webhook: give an http"),
        ({"alert_webhook": "https://user:s3cret@localhost/"}, "no user name"),
        ({"on_alert": print, "store": False}, "store is false"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ConfigError, match=message) as caught:
        Settings.load(**settings)
    assert "s3cret" not in str(caught.value)


def test_an_alert_that_no_process_watches_is_shown_only_while_it_holds(make):
    watcher = make(alerts=ONLY_QUEUE, on_alert=lambda alert: None)
    id = ask(watcher, 0.6)
    watcher.close()
    guard = make(alerts=ONLY_QUEUE)
    with later(DAY):
        assert firing(guard) == {"full": "warning"}
    guard.queue.resolve(id, grounded=True, reviewer="a")
    assert firing(guard) == {"full": "warning"}
    with later(DAY):
        assert firing(guard) == {}
