import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rag_guard import ClaimLabel, InputError, LabelConflict, ReviewItem
from rag_guard.store import bulk, holds, queue, records, rollups, tables, tokens
from rag_guard.store.queue_stats import queue_status
from tests.core.doubles import Collect
from tests.review.traffic import DAY, Stated, ask, later, store_at
from tests.stores import stop_worker, store_of


def ids(guard):
    return [item.id for item in guard.queue.pending()]


def label(guard, id, grounded=False, reviewer="a", **more):
    return guard.queue.resolve(id, grounded=grounded, reviewer=reviewer, **more)


def test_blocks_and_complaints_come_first_and_then_risk(guard):
    for risk in (0.6, 0.1, 0.95, 0.8, 0.55, 0.2):
        ask(guard, risk, id=str(risk))
    guard.feedback("0.1", helpful=False)
    guard.feedback("0.55", helpful=False)
    guard.feedback("0.2", helpful=True)
    assert ids(guard) == ["0.95", "0.55", "0.1", "0.8", "0.6"]
    assert [item.urgent for item in guard.queue.pending()] == [True, True, True, False, False]


def test_repeats_fold_and_one_label_closes_them(guard):
    first, second = ask(guard, 0.6), ask(guard, 0.6)
    other = ask(guard, 0.6, contexts=["Another passage."])
    assert [(i.id, i.count) for i in guard.queue.pending()] == [(first, 2), (other, 1)]
    label(guard, second)
    assert ids(guard) == [other]
    assert queue_status(store_of(guard)).archived_answers == 0
    assert (guard.get(first).label.given_on, guard.get(other).label) == (second, None)

    later_one = ask(guard, 0.6)
    assert rollups.catch_up(store_of(guard)) and ids(guard) == [other]
    stop_worker(guard)
    ask(guard, 0.6)
    guard.queue.skip(other, reviewer="b")
    assert guard.queue.take("b") is None
    label(guard, later_one, grounded=True, reviewer="b")
    assert [each.grounded for each in guard.get(first).labels] == [False, True]
    assert guard.queue.undo("b", first).label.reviewer == "a"
    guard.queue.undo("a")
    assert {i.id: i.count for i in guard.queue.pending()} == {first: 4, other: 1}


def test_of_two_labels_sent_together_one_is_refused(guard, make):
    queues, line = [guard.queue, make().queue], threading.Barrier(2)

    def send(n, id):
        line.wait()
        try:
            return queues[n].resolve(id, grounded=bool(n), reviewer=str(n), revision=0)
        except LabelConflict as error:
            return error.revision

    with ThreadPoolExecutor(2) as pool:
        for number in range(4):
            copies = [ask(guard, 0.6, number) for _ in queues]
            sent = list(pool.map(send, (0, 1), copies if number % 2 else copies[:1] * 2))
            assert sent.count(1) == len(guard.get(copies[0]).labels) == 1
    winner = guard.get(copies[0]).label.reviewer
    with pytest.raises(LabelConflict, match="You labelled"):
        guard.queue.undo(winner, copies[0], revision=0)
    assert guard.queue.undo(winner, copies[0], revision=1).label is None


def test_claim_labels_are_stored_in_order_and_exported(make, database):
    guard = make(redact=str.upper)
    id = ask(guard, 0.6)
    right = ClaimLabel(start=0, end=3, grounded=True)
    wrong = ClaimLabel(start=4, end=9, grounded=False)
    for grounded, claims in [
        (True, [wrong]),
        (False, [wrong, wrong]),
        (False, [{"start": 3, "end": 3, "grounded": False}]),
        (False, [{"start": 3, "end": 99, "grounded": False}]),
        (False, [{"start": -1, "end": 2, "grounded": False}]),
        (False, "text"),
    ]:
        with pytest.raises(InputError, match="claims: "):
            label(guard, id, grounded, claims=claims)
    assert guard.get(id).labels == ()
    assert label(guard, id, claims=[wrong, right]).claims == (right, wrong)
    assert guard.get(id).label.claims == (right, wrong)
    (exported,) = bulk.export(store_of(guard), bulk.selection(None))
    assert exported["labels"][0]["claims"] == [dict(right), dict(wrong)]


def test_a_label_on_unchecked_answers_holds_only_for_the_one_shown(guard):
    shown, own, rest = (ask(guard, 0.1, n, contexts=None) for n in "abc")
    label(guard, own)
    assert [(i.id, i.count) for i in guard.queue.pending()] == [(shown, 2)]
    label(guard, shown)
    assert (ids(guard), guard.get(rest).labels) == ([], ())
    assert queue_status(store_of(guard)).archived_answers == 1
    guard.queue.undo("a")
    assert [(i.id, i.count) for i in guard.queue.pending()] == [(shown, 2)]
    assert queue_status(store_of(guard)).archived_answers == 0


