import re

from rag_guard import Assessment, Claim, ClaimLabel, Evidence, Passage, ToolCall
from rag_guard.store import audits, bulk, causes, rollups, tables
from rag_guard.store.browse import Filter, browse
from tests.core.doubles import Calls
from tests.review.traffic import DAY, store_at
from tests.stores import store_of

POLICY, PRICES = Passage(text="Thirty days.", id="policy.md"), Passage(text="Ten dollars.")
STOCK = Passage(text="Error: timeout", origin="tool", call=ToolCall(name="stock", failed=True))


def by_first_word(exchange):
    """ "contradicted 1" cites the second passage."""
    status, *cited = exchange.answer.split()
    if status == "abstained":
        return Assessment(grounding="abstained")
    evidence = [Evidence(passage=int(n), start=0, end=3) for n in cited]
    return Assessment.of(
        [Claim(text=status, start=0, end=len(status), status=status, evidence=evidence)]
    )


def ranked(guard, **among):
    store = store_of(guard)
    assert guard.flush() and rollups.catch_up(store) and causes.catch_up(store, 60)
    with store.read() as connection:
        found = [
            causes.ranking(connection, "default", k, Filter(**among)) for k in causes.CauseKind
        ]
    for cause in (cause for each in found if not each.since for cause in each.causes):
        assert (
            browse(store, Filter(behind=cause.digest, **among), timeout=60).count == cause.answers
        )
    return [{cause.name: cause.answers for cause in each.causes} for each in found]


def test_what_stands_behind_faults_follows_checks_labels_and_purges(database, make, monkeypatch):
    guard = make(inline=Calls(by_first_word), off_topic=False)

    def ask(answer, question="Why?", contexts=(POLICY, PRICES), **more):
        return guard.check(question=question, answer=answer, contexts=contexts, **more).id

    with store_at(9 * DAY):
        ask("contradicted 1", tags=["old"])
    mistaken, _, missed = ask("contradicted 0"), ask("contradicted 0"), ask("supported 1")
    ask("unsupported", "Is it in stock?", [POLICY, STOCK], user_id="leaves")
    ask("abstained", "is it in  STOCK", user_id="leaves")
    ask("abstained", "Yes!", history=[("assistant", "Shall I look?")])
    policy, question = "policy.md: Thirty days.", {"is it in  STOCK": 2}
    assert ranked(guard) == [{policy: 2, "Ten dollars.": 1}, {"stock": 1}, question]
    assert ranked(guard, tag="old") == [{"Ten dollars.": 1}, {}, {}]
    assert ranked(guard, since=guard.get(mistaken).created_at)[0] == {policy: 2}

    guard.queue.resolve(mistaken, grounded=True, reviewer="a")
    guard.queue.resolve(
        missed, grounded=False, reviewer="a", claims=[ClaimLabel(start=0, end=9, grounded=False)]
    )
    ask("supported 1")
    assert ranked(guard)[0] == {"Ten dollars.": 3}
    guard.queue.undo("a", mistaken)
    assert ranked(guard)[0] == {"Ten dollars.": 3, policy: 2}
    with monkeypatch.context() as patch:
        patch.setattr(causes, "LATEST", 1)
        assert ranked(guard)[0] == {"Ten dollars.": 1}

    store = store_of(guard)
    bulk.purge(store, bulk.of_user(store, "leaves"))
    assert ranked(guard)[1:] == [{}, {}]
    with store.read() as connection:
        assert "policy" not in str(connection.execute(tables.causes.select()).all())


def test_a_question_with_a_supported_claim_found_evidence(make):
    def by_word(exchange):
        words = re.finditer(r"\w+", exchange.answer)
        return Assessment.of(
            [Claim(text=m[0], start=m.start(), end=m.end(), status=m[0]) for m in words]
        )

    guard = make(inline=Calls(by_word), off_topic=False)
    for question, first in [("Found?", "supported"), ("Missing?", "undecided")]:
        guard.check(question=question, answer=f"{first} unsupported", contexts=[POLICY])
    assert ranked(guard)[2] == {"Missing?": 1}


def test_repeats_wait_again_when_their_label_is_purged(database, make):
    guard = make(inline=Calls(by_first_word), off_topic=False, audit_rate=1)
    store = store_of(guard)
    for user in ("leaves", "stays"):
        guard.check(id=user, user_id=user, answer="contradicted 0", contexts=[POLICY])
    guard.queue.resolve("leaves", grounded=True, reviewer="a")
    assert ranked(guard)[0] == {}
    bulk.purge(store, bulk.of_user(store, "leaves"))
    assert [(item.id, item.count, item.label) for item in guard.queue.pending()] == [
        ("stays", 1, None)
    ]
    assert ranked(guard)[0] == {"policy.md: Thirty days.": 1}
    with store.read() as connection:
        assert [each.grounded for each in audits.audits_since(connection, "default", 0)] == [None]


def test_a_later_check_has_the_last_word(make):
    def contrary(exchange):
        other = "supported 0" if "contra" in exchange.answer else "contradicted 1"
        return by_first_word(exchange.model_copy(update={"answer": other}))

    guard = make(inline=Calls(by_first_word), background=Calls(contrary), sample_rate=1)
    for answer in ("contradicted 0", "supported 0"):
        guard.check(answer=answer, contexts=[POLICY, PRICES])
    assert ranked(guard)[0] == {"Ten dollars.": 1}
