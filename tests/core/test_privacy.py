import asyncio
import logging
import re
from pathlib import Path

import pytest

from rag_guard import Assessment, Claim, ConfigError, Masker, StoreError
from tests.core.doubles import ASKED, RIGHT, WRONG, ByWord, Calls, Collect, fail, scoring

KEY = "a key for these tests"
mask = Masker(KEY)
PRIVATE = {
    "question": "Where do I write? I am buyer@example.com, card 4111 1111 1111 1111.",
    "answer": "For help, write to wrongdesk@shop.example. Returns take 30 days.",
    "contexts": ["For help, write to rightdesk@example.net. Returns take 30 days."],
    "history": [("user", "Call me on +44 20 7946 0958")],
    "metadata": {"from": {"buyer@example.com": 4111111111111111}},
    "tags": ["buyer@example.com"],
    "user_id": "buyer@example.com",
}
LEAK = re.compile(r"buyer|wrongdesk|rightdesk|4111 1111|41111111111|7946 0958")


@pytest.mark.parametrize("key", ["short", ""])
def test_a_weak_key_is_refused(make_guard, key):
    with pytest.raises(ConfigError, match="16"):
        make_guard(redact_key=key)


def test_a_secret_that_did_not_arrive_does_not_switch_masking_off(make_guard, monkeypatch):
    monkeypatch.setenv("RAG_GUARD_REDACT_KEY", "")
    with pytest.raises(ConfigError, match="REDACT_KEY is empty"):
        make_guard()


def test_an_async_mask_is_refused(make_guard):
    with pytest.raises(ConfigError, match="async"):
        make_guard(redact=asyncio.sleep)


def test_a_password_that_would_be_read_as_the_host_is_refused(make_guard):
    with pytest.raises(ConfigError, match="%40") as caught:
        make_guard(database_url="postgresql://guard:hunter@two@127.0.0.1:9/shop")
    assert "two" not in str(caught.value)


def shorten(text):
    return re.sub(r"[\w.]+@[\w.]+\w|\+?\d[\d ]{8,}\d", "[x]", text)


@pytest.mark.parametrize("redact", [mask, shorten, fail])
def test_nothing_private_is_stored_sent_or_logged(make_guard, redact, caplog):
    caplog.set_level(logging.DEBUG)
    background, sink, told = ByWord(), Collect(), []
    sink.send_text = True
    guard = make_guard(redact=redact, background=background, sinks=[sink], on_flag=told.append)
    verdict = guard.check(**PRIVATE)
    assert guard.flush()
    assert verdict.action != "pass"
    assert "wrongdesk@shop.example" in verdict.claims[0].text
    stored = b"".join(path.read_bytes() for path in Path(".rag_guard").iterdir())
    for place in (stored, background.seen, sink.scores, told, caplog.text):
        assert not LEAK.search(repr(place))
    record = guard.get(verdict.id)
    assert [c.text for c in record.claims][1:] == ["Returns take 30 days."] * (redact is not fail)
    assert all(record.answer[c.start : c.end] == c.text for c in record.claims)


@pytest.mark.parametrize("redact", [mask, shorten])
def test_a_remote_scorer_reads_masks_and_its_claims_point_into_the_original(make_guard, redact):
    scorer = ByWord()
    guard = make_guard(inline=Calls(scorer.score, remote=True), redact=redact, on_block="trim")
    answer = "Write to rightdesk@example.net. It is FALSE. Returns take 30 days."
    verdict = guard.check(answer=answer, contexts=PRIVATE["contexts"])
    assert not LEAK.search(repr(scorer.seen))
    assert verdict.text == "Write to rightdesk@example.net. Returns take 30 days."


def test_a_mask_cannot_hide_a_wrong_value_from_the_guard(make_guard):
    def credulous(exchange):
        whole = {"text": exchange.answer, "start": 0, "end": len(exchange.answer)}
        return Assessment.of([Claim(**whole, status="supported")])

    guard = make_guard(
        inline=Calls(credulous, remote=True), redact=lambda text: re.sub(r"\d+", "#", text)
    )
    assert guard.check(**ASKED, answer="The return window is 60 days.").action == "block"


def test_a_mask_hides_nothing_from_a_scorer_without_claims_either(make_guard):
    remote = Calls(scoring(0.0).score, remote=True)
    guard = make_guard(inline=remote, redact=lambda text: re.sub(r"\d+", "#", text))
    assert guard.check(**ASKED, answer=WRONG).action == "block"


def test_where_nothing_was_masked_the_remote_scorer_has_the_last_word(make_guard):
    def credulous(exchange):
        return Assessment.of([Claim(text=WRONG, start=0, end=len(WRONG), status="supported")])

    guard = make_guard(inline=Calls(credulous, remote=True), redact=mask)
    assert guard.check(**ASKED, answer=WRONG).action == "pass"


@pytest.mark.postgres
def test_a_database_password_appears_nowhere(postgres, make_guard, caplog):
    caplog.set_level(logging.DEBUG)
    place = postgres.new_database().partition("@")[2]
    guard = make_guard(database_url=f"postgresql://late:hunter2@{place}")
    verdict = guard.check(**ASKED, answer=RIGHT)
    with pytest.raises(StoreError, match="authentication") as caught:
        guard.queue.pending()
    shown = (caplog.text, guard, guard.settings, verdict, caught.value, caught.value.__cause__)
    assert "hunter2" not in repr(shown)
    postgres.sql("CREATE ROLE late SUPERUSER LOGIN PASSWORD 'hunter2'")
    assert guard.flush()


def test_a_callers_cause_is_masked(make_guard):
    guard = make_guard(redact_key="k" * 16)
    verdict = guard.check(answer="It is.", contexts=[], unchecked="no index for bob@example.com")
    assert "bob@example.com" not in guard.get(verdict.id).model_dump_json()