def test_a_complaint_brings_back_an_answer_that_went_unreviewed(guard):
    shown, other = (ask(guard, 0.1, n, contexts=None) for n in "ab")
    label(guard, shown)
    guard.feedback(shown, helpful=False)
    guard.feedback(other, helpful=False)
    assert ids(guard) == [other]


def test_reviewers_in_several_guards_never_get_the_same_item(guard, make):
    expected = {ask(guard, 0.6, n) for n in range(24)}
    taken = []

    def review(name):
        own = make().queue
        while item := own.take(name):
            taken.append(item.id)
            own.resolve(item.id, grounded=True, reviewer=name)

    threads = [threading.Thread(target=review, args=(name,)) for name in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(taken) == sorted(expected)


def test_a_hold_is_kept_until_it_is_abandoned(guard):
    first, second = ask(guard, 0.8), ask(guard, 0.6)
    take = guard.queue.take
    assert [take(name).id for name in "aab"] == [first, first, second]
    assert take("c") is None
    with later(holds.HOLD_SECONDS + 1):
        assert take("c").id == first
        assert take("a").id == second
    guard.queue.release("c")
    assert guard.queue.get(first).held_by is None
    tokens.revoke(store_of(guard), "a")
    assert guard.queue.get(second).held_by is None


def test_a_skipped_item_goes_to_the_others_and_comes_back_later(guard):
    id = ask(guard, 0.8)
    guard.queue.skip(guard.queue.take("a").id, reviewer="a")
    assert guard.queue.take("a") is None
    assert guard.queue.take("b").id == id
    guard.queue.skip(id, reviewer="a")
    assert guard.queue.get(id).held_by == "b"
    with later(holds.SKIP_SECONDS + 1):
        assert guard.queue.take("a").id == id


def test_guards_on_one_store_keep_their_queues_apart(guard, make):
    other = make(name="other")
    mine, theirs = ask(guard, 0.8), ask(other, 0.8)
    assert (guard.queue.take("a").id, other.queue.take("a").id) == (mine, theirs)
    label(guard, mine)
    assert other.queue.undo("a") is None
    assert other.queue.get(theirs).held_by == "a"


def test_labels_are_a_history_and_undo_adds_to_it(guard):
    id = ask(guard, 0.8)
    first = label(guard, id, correction="Right.", note="Why.", issues=["invented"], rating=2)
    label(guard, id, grounded=True, reviewer="b")
    assert guard.get(id).labels[0] == first
    assert guard.get(id).label.reviewer == "b"

    record = guard.queue.undo("b")
    assert (record.label, ids(guard)) == (first, [])
    assert not isinstance(record, ReviewItem)
    assert guard.queue.undo("b") is None

    item = guard.queue.undo("a", id)
    assert (item.label, item.held_by) == (None, "a")
    assert [each.reviewer for each in item.undone_labels if each.undone_at] == ["a", "b"]
    assert guard.queue.take("b") is None


def test_undo_corrects_the_forwarded_scores(database, make):
    sink = Collect()
    guard = make(sinks=[sink])
    id = ask(guard, 0.8)

    def received():
        assert guard.flush()
        latest = {score.id: score for score in sink.scores if score.name.startswith("review")}
        return {score.name: score.value for score in latest.values()}

    label(guard, id, grounded=True)
    label(guard, id, rating=1, issues=["tone", "invented"])
    assert received() == {
        "review_grounded": False,
        "review_rating": 1,
        "review_issues": "tone, invented",
    }
    guard.queue.undo("a")
    assert received() == {
        "review_grounded": True,
        "review_rating": "withdrawn",
        "review_issues": "withdrawn",
    }
    guard.queue.undo("a")
    assert set(received().values()) == {"withdrawn"}


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"reviewer": " "}, "reviewer"),
        ({"rating": 6}, "rating"),
        ({"issues": ["nonsense"]}, "issues"),
        ({"grounded": None}, "grounded"),
        ({"note": "x" * 100_001}, "note"),
    ],
)
def test_a_bad_label_is_refused_and_changes_nothing(make, fault, named):
    guard = make()
    id = ask(guard, 0.8)
    with pytest.raises(InputError, match=named):
        label(guard, id, **fault)
    assert (ids(guard), guard.get(id).labels) == ([id], ())


