"""What a learned file does to live checks."""

import subprocess
import sys
from pathlib import Path

import pytest

from rag_guard import ConfigError
from rag_guard.scorers.local import LocalScorer
from tests.core.doubles import ASKED, RIGHT, WRONG, Calls
from tests.learning.kit import Guess, fitted
from tests.local.conftest import own_folder

__all__ = ["own_folder"]

CALM, ALARMED = {"bias": -5}, {"bias": 9}
BY_PAIRS = {"bias": -2, "new_pair_share": 12}
INVENTED = "Our couriers collect unwanted furniture from your doorstep on request."


def test_a_learned_flag_names_the_claim_and_never_blocks_by_itself(make_guard):
    guard = make_guard(learned=fitted(ALARMED))
    second = "Refunds are simply paid to the original card."
    verdict = guard.check(answer=f"{RIGHT} {second}", **ASKED)
    (named,) = (claim for claim in verdict.claims if claim.faulty)
    assert (verdict.action, named.text, verdict.reasons) == ("flag", second, [named.reason])
    assert [verdict.text[start:end] for start, end in named.marks] == ["simply"]
    inline = guard.get(verdict.id).assessments[0]
    assert (inline.scorer, inline.model.startswith("learned-")) == ("learned", True)


def test_it_clears_a_doubt_but_no_proof(make_guard):
    assert make_guard(off_topic=False).check(answer=INVENTED, **ASKED).action == "flag"
    guard = make_guard(learned=fitted(CALM), off_topic=False)
    cleared, proven = (guard.check(answer=answer, **ASKED) for answer in (INVENTED, WRONG))
    assert (cleared.action, cleared.grounding) == ("pass", "undecided")
    assert (proven.action, proven.reasons) == ("block", ["says 60 days; passage 1 says 30 days"])
    assert guard.check(answer="I don't know.", **ASKED).grounding == "abstained"


def test_only_thresholds_under_its_name_apply_to_it(make_guard):
    def checked(**settings):
        verdict = make_guard(**settings).check(answer=RIGHT, **ASKED)
        return verdict.action, verdict.grounding

    assert checked(learned=fitted(CALM), flag_at=0.001) == ("pass", "supported")
    assert checked(learned=fitted(CALM), flag_at={"learned": 0.001}) == ("flag", "unsupported")
    assert checked(flag_at={"learned": 0.001}) == ("pass", "supported")


def test_a_stream_is_held_at_a_learned_risk_and_blocked_only_as_a_whole(make_guard):
    guard = make_guard(learned=fitted(BY_PAIRS, thresholds=(0.5, 0.8)))
    odd, sound = "To refunds the card original paid are. ", ASKED["contexts"][0] + " "
    assert guard.check(answer=odd, **ASKED).action == "block"
    diluted = [odd, *[sound] * 6]
    assert "".join(guard.stream(diluted, **ASKED)) == "".join(diluted)
    served = "".join(guard.stream([f"{RIGHT} ", odd, odd], **ASKED))
    assert served.split("\n\n") == [f"{RIGHT} ", guard.settings.fallback_text]


@pytest.mark.parametrize(
    ("changes", "inline", "other"),
    [
        ({"version": "older"}, "quick", "another version of rag-guard"),
        ({"tiers": ["quick", "local"]}, "quick", "the tiers quick, local"),
        ({"tiers": ["quick", "guess"], "model": "v0"}, Guess(), "another version of guess"),
    ],
)
def test_after_an_upgrade_answers_are_checked_without_it(
    make_guard, caplog, changes, inline, other
):
    guard = make_guard(inline=inline, learned=fitted(ALARMED, **changes))
    verdict = guard.check(answer=RIGHT, **ASKED)
    assert (verdict.action, guard.get(verdict.id).assessments[0].scorer != "learned") == (
        "pass",
        True,
    )
    assert f"fitted for {other}" in caplog.text and "rag-guard learn --apply" in caplog.text


@pytest.mark.parametrize("content", [None, "", "[]", "{}", "\xff"])
def test_a_missing_or_broken_file_is_an_error(make_guard, content):
    if content is not None:
        Path("broken.json").write_text(content, "latin-1")
    with pytest.raises(ConfigError, match=r"learned: .*broken\.json"):
        make_guard(learned="broken.json")


def test_it_does_not_hide_a_failed_tier(make_guard):
    file = fitted(CALM, tiers=["quick", "calls"], model=None)
    guard = make_guard(inline=Calls(lambda _: 1 / 0), learned=file)
    assert guard.check(answer=RIGHT, **ASKED).grounding == "unchecked"
    assert guard.check(answer=WRONG, **ASKED).action == "block"


@pytest.mark.parametrize("place", ["inline", "background"])
def test_judge_min_risk_keeps_its_recall_on_the_learned_scale(make_guard, server, place):
    # A learned risk of 0.12 catches what 0.3 did before, and 0.27 what 0.7 did.
    steps = [0, *[0.11] * 30, *[0.2] * 70]
    answer = "The window for a return is 30 days."
    calls = []
    for bias, min_risk in ((-2, 0.3), (-2, 0.7), (-1, 0.7)):
        server.calls.clear()
        file = fitted({"bias": bias}, equal_recall=steps)
        settings = {place: "openai:judge", "deadline": 60, "name": f"{bias} {min_risk}"}
        guard = make_guard(learned=file, judge_min_risk=min_risk, **settings)
        guard.check(answer=answer, **ASKED)
        guard.flush()
        calls.append(len(server.calls))
    assert calls == [1, 0, 1]


def test_it_follows_local(make_guard, own_folder):
    local = LocalScorer(own_folder)
    plain = make_guard(inline=local)
    model = plain.get(plain.check(answer=RIGHT, **ASKED).id).assessments[0].model
    guard = make_guard(inline=local, learned=fitted(ALARMED, tiers=["quick", "local"], model=model))
    assert [guard.check(answer=a, **ASKED).action for a in (RIGHT, WRONG)] == ["flag", "block"]


def test_a_check_needs_no_numpy():
    program = f"""
import sys, rag_guard
guard = rag_guard.Guard(learned={fitted(ALARMED)!r}, store=False)
print(guard.check(answer={RIGHT!r}, **{ASKED!r}).action, "numpy" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "flag False\n"
