"""`rag-guard learn`, on files and on the store."""

import json
import random
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

from rag_guard.review.learning import labels, study
from rag_guard.settings import Settings
from rag_guard.store import Store, records
from rag_guard.types.record import ClaimLabel
from tests.core.doubles import ASKED, RIGHT, WRONG
from tests.evaluation.support import saved
from tests.learning.kit import row, rows
from tests.review.traffic import DAY, store_at

GUESS = "tests.learning.kit:Guess"
SETTINGS = Path("rag_guard.toml")


def checked(guard, given, **options):
    return guard.check(**{n: given[n] for n in ("question", "contexts", "answer")}, **options)


def stored_labels(fewest=0):
    left_out, store = Counter(), Store.of(Settings.load())
    with mock.patch.object(labels, "FEWEST", fewest):
        found = labels.from_store(store, 90, left_out)
    store.close()
    return found, left_out


def test_apply_teaches_the_guard_and_one_line_rolls_it_back(cli, make_guard):
    SETTINGS.write_text("# Ours.\nflag_at = { learned = 0.001 }\n")
    file = saved("a.jsonl", [*rows(), row(0, None)])
    found = cli("learn", file, "--apply", "--json").json
    assert found["auc_after"] > 0.95 > found["auc_before"] and found["gain_interval"][0] > 0
    assert (found["labels"], found["block_at"], found["applied"]) == (60, 0.95, True)
    assert found["left_out"] == {"they have no label in the column hallucinated": 1}
    name = Path(found["file"]).name
    assert SETTINGS.read_text().splitlines()[::2] == ["# Ours.", f'learned = "{name}"']
    assert Settings.load().flag_at == {}
    assert "warehouse" not in Path(name).read_text()

    guard = make_guard()
    assert [checked(guard, row(99, bad)).action for bad in (True, False)] == ["flag", "pass"]
    assert guard.check(answer=WRONG, **ASKED).action == "block"
    later = cli("calibrate", saved("b.jsonl", rows(4)), "--json").json
    assert later["scorer"] == "learned" and later["model"] in name
    assert "was not given" in later["notes"][0]
    again = cli("learn", file, "--apply")
    assert "not beyond chance" in again.err and Settings.load().learned.name == name

    SETTINGS.write_text(SETTINGS.read_text().replace(f'learned = "{name}"', ""))
    assert checked(make_guard(), row(99, True)).action == "pass"


def test_labels_that_say_nothing_change_nothing(cli):
    coins = random.Random(0).sample([True, False] * 30, 60)
    file = saved("a.jsonl", [each | {"hallucinated": coins.pop()} for each in rows()])
    found = cli("learn", file, "--apply", "--json").json
    assert (found["beyond_chance"], found["applied"]) == (False, False)
    assert [path.name for path in Path().iterdir()] == ["a.jsonl"]


def test_it_blocks_without_proof_only_under_the_bound_and_tags_need_force(cli, make_guard):
    SETTINGS.write_text(f'inline = "{GUESS}"\n[tag_thresholds.health]\nflag_at = 0.1\n')
    command = ("learn", saved("a.jsonl", rows()), "--apply", "--max-false-block", "0.1")
    refused = cli(*command)
    assert (refused.code, "--force" in refused.err, Settings.load().learned) == (1, True, None)
    found = cli(*command, "--force", "--json").json
    assert found["block_at"] < 0.94 and found["proposed"]["false_blocks"]["high"] <= 0.1
    verdict = checked(make_guard(), row(99, True))
    assert (verdict.action, len(verdict.reasons)) == ("block", 1)


def test_scorers_are_compared_on_the_same_labels(cli):
    command = ("learn", saved("a.jsonl", rows()), "--scorer", "quick", "--scorer", GUESS)
    first, second = cli(*command, "--json").json["scorers"]
    assert (first["scorer"], second["scorer"]) == ("quick", "guess")
    assert second["auc_before"] != first["auc_before"]
    assert second["lead_over_first"] == pytest.approx(second["auc_after"] - first["auc_after"])
    assert "one --scorer" in cli(*command, "--apply").err


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, (), "there are 1 grounded and 2 ungrounded ones, from 3 conversations"),
        ({"session_id": 7}, (), "from 1 conversations"),
        ({"hallucinated": None}, (), "no label in the column hallucinated: 3"),
        ({"spans": ["word"]}, (), "line 1: spans: must list objects"),
        ({"spans": [{"start": 900, "end": 901}]}, (), "no part of the answer"),
        ({"sample_weight": 0}, (), "sample_weight: must be above 0"),
        ({}, ("--max-false-block", "2"), "--max-false-block"),
        ({}, ("--scorer", "openai:judge"), "a judge gives no risk"),
    ],
)
def test_what_cannot_be_learned_from_is_explained(cli, server, change, options, message):
    result = cli("learn", saved("a.jsonl", [each | change for each in rows(3)]), *options)
    assert (result.code, message in result.err, server.calls) == (2, True, []), result.err


