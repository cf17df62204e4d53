import logging
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rag_guard import Assessment, Claim, ConfigError, Masker, StoreError
from tests.core.doubles import ASKED, RIGHT, ByWord, Calls, Collect, fail

KEY = "a key for these tests"
mask = Masker(KEY)
PRIVATE = {
    "question": "Where do I write? I am buyer@example.com, card 4111 1111 1111 1111.",
    "answer": "For help, write to wrongdesk@example.org. Returns take 30 days.",
    "contexts": ["For help, write to rightdesk@example.net. Returns take 30 days."],
    "history": [("user", "Call me on +44 20 7946 0958")],
    "metadata": {"from": {"buyer@example.com": 4111111111111111}},
    "tags": ["buyer@example.com"],
    "user_id": "buyer@example.com",
}
LEAK = re.compile(r"buyer|wrongdesk|rightdesk|4111 1111|41111111111|7946 0958")


@pytest.mark.parametrize(
    "value",
    [
        "first.last+tag@mail.example.co.uk",
        "jörg@example.de",
        "+44 20 7946 0958",
        "(415) 555-0134",
        "415.555.0134",
        "555-0134",
        "030/1234567",
        "06 12 34 56 78",
        "13800138000",
        "4111 1111 1111 1111",
        "4111-1111-1111-1111",
        "378282246310005",
    ],
)
@pytest.mark.parametrize("around", ["Use {}.", "请用{}联系", "tel:{}"])
def test_private_values_are_masked(value, around):
    text = around.format(value)
    assert value not in mask(text)
    assert len(mask(text)) == len(text)
    assert mask(text) != Masker("another key, as long")(text)


@pytest.mark.parametrize(
    "text",
    ["2024-03-15 10:30", "15.03.2024", "2019-2024", "$1,200,000.50", "1.200.000", "3.1415926"],
)
def test_dates_and_amounts_stay(text):
    assert mask(f"It is {text}.") == f"It is {text}."


def test_equal_values_stay_equal_and_different_ones_different():
    def digits(text):
        return re.sub(r"\D", "", mask(text))

    assert digits("+1 415 555 0134").endswith(digits("(415) 555-0134"))
    assert mask("Help@Example.com") == mask("help@example.com")
    assert len({mask(f"+1 415 555 {n:04}") for n in range(200)}) == 200
    assert len({mask(f"user{n:03}@example.com") for n in range(200)}) == 200


@given(st.text(st.sampled_from("0123456789٣@.-+() aİ\ud800\n")))
def test_a_mask_keeps_the_length(text):
    assert len(mask(text)) == len(text)


def test_a_weak_key_is_refused(make_guard):
    with pytest.raises(ConfigError, match="16"):
        make_guard(redact_key="short")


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
    assert "wrongdesk@example.org" in verdict.claims[0].text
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


@pytest.mark.postgres
def test_a_database_password_appears_nowhere(postgres, make_guard, caplog):
    caplog.set_level(logging.DEBUG)
    guard = make_guard(database_url=f"postgresql://guard:hunter2@127.0.0.1:{postgres.port}/none")
    verdict = guard.check(**ASKED, answer=RIGHT)
    with pytest.raises(StoreError, match="authentication") as caught:
        guard.queue.pending()
    shown = (caplog.text, guard, guard.settings, verdict, caught.value, caught.value.__cause__)
    assert "hunter2" not in repr(shown)
