import threading
from collections import Counter

import pytest
import sqlalchemy as sa

from benchmarks.simulation import Lottery
from rag_guard import Action, InputError
from rag_guard.monitoring.trends import trends
from rag_guard.settings import Settings
from rag_guard.store import audits, records, sampling, tables
from tests.review.traffic import DAY, ask, later, store_at
from tests.stores import listening, store_of


def drawn(guard):
    query = sa.select(tables.records.c.id, tables.audits).join_from(tables.audits, tables.records)
    with store_of(guard).read() as connection:
        return {row.id: row for row in connection.execute(query.order_by(tables.audits.c.turn))}


def estimate(guard):
    return trends(store_of(guard)).ungrounded


def test_by_default_one_passed_answer_in_a_hundred_is_a_candidate():
    settings = Settings.model_construct()
    counts = Counter(
        action
        for n in range(20_000)
        for action in Action
        if sampling.candidate(str(n), action, settings)
    )
    assert 160 < counts["pass"] < 240
    assert 1_850 < counts["flag"] == counts["block"] < 2_150


def test_an_audit_keeps_its_chance_and_its_texts_and_others_keep_neither(database, make):
    guard = make(audit_rate=0.5, keep_texts_days=0, reviews_per_day=25)
    stored = [guard.get(ask(guard, 0.1, n, id=str(n))) for n in range(30)]
    with store_of(guard).write() as connection:
        records.expire_texts(connection)
    stored = [guard.get(record.id) for record in stored]
    audited = {record.id for record in stored if record.audit_chance}
    assert len(audited) == 5
    assert audited == {record.id for record in stored if record.answer}
    assert {(i.id, i.reason) for i in guard.queue.pending()} == {(id, "audit") for id in audited}
    assert {record.audit_chance for record in stored} == {
        None,
        sorted(sampling.ticket(str(n), "audit") for n in range(30))[5],
    }


def test_an_ordinary_passed_answer_costs_no_query_for_audits_or_rollups(make):
    guard, statements = make(audit_rate=0.01), []

    def note(statement):
        if threading.current_thread().name.endswith("writer"):
            statements.append(statement.split(" (")[0])

    with listening(sa.Pool, "checkout", lambda driver, *_: driver.set_trace_callback(note)):
        ask(guard, 0.1, id="ordinary")
    inserts = [f"INSERT INTO rg_{name}" for name in ("records", "texts", "assessments")]
    assert sorted(statements) == sorted(["BEGIN IMMEDIATE", *inserts, "COMMIT"])


def test_the_store_draws_the_same_audits_as_the_simulation(database, make):
    guard = make(audit_rate=0.5, reviews_per_day=15)
    lottery, key = Lottery(guard.settings), 0
    for day, size in enumerate((45, 21)):
        with store_at((3 - day) * DAY):
            for _ in range(size):
                action = list(Action)[key % 3]
                ask(guard, (0.1, 0.6, 0.95)[key % 3], key, id=str(key))
                lottery.offer(key, str(key), day, action)
                key += 1
    expected = {str(k): lottery.chances[group] for group, ks in lottery.drawn.items() for k in ks}
    assert {id: row.chance for id, row in drawn(guard).items()} == expected
    assert max(Counter(row.day for row in drawn(guard).values()).values()) == 5