def test_remarks_are_masked_and_storable(database, make):
    guard = make(redact=lambda text: text.replace("secret", "******"))
    id = ask(guard, 0.8)
    label(guard, id, note="a secret\0", correction="\ud800 secret", reviewer="a\0")
    stored = guard.get(id).label
    assert (stored.note, stored.correction) == ("a ******\ufffd", "\ufffd ******")
    with pytest.raises(InputError, match="no answer"):
        label(guard, "no\0such")


def test_archive_closes_what_matches_and_counts_it(guard):
    with store_at(10 * DAY):
        held, blocked, risky = ask(guard, 0.99), ask(guard, 0.95), ask(guard, 0.8)
        mild, _ = ask(guard, 0.6), ask(guard, 0.6)
    new = ask(guard, 0.55)
    guard.queue.take("a")

    done = guard.queue.archive(older_than_days=7, below_risk=0.7)
    assert (done.items, done.answers) == (1, 2)
    assert ids(guard) == [held, blocked, risky, new]
    assert guard.queue.archive(older_than_days=7, reason="blocked").items == 1
    assert guard.queue.archive(older_than_days=0).items == 2
    assert ids(guard) == [held]
    counted = queue_status(store_of(guard))
    assert (counted.archived_items, counted.archived_answers) == (4, 5)
    assert label(guard, mild) == guard.get(mild).label


def test_archiving_goes_by_the_latest_activity_counts_first_and_can_be_undone(guard):
    with store_at(10 * DAY):
        held, idle, judged, repeated, complained = (ask(guard, 0.8 - n / 20, n) for n in range(5))
        unchecked = ask(guard, 0.1, contexts=None)
    ask(guard, 0.8 - 3 / 20, 3)
    ask(guard, 0.1, "today", contexts=None)
    guard.queue.take("a")
    guard.feedback(complained, helpful=False)
    waiting = ids(guard)
    found = guard.queue.archive(older_than_days=7, dry_run=True)
    assert (found.items, found.active_kept, found.held_kept, ids(guard)) == (2, 3, 1, waiting)
    assert guard.queue.archive(older_than_days=7, below_risk=0.1, dry_run=True).risky_kept == 3
    done = guard.queue.archive(older_than_days=7)
    assert done.model_copy(update={"at": None}) == found
    assert {*ids(guard)} == {held, repeated, complained, unchecked}

    ask(guard, 0.8 - 1 / 20, 1)
    label(guard, judged)
    assert guard.queue.unarchive(done.at - 1).items == 0
    assert (guard.queue.unarchive().items, guard.queue.unarchive().items) == (1, 0)
    assert (guard.queue.get(idle).count, len(ids(guard))) == (2, 5)
    assert queue_status(store_of(guard)).archived_items == 1


def test_a_later_doubt_reorders_or_queues(database, make):
    class Harsher(Stated):
        name = "harsher"

        def score(self, exchange):
            risk = 0.95 if "bad" in exchange.answer else 0.01
            return super().score(exchange.model_copy(update={"answer": str(risk)}))

    guard = make(background=Harsher(), sample_rate=1, audit_rate=1)
    cleared, worse, missed = ask(guard, 0.8), ask(guard, 0.6, "bad"), ask(guard, 0.1, "bad")
    fine = ask(guard, 0.1)
    assert guard.flush()
    assert ids(guard) == [worse, missed, cleared, fine]
    assert [i.reason for i in guard.queue.pending()] == [
        "flagged",
        "background",
        "flagged",
        "audit",
    ]


def test_deleting_the_shown_answer_keeps_its_repeats_in_the_queue(guard):
    shown, repeat = ask(guard, 0.8), ask(guard, 0.8)
    with store_of(guard).write() as connection:
        pk = records.key_of(connection, "default", shown)
        queue.forget(connection, [pk])
        connection.execute(tables.records.delete().where(tables.records.c.pk == pk))
    assert [(i.id, i.count) for i in guard.queue.pending()] == [(repeat, 1)]


def test_a_complaint_takes_an_answer_out_of_its_archived_item(guard):
    shown, repeat = ask(guard, 0.8), ask(guard, 0.8)
    guard.queue.archive(older_than_days=0)
    guard.feedback(shown, helpful=False)
    items = tables.review_items
    query = items.join(tables.records, tables.records.c.pk == items.c.record).select()
    query = query.with_only_columns(tables.records.c.id, items.c.status, items.c["count"])
    with store_of(guard).read() as connection:
        found = set(map(tuple, connection.execute(query)))
    assert found == {(shown, "pending", 1), (repeat, "archived", 1)}


def test_many_long_tags_do_not_cost_the_record(guard):
    id = ask(guard, 0.8, tags=[f"{n}{hash(str(n))}" * 5 for n in range(90)])
    assert ids(guard) == [id]
