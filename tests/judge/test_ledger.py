"""The cache and the budget."""

import os
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from openai import OpenAI

import rag_guard
from rag_guard import Assessment, Judge
from rag_guard._util import deadline
from rag_guard.check.registry import find_judge
from rag_guard.scorers.judge import BUDGET_SPENT, prompt
from rag_guard.scorers.judge.ledger import Usage
from rag_guard.settings import Settings
from rag_guard.store import Store, counters
from rag_guard.store.ledger import StoreLedger, clear_cache
from rag_guard.worker import upkeep
from tests.judge.openai_server import OpenAIServer, completion, error, literal_judge
from tests.judge.shop import INVENTED, JUDGE, PASSAGES, REFUNDS, RETURNS, WRONG, check, exchange

DATABASE = ".rag_guard/store.db"


def totals(settings):
    with Store.of(settings).read() as connection:
        return counters.totals(connection, settings.name)


def cached():
    with closing(sqlite3.connect(DATABASE)) as connection:
        return connection.execute("SELECT count(*) FROM rg_cache").fetchone()[0]


def costing(tokens):
    return lambda call: completion(literal_judge(call), usage=(tokens - 100, 100))


def test_identical_work_is_answered_from_the_cache_by_any_guard_on_the_store(
    server, judged, database
):
    first, second = check(judged()), check(judged())
    assert len(server.calls) == 1
    assert (first.claims, first.relevancy) == (second.claims, second.relevancy)


def test_the_key_covers_content_model_options_endpoint_and_prompt(server, judged, monkeypatch):
    guard = judged()
    check(guard)
    check(guard, REFUNDS)
    check(guard, contexts=PASSAGES[::-1])
    check(guard, question="And returns?")
    check(judged(inline="openai:another"))
    check(judged(inline=Judge("judge", options={"seed": 1})))
    with OpenAIServer() as other:
        check(judged(inline=Judge("judge", client=OpenAI(base_url=other.url))))
    monkeypatch.setattr(prompt, "INSTRUCTIONS", "Be strict.")
    check(guard)
    assert (len(server.calls), len(other.calls)) == (7, 1)


def test_identical_calls_at_once_share_a_request(server):
    server.chat = lambda call: completion(literal_judge(call), delay=1)
    judge = Judge("judge")
    judge.load()
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(judge.score, [exchange()] * 4))
    assert {each.grounding for each in results} == {"supported"}
    assert len(server.calls) == 1


def test_a_damaged_entry_is_asked_again(server, judged):
    guard = judged()
    check(guard)
    with closing(sqlite3.connect(DATABASE)) as connection, connection:
        connection.execute("UPDATE rg_cache SET value = '{'")
    assert check(guard).grounding == "supported"
    assert len(server.calls) == 2


def test_replies_are_kept_no_longer_than_texts(server, judged):
    check(judged(keep_texts_days=0))
    assert cached() == 0
    guard = judged(keep_texts_days=0.05 / counters.DAY)
    check(guard)
    time.sleep(0.06)
    while upkeep.expire(Store.of(guard.settings)) < 1:
        pass
    assert cached() == 0


def test_clearing_the_cache_of_one_guard(server, judged):
    ours, theirs = judged(name="ours"), judged(name="theirs")
    check(ours), check(theirs)
    with Store.of(ours.settings).write() as connection:
        assert clear_cache(connection, "ours") == 1
    assert cached() == 1


def test_use_is_counted_and_priced(server, judged):
    guard = judged(judge_prices={"input": 2, "output": 10}, judge_budget_usd=1)
    check(guard), check(guard), check(guard, REFUNDS)
    expected = {"judge_calls": 2, "judge_tokens": 240, "judge_usd": 0.0008}
    assert totals(guard.settings) == pytest.approx(expected)


def test_a_rejected_call_is_free_and_a_wasted_or_uncounted_one_is_not(server, judged):
    guard = judged(judge_budget_tokens=100_000)
    server.chat = error(401)
    check(guard)
    assert totals(guard.settings)["judge_tokens"] == 0
    server.chat = completion("{", "length")
    check(guard)
    assert totals(guard.settings)["judge_tokens"] == 120
    server.chat = lambda call: completion(literal_judge(call), usage=None)
    assert check(guard).grounding == "supported"
    assert totals(guard.settings)["judge_tokens"] > 500


@pytest.mark.parametrize(
    "budget",
    [
        {"judge_budget_tokens": 4200},
        {"judge_budget_usd": 0.0042, "judge_prices": {"input": 1, "output": 1}},
    ],
)
def test_a_spent_budget_skips_and_counts_until_the_next_day(server, judged, monkeypatch, budget):
    server.chat = costing(1000)
    guard = judged(**budget)
    results = [check(guard, question=f"Can I return item {n}?") for n in range(5)]
    assert [each.cause for each in results] == [None] * 3 + [BUDGET_SPENT] * 2
    spent = totals(guard.settings)
    assert (spent["judge_tokens"], spent["judge_calls"], spent["judge_skipped"]) == (3000, 3, 2)
    assert check(guard, question="Can I return item 0?").grounding == "supported"

    tomorrow = counters.today() + 1
    monkeypatch.setattr(counters, "today", lambda: tomorrow)
    assert check(guard).grounding == "supported"


