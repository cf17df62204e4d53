"""Scorers in a list, and by name."""

import inspect
from pathlib import Path

import pytest

from rag_guard import Assessment, Claim, ConfigError, Guard, QuickScorer
from rag_guard.settings import Settings
from tests.commands import as_json
from tests.core.doubles import ASKED, RIGHT, WRONG, ByWord, Calls, fail, scoring

OWN = """
from rag_guard import Assessment

class Strict:
    name = "strict"
    def score(self, exchange):
        return Assessment(grounding="unsupported", risk=1)

strict = Strict()
make = lambda: strict
needy = lambda argument: strict
"""


def named(name, scorer):
    scorer.name = name
    return scorer


@pytest.fixture
def own_module(monkeypatch):
    Path("shop_scorers.py").write_text(OWN)
    monkeypatch.syspath_prepend(Path.cwd())


@pytest.mark.parametrize(("risks", "action"), [((0.99, 0.01), "pass"), ((0.01, 0.99), "block")])
def test_the_last_tier_decides(make_guard, risks, action):
    guard = make_guard(inline=["quick", scoring(risks[0]), named("last", scoring(risks[1]))])
    verdict = guard.check(**ASKED, answer=WRONG)
    assert (verdict.action, verdict.risk) == (action, risks[1])
    assert guard.get(verdict.id).assessments[0].scorer == "last"


def test_a_tier_that_fails_leaves_the_one_before_standing_under_its_own_thresholds(make_guard):
    tiers, answer = [ByWord(), Calls(fail)], f"{RIGHT} The window is DOUBTFUL."
    verdict = make_guard(inline=tiers).check(**ASKED, answer=answer)
    assert (verdict.action, verdict.cause) == ("flag", "the scorer raised RuntimeError")
    assert [claim.status for claim in verdict.claims] == ["unchecked", "unsupported"]
    assert (verdict.risk, verdict.faithfulness) == (None, None)
    strict = make_guard(inline=tiers, block_at={"by_word": 0.5})
    assert strict.check(**ASKED, answer=answer).action == "block"
    assert make_guard(inline=tiers, block_at=0.5).check(**ASKED, answer=answer).action == "flag"


def test_a_fault_that_a_tier_cleared_does_not_return_when_the_next_fails(make_guard):
    verdict = make_guard(inline=[ByWord(), Calls(fail)]).check(**ASKED, answer=WRONG)
    assert (verdict.action, verdict.grounding) == ("flag", "unchecked")


def test_a_fault_outlasts_two_failures_and_not_a_later_decision(make_guard):
    assert make_guard(inline=[Calls(fail)] * 2).check(**ASKED, answer=WRONG).action == "block"
    assert make_guard(inline=[Calls(fail), ByWord()]).check(**ASKED, answer=WRONG).action == "pass"


@pytest.mark.parametrize(("skipped", "action"), [(0, "block"), (1, "flag")])
def test_a_fault_stands_where_the_later_tier_left_its_claim_unchecked(make_guard, skipped, action):
    def partly(exchange):
        claims = ByWord().score(exchange).claims
        gap = Claim(**dict(claims[skipped]) | {"status": "unchecked"})
        return Assessment.of([gap if n == skipped else each for n, each in enumerate(claims)])

    answer = f"{WRONG} Refunds are paid to the original card."
    assert make_guard(inline=Calls(partly)).check(**ASKED, answer=answer).action == action


def test_proof_outlasts_a_tier_that_cannot_tell_and_a_mere_doubt_does_not(make_guard):
    unsure = Calls(lambda _: Assessment(grounding="undecided"))
    assert make_guard(inline=unsure).check(**ASKED, answer=WRONG).action == "block"
    doubtful = make_guard(inline=[ByWord(), unsure]).check(**ASKED, answer="A DOUBTFUL window.")
    assert doubtful.grounding == "undecided"


def test_a_declaration_that_raises_costs_nothing(make_guard):
    guard = make_guard(inline=Calls(ByWord().score, skips=fail, may_be_swayed=fail))
    assert [guard.check(**ASKED, answer=a).action for a in (RIGHT, WRONG)] == ["pass", "block"]


def test_a_background_fault_does_not_wait_for_a_later_tier_that_fails(make_guard):
    guard = make_guard(background=[scoring(0.99), Calls(fail)], sample_rate=1)
    verdict = guard.check(**ASKED, answer=RIGHT)
    assert guard.flush()
    assert [item.id for item in guard.queue.pending()] == [verdict.id]


def test_background_tiers_give_one_assessment(make_guard):
    first = ByWord()
    guard = make_guard(background=[first, named("last", scoring(0.99))], sample_rate=1)
    verdict = guard.check(**ASKED, answer=RIGHT)
    assert guard.flush()
    later = guard.get(verdict.id).background
    assert (len(first.seen), later.scorer, later.action) == (1, "last", "block")


def test_quick_runs_once_however_it_is_listed(make_guard, monkeypatch):
    guard, score, calls = make_guard(inline=["quick", QuickScorer()]), QuickScorer.score, []
    monkeypatch.setattr(QuickScorer, "score", lambda *args: calls.append(1) or score(*args))
    assert (guard.check(**ASKED, answer=WRONG).action, calls) == ("block", [1])


def test_the_action_that_no_threshold_changes_is_stored(make_guard):
    guard = make_guard(max_length=len(WRONG))
    ids = [guard.check(**ASKED, answer=answer).id for answer in (WRONG, f"{WRONG} {WRONG}", "")]
    assert [guard.get(id).assessments[0].min_action for id in ids] == ["pass", "flag", "block"]


@pytest.mark.parametrize("name", ["strict", "Strict", "make"])
def test_a_scorer_is_named_by_its_module(own_module, make_guard, monkeypatch, name):
    monkeypatch.setenv("RAG_GUARD_INLINE", f"quick, shop_scorers:{name}")
    assert make_guard().check(**ASKED, answer=RIGHT).action == "block"


def test_a_scorer_is_named_by_its_entry_point(own_module, make_guard):
    Path("shop-1.dist-info").mkdir()
    Path("shop-1.dist-info/METADATA").write_text("Name: shop\nVersion: 1\n")
    entry = "[rag_guard.scorers]\nstrict = shop_scorers:Strict\n"
    Path("shop-1.dist-info/entry_points.txt").write_text(entry)
    assert make_guard(inline="strict").check(**ASKED, answer=RIGHT).action == "block"


def test_a_command_finds_a_scorer_beside_the_settings(own_module, monkeypatch):
    Path("rag_guard.toml").write_text('inline = ["shop_scorers:strict"]')
    Path("data").mkdir()
    monkeypatch.chdir("data")
    Path("rows.csv").write_text(f"answer,contexts\n{RIGHT},{RIGHT}\n")
    assert as_json("check", "rows.csv")["action"] == "block"
    assert as_json("check", "rows.csv", "--scorer", "quick")["action"] == "pass"


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ("shop_scorers:absent", "cannot be imported"),
        ("absent:scorer", "cannot be imported"),
        ("shop_scorers:needy", "needs arguments"),
        ("shop_scorers:__name__", "is no scorer"),
        ("qick", "no scorer 'qick'; there are: quick"),
        ([], "inline is empty"),
        (["shop_scorers:strict", "quick"], "quick always runs first"),
        (Calls(print, name=None), "is no scorer"),
    ],
)
def test_a_wrong_name_says_why(own_module, choice, cause):
    with pytest.raises(ConfigError, match=cause):
        Guard(inline=choice)


def test_every_setting_is_a_keyword_argument():
    assert inspect.signature(Guard).parameters.keys() - {"unknown"} == Settings.model_fields.keys()
