from datetime import UTC, datetime, timedelta
from itertools import combinations_with_replacement

import pytest
import sqlalchemy as sa

from rag_guard import InputError
from rag_guard.store import browse as module
from rag_guard.store import causes, rollups
from rag_guard.store.browse import Filter, browse
from tests.review.traffic import DAY, ask, store_at
from tests.stores import store_of


def listed(guard, **filter):
    return "".join(row.id for row in browse(store_of(guard), Filter(**filter), timeout=60).rows)


def spread(guard, other):
    """Answers that differ in all that can be filtered."""
    for n in range(18):
        more = {"tags": [["faq"], ["FAQ", 'say "faq"'], ["x", "faq"], ["größe"]][n % 4]}
        more |= {
            "user_id": f"u{n % 2}",
            "session_id": f"s{n % 3}",
            "contexts": None if n == 7 else ["A."],
        }
        with store_at(3 * DAY * (n % 5 == 0)):
            ask(
                guard,
                (0.1, 0.6, 0.95)[n % 3],
                f"{('red', 'blue')[n // 3 % 2]} {n % 12}",
                id=str(n),
                **more,
            )
        if n == 4:
            guard.queue.archive(older_than_days=0)
    ask(other, 0.6, "red 1")
    other.queue.resolve(ask(other, 0.95, "red 8", contexts=["A."]), grounded=True, reviewer="r")
    for id, grounded in [("1", True), ("5", True), ("5", False), ("6", False), ("10", True)]:
        guard.queue.resolve(id, grounded=grounded, reviewer="r")
    guard.queue.undo("r")
    for id in ("0", "5", "11"):
        guard.feedback(id, helpful=id == "11")


def test_every_filter_with_every_other_and_a_search_against_plain_sql(guard, make, monkeypatch):
    spread(guard, make(name="other"))
    store, yesterday = store_of(guard), datetime.now(UTC) - timedelta(1)
    assert rollups.catch_up(store) and causes.catch_up(store, 60)
    label = """(SELECT grounded FROM rg_labels l JOIN rg_records o ON o.pk = l.record
        WHERE o.guard = r.guard AND o.fingerprint = r.fingerprint
        AND l.pk NOT IN (SELECT label FROM rg_undos) ORDER BY l.pk DESC LIMIT 1)"""
    with store.write() as connection:
        run = connection.exec_driver_sql
        run("UPDATE rg_records SET coverage = pk / 20.0")
        digest = run("SELECT min(digest) FROM rg_causes WHERE guard = 'default'").scalar()

    def plainly(condition):
        query = f"""SELECT r.id FROM rg_records r JOIN rg_texts t ON t.record = r.pk
            LEFT JOIN rg_review_items i ON i.pk = r.item WHERE r.guard = 'default' AND {condition}
            ORDER BY r.created_at DESC"""
        with store.read() as connection:
            return connection.scalars(sa.text(query)).all()

    conditions = {
        ("search", "RED"): "t.answer LIKE '%red%'",
        ("action", "flag_or_block"): "action <> 'pass'",
        ("served", "original"): "served = 'original'",
        ("grounding", "unsupported"): "grounding = 'unsupported'",
        ("review", "pending"): "i.status = 'pending'",
        ("review", "archived"): "i.status = 'archived'",
        ("review", "labelled"): f"{label} IS NOT NULL",
        ("review", "grounded"): label,
        ("review", "ungrounded"): f"NOT {label}",
        ("reason", "blocked"): "i.reason = 'blocked'",
        ("complaint", True): "r.pk IN (SELECT record FROM rg_feedback WHERE NOT helpful)",
        ("tag", "faq"): "CAST(r.id AS INTEGER) % 2 = 0",
        ("user_id", "u1"): "user_id = 'u1'",
        ("session_id", "s2"): "session_id = 's2'",
        ("behind", digest): f"r.pk IN (SELECT record FROM rg_causes WHERE digest = '{digest}')",
        ("min_risk", 0.6): "risk >= 0.6",
        ("max_risk", 0.6): "risk <= 0.6",
        ("max_coverage", 0.52): "coverage <= 0.52",
        ("since", yesterday): f"r.created_at >= {yesterday.timestamp()}",
        ("until", yesterday): f"r.created_at < {yesterday.timestamp()}",
    }
    assert {name for name, _ in conditions} == Filter.model_fields.keys()
    matches = {each: plainly(condition) for each, condition in conditions.items()}
    assert all(0 < len(ids) < 18 for ids in matches.values()), matches
    for first, second in combinations_with_replacement(conditions, 2):
        if first == second or first[0] != second[0]:
            page = browse(store, Filter(**dict([first, second])), timeout=60)
            expected = [id for id in matches[first] if id in matches[second]]
            assert ([row.id for row in page.rows], page.count) == (expected, len(expected)), (
                first,
                second,
            )

    assert [listed(guard, tag=tag) for tag in ("größe", 'say "faq"', "f%")] == [
        "117315",
        "1713915",
        "",
    ]
    monkeypatch.setattr(module, "_MOST_COUNTED", 5)
    page = browse(store, limit=2)
    assert (page.count, page.counted_all, len(page.rows)) == (5, False, 2)


def test_private_ids_are_found_as_the_user_knows_them(make):
    guard = make(redact_key="a key that is long enough to be one")
    ids = {"user_id": "ann@shop.example", "session_id": "4111111111111111"}
    id = ask(guard, 0.1, "for bob@shop.example", **ids)
    assert guard.get(id).user_id != ids["user_id"]
    for name, value in [*ids.items(), ("search", ids["user_id"]), ("search", "bob@shop.example")]:
        found = browse(store_of(guard), Filter(**{name: value}), redact=guard.settings.redact)
        assert found.count == 1, name


def test_search_takes_words_literally_and_in_any_case(guard):
    ask(guard, 0.1, "Refunds are 100% [é]", id="1a", question="How LONG?")
    ask(guard, 0.1, "Возврат за 100 дней", id="2b", user_id="user-7")
    ask(guard, 0.95, "we don’t", id="3c")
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
        ("user-7", "2b"),
        ("“Refunds are”", "1a"),
        ('"we DON\'T"', "3c"),
        ("reliable answer", "3c"),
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