def test_a_skip_in_the_background_is_recorded(server, make_guard):
    guard = make_guard(background=Judge("judge"), sample_rate=1, judge_budget_tokens=0)
    verdict = check(guard)
    assert guard.flush()
    assert guard.get(verdict.id).background.cause == BUDGET_SPENT
    assert (totals(guard.settings)["judge_skipped"], server.calls) == (1, [])
    assert guard.queue.pending() == []


def test_guards_that_share_a_judge_keep_their_own_budgets(server, judged):
    judge = Judge("judge")
    poor, rich = judged(inline=judge, judge_budget_tokens=0), judged(inline=judge, name="rich")
    assert (check(poor).cause, check(rich).cause) == (BUDGET_SPENT, None)


SPENDER = """
import sys
from concurrent.futures import ThreadPoolExecutor
from rag_guard.scorers.judge.ledger import Usage
from rag_guard.settings import Settings
from rag_guard.store import Store
from rag_guard.store.ledger import StoreLedger

settings = Settings.load(judge_budget_tokens=5000)
ledger = StoreLedger(Store.of(settings), settings)

def spend(_):
    if settle := ledger.reserve(Usage(input=100)):
        settle(Usage(input=100))

print(flush=True)
sys.stdin.read()
with ThreadPoolExecutor(4) as threads:
    list(threads.map(spend, range(40)))
"""


def test_the_budget_holds_across_processes(database):
    settings = Settings.load()
    Store.of(settings).open()
    environment = {**os.environ, "PYTHONPATH": str(Path(rag_guard.__file__).parent.parent)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment}
    spenders = [subprocess.Popen([sys.executable, "-c", SPENDER], **pipes) for _ in range(2)]
    for spender in spenders:
        spender.stdout.readline()
        spender.stdout.close()
    for spender in spenders:
        spender.stdin.close()
    assert [spender.wait(60) for spender in spenders] == [0, 0]
    assert totals(settings) == {"judge_tokens": 5000, "judge_calls": 50, "judge_skipped": 30}


def test_a_reservation_holds_while_its_call_runs(database):
    settings = Settings.load(judge_budget_tokens=150)
    one, other = (StoreLedger(Store.of(settings), settings) for _ in range(2))
    settle = one.reserve(Usage(input=100))
    assert other.reserve(Usage(input=100)) is None
    settle(Usage(input=10))
    assert other.reserve(Usage(input=100))


def test_a_broken_store_changes_no_verdict_and_still_has_a_budget(server, judged):
    Path("file").touch()
    server.chat = costing(1000)
    settings = Settings.load(database_url="sqlite:///file/store.db", judge_budget_tokens=3200)
    judge = find_judge(settings, StoreLedger(Store.of(settings), settings), JUDGE)
    results = [judge.score(exchange(answer)) for answer in (RETURNS, INVENTED, REFUNDS)]
    assert [each.grounding for each in results] == ["supported", "unsupported", "unchecked"]
    assert results[2].cause == BUDGET_SPENT


def test_a_locked_store_costs_neither_the_deadline_nor_the_count(server):
    settings = Settings.load(judge_budget_tokens=100_000)
    store = Store.of(settings)
    store.open()
    judge = find_judge(settings, StoreLedger(store, settings), JUDGE)
    judge.load()
    with closing(sqlite3.connect(DATABASE)) as other:
        other.execute("BEGIN IMMEDIATE")
        for answer in (RETURNS, REFUNDS):
            with deadline.within(3):
                assert judge.score(exchange(answer)).grounding == "supported"
    give_up = time.monotonic() + 10
    while totals(settings) != {"judge_calls": 2, "judge_tokens": 240}:
        assert time.monotonic() < give_up, totals(settings)
        time.sleep(0.02)


def test_only_doubtful_answers_reach_an_inline_judge(server, judged):
    guard = judged(judge_min_risk=0.3)
    assert check(guard).action == "pass"
    assert server.calls == []
    assert check(guard, WRONG).action != "pass"
    assert len(server.calls) == 1


class Stated:
    """Gives the risk that the question states."""

    name = "stated"

    def score(self, exchange):
        return Assessment(grounding="supported", risk=float(exchange.question))


@pytest.mark.parametrize(
    ("settings", "sent"),
    [
        ({}, {"0.3", "0.6"}),
        ({"always_score": lambda record: record.question == "0.1"}, {"0.1", "0.3", "0.6"}),
        ({"sample_rate": 1}, {"0.0", "0.1", "0.3", "0.6"}),
    ],
)
def test_only_doubtful_answers_reach_a_background_judge(server, make_guard, settings, sent):
    guard = make_guard(inline=Stated(), background=JUDGE, judge_min_risk=0.2, **settings)
    ids = {risk: check(guard, question=risk).id for risk in ("0.0", "0.1", "0.3", "0.6")}
    assert guard.flush()
    assert {call.data["question"].partition("| ")[2] for call in server.calls} == sent
    assert all(guard.get(id).sample_chance == (risk in sent) for risk, id in ids.items())