def test_the_background_judge_teaches_the_inline_check(cli, make_guard, server, monkeypatch):
    for module in (labels, study):
        monkeypatch.setattr(module, "FEWEST", 10)
    guard = make_guard(background="openai:judge", sample_rate=1)
    for number in range(20):
        given = row(number, faulty=number % 2 == 1)
        checked(guard, given | ({} if number % 2 else {"answer": given["contexts"][0]}))
    assert guard.flush(60)
    found = cli("learn", "--json").json
    assert (found["labelled_by"], found["auc_after"]) == ({"judge": 20}, 1)


def test_reviewers_outrank_the_judge_and_samples_carry_their_weights(database, make_guard, server):
    guard = make_guard(background="openai:judge", sample_rate=0.5)
    answer = f"{WRONG} {RIGHT}"
    repeats = [guard.check(answer=answer, **ASKED).id for _ in range(2)]
    guard.check(answer=f"{RIGHT} {WRONG}", **ASKED)
    passed = [guard.check(answer=RIGHT, id=f"id-{n}", **ASKED).id for n in range(8)]
    assert guard.flush(60)
    part = ClaimLabel(start=0, end=len(WRONG), grounded=True)
    guard.queue.resolve(repeats[0], grounded=True, reviewer="a", claims=[part])
    unread = [id for id in passed if not guard.get(id).background]
    guard.queue.resolve(unread[0], grounded=True, reviewer="a")

    first, repeat, judged, *others = stored_labels()[0]
    for each in (first, repeat):
        assert (each.by, each.grounded, each.claims, each.weight) == ("reviewers", True, (part,), 1)
    assert (judged.by, [claim.grounded for claim in judged.claims]) == ("judge", [True, False])
    assert Counter(each.weight for each in others) == {2: 8 - len(unread), None: 1}


def test_verdicts_on_texts_that_outlived_their_peers_are_left_out(make_guard, server):
    guard = make_guard(background="openai:judge", sample_rate=1)
    with store_at(9 * DAY):
        guard.check(answer=WRONG, **ASKED)
    with store_at(8 * DAY):
        guard.check(answer=RIGHT, **ASKED)
    guard.check(answer=RIGHT, **ASKED)
    assert guard.flush(60)
    with guard._store.write() as connection:
        records.expire_texts(connection)
    found, left_out = stored_labels()
    assert (len(found), list(left_out.values())) == (1, [1, 1])
    assert "biased" in json.dumps(left_out)


def test_audits_measure_and_else_all_labels_do_by_their_action(make_guard):
    guard = make_guard(audit_rate=0)
    blocked = [guard.check(answer=WRONG, **ASKED).id for _ in range(3)]
    guard.queue.resolve(blocked[0], grounded=False, reviewer="a")
    guard = make_guard(audit_rate=1)
    passed = guard.check(answer=RIGHT, **ASKED).id
    assert [each.weight for each in stored_labels(1)[0]] == [None]
    guard.queue.resolve(passed, grounded=True, reviewer="a")
    assert [(e.weight, e.chosen) for e in stored_labels()[0]] == [(None, False), (1, False)]
    assert [(e.weight, e.chosen) for e in stored_labels(1)[0]] == [(3, True), (1, True)]


def test_labels_on_doubted_answers_alone_are_counted_and_refused(cli, make_guard):
    guard = make_guard(audit_rate=0)
    guard.check(**ASKED, answer=RIGHT)
    guard.queue.resolve(guard.check(**ASKED, answer=WRONG).id, grounded=False, reviewer="a")
    said = cli("learn").err
    assert "on answers that passed: it takes 30" in said and "Labels in all: 1." in said


def test_labels_that_the_queue_chose_never_add_blocks(cli):
    file = saved("a.jsonl", [each | {"origin": "reviewed"} for each in rows()])
    shown = cli("learn", file, "--max-false-block", "0.1").out
    assert "block_at = 0.95" in shown and "not drawn at random" in shown