def test_the_cap_holds_among_several_writers(database, make):
    guards = [make(audit_rate=1, reviews_per_day=50) for _ in range(3)]

    def serve(guard, start):
        for n in range(start, 45, 3):
            ask(guard, 0.1, n, id=str(n))
        guard.flush()

    threads = [threading.Thread(target=serve, args=(g, n)) for n, g in enumerate(guards)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    by_ticket = sorted(map(str, range(45)), key=lambda id: sampling.ticket(id, "audit"))
    assert list(drawn(guards[0])) == by_ticket[:10]
    assert len(guards[0].queue.pending()) == 10


def test_weighting_by_the_lowered_chance_is_unbiased():
    settings, totals = Settings.model_construct(audit_rate=1, reviews_per_day=50), []
    for run in range(400):
        lottery = Lottery(settings)
        for key in range(200):
            lottery.offer(key, f"{run}/{key}", 0, Action.PASS)
        totals.append(len(lottery.drawn[0, "pass"]) / lottery.chances[0, "pass"])
    assert sum(totals) / len(totals) == pytest.approx(200, rel=0.05)


def test_audits_get_their_share_however_much_else_waits(database, make):
    doubtful, guard = make(), make(audit_rate=1)
    for n in range(9):
        ask(doubtful, 0.95, n)
        ask(guard, 0.1, n)
    reasons = []
    for _ in range(9):
        item = guard.queue.take("a")
        reasons.append(item.reason)
        guard.queue.resolve(item.id, grounded=True, reviewer="a")
    assert reasons == ["blocked", "blocked", "audit"] * 3


def test_labels_given_in_order_of_risk_do_not_bias_the_estimate(database, make):
    guard = make(audit_rate=1, audit_share=1)
    risks = {ask(guard, 0.8 if n % 2 else 0.6, n, id=str(n)): n % 2 for n in range(40)}
    for item in guard.queue.pending(20):
        guard.queue.resolve(item.id, grounded=False, reviewer="a")
    assert estimate(guard).audits < 4

    for _ in range(10):
        item = guard.queue.take("a")
        guard.queue.resolve(item.id, grounded=True, reviewer="a")
    found = estimate(guard)
    first = list(drawn(guard))[: found.audits]
    assert found.rate.value == pytest.approx(sum(risks[id] for id in first) / len(first))
    assert found.rate.low < 0.5 < found.rate.high
    assert found.audits + found.waiting == 40


def test_one_label_counts_for_every_audited_repeat_until_it_is_undone(database, make):
    guard = make(audit_rate=1)
    repeats, other = [ask(guard, 0.1) for _ in range(3)], ask(guard, 0.1, "other")
    guard.queue.resolve(other, grounded=True, reviewer="a")
    guard.queue.resolve(repeats[1], grounded=False, reviewer="a")
    assert (estimate(guard).rate.value, estimate(guard).audits) == (0.75, 4)
    guard.queue.undo("a")
    assert (estimate(guard).rate.value, estimate(guard).waiting) == (0, 3)
    assert guard.queue.take("a").count == 3


def test_an_audited_unchecked_answer_is_reviewed_by_itself(database, make):
    guard = make(audit_rate=1)
    first, second = (ask(guard, 0.1, n, contexts=None) for n in "ab")
    guard.queue.resolve(first, grounded=False, reviewer="a")
    assert [item.id for item in guard.queue.pending()] == [second]
    assert drawn(guard)[second].grounded is None


def test_a_skipped_audit_widens_the_interval_and_holds_up_no_other(database, make):
    guard = make(audit_rate=1)
    for n in range(10):
        ask(guard, 0.1, n)
    guard.queue.skip(guard.queue.take("a").id, reviewer="a")
    while item := guard.queue.take("a"):
        guard.queue.resolve(item.id, grounded=True, reviewer="a")
    found = estimate(guard)
    assert (found.audits, found.waiting, found.rate.value) == (9, 1, 0)
    assert found.rate.high == pytest.approx(0.445, abs=0.001)  # As for one in ten.


def test_archiving_spares_audits_unless_it_goes_by_age_alone(database, make):
    guard = make(audit_rate=1)
    flagged, _ = ask(guard, 0.6), ask(guard, 0.1)
    done = guard.queue.archive(older_than_days=0)
    assert (done.items, done.answers, done.audits_kept) == (0, 0, 2)
    with pytest.raises(InputError, match="age alone"):
        guard.queue.archive(older_than_days=0, reason="audit", below_risk=0.5)
    assert guard.queue.archive(older_than_days=0, reason="audit").items == 1
    guard.queue.resolve(flagged, grounded=False, reviewer="a")
    assert (estimate(guard).rate, estimate(guard).audits) == (None, 0)


def test_audits_that_nobody_reaches_lapse_and_their_texts_expire(database, make):
    guard = make(audit_rate=1)
    passed, flagged = ask(guard, 0.1), ask(guard, 0.6)
    with later(audits.LAPSE_DAYS * DAY + 1), store_of(guard).write() as connection:
        audits.lapse(connection, "default")
        records.expire_texts(connection)
    assert [item.id for item in guard.queue.pending()] == [flagged]
    assert (guard.get(passed).answer, bool(guard.get(flagged).answer)) == (None, True)


@pytest.mark.parametrize("skipped", [False, True])
def test_the_texts_of_an_archived_audit_expire(database, make, skipped):
    guard = make(audit_rate=1)
    passed = ask(guard, 0.1)
    if skipped:
        guard.queue.skip(passed, reviewer="a")
    assert guard.queue.archive(older_than_days=0, reason="audit").items == 1
    with later(400 * DAY), store_of(guard).write() as connection:
        records.expire_texts(connection)
    assert guard.get(passed).answer is None


def test_an_archived_audit_that_is_brought_back_counts_again(database, make):
    guard = make(audit_rate=1)
    passed = ask(guard, 0.1)
    guard.queue.archive(older_than_days=0, reason="audit")
    assert guard.queue.unarchive().items == 1
    with later(400 * DAY), store_of(guard).write() as connection:
        records.expire_texts(connection)
    assert guard.queue.take("a").answer
    guard.queue.resolve(passed, grounded=True, reviewer="a")
    assert estimate(guard).audits == 1


def test_archiving_old_audits_spares_a_newer_repeat(database, make):
    guard = make(audit_rate=1)
    with store_at(9 * DAY):
        ask(guard, 0.1)
    repeat = ask(guard, 0.1)
    assert guard.queue.archive(older_than_days=7, reason="audit").audits_kept == 1
    assert guard.queue.take("a").id == repeat


def test_a_skipped_audit_goes_to_another_reviewer_however_long_the_queue(database, make):
    audit, guard = ask(make(audit_rate=1), 0.1), make()
    for number in range(4):
        ask(guard, 0.6, number)
    guard.queue.skip(audit, reviewer="a")
    assert [guard.queue.take(name).id for name in "bcd"][-1] == audit
