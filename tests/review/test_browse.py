from datetime import UTC, datetime, timedelta

import pytest

from rag_guard import InputError
from rag_guard.store import browse as module
from rag_guard.store.browse import Filter, browse
from tests.review.traffic import DAY, ask, store_at
from tests.stores import store_of


def listed(guard, **filter):
    return "".join(row.id for row in browse(store_of(guard), Filter(**filter), timeout=60).rows)


def test_filters(guard, make):
    with store_at(3 * DAY):
        ask(guard, 0.1, id="a", tags=["faq"], user_id="u")
    ask(guard, 0.6, id="b", tags=["FAQ", 'say "faq"', "größe"], session_id="s")
    ask(guard, 0.95, id="c", tags=["x", "faq"])
    ask(guard, 0.2, id="d", contexts=None)
    ask(make(name="other"), 0.1, id="e")
    guard.queue.resolve("b", grounded=True, reviewer="r")
    guard.queue.resolve("c", grounded=True, reviewer="r")
    guard.queue.undo("r")
    guard.feedback("a", helpful=False)
    yesterday = datetime.now(UTC) - timedelta(1)

    for filter, expected in [
        ({}, "dcba"),
        ({"action": "flag"}, "db"),
        ({"served": "fallback"}, "c"),
        ({"grounding": "unchecked"}, "d"),
        ({"tag": "faq"}, "ca"),
        ({"tag": "größe"}, "b"),
        ({"tag": 'say "faq"'}, "b"),
        ({"tag": "f%"}, ""),
        ({"user_id": "u"}, "a"),
        ({"session_id": "s"}, "b"),
        ({"min_risk": 0.5, "max_risk": 0.9}, "b"),
        ({"review": "pending"}, "dca"),
        ({"review": "labelled"}, "b"),
        ({"review": "grounded"}, "b"),
        ({"review": "ungrounded"}, ""),
        ({"reason": "blocked"}, "c"),
        ({"complaint": True}, "a"),
        ({"since": yesterday, "tag": "faq"}, "c"),
        ({"until": yesterday}, "a"),
    ]:
        assert listed(guard, **filter) == expected, filter
    row = browse(store_of(guard), Filter(session_id="s")).rows[0]
    assert (row.status, row.reason, row.grounded) == ("resolved", "flagged", True)


def test_search_takes_words_literally_and_in_any_case(guard):
    ask(guard, 0.1, "Refunds are 100% [é]", id="1a", question="How LONG?")
    ask(guard, 0.1, "Возврат за 100 дней", id="2b")
    for words, expected in [
        ("long REFUNDS", "1a"),
        ("100", "2b1a"),
        ("100%", "1a"),
        ("1_0", ""),
        ("возврат", "2b"),
        ("[É]", "1a"),
        ("é*", ""),
        ("'; --\0", ""),
        (" 2b ", "2b"),
    ]:
        assert listed(guard, search=words) == expected, words


@pytest.mark.parametrize("timeout", [0, 60])
def test_pages_hold_each_answer_once_despite_ties_arrivals_and_time_limits(
    guard, monkeypatch, timeout
):
    monkeypatch.setattr(module, "_STRIDE", 3)
    with store_at(60):
        for n in range(20):
            ask(guard, 0.6 if n % 3 == 0 else 0.1, id=str(n))
    pages, cursor = [], None
    while cursor or not pages:
        pages.append(
            browse(store_of(guard), Filter(action="flag"), after=cursor, limit=2, timeout=timeout)
        )
        cursor = pages[-1].cursor
        ask(guard, 0.6)
    assert [int(row.id) for page in pages for row in page.rows] == [18, 15, 12, 9, 6, 3, 0]
    assert any(page.searched_to for page in pages) == (timeout == 0)


@pytest.mark.parametrize("cursor", ["x", "nan_1", "1e300_1", "1_" + "9" * 30])
def test_a_made_up_cursor_is_refused(make, cursor):
    with pytest.raises(InputError, match="cursor"):
        browse(store_of(make()), after=cursor)
